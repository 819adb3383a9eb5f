"""A problem on flat vectors, with its slopes, in the best precision at hand. Newton steps and checks use it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mso_jax import domains
from mso_jax._core import trees, widening
from mso_jax._core.functions import BoundFunction
from mso_jax._core.trees import Tree
from mso_jax.solving import smoothing
from mso_jax.solving.problem import Item, Problem

_JACOBIAN_WORK = 3e7  # operations for the columns that are computed at once, which bounds their memory


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Precise:
    """What all lanes share.

    Attributes:
        derivative: None if F has none that JAX can take; differences then stand in.
        is_wide: Whether F runs in float64. If so, everything here must run with `jax.enable_x64()`.
    """

    problem: Problem
    terms: Any  # those of the problem, in the working precision
    operator: BoundFunction
    derivative: BoundFunction | None
    size: int = dataclasses.field(metadata={"static": True})
    is_wide: bool = dataclasses.field(metadata={"static": True})
    callers_x64: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, problem: Problem, like: Tree) -> "Precise":
        operator, derivative = problem.operator, problem.operator.derivative(like)
        # A TPU only emulates float64, and not for every operation.
        is_wide = trees.epsilon(like) > 1e-10 and operator.can_widen and jax.default_backend() in ("cpu", "gpu")
        terms = problem.terms
        if is_wide:
            problem = problem.in_dtype_of(like)
            with jax.enable_x64():
                terms = jax.tree.map(widening.widen, problem.terms)
                operator, derivative = operator.widened(), derivative and derivative.widened()
        return cls(problem, terms, operator, derivative, trees.size(like), is_wide, jax.config.jax_enable_x64)  # type: ignore[attr-defined]

    def precision(self) -> Any:
        return jax.enable_x64(self.is_wide or self.callers_x64)


class Flat:
    """One lane's problem."""

    def __init__(self, precise: Precise, item: Item) -> None:
        self._precise, self._item, self._terms = precise, item, precise.terms
        self._args = jax.tree.map(widening.widen, item.args) if precise.is_wide else item.args
        self.is_convex = precise.problem.is_convex
        self.dtype = np.dtype("float64") if precise.is_wide else trees.scalar_dtype(item.start)
        self.epsilon = float(np.finfo(self.dtype).eps) if precise.is_wide else trees.epsilon(item.start)

    def flatten(self, tree: Tree) -> jax.Array:
        leaves = jax.tree.leaves(tree) or [np.zeros(0)]
        return jnp.concatenate([jnp.ravel(leaf).astype(self.dtype) for leaf in leaves])

    def _tree(self, flat: jax.Array) -> Tree:
        leaves, structure = jax.tree.flatten(self._item.start)
        pieces = jax.lax.split(flat, [leaf.size for leaf in leaves])
        tree = jax.tree.unflatten(structure, (piece.reshape(leaf.shape) for piece, leaf in zip(pieces, leaves)))
        return tree if self._precise.is_wide else trees.cast_like(tree, self._item.start)

    def point(self, flat: jax.Array) -> Tree:
        """The user's tree, in the start's dtypes."""
        return trees.cast_like(self._tree(flat), self._item.start)

    def rounded(self, flat: jax.Array) -> tuple[Tree, jax.Array]:
        """`point`, and the residual there in F's own arithmetic."""
        problem, point = self._precise.problem, self.point(flat)
        with jax.enable_x64(self._precise.callers_x64):  # a user's domain may make arrays of the default dtype
            return point, problem.residual(point, problem.operator.field(point, self._item.args))

    def field(self, z: jax.Array) -> jax.Array:
        """F. It may be infinite where a bound absorbs it, so it is capped at a size that can be squared."""
        cap = float(np.finfo(self.dtype).max) ** 0.45
        return jnp.clip(self.flatten(self._precise.operator(self._tree(z), self._args)), -cap, cap)

    def project(self, z: jax.Array) -> jax.Array:
        return z if self._terms is None else self.flatten(domains.project(self._terms, self._tree(z)))

    def prox(self, z: jax.Array, steps: jax.Array) -> jax.Array:
        return z if self._terms is None else self.flatten(domains.prox(self._terms, self._tree(z), self._tree(steps)))

    def smoothed_prox(self, z: jax.Array, steps: jax.Array, widths: jax.Array) -> jax.Array:
        return self.flatten(smoothing.smoothed_prox(self._terms, *map(self._tree, (z, steps, widths))))

    def room(self) -> jax.Array:
        return self.flatten(smoothing.room(self._terms, self._item.start))

    def usable(self, steps: jax.Array) -> jax.Array:
        return steps if self._terms is None else self.flatten(domains.usable_steps(self._terms, self._tree(steps)))

    def slope(self, z: jax.Array, value: jax.Array, size: jax.Array) -> Callable[[jax.Array], jax.Array]:
        """The Jacobian at z as a function. `size` is how large each coordinate may be taken to be."""

        def by_derivative(vector: jax.Array) -> jax.Array:
            assert self._precise.derivative is not None
            return self.flatten(self._precise.derivative((self._tree(z), self._tree(vector)), self._args))

        def by_difference(vector: jax.Array) -> jax.Array:
            """Towards whichever side has more room, so that F is evaluated only at feasible points."""
            length = trees.divide(self.epsilon ** (1 / 3), trees.largest(vector / jnp.where(size > 0, size, 1)))
            ahead, behind = (self.project(z + sign * length * vector) for sign in (1, -1))
            forwards = trees.dot(ahead - z, vector) >= trees.dot(z - behind, vector)
            change = self.field(jnp.where(forwards, ahead, behind)) - value
            return trees.divide(change, jnp.where(forwards, length, -length))

        product = by_difference if self._precise.derivative is None else by_derivative
        # An infinite slope, as of a root at a bound, would spoil every row that it touches.
        return lambda vector: jnp.where(jnp.isfinite(change := product(vector)), change, 0)

    def matrix(self, linear: Callable[[jax.Array], jax.Array]) -> jax.Array:
        size, at_once = self._precise.size, int(_JACOBIAN_WORK / (1 + self._precise.operator.cost))
        axes = jnp.eye(size, dtype=self.dtype)
        return (jax.vmap(linear)(axes) if at_once >= size else jax.lax.map(linear, axes, batch_size=at_once or None)).T


def scattered(size: int, count: int, dtype: Any) -> jax.Array:
    """`count` fixed vectors with no pattern, whose entries have either sign and a size between 0.5 and 1."""
    period = 4099  # a prime, so that no grid or tree repeats with it
    draws = np.random.default_rng(0).uniform(-0.5, 0.5, (count, min(size, period)))
    entries = jnp.asarray(draws + np.sign(draws) / 2, dtype)
    return entries if size <= period else jnp.tile(entries, (1, -(-size // period)))[:, :size]
