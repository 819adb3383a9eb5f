"""The equations behind the proximal steps. Each finds one multiplier, its level, for each row (the last axis).

None sorts, which is slow on a CPU. All are differentiable in both modes.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from mso_jax._core import trees

_MAX_PAIRWISE = 4  # up to this length, comparing all pairs in a row is faster than a loop


def row_sum(x: jax.Array) -> jax.Array:
    return jnp.sum(x, axis=-1, keepdims=True)


def row_max(x: jax.Array) -> jax.Array:
    return jnp.max(x, axis=-1, keepdims=True)


def polar(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each row's length and direction, with no overflow or underflow. A zero row has direction 0."""
    peak = jax.lax.stop_gradient(row_max(jnp.abs(x)))
    scaled = trees.divide(x, peak)
    length = jnp.sqrt(jnp.where(peak == 0, 1, row_sum(scaled * scaled)))
    return peak * length, scaled / length


def _climb(improve: Callable[[jax.Array], jax.Array], level: jax.Array) -> jax.Array:
    """Repeats a step that approaches the level from below, until no row rises."""

    def again(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        better = improve(carry[0])
        return jnp.fmax(carry[0], better), jnp.any(better > carry[0])

    return jax.lax.while_loop(lambda carry: carry[1], again, (level, jnp.array(True)))[0]


def newton_level(excess: Callable[[jax.Array], jax.Array], start: jax.Array) -> jax.Array:
    """The zero of a convex, falling function of each row's level, from a start at which it is not negative."""

    def solve(excess: Callable[[jax.Array], jax.Array], start: jax.Array) -> jax.Array:
        return _climb(lambda level: level - trees.divide(*jax.jvp(excess, (level,), (jnp.ones_like(level),))), start)

    def solve_linear(slope: Callable[[jax.Array], jax.Array], value: jax.Array) -> jax.Array:
        return trees.divide(value, slope(jnp.ones_like(value)))

    return jax.lax.custom_root(excess, jax.lax.stop_gradient(start), solve, solve_linear)


def unit_length_level(top: jax.Array, bottom: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Which rows have `|top / bottom| > 1`, and for those the level at which `|top / (bottom + level)| = 1`."""
    outside = row_sum(jnp.where(top == 0, 0, top / bottom) ** 2) > 1
    top, bottom = jnp.where(outside, top, 2), jnp.where(outside, bottom, 1)  # keeps NaN out of derivatives
    start = jnp.maximum(row_max(jnp.abs(top) - bottom), 0)
    return outside, newton_level(lambda level: 1 - row_sum(trees.divide(top, bottom + level) ** 2) ** -0.5, start)


def above_level(values: jax.Array, weights: jax.Array, total: float, signed: jax.Array | bool) -> jax.Array:
    """`values - weights * level`, cut off at 0 except where `signed`, at the level that gives rows this total.

    The level that any subset of a row implies is too low or right, provided that it holds the signed entries.
    """
    signed = jnp.broadcast_to(signed, values.shape)

    def implied(subset: jax.Array, values: jax.Array, weights: jax.Array) -> jax.Array:
        return (row_sum(jnp.where(subset, values, 0)) - total) / row_sum(jnp.where(subset, weights, 0))

    fixed = jax.lax.stop_gradient((values, weights))
    heights = jnp.where(signed, jnp.inf, fixed[0] / fixed[1])
    if values.shape[-1] <= _MAX_PAIRWISE:
        subsets = heights[..., None, :] >= heights[..., None]
        level = jnp.max(implied(subsets, *(x[..., None, :] for x in fixed)), axis=-2)
    else:  # Michelot's algorithm
        level = _climb(lambda level: implied(heights > level, *fixed), jnp.full_like(values[..., :1], -jnp.inf))
    kept = heights > level
    excess = values - weights * implied(kept, values, weights)
    return jnp.where(kept & (signed | ~(excess < 0)) | jnp.isnan(excess), excess, 0)


def relative(step: jax.Array) -> jax.Array:
    """Each step over its row's longest. A projection depends on nothing else, even where all steps are 0."""
    step = jnp.maximum(step, jnp.finfo(step.dtype).tiny)
    return step / row_max(step)


def centred(x: jax.Array, step: jax.Array) -> tuple[jax.Array, jax.Array]:
    """x shifted so that large inputs keep their differences, and the relative steps.

    A shift along those does not change a proximal step on a simplex.
    """
    if not jnp.ndim(step):
        return x - jax.lax.stop_gradient(row_max(x)), jnp.ones_like(x)
    weights = relative(step)
    return x - weights * jax.lax.stop_gradient(row_max((x - 1) / weights) + 1), weights
