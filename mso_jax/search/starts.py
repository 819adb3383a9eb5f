"""Where runs begin: spread over the domain, over many magnitudes where it is wide, and bred from known solutions."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mso_jax.search.space import Space

EXTRA_DRAWS = 1
"""Uniform numbers that a start takes, beyond one for each coordinate."""

_WIDE = 1000  # the ratio of magnitudes from which uniform starts miss the small ones
_LEAST_DECADES = 3
_DECADES_BELOW_ONE = 6
_UNBOUNDED_DECADES = 4, 20  # around 1
_MOST_ANISOTROPY = 1e3  # between the units of a start's coordinates, each as a share of its span


def lattice(shift: jax.Array, numbers: jax.Array, dtype: Any) -> jax.Array:
    """Richtmyer's points in the unit cube: evenly spread like Sobol's, but each is a formula of its number."""
    candidates = itertools.count(2)
    primes = itertools.islice((n for n in candidates if all(n % k for k in range(2, math.isqrt(n) + 1))), len(shift))
    steps = (np.sqrt(list(primes)) % 1 * 2**32).astype(np.uint32)
    turns = shift[None] + numbers.astype(jnp.uint32)[:, None] * steps[None]  # modulo 2**32
    return ((turns >> 9).astype(dtype) + 0.5) / 2**23


def from_cube(space: Space, mixes_scales: bool, u: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A start and its units, from uniform numbers.

    In a wide box, half the starts are log-uniform in their distance from the point nearest to zero, over a number of
    decades that differs from start to start. With an infinite bound, all are.
    """
    (lower, upper), u, draw = space.corners(), u[:-1], u[-1]
    anchor = jnp.clip(0, lower, upper)
    below, above = anchor - lower, upper - anchor
    room, smallest = jnp.maximum(below, above), jnp.where(anchor == 0, 1, jnp.minimum(jnp.abs(anchor), 1))
    wide = (room >= _WIDE * smallest) | mixes_scales
    scaled = jnp.isinf(room) | (space.boxed & wide & (jnp.abs(anchor) < 0.1 * room) & (draw < 0.5))

    depth, down_share = (2 * draw % 1) ** 2, jnp.where(below > 0, jnp.where(above > 0, 0.5, 1), 0)
    goes_down = u < down_share
    height = jnp.where(goes_down, u / down_share, (u - down_share) / (1 - down_share))
    side = jnp.where(goes_down, below, above)
    most = jnp.maximum(jnp.log10(side / smallest), 0) + _DECADES_BELOW_ONE
    bounded = side * 10 ** ((height - 1) * (_LEAST_DECADES + depth * (most - _LEAST_DECADES)))
    decades = _UNBOUNDED_DECADES[0] + depth * (_UNBOUNDED_DECADES[1] - _UNBOUNDED_DECADES[0])
    unbounded = jnp.maximum(jnp.abs(anchor), 1) * 10 ** ((height - 0.45) * decades)
    distance = jnp.where(jnp.isinf(side), unbounded, bounded)

    point = space.project(jnp.where(scaled, anchor + jnp.where(goes_down, -distance, distance), space.from_unit(u)))
    return point, jnp.where(scaled.any(), own_units(space, point), space.span(point))


def own_units(space: Space, point: Any) -> Any:
    """Units in proportion to a point's coordinates, but not so uneven that a descent would stall."""
    span = space.span(point)
    shares = (10 * space.magnitude(point) / span).clip(max=1)
    return span * shares.clip(min=shares.max(axis=-1, keepdims=True) / _MOST_ANISOTROPY)


def shifted(known: jax.Array, count: jax.Array, u: jax.Array) -> jax.Array:
    """One of the first `count` known solutions, moved by the offset between two others; `u` is three uniform numbers.

    Of all `offspring` this kind most often finds what a short list lacks, as symmetry repeats such offsets.
    """
    origin = (u[0] * count).astype(jnp.int32)
    first, second = (origin + 1 + (u[1:] * (count - 1)).astype(jnp.int32)) % jnp.maximum(count, 1)
    return known[first] + known[second] - known[origin]


def offspring(ranked: np.ndarray, space: Space, random: np.random.Generator, count: int) -> np.ndarray:
    """Starts bred from known solutions, the best ones most often. Those far outside the domain are left out.

    Solutions often share coordinates, repeat at regular offsets or lie close together, so these starts
    reach basins that are too small for uniform ones.
    """
    if not len(ranked):
        return ranked
    ranks = ((len(ranked) + 1) ** random.random((3, count))).astype(int) - 1
    ranks = np.where(random.random(count) < 0.7, ranks, random.integers(len(ranked), size=ranks.shape))
    first, second, third = ranked[ranks]
    crossed = np.where(random.random(first.shape) < 0.5, first, second)
    jittered = first + space.span(first) * 10 ** random.uniform(-3, -0.7, (count, 1)) * random.normal(size=first.shape)
    kind = random.choice(3, (count, 1), p=[0.6, 0.2, 0.2])
    children = np.choose(kind, [crossed, first + second - third, jittered]).astype(space.dtype)
    (lower, upper), margin = space.corners(), 0.05 * space.span(children)
    return children[np.all(space.periodic | ((children >= lower - margin) & (children <= upper + margin)), axis=1)]
