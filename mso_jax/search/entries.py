"""Points that runs have reached, with what is known of each, and the coordinates in which they are compared."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mso_jax._core import trees
from mso_jax._core.functions import BoundFunction
from mso_jax._core.trees import Tree
from mso_jax.search.regularity import patterns
from mso_jax.search.space import Space, namespace

Embedding = Callable[[Tree], jax.Array]

SPACING = 0.02
"""Between the points that stand for a continuum, as a share of the span."""

_QUIET = 1e-3  # of a continuum's height above the lowest minimum: more noise in f than this could hide a slope


class Kind:
    """What a point is. These are plain numbers, because they fill arrays."""

    NOTHING = 0  # no solution, or an empty row
    DOUBTFUL = 1  # not examined to the end yet
    UNRESOLVED = 2  # still falling when its budget ran out
    ISOLATED = 3
    CONTINUUM = 4
    # No test can tell these two from a slope, so they count only where nothing is lower.
    PLATEAU = 5  # f does not change along some axis
    ROUGH = 6  # nothing nearby is lower, but runs do not come back to it, as on the edge of a region of NaN


def is_spread(kinds: Any) -> Any:
    return (kinds == Kind.CONTINUUM) | (kinds == Kind.PLATEAU)


class Entries(NamedTuple):
    points: Any
    coordinates: Any
    reach: Any  # in each of those, within which another point is the same solution
    values: Any
    noise: Any  # in the value
    hits: Any
    kinds: Any

    def take(self, which: Any) -> "Entries":
        return Entries(*(column[which] for column in self))

    def plus(self, other: "Entries") -> "Entries":
        return Entries(*map(namespace(self.values, other.values).concatenate, zip(self, other)))

    def listable(self) -> Any:
        """Which entries belong in the result."""
        xp, solutions = namespace(self.values), self.kinds >= Kind.ISOLATED
        lowest = xp.min(xp.where(solutions, self.values + self.noise, np.inf), initial=np.inf)
        is_level = (self.kinds == Kind.CONTINUUM) & (self.noise < _QUIET * (self.values - lowest))
        return solutions & ((self.kinds == Kind.ISOLATED) | is_level | (self.values - self.noise <= lowest))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Chart:
    """Coordinates in which equal solutions coincide: the point itself, with angles on circles, or its embedding."""

    space: Space
    embed: BoundFunction | None

    @classmethod
    def of(cls, space: Space, embed: Embedding | None) -> "Chart":
        return cls(space, None if embed is None else BoundFunction.of(embed, (), "embed", space.example))

    def place(self, points: Any, radius: Any) -> tuple[Any, Any]:
        """The coordinates of rows of points, and how far they can move when the points move by `radius`."""
        if self.embed is not None:
            return jnp.vectorize(self._embedded, signature="(n),(n)->(m),(m)")(points, radius)
        if not self.space.periodic.any():
            return points, radius
        xp, periodic = namespace(points), self.space.spread_over(self.space.periodic, points)
        circle = xp.where(periodic, self.space.spread_over(self.space.extent, points) / (2 * np.pi), 1)
        angles, chosen = points / circle, np.flatnonzero(self.space.periodic)
        coordinates = xp.where(periodic, circle * xp.cos(angles), points), (circle * xp.sin(angles))[..., chosen]
        return xp.concatenate(coordinates, axis=-1), xp.concatenate([radius, radius[..., chosen]], axis=-1)

    def _embedded(self, x: jax.Array, radius: jax.Array) -> tuple[jax.Array, jax.Array]:
        moves = np.vstack([np.zeros(len(x)), np.ones(len(x)), patterns(3, len(x), float)]).astype(x.dtype)
        points = jax.vmap(self.space.project)(x[None] + moves * radius[None])
        images = jax.vmap(lambda y: jnp.ravel(self.embed(self.space.unflatten(y))).astype(x.dtype))(points)  # type: ignore[misc]
        reach = jnp.nanmax(jnp.abs(images - images[:1])) + 16 * trees.epsilon(x) * trees.largest(images[0])
        return images[0], jnp.full_like(images[0], reach)


def rounding_of(values: Any) -> Any:
    return 8 * trees.epsilon(values) * abs(values)
