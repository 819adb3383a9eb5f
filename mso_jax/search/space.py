"""A domain as a set of flat vectors, with the lengths that count as large and small at each point."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mso_jax import domains
from mso_jax._core import trees
from mso_jax._core.trees import Tree
from mso_jax.domains import Box, Domains, Periodic, Simplex

_NEIGHBOURHOOD = 10  # times a coordinate's own size: how much of a far wider box matters there
_LEAST_MAGNITUDE = 1e-4  # of the span: the size that a coordinate at zero is taken to have


def namespace(*arrays: Any) -> Any:
    """`numpy` for arrays on the host, which need no compilation for a new shape, and otherwise `jax.numpy`."""
    return np if all(isinstance(x, np.ndarray | np.generic) for x in arrays) else jnp


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["domain", "center", "extent"], meta_fields=["structure", "shapes"]
)
@dataclasses.dataclass(frozen=True)
class Space:
    """Searches and networks work on flat vectors, and hand user code its own tree.

    Attributes:
        center: The middle of the box around the domain.
        extent: That box's side lengths. Only a search allows infinite ones.
    """

    domain: Domains
    center: Any
    extent: Any
    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, domain: Domains, bounded: bool = True) -> "Space":
        parts, dtype = domains.parts(domain), jnp.result_type(float)
        if not bounded and not all(isinstance(part, domains.Domain) for part in parts):
            raise ValueError(
                f"domain must give each part's shape, as Box(np.full(3, -np.inf), np.inf) does; got {domain}"
            )
        example = domains.template(domain) if bounded else domains.map_parts(lambda part: np.zeros(part.shape), domain)
        (leaves, structure), (lower, upper) = jax.tree.flatten(example), _corners(domain)
        xp = namespace(lower, upper)
        with np.errstate(invalid="ignore"):
            center = xp.where(xp.isfinite(upper - lower), (lower + upper) / 2, xp.clip(0.0, lower, upper))
        extent = xp.where(upper > lower, upper - lower, 1)
        return cls(domain, center.astype(dtype), extent.astype(dtype), structure, tuple(x.shape for x in leaves))

    @property
    def size(self) -> int:
        return self.extent.size

    @property
    def example(self) -> Tree:
        """A point with the structure, shapes and dtype of all others."""
        return self.unflatten(self.center)

    @property
    def dtype(self) -> np.dtype:
        return self.extent.dtype

    @property
    def tolerance(self) -> float:
        """The share of the span within which points are first taken for one solution."""
        return 1e-4 if trees.epsilon(self.extent) > 1e-10 else 1e-6

    @functools.cached_property
    def periodic(self) -> np.ndarray:
        """Which coordinates wrap around."""
        return self._coordinates_of(Periodic)

    @functools.cached_property
    def boxed(self) -> np.ndarray:
        """Which coordinates have bounds of their own, and so may have a scale of their own."""
        return self._coordinates_of(Box) & ~self.periodic

    def _coordinates_of(self, kind: type) -> np.ndarray:
        flags = [isinstance(part, kind) for part in domains.parts(self.domain)]
        return np.repeat(flags, [math.prod(shape) for shape in self.shapes])

    def corners(self) -> tuple[Any, Any]:
        lower, upper = _corners(self.domain)
        return lower.astype(self.dtype), upper.astype(self.dtype)

    def unflatten(self, flat: Any) -> Tree:
        """The user's tree from the last axis of `flat`."""
        ends = np.cumsum([math.prod(shape) for shape in self.shapes]).tolist()
        pieces = (flat[..., start:end] for start, end in zip([0, *ends], ends))
        return self.structure.unflatten(x.reshape(flat.shape[:-1] + shape) for x, shape in zip(pieces, self.shapes))

    def flatten(self, tree: Tree) -> jax.Array:
        """The inverse of `unflatten`."""
        leaves = [jnp.asarray(leaf) for leaf in self.structure.flatten_up_to(tree)]
        rows = [x.reshape(*x.shape[: x.ndim - len(shape)], math.prod(shape)) for x, shape in zip(leaves, self.shapes)]
        return jnp.concatenate(rows, axis=-1)

    def flatten_batch(self, points: Tree, name: str) -> jax.Array:
        """A user's points, checked to have one leading axis, as an (n, size) array."""
        points = trees.as_floats(points, name)
        leaves, structure = jax.tree.flatten(points)
        expected = [(*leaves[0].shape[:1], *shape) for shape in self.shapes]
        if structure != self.structure or not leaves[0].ndim or [x.shape for x in leaves] != expected:
            one = trees.describe(self.unflatten(self.center))
            raise ValueError(f"{name} must be points like {one} along a leading axis, got {trees.describe(points)}")
        return self.flatten(points)

    def project(self, x: jax.Array) -> jax.Array:
        return self.flatten(domains.project(self.domain, self.unflatten(x)))

    def tangent(self, x: jax.Array, field: jax.Array) -> jax.Array:
        return self.flatten(domains.tangent(self.domain, self.unflatten(x), self.unflatten(field)))

    def along_face(self, x: jax.Array, field: jax.Array, vector: jax.Array) -> jax.Array:
        """`vector`, less its parts across the constraints that `field` presses x against."""
        return jax.jvp(lambda f: self.tangent(x, f), (field,), (vector,))[1]

    def along_hull(self, x: jax.Array, vector: jax.Array) -> jax.Array:
        """`vector`, less its parts across the equalities of the domain, which hold at every point."""

        def along(part: Any, point: jax.Array, piece: jax.Array) -> jax.Array:
            if isinstance(part, Simplex):
                return piece - piece.mean(axis=-1, keepdims=True)
            return piece if part.convex else part.tangent(point, piece)

        return self.flatten(domains.map_parts(along, self.domain, self.unflatten(x), self.unflatten(vector)))

    def wrap(self, x: jax.Array) -> jax.Array:
        """The same points, with each periodic coordinate between its bounds."""

        def wrapped(part: Any, piece: jax.Array) -> jax.Array:
            return part.wrap(piece) if isinstance(part, Periodic) else piece

        return self.flatten(domains.map_parts(wrapped, self.domain, self.unflatten(x))) if self.periodic.any() else x

    def offset(self, x: jax.Array, origin: jax.Array) -> jax.Array:
        """`x - origin`, the short way round."""
        gap = x - origin
        periodic, period = self.spread_over(self.periodic, gap), self.spread_over(self.extent, gap)
        return jnp.where(periodic, gap - period * jnp.round(gap / period), gap)

    def from_unit(self, u: jax.Array) -> jax.Array:
        return self.flatten(domains.from_unit(self.domain, self.unflatten(u)))

    def sample(self, key: jax.Array, *batch: int) -> jax.Array:
        """Uniform points, of shape `(*batch, size)`."""
        cube = jax.random.uniform(key, (math.prod(batch), self.size), self.extent.dtype)
        return jax.vmap(self.from_unit)(cube).reshape(*batch, self.size)

    @staticmethod
    def spread_over(vector: Any, x: Any) -> Any:
        """A number for each coordinate, repeated for each of the points x."""
        return namespace(vector, x).broadcast_to(vector, x.shape)

    def _where_boxed(self, own: Any) -> Any:
        """A box's own lengths, within its extent. Other sets are measured alike in every direction."""
        xp, extent = namespace(own, self.extent), self.spread_over(self.extent, own)
        if self.boxed.all():
            return xp.minimum(own, extent)
        return xp.where(self.spread_over(self.boxed, own) | xp.isinf(extent), xp.minimum(own, extent), extent)

    def span(self, x: Any) -> Any:
        """A long way from x: the domain's extent, or less where the box is far wider than x."""
        return self._where_boxed(_NEIGHBOURHOOD * (abs(x) + 1))

    def magnitude(self, x: Any) -> Any:
        """The size of each coordinate, which is its unit where nothing better is known."""
        return self._where_boxed(abs(x) + _LEAST_MAGNITUDE * self.span(x))

    def term_sizes(self, x: Any) -> Any:
        """How large each coordinate is in the sums that it enters, whose rounding remains where it is zero."""
        return abs(x) + 0.01 * self.span(x)

    def resolution(self, x: Any) -> Any:
        """The smallest change that means anything, in each coordinate of x."""
        return trees.epsilon(self.extent) * (abs(x) + 0.01 * self.magnitude(x))


def _corners(domain: Domains) -> tuple[Any, Any]:
    sides = [[side + np.zeros(part.shape) for side in part.bounds()] for part in domains.parts(domain)]
    xp = namespace(*jax.tree.leaves(sides))
    lower, upper = (xp.concatenate([xp.ravel(side) for side in corner]) for corner in zip(*sides))
    return lower, upper


def host_generator(key: jax.Array) -> np.random.Generator:
    """A NumPy generator that `key` determines."""
    try:
        return np.random.default_rng(np.asarray(jax.random.key_data(key)).ravel())
    except TypeError:
        raise TypeError(f"key must be a concrete JAX random key, such as jax.random.key(0), got {key!r}") from None
