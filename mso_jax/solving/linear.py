"""Linear systems given as a function."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from mso_jax import _tree

_MAX_DENSE = 2048
_KRYLOV_VECTORS = 40

LinearMap = Callable[[jax.Array], jax.Array]


def solve_linear(apply: LinearMap, target: jax.Array) -> jax.Array:
    """Solves `apply(x) = target`. Gives NaN, and never a wrong x, if it cannot."""
    return jax.lax.custom_linear_solve(apply, target, _solve, _solve)


def _solve(apply: LinearMap, target: jax.Array) -> jax.Array:
    accuracy = _tree.epsilon(target) ** 0.5
    if target.size <= _MAX_DENSE:
        return jnp.linalg.solve(jax.vmap(apply, out_axes=1)(jnp.eye(target.size, dtype=target.dtype)), target)
    # GMRES has absolute thresholds inside, so give it a right-hand side and an operator of size 1.
    length = _tree.norm(target)
    direction = _tree.divide(target, length)
    gain = _tree.norm(apply(direction))
    unit, _ = jax.scipy.sparse.linalg.gmres(
        lambda x: _tree.divide(apply(x), gain), direction, tol=accuracy**1.5, restart=_KRYLOV_VECTORS, maxiter=500
    )
    answer = unit * _tree.divide(length, gain)
    return jnp.where(_tree.norm(apply(answer) - target) <= accuracy * length, answer, jnp.nan)
