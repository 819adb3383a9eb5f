"""The range of rho that n-step extragradient is proved to cover (Fan, Li and Chen, ICLR 2024)."""

import math
from collections.abc import Sequence

import numpy as np

from mso_jax._core.checks import check_between

_BEST_TWO_STEPS = (0.52212, 0.644793)
_MAX_STEPS = 1000


def n_step_bound(step_sizes: Sequence[float], lipschitz: float = 1.0) -> float:
    """The value that rho must exceed for `n_step_eg(step_sizes, rho)` to be guaranteed to converge.

    Raises:
        ValueError: If no bound is known: a step is not in (0, 1/L), or three or more sum to over 1/L.

    Examples:
        >>> round(n_step_bound([0.5, 0.5]), 4)
        -0.5556
    """
    check_between("lipschitz", lipschitz, low=0)
    steps = np.asarray(step_sizes, float) * lipschitz
    if steps.ndim != 1 or not steps.size or not np.all((steps > 0) & (steps < 1)):
        raise ValueError(f"step_sizes must be one or more numbers in (0, 1/lipschitz), got {step_sizes!r}")
    if steps.sum() <= 1 + 1e-12:
        return float(np.prod(1 / (1 + steps)) - 1) / lipschitz
    if steps.size > 2:
        raise ValueError("no bound is known for three or more step_sizes that sum to over 1/lipschitz")
    first, second = steps.tolist()
    gain = first * (1 - first**2 - second**2) / (2 * (1 - first**2) * (1 - second**2))
    return -(gain + second / (1 + second)) / lipschitz


def n_step_sizes(rho: float, lipschitz: float = 1.0) -> tuple[float, ...]:
    """The fewest step sizes for which `n_step_eg` is guaranteed to converge at this rho.

    Raises:
        ValueError: If none do, which is so from `rho L = -(1 - 1/e)` down.

    Examples:
        >>> n_step_sizes(-0.577)
        (0.52212, 0.644793)
    """
    check_between("rho", rho)
    check_between("lipschitz", lipschitz, low=0)
    hardness = -rho * lipschitz
    if hardness < 0.5:
        shortest = max(hardness / (1 - hardness), 0.4)
        return ((shortest + 1) / 2 / lipschitz,)
    if hardness < -n_step_bound(_BEST_TWO_STEPS):
        return tuple(step / lipschitz for step in _BEST_TWO_STEPS)
    for n in range(3, _MAX_STEPS + 1):
        if hardness < 1 - (1 + 1 / n) ** -n:
            return (1 / n / lipschitz,) * n
    raise ValueError(
        f"no step sizes (up to {_MAX_STEPS} of them) cover rho L = {-hardness:g}: the bound tends to "
        f"-(1 - 1/e) = {1 / math.e - 1:.4f}. proximal_eg is guaranteed for rho L > -1."
    )
