"""Three ways in which a tiny Newton correction, or an F of exactly 0, can lie."""

import jax
import jax.numpy as jnp

from mso_jax.solving.precise import Flat

PROBE = 0.01
"""How far to each side of a point F is sampled, as a share of each coordinate."""

_STEEP = 100  # times more change than the probes find, by which a slope is only local
_FADED = 1e-3  # of F at the start
_LEAST_GROWTH = 1.05  # at twice the distance from a true zero; it is 2 for a kink, 1.26 for a cube root, 1 for a tail
_RUNAWAY = 1e6  # times the terms that F had at the start


def is_only_steep(value: jax.Array, ahead: jax.Array, behind: jax.Array, predicted: jax.Array) -> jax.Array:
    """Whether some row of F is small only against a slope that does not last, as at a pole or on a fine ripple.

    `ahead` and `behind` are F at the probes, and `predicted` is the change that the slope gives for the first.
    """
    change = jnp.maximum(jnp.abs(ahead - value), jnp.abs(behind - value))
    nearest = jnp.minimum(jnp.abs(ahead), jnp.abs(behind))
    crosses = (jnp.sign(ahead) != jnp.sign(behind)) & (nearest >= 2 * jnp.abs(value))
    dips = jnp.maximum(jnp.abs(ahead), jnp.abs(behind)) >= _STEEP**2 * jnp.abs(value)
    return jnp.any((jnp.abs(predicted) > _STEEP * change) & ~crosses & ~dips)


def is_lost_in_runaway(value: jax.Array, ahead: jax.Array, behind: jax.Array, start_shares: jax.Array) -> jax.Array:
    """Whether a row only nears zero without crossing it, at a point so far out that any gap would look small.

    `start_shares` is each row's terms at the start, over its terms now.
    """
    same_side = (jnp.sign(ahead) == jnp.sign(value)) & (jnp.sign(behind) == jnp.sign(value)) & (value != 0)
    touches = same_side & (jnp.minimum(jnp.abs(ahead), jnp.abs(behind)) > _STEEP * jnp.abs(value))
    return touches.any() & jnp.any((start_shares > 0) & (start_shares < 1 / _RUNAWAY))


def fades(flat: Flat, start: jax.Array, at_start: jax.Array, z: jax.Array, level: jax.Array) -> jax.Array:
    """Whether the `level` rows, which are 0 and flat at z or nearly so, are a tail that rounding has cut off.

    It bisects for the edge of the flat region on the way from the start. A true zero set ends in a jump,
    or in a power of the distance.
    """

    def height(share: jax.Array) -> jax.Array:
        value = flat.field(flat.project(start + share * (z - start)))
        return jnp.max(jnp.where(level, jnp.abs(value / at_start), 0))

    def halve(bracket: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        middle = (bracket[0] + bracket[1]) / 2
        outside = height(middle) > 0
        return jnp.where(outside, middle, bracket[0]), jnp.where(outside, bracket[1], middle)

    gap, zero = flat.epsilon**0.6, jnp.zeros((), z.dtype)
    edge, _ = jax.lax.while_loop(lambda ends: level.any() & (ends[1] - ends[0] > gap / 16), halve, (zero, zero + 1))
    near, far = jax.vmap(height)(jnp.stack([edge * (1 - gap), edge * (1 - 2 * gap)]))
    return level.any() & (near < _FADED) & (far < _LEAST_GROWTH * near)
