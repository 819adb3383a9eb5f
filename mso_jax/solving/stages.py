"""The order in which a solve tries things. Each stage takes only the starts that the earlier ones left unsolved.

| stage | for | ends when |
| --- | --- | --- |
| optimistic steps | a cheap F | progress is slow |
| `auto_eg` | a costly F, a cycle, or many variables | progress is slow |
| `auto_eg` in fresh units | a few variables (where `auto_eg` was skipped, after Newton) | progress is slow |
| Newton, from a near miss and then from the start | stiff problems and active constraints | it stalls |
| restoration, and Newton again | `Constraints` that may not be feasible | it stalls |
| `auto_eg` in the user's units | what is left | the budget is spent |

A given method replaces them all. With the default tolerance a check follows each, and the last is run again
from a candidate that the check refutes.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from mso_jax import engine
from mso_jax._core import trees
from mso_jax._core.trees import Tree
from mso_jax.engine.compiling import is_eager
from mso_jax.engine.rows import count_rows, to_host
from mso_jax.minmax.auto_eg import auto_eg
from mso_jax.solving.checking import Check
from mso_jax.solving.constrained import Restoration
from mso_jax.solving.corrections import Solver
from mso_jax.solving.iterating import NEVER, Iteration
from mso_jax.solving.newton import Newton
from mso_jax.solving.optimistic import Optimistic
from mso_jax.solving.precise import Precise
from mso_jax.solving.problem import Item, Problem
from mso_jax.solving.solution import CANDIDATE, REFUTED, RUNNING, TOO_SLOW, Solution, Status

MAX_DENSE = 1024
"""Variables, above which no Jacobian is formed."""

_MAX_QUICK_DENSE = 64  # past this, a few Krylov cycles cost less than factorising
_FEW_VARIABLES = 2  # up to this, `auto_eg` has so little memory that its steps are cheap too
_CHEAP_PATIENCE, _ANDERSON_PATIENCE = 62, 100  # evaluations for each tenfold fall of the residual
_BALANCING_PATIENCE = 500  # further evaluations, in which the leaves of a large point find their own steps
_MAX_QUICK_NEWTON = 128  # up to this, Newton's method costs less than a failed run of `auto_eg`
_MAX_RESCALED = 16  # variables
_COSTLY = 150  # operations a variable; about what a step of `auto_eg` costs besides F
_SMALL_WORK = 1e6  # starts x variables^3, for which a quick check saves less than it costs to compile

_MISSED = REFUTED, Status.STALLED, Status.NO_ZERO
_UNSOLVED = RUNNING, TOO_SLOW, *_MISSED
_STOPPED = CANDIDATE, Status.STALLED, Status.PRECISION_LIMIT
_FAILED = *_MISSED, Status.BUDGET_SPENT, Status.DIVERGED, Status.PRECISION_LIMIT


class Stage(NamedTuple):
    kind: Any  # a method, `Optimistic`, `Newton`, `Restoration`, or the `Solver` of a check
    takes: tuple[int, ...]  # the statuses
    setting: int | None = None  # a method's patience, or whether Newton's method sets out from the start


def _is_cheap(problem: Problem, size: int) -> bool:
    return problem.operator.cost < _COSTLY * size


def _can_rescale(problem: Problem, like: Tree) -> bool:
    """Whether a Jacobian costs next to nothing, and no domain fixes the metric."""
    size = trees.size(like)
    is_small = 1 < size <= _MAX_RESCALED and _is_cheap(problem, size)
    return is_small and problem.terms is None and problem.operator.derivative(like) is not None


def _balances(like: Tree) -> bool:
    """Whether each leaf finds a step of its own, which pays only where Newton's method is out of reach."""
    return trees.size(like) > MAX_DENSE and len(jax.tree.leaves(like)) > 1


def _default_stages(problem: Problem, like: Tree, rescales: bool) -> list[Stage]:
    size = trees.size(like)
    is_cheap, not_yet = _is_cheap(problem, size), (*_UNSOLVED, Status.PRECISION_LIMIT)
    # On a sphere, optimistic steps can overshoot the centre and settle on a saddle.
    starts_cheaply = is_cheap and size > _FEW_VARIABLES and problem.is_convex
    cheap_patience = _CHEAP_PATIENCE + size // 8 + _balances(like) * _BALANCING_PATIENCE
    cheap = [Stage(Optimistic, not_yet, cheap_patience)] if starts_cheaply else []
    if size > MAX_DENSE:
        return [*cheap, Stage(auto_eg(), not_yet, NEVER)]
    from_start, last = Stage(Newton, _UNSOLVED, True), Stage(auto_eg(), _UNSOLVED, NEVER)
    if problem.least_violation is not None:  # first-order steps are slow on a Lagrangian, if they converge at all
        return [from_start, Stage(Restoration, _UNSOLVED), from_start._replace(setting=False), last]
    # Newton's method takes ten Jacobians or more, so a costly F waits for half of that. Where nothing came
    # before, a few slow starts are not worth compiling it.
    patience = _ANDERSON_PATIENCE + 5 * size if not is_cheap else _ANDERSON_PATIENCE * (1 if cheap else 4)
    middle = [Stage(auto_eg(), not_yet, patience)]
    middle = [] if cheap and size <= _MAX_QUICK_NEWTON else middle
    newton = [Stage(Newton, (*_MISSED, Status.PRECISION_LIMIT), False), from_start]
    remeasured = [Stage(auto_eg(), (TOO_SLOW,), 4 * _ANDERSON_PATIENCE)] if rescales else []
    return [*cheap, *(middle + remeasured + newton if middle else newton + remeasured), last]


def _with_checks(stages: list[Stage], size: int, count: int) -> list[Stage]:
    def checks(after: Stage, takes: tuple[int, ...]) -> list[Stage]:
        quick = [Solver.SHORT_KRYLOV] if size > _MAX_QUICK_DENSE and after.kind is not Newton else []
        quick += [Solver.LU] if size <= MAX_DENSE and (is_eager() or count * size**3 > _SMALL_WORK) else []
        solvers = [*quick, Solver.SVD if size <= MAX_DENSE else Solver.LONG_KRYLOV]
        return [] if after.kind is Restoration else [Stage(solver, takes) for solver in solvers]

    checked = [part for stage in stages for part in (stage, *checks(stage, _STOPPED))]
    again = stages[-1]._replace(takes=(REFUTED,))
    return [*checked, again, *checks(again, (*_STOPPED, Status.BUDGET_SPENT))]


def run_stages(problem: Problem, method: Any, items: Item, mesh: Mesh | None) -> Solution:
    """The solution for each item, by the given method or, if that is None, by the default stages."""
    like = trees.row_like(items.start)
    size, rescales = trees.size(like), method is None and _can_rescale(problem, like)
    stages = _default_stages(problem, like, rescales) if method is None else [Stage(method, (RUNNING,))]
    if problem.tol is None:
        stages = _with_checks(stages, size, count_rows(items.start))
    if method is not None and problem.least_violation is not None and size <= MAX_DENSE:
        stages.append(Stage(Restoration, _FAILED))

    def run(kind: Any, setting: Any, so_far: Solution | None, only: Any) -> Solution:
        work = {"items": items._replace(so_far=so_far), "only": only, "otherwise": so_far, "mesh": mesh}
        program: Newton | Restoration | Check
        if kind is Newton:
            program = Newton(Precise.of(problem, like), np.bool_(setting) if is_eager() else setting != 0)
        elif kind is Restoration:
            program = Restoration.of(problem, like, restarts=method is None)
        elif isinstance(kind, Solver):
            program = Check(Precise.of(problem, like), kind)
        elif kind is Optimistic:
            return engine.run(Optimistic(problem, None, setting, balances=_balances(like)), **work)
        else:
            patience = setting if method is None else None
            return engine.run(Iteration(problem, kind, patience, rescales and kind is auto_eg()), **work)
        with program.precise.precision():
            return engine.run(program, **work)

    if is_eager() or len(stages) == 1:
        return _as_needed(stages, run)
    return _compiled_once_each(stages, run, jax.vmap(problem.so_far)(items))


def _wanted(takes: Any, status: Any, is_check: Any, just_ran: Any) -> Any:
    """A check takes only starts that have just been run."""
    return functools.reduce(operator.or_, (status == code for code in takes)) & (just_ran | ~is_check)


def _as_needed(stages: list[Stage], run: Callable[..., Solution]) -> Solution:
    """From Python, so that a stage which no start needs is never compiled."""
    solution, just_ran, status = run(stages[0].kind, stages[0].setting, None, None), np.True_, None
    for kind, takes, setting in stages[1:]:
        status = to_host(solution.status) if status is None else status
        if not status.any():
            break
        is_check = np.bool_(isinstance(kind, Solver))
        wanted = _wanted(takes, status, is_check, just_ran)
        just_ran = just_ran if is_check else wanted
        if wanted.any():
            solution, status = run(kind, setting, solution, wanted), None
    return solution


def _compiled_once_each(stages: list[Stage], run: Callable[..., Solution], blank: Solution) -> Solution:
    """In a compiled loop over the stages, with one branch for each kind."""
    kinds = {id(stage.kind): stage.kind for stage in stages}
    longest = max(len(stage.takes) for stage in stages)
    table = (
        np.array([list(kinds).index(id(stage.kind)) for stage in stages], np.int32),
        np.array([np.resize(stage.takes, longest) for stage in stages], np.int32),
        np.array([stage.setting or 0 for stage in stages], np.int32),
        np.array([isinstance(stage.kind, Solver) for stage in stages]),
    )

    def one_stage(carry: tuple[Solution, jax.Array], row: Tree) -> tuple[Any, None]:
        (solution, just_ran), (number, takes, setting, is_check) = carry, row
        wanted = _wanted(takes, solution.status, is_check, just_ran)
        solution = jax.lax.switch(
            number, [functools.partial(run, kind) for kind in kinds.values()], setting, solution, wanted
        )
        return (solution, jnp.where(is_check, just_ran, wanted)), None

    return jax.lax.scan(one_stage, (blank, jnp.ones(blank.status.shape, bool)), table)[0][0]
