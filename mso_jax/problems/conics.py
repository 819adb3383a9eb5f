"""Sampling a conic section: a family whose solutions are curves (Li et al., ICLR 2023)."""

import functools

import jax
import numpy as np

from mso_jax.domains import Box
from mso_jax.learned.family import Family


def conic_polynomial(point: jax.Array, task: jax.Array) -> jax.Array:
    """`A x^2 + B x y + C y^2 + D x + E y + F`, with the six coefficients as the task."""
    x, y = point
    a, b, c, d, e, f = task
    return (a * x + b * y + d) * x + (c * y + e) * y + f


@functools.cache
def conic() -> Family:
    """The squared conic polynomial on [-5, 5]^2, with coefficients uniform in [-1, 1]."""
    return Family(
        lambda point, task: conic_polynomial(point, task) ** 2,
        Box([-5, -5], [5, 5]),
        lambda key: jax.random.uniform(key, (6,), minval=-1, maxval=1),
        name="conic",
    )


def conic_test_tasks() -> np.ndarray:
    """The 256 tasks on which the paper reports its figures."""
    return 2 * np.random.default_rng(9999).random((256, 6)) - 1
