"""Proximal steps with their corners rounded off, so that Newton's method need not guess which bounds are active."""

from typing import Any

import jax
import jax.numpy as jnp

from mso_jax import domains
from mso_jax._core.trees import Tree
from mso_jax.domains import Box, Simplex, Terms
from mso_jax.domains.levels import newton_level, row_max, row_sum


def _hypot(x: jax.Array, y: jax.Array) -> jax.Array:
    """For a moderate y. `jnp.hypot` guards against more, and takes several times as long."""
    return jnp.where(jnp.abs(x) < jnp.finfo(x.dtype).max ** 0.49, jnp.sqrt(x * x + y * y), jnp.abs(x))


@jax.custom_jvp
def _rounded_ramp(x: jax.Array, width: jax.Array) -> jax.Array:
    larger = (jnp.abs(x) + _hypot(x, 2 * width)) / 2
    return jnp.where(x > 0, larger, width * (width / larger))


@_rounded_ramp.defjvp
def _ramp_slope(inputs: Any, changes: Any) -> tuple[jax.Array, jax.Array]:
    (x, width), y = inputs, _rounded_ramp(*inputs)
    inverse = 1 / _hypot(x, 2 * width)
    return y, y * inverse * changes[0] + 2 * width * inverse * changes[1]


def _ramp(x: jax.Array, width: jax.Array) -> jax.Array:
    """`max(x, 0)`, smoothed as a logarithmic barrier does: the positive y with `y (y - x) = width^2`."""
    return _rounded_ramp(x, jnp.maximum(width, jnp.finfo(x.dtype).tiny ** 0.5))


def _in_box(box: Box, x: jax.Array, width: jax.Array) -> jax.Array:
    lower, upper = box.bounds_like(x)

    def excess(distance: jax.Array, bound: jax.Array) -> jax.Array:
        return jnp.where(jnp.isfinite(bound), _ramp(jnp.where(jnp.isfinite(bound), distance, 0), width), 0)

    # Outside, it is measured from the nearer bound, which keeps tiny distances to that bound exact.
    below, above = x < lower, x > upper
    rise = excess(jnp.where(below, x - lower, lower - x), lower)
    fall = excess(jnp.where(above, upper - x, x - upper), upper)
    inside = jnp.where(below, lower, jnp.where(above, upper, x)) + rise - fall
    return jnp.where(inside < lower, lower, jnp.where(inside > upper, upper, inside))  # by rounding


def _in_simplex(x: jax.Array, step: jax.Array, width: jax.Array) -> jax.Array:
    level = newton_level(lambda level: row_sum(_ramp(x - step * level, width)) - 1, row_max((x - 1) / step))
    return _ramp(x - step * level, width)


def smoothed_prox(terms: Terms, point: Tree, steps: Tree, widths: Tree) -> Tree:
    """`domains.prox`, which it equals where the widths are 0. Only boxes and simplices have many corners."""

    def of_part(part: Any, *subtrees: Tree) -> Tree:
        if type(part) not in (Box, Simplex):
            return domains.prox(part, *subtrees[:2])
        if isinstance(part, Box):
            return jax.tree.map(lambda x, _, width: _in_box(part, x, width), *subtrees)
        return jax.tree.map(_in_simplex, *subtrees)

    return domains.map_parts(of_part, terms, point, steps, widths)


def room(terms: Terms, point: Tree) -> Tree:
    """The distance between the bounds of each coordinate that is smoothed, and 0 for the others."""

    def of_array(part: Any, x: jax.Array) -> jax.Array:
        if type(part) is not Box:
            return jnp.full_like(x, type(part) is Simplex)
        lower, upper = part.bounds_like(x)
        return jnp.where(jnp.isfinite(lower) | jnp.isfinite(upper), upper - lower, 0)

    return domains.map_parts(lambda part, subtree: jax.tree.map(lambda x: of_array(part, x), subtree), terms, point)
