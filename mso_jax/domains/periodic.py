"""Angles, phases and other variables that wrap around."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mso_jax.domains.sets import Box


class Periodic(Box):
    """Variables with period `upper - lower`: a domain with no ends, such as `Periodic(-np.pi, np.pi)`.

    The bounds broadcast as a Box's do. Every real number is feasible, so steps cross the seam freely and the
    function must be periodic. Searches count points a period apart as one, and list them between the bounds.
    """

    def __init__(self, lower: Any, upper: Any) -> None:
        super().__init__(lower, upper)
        period = self.upper - self.lower
        if not isinstance(period, jax.core.Tracer) and not np.all((period > 0) & np.isfinite(period)):
            raise ValueError(f"lower and upper must be finite and distinct, got lower={lower} and upper={upper}")

    def project(self, x: jax.Array) -> jax.Array:
        """x itself. Wrapping here would look like a jump to a method that compares successive points."""
        return jnp.asarray(x)

    def tangent(self, x: jax.Array, field: jax.Array) -> jax.Array:
        return field

    def wrap(self, x: jax.Array) -> jax.Array:
        """The equivalent point with `lower <= x < upper`."""
        lower, upper = self._like(x)
        wrapped = jnp.where((lower <= x) & (x < upper), x, lower + (x - lower) % (upper - lower))
        return jnp.where(wrapped >= upper, lower, wrapped)  # by rounding

    def diameter(self) -> Any:
        return super().diameter() / 2
