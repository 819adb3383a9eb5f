"""General constraints, and the Lagrangian that turns them into a min-max problem."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mso_jax._core import trees
from mso_jax._core.checks import check_like_point
from mso_jax._core.trees import Tree
from mso_jax.domains.products import Terms
from mso_jax.domains.sets import Box


class Multipliers(NamedTuple):
    """One number for each constraint, in the structure that its function returns.

    At a solution, `F + equal . grad h + at_most . grad g` is zero, and `at_most` is never negative.
    """

    equal: Tree
    at_most: Tree


@dataclasses.dataclass(frozen=True)
class Constraints:
    """`equal(z, *args) = 0` and `at_most(z, *args) <= 0`. Each returns any pytree, and either may be None.

    Pass it to a solve or a search as `constraints=`. In your own optax loop, the parameters are
    `(z, rules.init(z))`, the gradient is `rules.operator(F)`, and the method's domain is `rules.domain()`.

    Attributes:
        equal: h, which must be differentiable.
        at_most: g, likewise.
        stiffness: The weight c of the augmented Lagrangian's term `c |violation|^2 / 2`. It moves no solution,
            and steadies a fixed-step method on a non-convex problem. The default solver needs none.

    Examples:
        >>> from mso_jax import solve
        >>> rules = Constraints(equal=lambda x: x.sum() - 1)
        >>> solution = solve(lambda x: 2 * x, [3.0, 0.0], constraints=rules)
        >>> solution.value.tolist(), float(solution.multipliers.equal)
        ([0.5, 0.5], -1.0)
    """

    equal: Callable[..., Tree] | None = None
    at_most: Callable[..., Tree] | None = None
    _: dataclasses.KW_ONLY
    stiffness: float = 0.0

    def __post_init__(self) -> None:
        for name in Multipliers._fields:
            if (function := getattr(self, name)) is not None and not callable(function):
                raise TypeError(f"{name} must be a function of (z, *args) or None, got {type(function).__name__}")
        if np.ndim(self.stiffness) or not 0 <= self.stiffness < np.inf:
            raise ValueError(f"stiffness must be a finite number that is not negative, got {self.stiffness!r}")

    def values(self, z: Tree, *args: Any) -> Multipliers:
        """h and g at z."""

        def of(name: str) -> Tree:
            value = None if getattr(self, name) is None else getattr(self, name)(z, *args)
            if any(jnp.result_type(leaf).kind in "bc" for leaf in jax.tree.leaves(value)):
                raise TypeError(f"{name} must return real numbers: write a <= b as a - b")
            return jax.tree.map(lambda leaf: jnp.asarray(leaf).astype(trees.scalar_dtype(z)), value)

        return Multipliers(*map(of, Multipliers._fields))

    def violation(self, z: Tree, *args: Any) -> jax.Array:
        """The largest amount by which z breaks a constraint."""
        return trees.largest(excess(self.values(z, *args)))

    def init(self, z: Tree, *args: Any) -> Multipliers:
        """Multipliers of zero."""
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(lambda: self.values(z, *args)))

    def domain(self, domain: Terms = None) -> tuple[Terms, Multipliers]:
        """The domain of `(z, multipliers)`, from that of z."""
        return domain, Multipliers(None, None if self.at_most is None else Box(0, np.inf))

    def operator(self, F: Callable[..., Tree]) -> Callable[..., tuple[Tree, Multipliers]]:
        """The Lagrangian's operator on `(z, multipliers)`. Its zeros on `domain()` are the KKT points."""

        def lagrangian(point: tuple[Tree, Multipliers], *args: Any) -> tuple[Tree, Multipliers]:
            z, weights = point
            field = check_like_point(F(z, *args), z)
            values, pull_back = jax.vjp(lambda z: self.values(z, *args), z)
            if self.stiffness:
                weights = excess(trees.add_scaled(weights, self.stiffness, values))
            return jax.tree.map(jnp.add, field, *pull_back(weights)), jax.tree.map(jnp.negative, values)

        return lagrangian


def check_constraints(constraints: Any) -> None:
    if constraints is not None and not isinstance(constraints, Constraints):
        raise TypeError(f"constraints must be a Constraints(equal=, at_most=), got {type(constraints).__name__}")


def excess(values: Multipliers) -> Multipliers:
    """The part of each constraint's value that breaks it."""
    return Multipliers(values.equal, jax.tree.map(lambda x: jnp.maximum(x, 0), values.at_most))
