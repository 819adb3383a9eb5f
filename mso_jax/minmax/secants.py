"""A local linear model of F from its last few secants, and the Anderson step that it suggests."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from mso_jax._core import trees
from mso_jax._core.trees import Tree

_NEARLY_REAL = 0.04  # tan^2 of an eigenvalue's angle to the real axis; rho L = -0.95 has 0.108
_DEPENDENT = 1e-8  # sin^2 of a secant's angle to the newer ones


def _inner(left: Tree, right: Tree) -> jax.Array:
    """The matrix of inner products between two stacks of vectors."""
    dtype = trees.scalar_dtype(left)

    def leaf(a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = a.reshape(len(a), -1).astype(dtype), b.reshape(len(b), -1).astype(dtype)
        return jnp.einsum("in,jn->ij", a, b, precision="highest")

    return trees.total(jax.tree.map(leaf, left, right))


def _subtract_mix(tree: Tree, weights: jax.Array, stack: Tree) -> Tree:
    def leaf(x: jax.Array, rows: jax.Array) -> jax.Array:
        return x - jnp.tensordot(weights.astype(x.dtype), rows, 1, precision="highest")

    return jax.tree.map(leaf, tree, stack)


def _eliminate(gram: jax.Array, target: jax.Array, curvature: jax.Array, floor: float) -> tuple[jax.Array, jax.Array]:
    """Solves `gram @ weights = target`, and says whether `curvature` is positive definite.

    Both leave out each secant that depends on newer ones.
    """
    rows = jnp.arange(len(gram))

    def pivot(k: Any, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        gram, target, curvature, definite = carry
        used = gram[k, k] > floor
        inverse = jnp.where(used, 1 / gram[k, k], 0)
        row, value = gram[k] * inverse, target[k] * inverse
        column = jnp.where(rows == k, 0, gram[:, k])
        gram = jnp.where(rows[:, None] == k, row[None], gram - jnp.outer(column, row))
        target = jnp.where(rows == k, value, target - column * value)
        definite &= ~used | (curvature[k, k] > 0)
        curvature -= jnp.outer(jnp.where(used, 1 / curvature[k, k], 0) * curvature[k], curvature[k])
        return gram, target, curvature, definite

    carry: Any = (gram, target, curvature, jnp.array(True))
    if len(gram) > 4:
        carry = jax.lax.fori_loop(0, len(gram), pivot, carry)
    else:
        for k in range(len(gram)):
            carry = pivot(k, carry)
    return carry[1], carry[3]


class Secants(NamedTuple):
    """Pairs (dz, dF), newest first, scaled so that `|dF|` is 1; a pair not yet seen is 0."""

    moves: Tree
    changes: Tree

    @classmethod
    def blank(cls, params: Tree, count: int) -> "Secants":
        stack = jax.tree.map(lambda x: jnp.zeros((count, *jnp.shape(x)), jnp.result_type(x)), params)
        return cls(stack, optax.tree.zeros_like(stack))

    def push(self, move: Tree, change: Tree) -> "Secants":
        scale = trees.divide(1, trees.norm(change))

        def leaf(new: jax.Array, old: jax.Array) -> jax.Array:
            return jnp.concatenate([(scale * new.astype(scale.dtype)).astype(old.dtype)[None], old[:-1]])

        return jax.tree.map(leaf, Secants(move, change), self)

    def extrapolate(self, point: Tree, value: Tree, step: jax.Array) -> tuple[Tree, Tree, jax.Array]:
        """The model's point of least residual, its F there, and whether it is safe to go there.

        It is unsafe if the model has a nearly real negative eigenvalue: the zero that it points to is then
        a maximum or a saddle. `step` only sets the units.
        """
        gram = _inner(self.changes, self.changes)
        cross = _inner(self.changes, self.moves) / step
        target = _inner(self.changes, jax.tree.map(lambda x: x[None], value))[:, 0]
        floor = max(_DEPENDENT, 100 * trees.epsilon(point))
        weights, definite = _eliminate(gram, target, cross + cross.T, floor)
        safe = cross[0, 0] > 0
        if len(gram) > 1:
            # The newest two secants have the eigenvalues 1/t, where a t^2 - b t + c = 0.
            a = gram[0, 0] * gram[1, 1] - gram[0, 1] ** 2
            b = cross[0, 0] * gram[1, 1] + cross[1, 1] * gram[0, 0] - gram[0, 1] * (cross[0, 1] + cross[1, 0])
            c = cross[0, 0] * cross[1, 1] - cross[0, 1] * cross[1, 0]
            rotates = 4 * a * c > (1 + _NEARLY_REAL) * b**2
            # With no rotation F may be a gradient, whose negative curvature can hide in older secants.
            safe = jnp.where(a > floor, rotates | ((b > 0) & (c > 0) & (definite | (len(gram) == 2))), safe & definite)
        return _subtract_mix(point, weights, self.moves), _subtract_mix(value, weights, self.changes), safe
