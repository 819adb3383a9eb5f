"""All the local minima of a function."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh

from mso_jax._core import programs, trees
from mso_jax._core.trees import Tree
from mso_jax.domains import Domains
from mso_jax.domains.constraints import Constraints
from mso_jax.engine.compiling import is_eager
from mso_jax.search.differences import DifferencingBench
from mso_jax.search.entries import Chart, Embedding
from mso_jax.search.found import Minima
from mso_jax.search.local.augmented import AugmentedDescent
from mso_jax.search.local.base import LocalMethod
from mso_jax.search.local.descent import Descent
from mso_jax.search.local.gauss_newton import Fit
from mso_jax.search.objectives import BlackBox, SumOfSquares
from mso_jax.search.regularity import patterns
from mso_jax.search.searching import MAX_DENSE, Details, Request, bind, bind_constraints, search, survey
from mso_jax.search.space import Space
from mso_jax.search.workbench import LEAST_PATIENCE, in_batches, round_size, values_at

Objective = Callable[..., Any]

_BLACK_BOX_CALLS = 2000  # in the default budget, for each variable and three more
_BLACK_BOX_ROUND, _BUDGETED_PATIENCE = 4, 1000  # starts
_NOT_TRACEABLE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def find_minima(
    f: Objective,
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
    embed: Embedding | None = None,
    mesh: Mesh | None = None,
) -> Minima:
    """The local minima of `f(x, *args)` in a domain, boundary minima included, best first.

    Adds starts until new minima stop appearing or the budget is spent; `complete` says which, and Ctrl-C returns what
    it has so far. Each minimum is polished to the precision of JAX's default float and verified, so no maximum, saddle
    or stalled descent is listed. A continuum comes back as spread points with `isolated` False.

    Args:
        f: A scalar function, or a `least_squares` or `black_box`. It may be rough, or NaN on part of the domain.
        domain: Where to search. Its structure and shapes are those of x, and a Box's bounds may be infinite.
        key: A random key.
        args: Further arguments of f. New values of numbers and arrays in it do not recompile.
        constraints: Differentiable equalities and inequalities, which take `args` too. f is also evaluated at points
            of the domain that break them.
        max_evals: The budget for each task; a gradient or a Jacobian-vector product counts as one more evaluation.
            None is 5,000,000, or less for a costly function, a fit or a black box.
        size: Fixes the result's shape, as in `jnp.nonzero`: the best `size` minima, then NaN past `count`. Such a
            search stays on the device, and works under `jit` and `vmap`.
        args_axes: Which axes of `args` run over tasks, as `in_axes` does in `vmap`. It needs `size`.
        starts: Points along a leading axis to run before any others; rows with NaN are skipped. With `args_axes`,
            they may have an axis of tasks in front.
        explore: False runs only those starts.
        time_limit: Seconds, compiling included, after which no further round begins.
        progress: Whether a long search shows a bar. None shows one on a terminal or in a notebook.
        embed: Maps x to a vector on which equivalent minima coincide, so that one of each is listed.
        mesh: Devices to split each round of starts over.

    Examples:
        >>> import jax.numpy as jnp
        >>> from mso_jax import Box
        >>> found = find_minima(jnp.sin, Box(10, 30), jax.random.key(0))
        >>> sorted(round(float(x), 3) for x in found.points)
        [10.996, 17.279, 23.562, 29.845]
    """
    request = Request(
        domain, key, args, max_evals, size, args_axes, starts, explore, time_limit, progress, mesh, constraints, embed
    )
    if isinstance(f, BlackBox):
        return _of_black_box(f, request)
    limits = bind_constraints(request)
    is_fit = (
        isinstance(f, SumOfSquares)
        and limits is None
        and trees.size(Space.of(domain, bounded=False).example) <= MAX_DENSE
    )
    try:
        space, function, own_args = bind(request, f.residuals if is_fit else f, "f")  # type: ignore[attr-defined]
    except _NOT_TRACEABLE as error:
        raise TypeError(
            "JAX cannot trace f, as the error above shows. For NumPy or Python code, pass mso.black_box(f)"
        ) from error
    if limits is not None:
        listing = search(
            AugmentedDescent(function, space, constraints=limits), own_args, request, _describe_constrained
        )
    elif is_fit or size is not None or _has_gradient(method := Descent(function, space)):
        listing = search((Fit if is_fit else Descent)(function, space), own_args, request, _describe)
    else:
        budget, batch = request.budget(method.default_evals), round_size(method)
        evaluate = functools.partial(in_batches, lambda rows: values_at(method, rows)[1], batch)
        listing = survey(DifferencingBench(evaluate, Chart.of(space, embed), budget, batch, batch), request, _describe)
    return Minima(values=listing.values, **listing.fields(space))


def _has_gradient(method: Descent) -> bool:
    """Only loops and calls out of JAX can lack one, so other functions are spared the trace."""
    if programs.has_open_ended_cost(method.function.trace.program.jaxpr):
        jax.eval_shape(method.value, method.space.center)  # f's own errors are not a missing gradient
        try:
            jax.eval_shape(jax.grad(method.value), method.space.center)
        except (ValueError, TypeError, NotImplementedError):
            return False
    return True


def _of_black_box(f: BlackBox, request: Request) -> Minima:
    """With no budget given, calls are taken to be costly, and the search ends early."""
    if not is_eager() or request.args_axes is not None:
        raise ValueError("a black_box runs on the host, one task at a time: it cannot take jit, vmap or args_axes")
    if request.constraints is not None:
        raise ValueError("constraints= needs derivatives; a black_box can return NaN where a point is infeasible")
    args = tuple(request.args)
    with jax.enable_x64(), jax.default_device(jax.local_devices(backend="cpu")[0]):
        space = Space.of(request.domain, bounded=False)
        evaluate, budget = (
            functools.partial(f.at_rows, space, args),
            request.budget(_BLACK_BOX_CALLS * (space.size + 3)),
        )
        patience = LEAST_PATIENCE if request.max_evals is None else _BUDGETED_PATIENCE
        listing = survey(
            DifferencingBench(evaluate, Chart.of(space, request.embed), budget, _BLACK_BOX_ROUND, patience),
            request,
            _describe,
        )
    listing = listing if request.size is None else listing.in_rows(request.size)
    return Minima(values=listing.values, **listing.fields(space))


def _describe(method: LocalMethod, x: jax.Array) -> Details:
    """Away from every bound, the constraints treat a direction and its opposite alike."""
    space, direction = method.space, patterns(1, method.space.size, x.dtype)[0]
    lopsided = space.tangent(x, direction) + space.tangent(x, -direction)
    return {"at_bound": trees.largest(lopsided) > trees.epsilon(x) ** 0.5}


def _describe_constrained(method: AugmentedDescent, x: jax.Array) -> Details:
    details = method.limits.details(x, method.multipliers(x))
    return details | {"at_bound": _describe(method, x)["at_bound"] | method.limits.are_touched(x)}
