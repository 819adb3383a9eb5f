"""Objectives that tell `find_minima` what they are."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mso_jax._core import trees
from mso_jax.search.space import Space


@dataclasses.dataclass(frozen=True)
class SumOfSquares:
    residuals: Callable[..., Any]

    def __call__(self, x: Any, *args: Any) -> jax.Array:
        return trees.total(jax.tree.map(lambda r: jnp.sum((r * jnp.conj(r)).real), self.residuals(x, *args)))


@dataclasses.dataclass(frozen=True)
class BlackBox:
    function: Callable[..., Any]

    def __call__(self, x: Any, *args: Any) -> Any:
        return self.function(x, *args)

    def at_rows(self, space: Space, args: tuple[Any, ...], points: np.ndarray) -> np.ndarray:
        """f at each flat point. It gets a copy, which it may change."""
        values = [np.asarray(self.function(space.unflatten(x.copy()), *args)) for x in points]
        for value in values:
            if value.size != 1 or value.dtype.kind not in "biuf":
                raise ValueError(f"f must return a real scalar, got {value!r}")
        return np.array([value.item() for value in values], float)


def _checked(function: Any, name: str) -> Callable[..., Any]:
    if not callable(function):
        raise TypeError(f"{name} must be a function, got {type(function).__name__}")
    return function


def least_squares(r: Callable[..., Any]) -> Callable[..., jax.Array]:
    """The objective `sum(r(x, *args)**2)`, where r returns any pytree of arrays.

    It is an ordinary function, but `find_minima` sees the residuals in it and takes damped Gauss-Newton steps
    (Levenberg-Marquardt) that measure each variable by its own size.

    Examples:
        >>> from mso_jax import Box, find_minima
        >>> t = jnp.arange(5.0)
        >>> fit = least_squares(lambda b: b[0] * jnp.exp(-b[1] * t) - 200 * jnp.exp(-0.03 * t))
        >>> [round(float(b), 2) for b in find_minima(fit, Box([0, 0], [1e4, 10]), jax.random.key(0)).points[0]]
        [200.0, 0.03]
    """
    return SumOfSquares(_checked(r, "r"))


def black_box(f: Callable[..., Any]) -> Callable[..., Any]:
    """Marks an objective that JAX cannot trace, such as NumPy code or a simulator.

    `find_minima` calls `f(x, *args)` on one feasible point at a time, in float64 NumPy arrays and from the calling
    thread, and `max_evals` counts those calls. f returns a number, which may be NaN where it is undefined.
    """
    return BlackBox(_checked(f, "f"))
