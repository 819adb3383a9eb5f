"""All the zeros of a system of equations."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh

from mso_jax._core.trees import Tree
from mso_jax.domains import Domains
from mso_jax.domains.constraints import Constraints
from mso_jax.search.found import Roots
from mso_jax.search.local.base import Task
from mso_jax.search.local.gauss_newton import FeasibleRootFinder, RootFinder, length
from mso_jax.search.searching import Details, Request, bind, bind_constraints, check_dense, search


def find_roots(
    F: Callable[..., Any],
    domain: Domains,
    key: jax.Array,
    args: tuple[Any, ...] = (),
    *,
    constraints: Constraints | None = None,
    max_evals: float | None = None,
    size: int | None = None,
    args_axes: Any = None,
    starts: Tree = None,
    explore: bool = True,
    time_limit: float | None = None,
    progress: bool | None = None,
    mesh: Mesh | None = None,
) -> Roots:
    """The points of a domain at which every entry of `F(x, *args)` is zero, to the rounding of its own terms.

    F may return any pytree, with more or fewer entries than x has. The method is damped Gauss-Newton with a dense
    Jacobian, which counts as one evaluation for each variable. The other arguments are those of `find_minima`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from mso_jax import Box
        >>> found = find_roots(lambda x: x**3 - 4 * x + 1, Box(-jnp.inf, jnp.inf), jax.random.key(0))
        >>> [round(float(x), 3) for x in found.points]
        [-2.115, 0.254, 1.861]
    """
    request = Request(
        domain, key, args, max_evals, size, args_axes, starts, explore, time_limit, progress, mesh, constraints
    )
    space, function, own_args = bind(request, F, "F")
    check_dense(space)
    if (limits := bind_constraints(request)) is None:
        listing = search(RootFinder(function, space), own_args, request, _describe)
    else:
        listing = search(FeasibleRootFinder(function, space, constraints=limits), own_args, request, _describe_feasible)
    return Roots(**listing.fields(space))


def _describe(method: RootFinder, x: jax.Array) -> Details:
    return {"residuals": length(method.for_task(Task(method.task.args)).residual(x))}


def _describe_feasible(method: FeasibleRootFinder, x: jax.Array) -> Details:
    return _describe(RootFinder(method.function, method.space, method.task), x) | method.limits.details(x, None)
