"""Three ways in which a tiny Newton correction, or an F of exactly 0, can lie."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from mso_jax._core import trees
from mso_jax.solving.precise import Flat

PROBE = 0.01
"""How far to each side of a point F is sampled, as a share of each coordinate."""

_STEEP = 100  # times more change than the probes find, by which a slope is only local
_FADED = 1e-3  # of F outside the flat region
_FINER, _MOST_HALVINGS = 16, 200  # the edge is found this much more finely than F is sampled beside it
_WIDENING, _MOST_TRIES = 3, 30  # of the search for a point outside, which so reaches 10^12 times the point
_LEAST_GROWTH = 1.05  # at twice the distance from a true zero; it is 2 for a kink, 1.26 for a cube root, 1 for a tail


def is_only_steep(value: jax.Array, ahead: jax.Array, behind: jax.Array, predicted: jax.Array) -> jax.Array:
    """Whether some row of F is small only against a slope that does not last, as at a pole or on a fine ripple.

    `ahead` and `behind` are F at the probes, and `predicted` is the change that the slope gives for the first.
    """
    change = jnp.maximum(jnp.abs(ahead - value), jnp.abs(behind - value))
    nearest = jnp.minimum(jnp.abs(ahead), jnp.abs(behind))
    crosses = (jnp.sign(ahead) != jnp.sign(behind)) & (nearest >= 2 * jnp.abs(value))
    dips = jnp.maximum(jnp.abs(ahead), jnp.abs(behind)) >= _STEEP**2 * jnp.abs(value)
    return jnp.any((jnp.abs(predicted) > _STEEP * change) & ~crosses & ~dips)


def only_touches(value: jax.Array, ahead: jax.Array, behind: jax.Array) -> jax.Array:
    """Whether a row nears zero without crossing it. Far enough out, any gap that it leaves would look small."""
    same_side = (jnp.sign(ahead) == jnp.sign(value)) & (jnp.sign(behind) == jnp.sign(value)) & (value != 0)
    touches = same_side & (jnp.minimum(jnp.abs(ahead), jnp.abs(behind)) > _STEEP * jnp.abs(value))
    return touches.any()


def fades(flat: Flat, start: jax.Array, z: jax.Array, offset: jax.Array, level: jax.Array) -> jax.Array:
    """Whether the `level` rows, which are 0 and flat at z or nearly so, are a tail that rounding has cut off.

    It finds a point outside the flat region, and bisects for the edge on the way from there. A true zero set
    ends in a jump, or in a power of the distance.
    """

    def height(point: jax.Array) -> jax.Array:
        return jnp.nanmax(jnp.where(level, jnp.abs(flat.field(flat.project(point))), 0), initial=0)

    def look_farther(carry: Any) -> Any:
        """The start first, then points ever farther to either side."""
        tries, reach, _, _ = carry
        point = jnp.where(tries == 0, start, z + reach * offset)
        return tries + 1, -_WIDENING * reach, point, height(point)

    zero = jnp.zeros((), z.dtype)
    _, _, outside, its_height = jax.lax.while_loop(
        lambda carry: level.any() & (carry[3] == 0) & (carry[0] < _MOST_TRIES), look_farther, (0, zero + 1, z, zero)
    )

    def share(first: jax.Array, second: jax.Array) -> jax.Array:
        """Of the way from z to the point outside."""
        return trees.largest(trees.divide(first - second, outside - z))

    def gap(outer: jax.Array) -> jax.Array:
        """A distance that is tiny against the edge's distance from either end."""
        return flat.epsilon**0.6 * jnp.minimum(share(outer, z), share(outer, outside))

    def halve(carry: Any) -> Any:
        halvings, outer, inner = carry
        middle = (outer + inner) / 2
        return halvings + 1, *optax.tree.where(height(middle) > 0, (middle, inner), (outer, middle))

    def is_coarse(carry: Any) -> jax.Array:
        return (its_height > 0) & (_FINER * share(*carry[1:]) > gap(carry[1])) & (carry[0] < _MOST_HALVINGS)

    _, outer, inner = jax.lax.while_loop(is_coarse, halve, (0, outside, z))
    stride = jnp.maximum(gap(outer), _FINER * share(outer, inner)) * (outside - z)
    near, far = jax.vmap(height)(jnp.stack([outer + stride, outer + 2 * stride]))
    is_tiny = (near < _FADED * its_height) | (near < jnp.finfo(z.dtype).tiny ** 0.5)
    return (its_height > 0) & is_tiny & (far < _LEAST_GROWTH * near)
