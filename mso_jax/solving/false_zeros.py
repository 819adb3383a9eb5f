"""Three ways in which a tiny Newton correction, or an F of exactly 0, can lie."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mso_jax.solving.precise import Flat

PROBE = 0.01
"""How far to each side of a point F is sampled, as a share of each coordinate."""

_STEEP = 100  # times more change than the probes find, by which a slope is only local
_FADED = 1e-3  # of F outside the flat region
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

    def halve(ends: Any) -> Any:
        middle = (ends[0] + ends[1]) / 2
        is_outside = height(outside + middle * (z - outside)) > 0
        return jnp.where(is_outside, middle, ends[0]), jnp.where(is_outside, ends[1], middle)

    def is_coarse(ends: Any) -> jax.Array:
        return (its_height > 0) & (ends[1] - ends[0] > gap / 16 * ends[1]) & (ends[1] > flat.epsilon**4)

    gap = flat.epsilon**0.6
    edge, _ = jax.lax.while_loop(is_coarse, halve, (zero, zero + 1))
    near, far = jax.vmap(lambda gaps: height(outside + edge * (1 - gaps * gap) * (z - outside)))(
        zero + np.array([1, 2], z.dtype)
    )
    is_tiny = (near < _FADED * its_height) | (near < jnp.finfo(z.dtype).tiny ** 0.5)
    return (its_height > 0) & is_tiny & (far < _LEAST_GROWTH * near)
