"""The particle descent baseline."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import optax

from mso_jax._tree import Tree
from mso_jax.domains import Domains
from mso_jax.minmax.hyperparameters import check_step, reusable
from mso_jax.minmax.operators import scalar_valued
from mso_jax.solving.solve import solve_batch


@functools.lru_cache(maxsize=64)
def _gradient(f: Callable[..., Any]) -> Callable[..., Tree]:
    return jax.grad(scalar_valued(f, "f"))


_adam = reusable(optax.adam)


def particle_descent(
    f: Callable[..., Any],
    starts: Tree,
    steps: int = 1000,
    step_size: optax.ScalarOrSchedule = 1e-2,
    args: tuple[Any, ...] = (),
    domain: Domains = None,
) -> Tree:
    """Where `steps` of projected Adam on `f(x, *args)` take each start. A baseline: prefer `find_minima`."""
    check_step("step_size", step_size)
    return solve_batch(_gradient(f), starts, _adam(step_size), args, domain, tol=0, max_evals=steps + 1).value
