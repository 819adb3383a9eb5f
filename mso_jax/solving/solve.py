"""`solve` and `solve_batch`."""

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh
from jax.typing import ArrayLike

from mso_jax import domains
from mso_jax._core import trees
from mso_jax._core.checks import check_between
from mso_jax._core.functions import BoundFunction, OwnArgs
from mso_jax._core.trees import Tree
from mso_jax._core.wide_call import call_with_wide_parts
from mso_jax.domains import Domains, Periodic, Terms
from mso_jax.domains.constraints import Constraints, check_constraints
from mso_jax.engine.compiling import is_eager, tuned_jit
from mso_jax.engine.rows import as_rows, count_rows, mesh_of, to_host
from mso_jax.minmax.method import declared_domain
from mso_jax.minmax.operators import Operator
from mso_jax.solving import constrained
from mso_jax.solving.implicit import with_implicit_gradients
from mso_jax.solving.problem import Item, Problem, is_ordinary
from mso_jax.solving.solution import Solution, Status
from mso_jax.solving.stages import run_stages

DEFAULT_MAX_EVALS = 100_000
MAX_HISTORY_BYTES = 4 * 1024**3
_MAX_COUNT = 2**31 - 16


def solve(
    F: Operator,
    z0: Tree,
    method: optax.GradientTransformation | None = None,
    args: tuple[Any, ...] = (),
    domain: Domains = None,
    tol: ArrayLike | None = None,
    max_evals: int = DEFAULT_MAX_EVALS,
    history: bool = False,
    *,
    constraints: Constraints | None = None,
    penalty: Terms = None,
) -> Solution:
    """Finds a zero of `F(z, *args)`, or with a domain a solution of the variational inequality.

    Works under `jit` and `vmap`. `value` is differentiable with respect to `args`, the domain and
    anything that F closes over, by implicit differentiation.

    Args:
        F: Maps a point to a vector of the same structure and shapes; see `saddle_operator`.
        z0: The start, any pytree of real arrays. A list of numbers is one array.
        method: Any optax transformation that needs only gradients. None goes from cheap steps to Newton's
            method, as far as each start needs.
        args: Further arguments of F. Numbers and arrays in it are traced, so new values do not recompile.
        domain: The feasible set; F is evaluated only inside it. It overrides the method's own.
        tol: A bound on the residual's 2-norm. None asks that every coordinate be accurate in its own unit, to
            about 1e-6 in float32 and 1e-10 in float64, and checks that at the returned point.
        max_evals: The budget of evaluations of F.
        history: Whether to keep every evaluated point and its residual.
        constraints: Equalities and inequalities, which take `args` too. The method then sees `(z, multipliers)`.
        penalty: A non-smooth term such as `L1`, or a tuple or dict with one for each part of z.

    Examples:
        >>> from mso_jax import saddle_operator
        >>> solution = solve(saddle_operator(lambda x, y: (x - 1) * (y - 2)), (0.0, 0.0))
        >>> bool(solution.converged), [round(float(part), 3) for part in solution.value]
        (True, [1.0, 2.0])
    """
    starts = _as_one_row(trees.as_floats(z0, "z0"))
    options = method, args, domain, tol, max_evals, history
    return _only_row(solve_batch(F, starts, *options, constraints=constraints, penalty=penalty))


_as_one_row = jax.jit(lambda tree: jax.tree.map(lambda leaf: leaf[None], tree))
_only_row = jax.jit(lambda rows: jax.tree.map(lambda leaf: leaf[0], rows))


def solve_batch(
    F: Operator,
    starts: Tree,
    method: optax.GradientTransformation | None = None,
    args: tuple[Any, ...] = (),
    domain: Domains = None,
    tol: ArrayLike | None = None,
    max_evals: int = DEFAULT_MAX_EVALS,
    history: bool = False,
    *,
    constraints: Constraints | None = None,
    penalty: Terms = None,
    args_axes: Any = None,
    mesh: Mesh | None = None,
) -> Solution:
    """`solve` from every start along the leading axis, much faster than `vmap(solve)`.

    Each start gets its own status, and a failure never affects the others. F and the method see one start
    at a time. The other arguments are those of `solve`.

    Args:
        args_axes: Which `args` differ between starts, as `vmap`'s `in_axes`: None, an axis for all of
            them, or a tuple with an entry for each.
        mesh: Devices to split the starts over. None is the mesh that they already lie on, if any.
    """
    starts = as_rows(starts, "starts")
    if method is not None and not (hasattr(method, "init") and hasattr(method, "update")):
        raise TypeError(f"method must be an optax transformation, such as mdeg(0.1), got {method!r}")
    check_constraints(constraints)
    terms, mesh = declared_domain(method, trees.row_like(starts), domain, penalty), mesh or mesh_of(starts)
    tol = _checked_tol(tol)
    limits = tol, _budget(max_evals), _history_length(history, max_evals, starts), is_ordinary(tol)

    def bound(function: Any, points: Tree) -> tuple[BoundFunction, OwnArgs]:
        return BoundFunction.of_rows(function, args, "F", trees.row_like(points), args_axes, count_rows(points))

    if constraints is None:
        operator, own = bound(F, starts)
        return _solved(Problem(operator, terms, *limits), method, Item(starts, own), mesh)
    values, own = bound(constraints.values, starts)
    pairs = constrained.with_multipliers(values, starts, own)
    operator, restoring = (
        bound(f, pairs)[0] for f in (constraints.operator(F), constrained.least_violation(constraints))
    )
    problem = Problem(operator, constraints.domain(terms), *limits, restoring)
    solution, violations = constrained.without_multipliers(
        values, _solved(problem, method, Item(pairs, own), mesh), own
    )
    if is_eager() and (to_host(solution.status) == Status.NOT_FINITE).all():
        for name, violation in to_host(violations)._asdict().items():
            if not np.isfinite(violation).any():
                raise ValueError(f"constraints.{name} is NaN or infinite at the start; start where it is defined")
    return solution


def _solved(problem: Problem, method: Any, items: Item, mesh: Mesh | None) -> Solution:
    solution = run_stages(problem, method, items, mesh) if is_eager() else _differentiable(problem, method, items, mesh)
    if any(isinstance(part, Periodic) for part in domains.parts(problem.terms)):
        solution = dataclasses.replace(solution, value=_wrapped(problem.terms, solution.value))
    return solution


@jax.jit
@functools.partial(jax.vmap, in_axes=(None, 0))
def _wrapped(terms: Terms, point: Tree) -> Tree:
    return domains.map_parts(
        lambda part, x: jax.tree.map(part.wrap, x) if isinstance(part, Periodic) else x, terms, point
    )


def _differentiable(problem: Problem, method: Any, items: Item, mesh: Mesh | None) -> Solution:
    fixed_problem, fixed_items = jax.lax.stop_gradient((problem, items))
    # Under `grad` alone the values are known, so the default solver need compile only the stages that it uses.
    if method is None and not any(
        isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((fixed_problem, fixed_items))
    ):
        with jax.core.eval_context():
            solution = run_stages(fixed_problem, method, fixed_items, mesh)
    else:
        solution = jax.lax.stop_gradient(_in_one_call(fixed_problem, method, fixed_items, mesh))
    return with_implicit_gradients(solution, problem, items)


@functools.partial(tuned_jit, static_argnums=(1, 3), heavy=True)
def _in_one_call(problem: Problem, method: Any, items: Item, mesh: Mesh | None) -> Solution:
    return call_with_wide_parts(lambda problem, items: run_stages(problem, method, items, mesh), problem, items)


def _checked_tol(tol: Any) -> Any:
    if tol is not None and not isinstance(tol, jax.core.Tracer) and not (np.ndim(tol) == 0 and tol >= 0):
        raise ValueError(f"tol must be a non-negative number or None, got {tol!r}")
    return tol if tol is None or isinstance(tol, jax.Array) else np.array(tol, jax.dtypes.canonicalize_dtype(float))


def _budget(max_evals: Any) -> Any:
    if isinstance(max_evals, jax.core.Tracer):
        return max_evals
    count = np.int32(min(max_evals, _MAX_COUNT)) if max_evals > 0 else max_evals
    check_between("max_evals", count, low=0)
    return count


def _history_length(history: bool, max_evals: Any, starts: Tree) -> int:
    if not history:
        return 0
    if isinstance(max_evals, jax.core.Tracer):
        raise ValueError("max_evals must be a Python number when history=True, because it sets a shape")
    length = int(_budget(max_evals))
    needed = length * sum(leaf.nbytes for leaf in jax.tree.leaves(starts))
    if needed > MAX_HISTORY_BYTES:
        raise ValueError(
            f"history=True would take {math.ceil(needed / 1024**3)} GiB (the limit is "
            f"{MAX_HISTORY_BYTES // 1024**3}); lower max_evals from {length}, or use fewer starts"
        )
    return length
