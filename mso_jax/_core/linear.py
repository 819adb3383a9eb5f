"""Linear systems."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from mso_jax._core import trees

_MAX_ROTATED = 3
_MAX_DENSE = 2048
_KRYLOV_VECTORS = 40

LinearMap = Callable[[jax.Array], jax.Array]


def solve_dense(matrix: jax.Array, target: jax.Array) -> jax.Array:
    """`jnp.linalg.solve`, but a tiny system is solved by plane rotations, which vectorise over a batch."""
    size = len(target)
    if size > _MAX_ROTATED:
        return jnp.linalg.solve(matrix, target)
    rows = list(jnp.column_stack([matrix, target]))
    for i, j in itertools.combinations(range(size), 2):
        length = jnp.maximum(jnp.abs(rows[i][i]), jnp.abs(rows[j][i]))  # the scale of a row is free
        cos, sin = jnp.where(length > 0, rows[i][i] / length, 1), trees.divide(rows[j][i], length)
        rows[i], rows[j] = cos * rows[i] + sin * rows[j], cos * rows[j] - sin * rows[i]
    unknowns: dict[int, jax.Array] = {}
    for i in reversed(range(size)):
        unknowns[i] = (rows[i][size] - sum(rows[i][j] * x for j, x in unknowns.items())) / rows[i][i]
    return jnp.stack([unknowns[i] for i in range(size)])


def solve_linear(apply: LinearMap, target: jax.Array) -> jax.Array:
    """Solves `apply(x) = target`. Gives NaN, and never a wrong x, if it cannot."""
    return jax.lax.custom_linear_solve(apply, target, _solve, _solve)


def _solve(apply: LinearMap, target: jax.Array) -> jax.Array:
    accuracy = trees.epsilon(target) ** 0.5
    if target.size <= _MAX_DENSE:
        return jnp.linalg.solve(jax.vmap(apply, out_axes=1)(jnp.eye(target.size, dtype=target.dtype)), target)
    # GMRES has absolute thresholds inside, so give it a right-hand side and an operator of size 1.
    length = trees.norm(target)
    direction = trees.divide(target, length)
    gain = trees.norm(apply(direction))
    unit, _ = jax.scipy.sparse.linalg.gmres(
        lambda x: trees.divide(apply(x), gain), direction, tol=accuracy**1.5, restart=_KRYLOV_VECTORS, maxiter=500
    )
    answer = unit * trees.divide(length, gain)
    return jnp.where(trees.norm(apply(answer) - target) <= accuracy * length, answer, jnp.nan)
