"""The lane program that drives an optax transformation to a zero of F."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from mso_jax import domains
from mso_jax._core import trees
from mso_jax._core.functions import BoundFunction, full_precision
from mso_jax._core.trees import Tree
from mso_jax.domains import Domains
from mso_jax.engine import Pace
from mso_jax.minmax.method import Driver, declared_domain, iterate, on_trial
from mso_jax.solving.solution import History, Solution, Status
from mso_jax.solving.stopping import RUNNING, Gauge, Watch, code

# A method whose steps vanish in rounding has converged if it is within this factor of the default tolerance.
_NEAR_ENOUGH = 100


class Item(NamedTuple):
    """One lane's own data."""

    start: Tree
    args: dict[int, Any]  # the batched leaves of `args`, by position


class State(NamedTuple):
    point: Tree
    opt_state: Any
    residual: jax.Array
    evals: jax.Array
    status: jax.Array
    deadline: jax.Array  # the lane's last evaluation
    verdict: jax.Array  # its status, should it reach the deadline
    gauge: Gauge | None
    watch: Watch
    history: History | None


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["operator", "given_domain", "tol", "max_evals"],
    meta_fields=["method", "history_length"],
)
@dataclasses.dataclass(frozen=True)
class SolveProgram:
    operator: BoundFunction
    given_domain: Domains
    tol: Any
    max_evals: Any
    method: optax.GradientTransformation
    history_length: int

    @property
    def pace(self) -> Pace:
        return Pace(steps=100, review_every=31, uneven=True, keeps_lane=self.history_length > 0)

    def domain(self, point: Tree) -> Domains:
        declared = declared_domain(self.method, point)
        return declared if self.given_domain is None else self.given_domain

    def init(self, item: Item) -> State:
        domains.check(self.domain(item.start), item.start)
        point = domains.project(self.domain(item.start), item.start)
        finite = jnp.isfinite(trees.largest(point))
        residual = jnp.zeros((), trees.scalar_dtype(point))
        return State(
            point,
            self.method.init(point),
            residual,
            evals=jnp.int32(0),
            status=jnp.int32(RUNNING),
            deadline=jnp.where(finite, jnp.asarray(self.max_evals, jnp.int32), 1),
            verdict=jnp.int32(Status.BUDGET_SPENT),
            gauge=Gauge.at(point) if self.tol is None else None,
            watch=Watch.at(point),
            history=self._blank_history(History(point, residual)),
        )

    def _blank_history(self, entry: History) -> History | None:
        if not self.history_length:
            return None
        return jax.tree.map(lambda x: jnp.full((self.history_length, *x.shape), jnp.nan, x.dtype), entry)

    def running(self, state: State) -> jax.Array:
        return state.status == RUNNING

    def step(self, state: State, item: Item) -> State:
        domain, running = self.domain(state.point), self.running(state)
        value = self.operator.field(state.point, item.args)
        tangent = domains.tangent(domain, state.point, value)
        residual = trees.norm(tangent)
        if state.gauge is None:
            tolerance, gauge = jnp.asarray(self.tol, residual.dtype), None
        else:
            residual = jnp.maximum(residual, trees.largest(tangent))  # squares of a tiny F underflow
            tolerance, gauge = state.gauge.measure(state.point, value)

        evals = state.evals + running.astype(jnp.int32)
        status = jnp.where(evals >= state.deadline, state.verdict, RUNNING)
        status = jnp.where(jnp.isfinite(residual) | on_trial(state.opt_state), status, code(Status.NOT_FINITE))
        status = jnp.where(running, jnp.where(residual <= tolerance, code(Status.CONVERGED), status), state.status)

        point, opt_state = self._advance(state, value, domain, last=evals + 1 >= state.deadline)
        if gauge is not None:
            # A start too good for the method to move needs a nudge, or the slope would stay unknown.
            unmoved = (evals == 1) & (trees.largest(optax.tree.sub(point, state.point)) == 0)
            point = trees.add_scaled(point, jnp.where(unmoved, 4 * trees.epsilon(point), 0), point)
        point = optax.tree.where(status == RUNNING, domains.project(domain, point), state.point)
        if gauge is not None:
            gauge = gauge._replace(stride=trees.norm(optax.tree.sub(point, state.point)))

        history = state.history
        if history is not None:
            entry = History(state.point, residual)
            history = jax.tree.map(lambda log, x: log.at[evals - 1].set(x), history, entry)
        return State(point, opt_state, residual, evals, status, *state[5:7], gauge, state.watch, history)

    def _advance(self, state: State, value: Tree, domain: Domains, last: jax.Array) -> tuple[Tree, Any]:
        method = optax.with_extra_args_support(self.method)
        with full_precision():
            updates, opt_state = method.update(value, state.opt_state, state.point, driver=Driver(domain))
        point = optax.apply_updates(state.point, updates)
        # A solve that fails reports its iterate, so it spends its last evaluation there and not on a trial.
        point = optax.tree.where(last, iterate(opt_state, point), point)
        keep_dtype = lambda new, old: new if jnp.result_type(new) == old.dtype else new.astype(old.dtype)  # noqa: E731
        return point, jax.tree.map(keep_dtype, opt_state, state.opt_state)

    def review(self, state: State, item: Item) -> State:
        anchor = iterate(state.opt_state, state.point)
        verdict, watch = state.watch.sample(anchor, state.point, state.residual, state.evals)
        if state.gauge is not None:
            near = verdict == code(Status.PRECISION_LIMIT)
            near &= state.residual <= _NEAR_ENOUGH * state.gauge.tolerance
            verdict = jnp.where(near, code(Status.CONVERGED), verdict)
        give_up = verdict != RUNNING
        deadline = jnp.where(give_up, jnp.minimum(state.deadline, state.evals + 2), state.deadline)
        return state._replace(watch=watch, deadline=deadline, verdict=jnp.where(give_up, verdict, state.verdict))

    def result(self, state: State, item: Item) -> Solution:
        size = trees.largest(state.point)
        overflowed = (state.evals > 1) & (jnp.isinf(state.residual) | state.watch.is_far(size))
        failure = jnp.where(overflowed, code(Status.DIVERGED), code(Status.NOT_FINITE))
        status = jnp.where((state.status == code(Status.NOT_FINITE)) | ~jnp.isfinite(size), failure, state.status)
        return Solution(state.point, state.residual, state.evals, status, state.history)
