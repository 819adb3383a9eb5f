"""Feasible sets. A tuple, list or dict of domains is their product, and None leaves its part free."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri
from optax import projections

from mso_jax import _tree
from mso_jax._tree import Tree

Domains: TypeAlias = Any
"""A `Domain`, None, or a pytree of them that is a prefix of the point."""

# A point this many rounding errors from a boundary is on it: `w + (P(h) - w)` is not exact.
_ON_BOUNDARY = 4


class Domain(abc.ABC):
    """A set of arrays. Its numeric fields are pytree leaves, so changing them does not recompile."""

    shape: tuple[int, ...]
    convex: ClassVar[bool] = True
    _fields: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    def _flatten(self) -> tuple[list[Any], tuple[int, ...]]:
        return [getattr(self, name) for name in self._fields], self.shape

    @classmethod
    def _unflatten(cls, shape: tuple[int, ...], leaves: Any) -> Self:
        domain = object.__new__(cls)
        vars(domain).update(zip(cls._fields, leaves), shape=shape)
        return domain

    def __repr__(self) -> str:
        fields = "".join(f", {name}={getattr(self, name)}" for name in self._fields)
        return f"{type(self).__name__}(shape={self.shape}{fields})"

    def _like(self, x: jax.Array) -> list[jax.Array]:
        return [jnp.asarray(getattr(self, name), jnp.result_type(x)) for name in self._fields]

    def accepts(self, shape: tuple[int, ...]) -> bool:
        """Whether arrays of this shape can lie in the set."""
        return shape == self.shape

    def sample(self, key: jax.Array, n: int | None = None) -> jax.Array:
        """One uniform point, or `n` of them along a leading axis."""
        return sample(self, key, n)

    @abc.abstractmethod
    def project(self, x: jax.Array) -> jax.Array:
        """The nearest point of the set."""

    @abc.abstractmethod
    def tangent(self, x: jax.Array, field: jax.Array) -> jax.Array:
        """The shortest `field + n` over the normals `n` at `x`; zero exactly at solutions."""

    @abc.abstractmethod
    def from_unit(self, u: jax.Array) -> jax.Array:
        """Maps a uniform point of the unit cube to a uniform point of the set."""

    @abc.abstractmethod
    def bounds(self) -> tuple[Any, Any]:
        """The corners of the smallest box around the set."""

    @abc.abstractmethod
    def diameter(self) -> Any:
        """The largest distance between two points of the set."""


def _field(value: Any, name: str) -> Any:
    """Concrete values stay in NumPy at full precision, and are cast to each point's dtype on use."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        return jnp.asarray(value, float)
    array = np.asarray(value, np.float64)
    if np.isnan(array).any():
        raise ValueError(f"{name} must not be NaN")
    return array


def _shape(shape: int | Sequence[int], name: str) -> tuple[int, ...]:
    sizes = np.atleast_1d(shape)
    if not np.issubdtype(sizes.dtype, np.integer) or (sizes < 1).any():
        raise ValueError(f"{name} must be a positive integer or a tuple of them, got {shape!r}")
    return tuple(sizes.tolist())


def _slack(x: jax.Array) -> float:
    return _ON_BOUNDARY * _tree.epsilon(x)


def _by_row(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    return jnp.vectorize(function, signature="(n)->(n)")(x)


def _length(x: jax.Array) -> jax.Array:
    return jnp.linalg.norm(x, axis=-1, keepdims=True)


class Box(Domain):
    """`lower <= x <= upper`. The bounds broadcast against each other and against x, and may be infinite."""

    _fields = ("lower", "upper")

    def __init__(self, lower: Any, upper: Any) -> None:
        self.lower, self.upper = _field(lower, "lower"), _field(upper, "upper")
        try:
            self.shape = np.broadcast_shapes(self.lower.shape, self.upper.shape)
        except ValueError:
            shapes = f"{self.lower.shape} and {self.upper.shape}"
            raise ValueError(f"lower and upper must have matching shapes, got {shapes}") from None
        crossed = self.lower > self.upper
        if isinstance(crossed, np.ndarray | np.bool_) and crossed.any():
            raise ValueError(f"lower must not exceed upper, got lower={lower} and upper={upper}")

    def accepts(self, shape: tuple[int, ...]) -> bool:
        pairs = zip(self.shape[::-1], shape[::-1])
        return len(self.shape) <= len(shape) and all(mine in (1, theirs) for mine, theirs in pairs)

    def _like(self, x: jax.Array) -> list[jax.Array]:
        return [jnp.broadcast_to(bound, jnp.shape(x)) for bound in super()._like(x)]

    def project(self, x: jax.Array) -> jax.Array:
        return projections.projection_box(x, *self._like(x))

    def tangent(self, x: jax.Array, field: jax.Array) -> jax.Array:
        lower, upper = self._like(x)
        slack = _slack(x) * jnp.abs(x)
        field = jnp.where(x - lower <= slack, jnp.minimum(field, 0), field)
        return jnp.where(upper - x <= slack, jnp.maximum(field, 0), field)

    def from_unit(self, u: jax.Array) -> jax.Array:
        lower, upper = self._like(u)
        return self.project(lower + u * (upper - lower))

    def bounds(self) -> tuple[Any, Any]:
        return self.lower + np.zeros(self.shape), self.upper + np.zeros(self.shape)

    def diameter(self) -> Any:
        return ((self.upper - self.lower) ** 2).sum() ** 0.5


class Simplex(Domain):
    """Probability vectors of length `n`. With a shape for `n`, each row (last axis) is one."""

    def __init__(self, n: int | Sequence[int]) -> None:
        self.shape = _shape(n, "n")

    def project(self, x: jax.Array) -> jax.Array:
        # A common shift changes nothing, and removing it keeps the sum at 1 for large inputs.
        return _by_row(lambda row: projections.projection_simplex(row - row.max()), x).astype(x.dtype)

    def tangent(self, x: jax.Array, field: jax.Array) -> jax.Array:
        support = x > _slack(x)

        def mean_of_movable(level: jax.Array) -> jax.Array:
            return jnp.mean(field, axis=-1, keepdims=True, where=support | (field < level))

        # The multiplier of sum(x) = 1 is a fixed point of that mean, reached from above in a few passes.
        first = jnp.mean(field, axis=-1, keepdims=True, where=support)
        _, level = jax.lax.while_loop(
            lambda levels: jnp.any(levels[1] < levels[0]),
            lambda levels: (levels[1], jnp.minimum(levels[1], mean_of_movable(levels[1]))),
            (first, mean_of_movable(first)),
        )
        return jnp.where(support, field - level, jnp.minimum(field - level, 0))

    def from_unit(self, u: jax.Array) -> jax.Array:
        gaps = _tree.epsilon(u) - jnp.log1p(-u * (1 - _tree.epsilon(u)))
        return gaps / gaps.sum(axis=-1, keepdims=True)

    def bounds(self) -> tuple[Any, Any]:
        return np.zeros(self.shape), np.ones(self.shape)

    def diameter(self) -> Any:
        return math.sqrt(2 * math.prod(self.shape[:-1]))


class _Round(Domain):
    _fields = ("radius", "center")

    def __init__(self, n: int | Sequence[int], radius: Any = 1.0, center: Any = 0.0) -> None:
        self.shape = _shape(n, "n")
        self.radius, self.center = _field(radius, "radius"), _field(center, "center")
        if self.radius.ndim or (isinstance(self.radius, np.ndarray) and not 0 < self.radius < np.inf):
            raise ValueError(f"radius must be a positive finite number, got {radius}")
        if self.center.shape not in ((), self.shape[-1:], self.shape):
            raise ValueError(f"center must be a number or have shape {self.shape}, got {self.center.shape}")

    def _like(self, x: jax.Array) -> list[jax.Array]:
        radius, center = super()._like(x)
        return [radius, jnp.broadcast_to(center, x.shape)]

    def _radial(self, x: jax.Array, field: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The outward direction at x, and the field's component along it."""
        offset = x - self._like(x)[1]
        outward = _tree.divide(offset, _length(offset))
        return outward, jnp.sum(field * outward, axis=-1, keepdims=True)

    def _gaussian(self, u: jax.Array) -> jax.Array:
        return ndtri(jnp.clip(u, _tree.epsilon(u), 1 - _tree.epsilon(u)))

    def bounds(self) -> tuple[Any, Any]:
        center = self.center + np.zeros(self.shape)
        return center - self.radius, center + self.radius

    def diameter(self) -> Any:
        return 2 * self.radius * math.sqrt(math.prod(self.shape[:-1]))


class Ball(_Round):
    """`|x - center| <= radius` for vectors of length `n`. With a shape for `n`, each row is one."""

    def project(self, x: jax.Array) -> jax.Array:
        radius, center = self._like(x)
        shrunk = _by_row(lambda row: projections.projection_l2_ball(row, radius), x - center)
        return jnp.where(_length(x - center) <= radius, x, center + shrunk)

    def tangent(self, x: jax.Array, field: jax.Array) -> jax.Array:
        radius, center = self._like(x)
        outward, along = self._radial(x, field)
        on_boundary = _length(x - center) >= radius - _slack(x) * (radius + _length(center))
        return field - jnp.where(on_boundary, jnp.minimum(along, 0), 0) * outward

    def from_unit(self, u: jax.Array) -> jax.Array:
        radius, center = self._like(u)
        gaussian, n = self._gaussian(u), self.shape[-1]
        # A Gaussian's length is independent of its direction, so its quantile can set the radius.
        share = jax.scipy.special.gammainc(n / 2, _length(gaussian) ** 2 / 2)
        return center + radius * share ** (1 / n) * _tree.divide(gaussian, _length(gaussian))


class Sphere(_Round):
    """`|x - center| = radius` for vectors of length `n`. With a shape for `n`, each row is one."""

    convex = False

    def project(self, x: jax.Array) -> jax.Array:
        radius, center = self._like(x)
        offset = jnp.where(_length(x - center) == 0, 1, x - center)  # any point is nearest to the centre
        return center + _by_row(lambda row: projections.projection_l2_sphere(row, radius), offset)

    def tangent(self, x: jax.Array, field: jax.Array) -> jax.Array:
        outward, along = self._radial(x, field)
        return field - along * outward

    def from_unit(self, u: jax.Array) -> jax.Array:
        return self.project(self._like(u)[1] + self._like(u)[0] * self._gaussian(u))


def _is_part(node: object) -> bool:
    return node is None or isinstance(node, Domain)


def parts(domain: Domains) -> list[Domain | None]:
    """The factors of a product."""
    found = jax.tree.leaves(domain, is_leaf=_is_part)
    for part in found:
        if not _is_part(part):
            raise TypeError(f"domain must be a Box, Ball, Simplex, Sphere, or a tuple or dict of them; found {part!r}")
    return found


def map_parts(function: Callable[..., Any], domain: Domains, *trees: Tree) -> Tree:
    """Maps over the factors of a product and the matching subtrees."""
    return jax.tree.map(function, domain, *trees, is_leaf=_is_part)


def _map_arrays(method: str, domain: Domains, *trees: Tree) -> Tree:
    def apply(part: Domain | None, *subtrees: Tree) -> Tree:
        return subtrees[-1] if part is None else jax.tree.map(getattr(part, method), *subtrees)

    return map_parts(apply, domain, *trees)


def project(domain: Domains, point: Tree) -> Tree:
    """The nearest feasible point."""
    return _map_arrays("project", domain, point)


def tangent(domain: Domains, point: Tree, field: Tree) -> Tree:
    """The part of `field` that the constraints do not absorb at `point`."""
    return _map_arrays("tangent", domain, point, field)


def check(domain: Domains, point: Tree) -> None:
    """Raises unless points shaped like `point` can lie in `domain`."""

    def fits(part: Domain | None, subtree: Tree) -> bool:
        return part is None or all(part.accepts(np.shape(leaf)) for leaf in jax.tree.leaves(subtree))

    parts(domain)
    try:
        matches = jax.tree.all(map_parts(fits, domain, point))
    except ValueError:
        matches = False
    if not matches:
        raise ValueError(f"domain {domain} does not match a point of the form {_tree.describe(point)}")


def template(domain: Domains) -> Tree:
    """A zero point shaped like those of a domain that is bounded, as sampling needs."""
    for part in parts(domain):
        extent = np.inf if part is None else part.diameter()
        if not isinstance(extent, jax.core.Tracer) and not np.isfinite(extent):
            raise ValueError(f"domain must be bounded to draw points from it, got {part}")
    return map_parts(lambda part: np.zeros(part.shape, jnp.result_type(float)), domain)


def from_unit(domain: Domains, u: Tree) -> Tree:
    """Maps a tree of uniform numbers, shaped like a point, to a uniform point."""
    return _map_arrays("from_unit", domain, u)


def sample(domain: Domains, key: jax.Array, n: int | None = None) -> Tree:
    """One uniform point of a domain or product, or `n` of them along a leading axis."""
    leaves, structure = jax.tree.flatten(template(domain))

    def draw(key: jax.Array) -> Tree:
        cube = [jax.random.uniform(k, x.shape) for k, x in zip(jax.random.split(key, len(leaves)), leaves)]
        return from_unit(domain, jax.tree.unflatten(structure, cube))

    return draw(key) if n is None else jax.vmap(draw)(jax.random.split(key, n))


def diameter(domain: Domains) -> Any:
    """The largest distance between two points of a domain or product."""
    return sum(np.inf if part is None else part.diameter() ** 2 for part in parts(domain)) ** 0.5
