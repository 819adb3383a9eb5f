"""n-step extragradient, and AdaptiveEG+ as its one-step case."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import optax
from jax.typing import ArrayLike

from mso_jax._core import trees
from mso_jax.domains import Domains, Terms
from mso_jax.minmax.explore import Decision, Rule, Trial
from mso_jax.minmax.hyperparameters import check_projection, check_step, reusable


def n_step_eg(
    step_sizes: Sequence[optax.ScalarOrSchedule] | ArrayLike,
    rho: ArrayLike,
    relaxation: ArrayLike = 1.0,
    *,
    domain: Domains = None,
    penalty: Terms = None,
) -> optax.GradientTransformationExtraArgs:
    """n-step extragradient (Fan, Li and Chen, ICLR 2024).

    Explores `w_i = P(w_(i-1) - g_i F(w_(i-1)))` from `w_0 = z`, then projects z onto the half-space of
    `w_n`. Converges for `rho > n_step_bound(step_sizes, L)`, which can reach `-0.632 / L`;
    `n_step_sizes` picks the steps for a given rho. An iteration takes n + 1 updates.

    For n > 1 the bound does not cover an active constraint. Where one makes the half-space useless, z
    moves to `w_n` instead.

    Args:
        step_sizes: g_1, ..., g_n, each a number or a schedule over iterations.
        rho: A lower bound on the weak Minty constant.
        relaxation: The multiple of the projection to take, in (0, 2).
        domain: The feasible set that P projects onto.
        penalty: A non-smooth term, such as `L1(weight)`. P is then its proximal step.
    """
    listed: Any = step_sizes
    if not (isinstance(listed, Sequence) or np.ndim(listed) == 1):
        raise ValueError(f"step_sizes must be a sequence of at least one step size, got {step_sizes!r}")
    return _n_step_eg(tuple(listed), rho, relaxation, domain, penalty)


def adaptive_eg_plus(
    step_size: optax.ScalarOrSchedule,
    rho: ArrayLike,
    relaxation: ArrayLike = 1.0,
    *,
    domain: Domains = None,
    penalty: Terms = None,
) -> optax.GradientTransformationExtraArgs:
    """AdaptiveEG+ (Pethick et al., ICLR 2022): `w = P(z - g F(z))`, then project z onto w's half-space.

    Converges for `g < 1/L` and `rho > -g / (1 + g L)`, so down to `rho = -1 / (2 L)`.

    Args:
        step_size: g, a number or a schedule over iterations.
        rho: A lower bound on the weak Minty constant.
        relaxation: The multiple of the projection to take, in (0, 2).
        domain: The feasible set that P projects onto.
        penalty: A non-smooth term, such as `L1(weight)`. P is then its proximal step.
    """
    check_step("step_size", step_size)
    return _n_step_eg((step_size,), rho, relaxation, domain, penalty)


@reusable
def _n_step_eg(
    steps: tuple[optax.ScalarOrSchedule, ...], rho: ArrayLike, relaxation: ArrayLike, domain: Domains, penalty: Terms
) -> optax.GradientTransformationExtraArgs:
    check_projection(rho, relaxation)

    def decide(trial: Trial, notes: Any) -> Decision:
        cut = trial.half_space(rho)
        next_anchor = cut.projection(relaxation)
        if len(steps) > 1 and trial.field is not trial.value:
            # Earlier steps can press against a constraint and leave the last half-space useless, at any rho.
            pressed = trees.norm(optax.tree.sub(trial.field, trial.value)) > 0.01 * cut.field_norm
            next_anchor = optax.tree.where(pressed & (cut.alpha < 0.01 * trial.step), trial.point, next_anchor)
        return Decision(trial.phase < len(steps), next_anchor)

    return Rule(steps, decide).method(domain=domain, penalty=penalty)
