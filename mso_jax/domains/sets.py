"""Boxes, simplices, balls and spheres."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri

from mso_jax._core import trees
from mso_jax.domains.base import Domain, as_numbers, broadcasts
from mso_jax.domains.levels import above_level, centred, polar, relative, row_sum, unit_length_level

# A point this many rounding errors from a boundary is on it: `w + (P(h) - w)` is not exact.
_ON_BOUNDARY = 4


def _shape(shape: int | Sequence[int], name: str) -> tuple[int, ...]:
    sizes = np.atleast_1d(shape)
    if not np.issubdtype(sizes.dtype, np.integer) or (sizes < 1).any():
        raise ValueError(f"{name} must be a positive integer or a tuple of them, got {shape!r}")
    return tuple(sizes.tolist())


def _slack(x: jax.Array) -> float:
    return _ON_BOUNDARY * trees.epsilon(x)


def _length(x: jax.Array) -> jax.Array:
    return jnp.linalg.norm(x, axis=-1, keepdims=True)


class Box(Domain):
    """`lower <= x <= upper`. The bounds broadcast against each other and against x, and may be infinite."""

    separable = True

    def __init__(self, lower: Any, upper: Any) -> None:
        self.lower, self.upper = as_numbers(lower, "lower"), as_numbers(upper, "upper")
        try:
            self.shape = np.broadcast_shapes(self.lower.shape, self.upper.shape)
        except ValueError:
            shapes = f"{self.lower.shape} and {self.upper.shape}"
            raise ValueError(f"lower and upper must have matching shapes, got {shapes}") from None
        crossed = self.lower > self.upper
        if isinstance(crossed, np.ndarray | np.bool_) and crossed.any():
            raise ValueError(f"lower must not exceed upper, got lower={lower} and upper={upper}")

    def accepts(self, shape: tuple[int, ...]) -> bool:
        return broadcasts(self.shape, shape)

    def project(self, x: jax.Array) -> jax.Array:
        return jnp.clip(x, *self._like(x))

    def tangent(self, x: jax.Array, field: jax.Array) -> jax.Array:
        lower, upper = self._like(x)
        slack = _slack(x) * jnp.abs(x)
        field = jnp.where(x - lower <= slack, jnp.minimum(field, 0), field)
        return jnp.where(upper - x <= slack, jnp.maximum(field, 0), field)

    def bounds(self) -> tuple[Any, Any]:
        return self.lower + np.zeros(self.shape), self.upper + np.zeros(self.shape)


class Simplex(Domain):
    """Probability vectors of length `n`. With a shape for `n`, each row (last axis) is one."""

    def __init__(self, n: int | Sequence[int]) -> None:
        self.shape = _shape(n, "n")

    def project(self, x: jax.Array) -> jax.Array:
        return self.prox(x, jnp.ones(()))

    def prox(self, x: jax.Array, step: jax.Array) -> jax.Array:
        shifted, weights = centred(jnp.asarray(x, jnp.result_type(x, 1.0)), step)
        # Entries below -1 end at 0, and huge ones would overflow a sum.
        return above_level(jnp.maximum(shifted, -2), weights, total=1, signed=False)

    def usable_step(self, step: jax.Array) -> jax.Array:
        return step

    def tangent(self, x: jax.Array, field: jax.Array) -> jax.Array:
        return -above_level(-field, jnp.ones_like(field), total=0, signed=x > _slack(x))

    def from_unit(self, u: jax.Array) -> jax.Array:
        gaps = trees.epsilon(u) - jnp.log1p(-u * (1 - trees.epsilon(u)))
        return gaps / gaps.sum(axis=-1, keepdims=True)

    def bounds(self) -> tuple[Any, Any]:
        return np.zeros(self.shape), np.ones(self.shape)

    def diameter(self) -> Any:
        return math.sqrt(2 * math.prod(self.shape[:-1]))


class _Round(Domain):
    def __init__(self, n: int | Sequence[int], radius: Any = 1.0, center: Any = 0.0) -> None:
        self.shape = _shape(n, "n")
        self.radius, self.center = as_numbers(radius, "radius"), as_numbers(center, "center")
        if self.radius.ndim or (isinstance(self.radius, np.ndarray) and not 0 < self.radius < np.inf):
            raise ValueError(f"radius must be a positive finite number, got {radius}")
        if self.center.shape not in ((), self.shape[-1:], self.shape):
            raise ValueError(f"center must be a number or have shape {self.shape}, got {self.center.shape}")

    def _radial(self, x: jax.Array, field: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The outward direction at x, and the field's component along it."""
        outward = polar(x - self._like(x)[1])[1]
        return outward, row_sum(field * outward)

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
        length, outward = polar(x - center)
        return jnp.where(length <= radius, x, center + radius * outward)

    def prox(self, x: jax.Array, step: jax.Array) -> jax.Array:
        if not jnp.ndim(step):
            return self.project(x)
        radius, center = self._like(x)
        stiffness = 1 / relative(step)
        outside, level = unit_length_level(stiffness * (x - center) / radius, stiffness)
        return jnp.where(outside, center + radius * polar(stiffness / (stiffness + level) * (x - center))[1], x)

    def usable_step(self, step: jax.Array) -> jax.Array:
        return step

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
        length, outward = polar(x - center)
        any_direction = self.shape[-1] ** -0.5  # every point is nearest to the centre
        return center + radius * jnp.where(length == 0, any_direction, outward)

    def usable_step(self, step: jax.Array) -> jax.Array:
        return jnp.broadcast_to(jnp.min(step, axis=-1, keepdims=True), step.shape)

    def tangent(self, x: jax.Array, field: jax.Array) -> jax.Array:
        outward, along = self._radial(x, field)
        return field - along * outward

    def from_unit(self, u: jax.Array) -> jax.Array:
        return self.project(self._like(u)[1] + self._like(u)[0] * self._gaussian(u))
