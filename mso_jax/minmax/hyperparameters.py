"""Checks on hyperparameters that also work when `inject_hyperparams` passes tracers."""

import functools
import math
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

P = ParamSpec("P")
R = TypeVar("R")


def reusable(factory: Callable[P, R]) -> Callable[P, R]:
    """Equal arguments give the same object, so `solve(F, z, mdeg(0.1))` in a loop compiles once."""
    cached: Any = functools.lru_cache(maxsize=64, typed=True)(factory)

    @functools.wraps(factory)
    def build(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            hash((args, tuple(kwargs.values())))
        except TypeError:
            return factory(*args, **kwargs)
        return cached(*args, **kwargs)

    return build


def check_between(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> None:
    """Raises unless `value` is a scalar inside the open interval, as far as it is known yet."""
    if isinstance(value, jax.core.Tracer):
        return
    number = np.asarray(value)
    if number.ndim or number.dtype.kind in "OUSc" or not low < number < high:
        raise ValueError(f"{name} must be a number in ({low:g}, {high:g}), got {value!r}")


def check_step(name: str, step: optax.ScalarOrSchedule) -> None:
    # A JAX array may be a schedule's current value, and a warm-up starts at 0.
    injected_zero = isinstance(step, jax.Array) and not isinstance(step, jax.core.Tracer) and not step.any()
    if not callable(step) and not injected_zero:
        check_between(name, step, low=0)


def check_projection(rho: Any, relaxation: Any) -> None:
    check_between("rho", rho)
    check_between("relaxation", relaxation, 0, 2)


def value_at(step: optax.ScalarOrSchedule, count: jax.Array, dtype: np.dtype) -> jax.Array:
    return jnp.asarray(step(count) if callable(step) else step, dtype)
