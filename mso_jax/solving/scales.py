"""A scale for each coordinate, measured from F's Jacobian, in which the user's units no longer matter."""

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from mso_jax._core import trees
from mso_jax._core.trees import Tree
from mso_jax.solving.corrections import Slope, units
from mso_jax.solving.problem import Item, Problem

_BALANCING_PASSES = 3
_NOTABLE = 8  # a ratio of scales; one Jacobian measures them no better than this


def from_terms(jacobian: jax.Array, value: jax.Array, size: jax.Array) -> jax.Array:
    """Scales s for which a step of `s^2 F` is about as long as each coordinate's own size."""
    unit, terms = units(Slope.dense(jacobian), value, size)
    return jnp.sqrt(unit / jnp.where(terms > 0, terms, 1))


def balanced(jacobian: jax.Array, scale: jax.Array) -> jax.Array:
    """Scales s that give `s J s` entries of at most about 1 in every row, by Ruiz's method.

    It uses `sqrt(|J_ij J_ji|)`, which does not care whether a unit came in through z or through F. The
    given scales settle what J leaves open, as between the players of a bilinear game.
    """
    roots = jnp.sqrt(jnp.abs(jacobian))
    for _ in range(_BALANCING_PASSES):
        peaks = scale * jnp.max(roots * roots.T * scale[None], axis=1)
        scale = scale / jnp.sqrt(jnp.where(peaks > trees.epsilon(scale) ** 4, peaks, 1))
    return scale


def for_steps(problem: Problem, item: Item, wanted: jax.Array) -> Tree:
    """Scales for first-order steps, in the form of the point: all 1, unless the units are clearly uneven."""
    start, unravel = ravel_pytree(problem.so_far(item).value)

    def field(z: jax.Array) -> jax.Array:
        return ravel_pytree(problem.operator.field(unravel(z), item.args))[0]

    jacobian, value = jax.jacfwd(lambda z: (field(z),) * 2, has_aux=True)(start)
    scale = balanced(jacobian, from_terms(jacobian, value, jnp.abs(start)))
    scale = scale / scale.max()
    is_uneven = (scale.min() < 1 / _NOTABLE) & (scale.min() > trees.epsilon(start) ** 2)
    return unravel(jnp.where(wanted & is_uneven, scale, 1))
