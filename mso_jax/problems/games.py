"""Two-variable min-max problems on which ordinary methods cycle or diverge.

The polar game and both Forsaken problems are those of Pethick et al., ICLR 2022.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from mso_jax._core.checks import check_between
from mso_jax.domains import Box
from mso_jax.minmax.operators import Operator, saddle_operator


@dataclasses.dataclass(frozen=True)
class Problem:
    """A test problem.

    Attributes:
        name: A label for tables and figures.
        operator: F, on arrays of shape (2,).
        box: Where the constants hold and starts are drawn. It is no constraint.
        lipschitz: L over the box.
        rho: The weak Minty constant over the box, or None if F has several zeros.
        solutions: The equilibria, of shape (k, 2).
    """

    name: str
    operator: Operator
    box: Box
    lipschitz: float
    rho: float | None
    solutions: np.ndarray


def _square(half_width: float) -> Box:
    return Box([-half_width] * 2, [half_width] * 2)


@functools.cache
def quadratic(c: float = -1 / math.sqrt(3)) -> Problem:
    """`a x y + c (x^2 - y^2) / 2` with `a = sqrt(1 - c^2)`, so that L = 1 and rho = c."""
    check_between("c", c, -1, 1)
    a = math.sqrt(1 - c**2)
    operator = saddle_operator(lambda x, y: a * x * y + c * (x**2 - y**2) / 2)
    return Problem("quadratic", operator, _square(1), 1.0, c, np.zeros((1, 2)))


@functools.cache
def polar(a: float = 1.0) -> Problem:
    """A rotation with limit cycles at radius 1 (attracting for a > 0) and 3/4 (repelling)."""

    def operator(z: jax.Array) -> jax.Array:
        x, y = z
        pull = a * (x**2 + y**2 - 1) * (16 * (x**2 + y**2) - 9) / 16
        return jnp.stack([pull * x - y, pull * y + x])

    # In polar coordinates the Jacobian is [[p + r p', -1], [1, p]], and <F, z> / |F|^2 = p / (1 + p^2).
    squared = np.linspace(0, 2 * 1.1**2, 20_001)
    pull = a * (squared - 1) * (16 * squared - 9) / 16
    radial = pull + a * squared * (32 * squared - 25) / 8
    lipschitz = np.max(np.hypot(radial + pull, 2) + np.abs(radial - pull)) / 2
    rho = np.min(pull / (1 + pull**2))
    return Problem("polar game", operator, _square(1.1), float(lipschitz), float(rho), np.zeros((1, 2)))


@functools.cache
def forsaken() -> Problem:
    """One equilibrium, shielded by a limit cycle; locally rho L falls to -3.04."""

    def q(t: jax.Array) -> jax.Array:
        return t**2 / 4 - t**4 / 2 + t**6 / 6

    operator = saddle_operator(lambda x, y: x * (y - 0.45) + q(x) - q(y))
    return Problem("Forsaken", operator, _square(1.5), 12.4026, -1.5206, np.array([[0.0780267, 0.4119339]]))


@functools.cache
def global_forsaken() -> Problem:
    """A variant of Forsaken that meets the weak Minty condition over its whole box."""

    def q(t: jax.Array) -> jax.Array:
        return 2 * t**6 / 21 - t**4 / 3 + t**2 / 3

    operator = saddle_operator(lambda x, y: x * y + q(x) - q(y))
    return Problem("GlobalForsaken", operator, _square(4 / 3), 3.0224, -0.11973, np.zeros((1, 2)))


@functools.cache
def wells() -> Problem:
    """`(x^2 - 1)^2 - (y^2 - 1)^2`: nine zeros, of which the four at (+-1, +-1) are Nash equilibria."""
    operator = saddle_operator(lambda x, y: (x**2 - 1) ** 2 - (y**2 - 1) ** 2)
    corners = np.array([[-1.0, -1.0], [-1.0, 1.0], [1.0, -1.0], [1.0, 1.0]])
    return Problem("wells", operator, _square(2), 44.0, None, corners)
