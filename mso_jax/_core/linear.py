"""Linear systems."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mso_jax._core import trees

_MAX_ROTATED = 3
_MAX_ELIMINATED = 12  # past this, a call to LAPACK for each matrix is faster
_MAX_INVERTED = 28  # up to this, one such call costs less than one for each right-hand side
_MAX_DENSE = 2048
_KRYLOV_VECTORS = 40
_MOST_NOISE = 0.01  # of the right-hand side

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


def solver(matrix: jax.Array) -> LinearMap:
    """Solves with `matrix`, which it factorises once. A small one is inverted by steps that vectorise over a batch."""
    if len(matrix) <= _MAX_ROTATED:
        return functools.partial(solve_dense, matrix)
    if len(matrix) > _MAX_INVERTED:
        return functools.partial(jax.scipy.linalg.lu_solve, jax.scipy.linalg.lu_factor(matrix))
    if len(matrix) > _MAX_ELIMINATED:
        inverse = jnp.linalg.inv(matrix)
        return lambda target: jnp.sum(inverse * target[None], axis=1)
    size, numbers = len(matrix), jax.lax.iota(np.int32, len(matrix))

    def eliminate(column: Any, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        """Gauss-Jordan with partial pivoting. Rows stay where they are, and `solves` says which unknown each gives."""
        table, solves = carry
        entries = jnp.sum(jnp.where(jnp.arange(2 * size)[None] == column, table, 0), axis=1)
        weights = jnp.where(solves < 0, jnp.abs(entries), -1)
        is_pivot = numbers == jnp.min(jnp.where(weights == weights.max(), numbers, size))
        row = jnp.sum(jnp.where(is_pivot[:, None], table / entries[:, None], 0), axis=0)[None]
        return jnp.where(is_pivot[:, None], row, table - entries[:, None] * row), jnp.where(is_pivot, column, solves)

    carry = jnp.hstack([matrix, jnp.eye(size, dtype=matrix.dtype)]), jnp.full_like(numbers, -1)
    table, solves = jax.lax.fori_loop(np.int32(0), np.int32(size), eliminate, carry)

    def solve(target: jax.Array) -> jax.Array:
        unordered = jnp.sum(table[:, size:] * target[None], axis=1)
        ordered = jnp.sum(jnp.where(solves[None] == numbers[:, None], unordered[None], 0), axis=1)
        return jnp.where(solves.min() >= 0, ordered, jnp.nan)

    return solve


def is_definite(symmetric: jax.Array) -> jax.Array:
    """Whether a symmetric matrix is positive definite."""
    if len(symmetric) > _MAX_ELIMINATED:
        return jnp.all(jnp.diag(jnp.linalg.cholesky(symmetric, symmetrize_input=False)) > 0)

    def eliminate(k: Any, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        row = carry[0][k]
        return carry[0] - row[:, None] * (row / row[k])[None], carry[1] & (row[k] > 0)

    return jax.lax.fori_loop(0, len(symmetric), eliminate, (symmetric, jnp.array(True)))[1]


def krylov_cycle(apply: LinearMap, target: jax.Array, vectors: int) -> jax.Array:
    """One cycle of GMRES from 0. Unlike JAX's own, it takes a map that cannot be transposed, such as a difference."""
    dot, length = functools.partial(jnp.matmul, precision="highest"), trees.norm(target)

    def extend(k: Any, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        basis, projected = carry
        image = apply(basis[k])
        shares = dot(basis, image)
        image -= dot(shares, basis)
        rest = trees.norm(image)
        rest = jnp.where(rest > trees.epsilon(rest) ** 0.75 * trees.norm(shares), rest, 0)  # else the space is closed
        return basis.at[k + 1].set(trees.divide(image, rest)), projected.at[k].set(shares.at[k + 1].set(rest))

    basis = jnp.zeros((vectors + 1, target.size), target.dtype).at[0].set(trees.divide(target, length))
    basis, projected = jax.lax.fori_loop(0, vectors, extend, (basis, jnp.zeros((vectors, vectors + 1), target.dtype)))
    return length * dot(jnp.linalg.pinv(jnp.nan_to_num(projected))[0], basis[:-1])


def solve_linear(apply: LinearMap, target: jax.Array) -> jax.Array:
    """Solves `apply(x) = target`. Gives NaN, and never a wrong x, if it cannot."""
    return jax.lax.custom_linear_solve(apply, target, _solve, _solve)


def _solve_unless_singular(matrix: jax.Array, target: jax.Array) -> jax.Array:
    row_sizes = jnp.abs(matrix).max(axis=1)
    matrix, target = matrix / row_sizes[:, None], target / row_sizes
    answer = jnp.linalg.solve(matrix, target)
    # The terms of a singular system cancel down to rounding, and its answer is noise.
    noise = trees.epsilon(target) * trees.largest(jnp.abs(matrix) * answer[None])
    return jnp.where(noise <= _MOST_NOISE * trees.largest(target), answer, jnp.nan)


def _solve(apply: LinearMap, target: jax.Array) -> jax.Array:
    accuracy = trees.epsilon(target) ** 0.5
    if target.size <= _MAX_DENSE:
        return _solve_unless_singular(jax.vmap(apply, out_axes=1)(jnp.eye(target.size, dtype=target.dtype)), target)
    # GMRES has absolute thresholds inside, so give it a right-hand side and an operator of size 1.
    length = trees.norm(target)
    direction = trees.divide(target, length)
    gain = trees.norm(apply(direction))
    unit, _ = jax.scipy.sparse.linalg.gmres(
        lambda x: trees.divide(apply(x), gain), direction, tol=accuracy**1.5, restart=_KRYLOV_VECTORS, maxiter=500
    )
    answer = unit * trees.divide(length, gain)
    return jnp.where(trees.norm(apply(answer) - target) <= accuracy * length, answer, jnp.nan)
