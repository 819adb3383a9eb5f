"""L1, group and entropy penalties, alone and restricted to a domain."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mso_jax._core import trees
from mso_jax.domains.base import Penalty, as_numbers, broadcasts
from mso_jax.domains.levels import above_level, centred, newton_level, polar, row_max, row_sum, unit_length_level
from mso_jax.domains.sets import Box, Simplex

_OMEGA_IS_EXP = -40.0  # below this, Wright's omega equals exp to double precision
_OMEGA_STEPS = 3  # of Newton's method, each of which squares a first error of 2%


def _soft_threshold(x: jax.Array, threshold: jax.Array) -> jax.Array:
    return jnp.where(jnp.abs(x) <= threshold, 0, x - jnp.sign(x) * threshold)


class _Weighted(Penalty):
    def __init__(self, weight: Any) -> None:
        self.weight = as_numbers(weight, "weight")
        if isinstance(self.weight, np.ndarray) and not np.all((self.weight >= 0) & np.isfinite(self.weight)):
            raise ValueError(f"weight must be finite and not negative, got {weight}")

    def accepts(self, shape: tuple[int, ...]) -> bool:
        return broadcasts(jnp.shape(self.weight), shape)

    def _weight(self, x: jax.Array) -> jax.Array:
        return self._like(x)[0]


class L1(_Weighted):
    """`sum(weight * abs(x))`, which makes entries exactly zero. The weight broadcasts against x.

    Examples:
        >>> L1(0.5).prox(jnp.array([2.0, -0.25]), 1.0).tolist()
        [1.5, 0.0]
    """

    separable = True

    def prox(self, x: jax.Array, step: jax.Array) -> jax.Array:
        return _soft_threshold(x, step * self._weight(x))

    def tangent(self, x: jax.Array, field: jax.Array) -> jax.Array:
        return jnp.where(x == 0, _soft_threshold(field, self._weight(x)), field + jnp.sign(x) * self._weight(x))


class GroupL2(_Weighted):
    """The sum of `weight * norm(row)` over the rows (the last axis) of x, which makes whole rows exactly zero.

    The weight is a number, or has one entry for each row.
    """

    def accepts(self, shape: tuple[int, ...]) -> bool:
        return bool(shape) and super().accepts(shape[:-1])

    def _weight(self, x: jax.Array) -> jax.Array:
        return super()._weight(x[..., 0])[..., None]

    def usable_step(self, step: jax.Array) -> jax.Array:
        return step

    def prox(self, x: jax.Array, step: jax.Array) -> jax.Array:
        threshold = step * self._weight(x)
        if not jnp.ndim(step):
            length, direction = polar(x)
            return jnp.where(length <= threshold, 0, x - threshold * direction)
        kept, length = unit_length_level(x, threshold)
        return jnp.where(kept | jnp.isnan(x), x * trees.divide(length, length + threshold), 0)

    def tangent(self, x: jax.Array, field: jax.Array) -> jax.Array:
        length, direction = polar(x)
        return jnp.where(length == 0, self.prox(field, jnp.ones((), field.dtype)), field + self._weight(x) * direction)


def _least_probability(x: jax.Array) -> float:
    """Differences between smaller numbers underflow, so a step could not refine them."""
    return min(float(jnp.finfo(x.dtype).tiny) / trees.epsilon(x), trees.epsilon(x) ** 2)


def _entropy_step(x: jax.Array, weight: jax.Array) -> jax.Array:
    """The y with `y + weight (1 + log y) = x`, to full relative accuracy. It is a multiple of Wright's omega."""
    weight = jnp.maximum(weight, trees.epsilon(x) ** 2 * jnp.abs(x) + _least_probability(x))  # x / weight is finite
    exponent = x / weight - 1
    argument = exponent - jnp.log(weight)
    small = argument < _OMEGA_IS_EXP
    argument = jnp.where(small, 0, argument)
    softplus = jnp.logaddexp(argument, 0)
    omega = softplus * (1 - jnp.log1p(softplus) / (2 + softplus))  # Winitzki's approximation
    for _ in range(_OMEGA_STEPS):
        omega = omega / (1 + omega) * (1 + argument - jnp.log(omega))
    return jnp.where(small, jnp.exp(jnp.where(small, exponent, 0)), weight * omega)


class Entropy(_Weighted):
    """`sum(weight * p * log(p))` for positive p, alone or on a `Simplex` or `Box`.

    Tiny entries keep their relative accuracy, down to 1e-31 in float32 and 1e-292 in float64. The weight
    broadcasts against p.
    """

    separable = True

    def project(self, x: jax.Array) -> jax.Array:
        return jnp.where(x < _least_probability(x), _least_probability(x), x)

    def prox(self, x: jax.Array, step: jax.Array) -> jax.Array:
        return self.project(_entropy_step(x, step * self._weight(x)))

    def gradient(self, x: jax.Array) -> jax.Array:
        return self._weight(x) * (1 + jnp.log(self.project(x)))

    def can_fall(self, x: jax.Array) -> jax.Array:
        return x > 2 * _least_probability(x)

    def tangent(self, x: jax.Array, field: jax.Array) -> jax.Array:
        total = field + self.gradient(x)
        return jnp.where(self.can_fall(x), total, jnp.minimum(total, 0))


class _Restricted(Penalty):
    """A penalty on a domain."""

    _fields = ("penalty", "domain")

    def __init__(self, penalty: Any, domain: Any) -> None:
        self.penalty, self.domain = penalty, domain

    def __repr__(self) -> str:
        return f"{self.penalty} on {self.domain}"

    def accepts(self, shape: tuple[int, ...]) -> bool:
        return self.penalty.accepts(shape) and self.domain.accepts(shape)

    def usable_step(self, step: jax.Array) -> jax.Array:
        return step

    def project(self, x: jax.Array) -> jax.Array:
        return self.domain.project(self.penalty.project(x))


class _InBox(_Restricted):
    """In one dimension, the constrained minimiser is the free one, clipped."""

    separable = True

    def prox(self, x: jax.Array, step: jax.Array) -> jax.Array:
        return self.domain.project(self.penalty.prox(x, step))

    def tangent(self, x: jax.Array, field: jax.Array) -> jax.Array:
        return self.domain.tangent(x, self.penalty.tangent(x, field))


class _L1OnSimplex(_Restricted):
    """No entry is negative, so the penalty is linear."""

    def prox(self, x: jax.Array, step: jax.Array) -> jax.Array:
        return self.domain.prox(x - step * self.penalty._weight(x), step)

    def tangent(self, x: jax.Array, field: jax.Array) -> jax.Array:
        return self.domain.tangent(x, field + self.penalty._weight(x))


class _EntropyOnSimplex(_Restricted):
    def project(self, x: jax.Array) -> jax.Array:
        # The nearest point would add a rounding error of the large entries to the tiny ones.
        positive = self.penalty.project(x)
        return self.penalty.project(positive / row_sum(positive))

    def prox(self, x: jax.Array, step: jax.Array) -> jax.Array:
        (x, shares), weight = centred(x, step), step * self.penalty._weight(x)
        one_entry_is_1 = row_max((x - 1 - weight) / shares)
        level = newton_level(lambda level: row_sum(_entropy_step(x - shares * level, weight)) - 1, one_entry_is_1)
        return self.project(_entropy_step(x - shares * level, weight))

    def tangent(self, x: jax.Array, field: jax.Array) -> jax.Array:
        total = field + self.penalty.gradient(x)
        return -above_level(-total, jnp.ones_like(total), total=0, signed=self.penalty.can_fall(x))


def restrict(penalty: Penalty, domain: Penalty) -> Penalty:
    """The sum of a penalty and a domain, where its proximal step is known exactly."""
    if type(domain) is Box and penalty.separable:
        if isinstance(penalty, Entropy) and isinstance(domain.upper, np.ndarray) and (domain.upper < 0).any():
            raise ValueError(f"penalty {penalty} needs entries that are not negative, which domain {domain} excludes")
        return _InBox(penalty, domain)
    if type(domain) is Simplex and type(penalty) in (L1, Entropy):
        return (_L1OnSimplex if isinstance(penalty, L1) else _EntropyOnSimplex)(penalty, domain)
    raise ValueError(
        f"penalty {type(penalty).__name__} cannot share a part with domain {type(domain).__name__}. A Box takes any "
        "separable penalty, and a Simplex takes L1 or Entropy; otherwise state the domain as constraints=."
    )
