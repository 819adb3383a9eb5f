"""The stage of a solve that drives an optax transformation towards a zero of F."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from mso_jax import domains
from mso_jax._core import trees
from mso_jax._core.functions import full_precision
from mso_jax._core.trees import Tree
from mso_jax.engine import LaneProgram, Pace
from mso_jax.minmax.auto_eg import auto_eg
from mso_jax.minmax.method import Driver, iterate, on_trial
from mso_jax.solving import scales
from mso_jax.solving.problem import Item, Problem, code
from mso_jax.solving.solution import CANDIDATE, REFUTED, RUNNING, TOO_SLOW, History, Solution, Status
from mso_jax.solving.stopping import Milestone, SecantTest, Watch

NEVER = 2**31 - 1
"""The patience of a stage that has no successor."""

_NUDGE = 4  # rounding errors


class State(NamedTuple):
    point: Tree
    opt_state: Any  # for the point over its scales
    scale: Tree  # or None
    residual: jax.Array
    first_residual: jax.Array | None
    evals: jax.Array  # in this stage
    status: jax.Array
    deadline: jax.Array  # the lane's last evaluation
    verdict: jax.Array  # its status, should it reach the deadline
    test: SecantTest | None
    watch: Watch
    milestone: Milestone | None
    history: History | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Iteration(LaneProgram):
    """A lane program. A lane whose last candidate was refuted ignores the cheap test, and runs until it stalls.

    Attributes:
        method: An optax transformation, or None in a subclass that takes its own steps.
        patience: Evaluations without real progress, after which a lane is left to the next stage.
        rescales: Whether the method runs in units measured where it begins, which needs an F with no domain. A stage
            with no successor keeps the user's units, because other ones can turn a solvable cycle into a trap.
    """

    problem: Problem
    method: Any = dataclasses.field(metadata={"static": True})
    patience: Any = None
    rescales: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def pace(self) -> Pace:
        # `auto_eg` takes few, costly steps, so its lanes must be refilled often.
        steps, review_every = (30, 7) if self.method is auto_eg() else (100, 31)
        return Pace(steps, review_every, uneven=True, keeps_lane=self.problem.history_length > 0)

    def init(self, item: Item) -> State:
        so_far = self.problem.so_far(item)
        point, zero = so_far.value, jnp.zeros_like(so_far.residual)
        budget = jnp.asarray(self.problem.max_evals, jnp.int32) - so_far.evals
        return State(
            point,
            self.first_opt_state(point),
            scales.for_steps(self.problem, item, self.patience != NEVER) if self.rescales else None,
            residual=zero,
            first_residual=None if self.patience is None else zero,
            evals=jnp.int32(0),
            status=jnp.int32(RUNNING),
            deadline=jnp.where(jnp.isfinite(trees.largest(point)), budget, 1),
            verdict=jnp.int32(Status.BUDGET_SPENT),
            test=SecantTest.at(point) if self.problem.tol is None else None,
            watch=Watch.at(point),
            milestone=None if self.patience is None else Milestone(zero + jnp.inf, jnp.int32(0)),
            history=so_far.history,
        )

    def first_opt_state(self, point: Tree) -> Any:
        return self.method.init(point)

    def running(self, state: State) -> jax.Array:
        return state.status == RUNNING

    def step(self, state: State, item: Item) -> State:
        value = self.problem.operator.field(state.point, item.args)
        state = self._judged(state, item, value)
        point, opt_state = self.next_point(state, value)
        point = optax.tree.where(self.running(state), point, state.point)
        test = None if state.test is None else state.test.after(state.point, value, point)
        return state._replace(point=point, opt_state=opt_state, test=test)

    def _judged(self, state: State, item: Item, value: Tree) -> State:
        """The state with this evaluation counted, recorded and judged."""
        residual, running = self.problem.residual(state.point, value), self.running(state)
        evals = state.evals + running.astype(jnp.int32)
        status = jnp.where(evals >= state.deadline, state.verdict, code(RUNNING))
        status = jnp.where(jnp.isfinite(residual) | on_trial(state.opt_state), status, code(Status.NOT_FINITE))
        if state.test is None:
            status = jnp.where(
                residual <= jnp.asarray(self.problem.tol, residual.dtype), code(Status.CONVERGED), status
            )
        else:
            distrusted = self.problem.so_far(item).status == REFUTED
            passed = residual <= jnp.where(distrusted, 0, state.test.tolerance(state.point, value))
            status = jnp.where(passed, jnp.where(distrusted, code(Status.PRECISION_LIMIT), code(CANDIDATE)), status)
        if state.first_residual is not None:
            state = state._replace(first_residual=jnp.where(evals == 1, residual, state.first_residual))
        if state.history is not None:
            at, entry = self.problem.so_far(item).evals + evals - 1, History(state.point, residual)
            state = state._replace(history=jax.tree.map(lambda log, x: log.at[at].set(x), state.history, entry))
        return state._replace(residual=residual, evals=evals, status=jnp.where(running, status, state.status))

    def next_point(self, state: State, value: Tree) -> tuple[Tree, Any]:
        method, terms = optax.with_extra_args_support(self.method), self.problem.terms
        with full_precision():
            scaled = _times(value, state.scale), state.opt_state, _over(state.point, state.scale)
            updates, opt_state = method.update(*scaled, driver=Driver(terms))
        point = optax.apply_updates(state.point, _times(updates, state.scale))
        # A solve that fails reports its iterate, so it spends its last evaluation there and not on a trial.
        point = optax.tree.where(state.evals + 1 >= state.deadline, _anchor(opt_state, point, state.scale), point)
        if state.test is not None:
            # A start too good for the method to move needs a nudge, or the slope would stay unknown.
            unmoved = (state.evals == 1) & (trees.largest(optax.tree.sub(point, state.point)) == 0)
            point = trees.add_scaled(point, jnp.where(unmoved, _NUDGE * trees.epsilon(point), 0), point)
        keep_dtype = lambda new, old: new if jnp.result_type(new) == old.dtype else new.astype(old.dtype)  # noqa: E731
        return domains.project(terms, point), jax.tree.map(keep_dtype, opt_state, state.opt_state)

    def review(self, state: State, item: Item) -> State:
        anchor = _anchor(state.opt_state, state.point, state.scale)
        verdict, watch = state.watch.sample(anchor, state.point, state.residual, state.evals)
        if state.milestone is not None and state.first_residual is not None:
            first = Milestone(state.first_residual, jnp.int32(0))
            last = optax.tree.where(jnp.isinf(state.milestone.residual), first, state.milestone)
            slow, milestone = last.sample(watch.lowest, state.evals, self.patience)
            verdict, state = jnp.where(verdict == RUNNING, slow, verdict), state._replace(milestone=milestone)
        give_up = (verdict != RUNNING) & (state.evals + 2 < state.deadline)
        deadline = jnp.where(give_up, state.evals + 2, state.deadline)
        return state._replace(watch=watch, deadline=deadline, verdict=jnp.where(give_up, verdict, state.verdict))

    def result(self, state: State, item: Item) -> Solution:
        so_far, size = self.problem.so_far(item), trees.largest(state.point)
        evals = so_far.evals + state.evals
        overflowed = (evals > 1) & (jnp.isinf(state.residual) | state.watch.is_far(size))
        failure = jnp.where(overflowed, code(Status.DIVERGED), code(Status.NOT_FINITE))
        blew_up = (state.status == code(Status.NOT_FINITE)) | ~jnp.isfinite(size)
        status, (point, residual) = jnp.where(blew_up, failure, state.status), (state.point, state.residual)
        if state.first_residual is not None:
            # The next stage begins at the better of this one's two ends.
            has_successor = (self.patience != NEVER) & (evals < self.problem.max_evals)
            has_successor &= (evals > 1) | (jnp.isinf(residual) & jnp.isfinite(size))  # F itself may be finite
            handed_on = has_successor & (blew_up | (status == code(Status.DIVERGED)) | (status == TOO_SLOW))
            worse = handed_on & ~(residual < state.first_residual)
            point, residual = optax.tree.where(worse, (so_far.value, state.first_residual), (point, residual))
            status = jnp.where(handed_on, code(TOO_SLOW), status)
        checks = so_far.checks + self.rescales * (trees.size(point) + 1)
        return Solution(point, residual, evals, status, state.history, checks)


def _times(tree: Tree, scale: Tree) -> Tree:
    return tree if scale is None else jax.tree.map(jnp.multiply, tree, scale)


def _over(tree: Tree, scale: Tree) -> Tree:
    return tree if scale is None else jax.tree.map(jnp.divide, tree, scale)


def _anchor(opt_state: Any, point: Tree, scale: Tree) -> Tree:
    return _times(iterate(opt_state, _over(point, scale)), scale)
