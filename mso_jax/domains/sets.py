"""Boxes, simplices, balls and spheres."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri
from optax import projections

from mso_jax._core import trees
from mso_jax.domains.base import Domain

# A point this many rounding errors from a boundary is on it: `w + (P(h) - w)` is not exact.
_ON_BOUNDARY = 4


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
    return _ON_BOUNDARY * trees.epsilon(x)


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
        gaps = trees.epsilon(u) - jnp.log1p(-u * (1 - trees.epsilon(u)))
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
        outward = trees.divide(offset, _length(offset))
        return outward, jnp.sum(field * outward, axis=-1, keepdims=True)

    def _gaussian(self, u: jax.Array) -> jax.Array:
        return ndtri(jnp.clip(u, trees.epsilon(u), 1 - trees.epsilon(u)))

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
        return center + radius * share ** (1 / n) * trees.divide(gaussian, _length(gaussian))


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
