"""Checks on hyperparameters that also work when `inject_hyperparams` passes tracers."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from mso_jax._core.checks import check_between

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
