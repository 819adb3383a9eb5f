"""The default solver's first, cheapest stage: optimistic steps of a measured length."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from mso_jax import domains
from mso_jax._core import trees
from mso_jax._core.trees import Tree
from mso_jax.domains import Terms
from mso_jax.minmax.method import method

_PROBE = 1e-3  # the first step's length, over |z|
_STEP = 0.55  # over the last secant's slope
_MOST_GROWTH = 3


class _Last(NamedTuple):
    value: Tree
    step: jax.Array
    stride: jax.Array  # the length of the move
    most_growth: jax.Array


def _init(params: Tree) -> _Last:
    size = trees.norm(params)
    zero = jnp.zeros_like(size)
    return _Last(optax.tree.zeros_like(params), zero, _PROBE / _STEP * jnp.where(size > 0, size, 1), zero)


def _move(value: Tree, last: _Last, params: Tree, terms: Terms, constrained: bool) -> tuple[Tree, _Last]:
    """`z <- P(z - g F - min(g, g_before) dF)`. The first move is a short probe."""
    first, change = last.step == 0, optax.tree.sub(value, last.value)
    reach = _STEP * last.stride / trees.norm(change)
    step = jnp.where(first, reach, jnp.fmin(reach, last.most_growth * last.step))
    target = trees.add_scaled(trees.add_scaled(params, -step, value), -jnp.minimum(step, last.step), change)
    updates = optax.tree.sub(domains.prox(terms, target, step), params)
    most_growth = jnp.where(first, 1 / _PROBE, _MOST_GROWTH).astype(step.dtype)
    return updates, _Last(value, step, trees.norm(updates), most_growth)


OPTIMISTIC = method(_init, _move, None, None)
