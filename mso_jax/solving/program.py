"""The lane program that drives an optax transformation to a zero of F."""

import contextlib
import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from mso_jax import _tree, domains
from mso_jax._static import Bundle
from mso_jax._tree import Tree
from mso_jax.domains import Domains
from mso_jax.minmax.method import Driver, declared_domain, iterate, on_trial
from mso_jax.solving.solution import History, Solution, Status
from mso_jax.solving.stopping import RUNNING, Gauge, Watch, code

# A method whose steps vanish in rounding has converged if it is within this factor of the default tolerance.
_NEAR_ENOUGH = 100


def full_precision() -> contextlib.AbstractContextManager[Any]:
    """Accelerators round matrix products to TF32 or bfloat16 unless the user has chosen otherwise."""
    return jax.default_matmul_precision(jax.config.jax_default_matmul_precision or "highest")  # type: ignore[attr-defined]


def as_arguments(args: Any) -> tuple[Any, ...]:
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, such as args=(value,), got {type(args).__name__}")
    return tuple(args)


class Item(NamedTuple):
    """One lane's own data."""

    start: Tree
    args: dict[int, Any]  # the batched leaves of `args`, by position


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BoundFunction:
    """A user's function with its shared arguments."""

    function: Bundle
    args: Bundle

    @classmethod
    def of(cls, function: Any, args: Any, name: str) -> "BoundFunction":
        if not callable(function):
            raise TypeError(f"{name} must be a function, got {type(function).__name__}")
        return cls(Bundle(function), Bundle(as_arguments(args)))

    def __call__(self, point: Tree, own_args: dict[int, Any] | None = None) -> Any:
        leaves, structure = jax.tree.flatten(self.args.open())
        merged = [(own_args or {}).get(position, leaf) for position, leaf in enumerate(leaves)]
        with full_precision():
            return self.function.open()(point, *jax.tree.unflatten(structure, merged))

    def field(self, point: Tree, own_args: dict[int, Any] | None = None) -> Tree:
        """The function's value, checked to be a vector like `point`."""
        value = self(point, own_args)
        if _tree.describe(value) != _tree.describe(point):
            raise ValueError(
                f"F must return the structure and shapes of z: z is {_tree.describe(point)}, "
                f"but F(z) is {_tree.describe(value)}"
            )
        return _tree.cast_like(value, point)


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

    def domain(self, point: Tree) -> Domains:
        declared = declared_domain(self.method, point)
        return declared if self.given_domain is None else self.given_domain

    def init(self, item: Item) -> State:
        domains.check(self.domain(item.start), item.start)
        point = domains.project(self.domain(item.start), item.start)
        finite = jnp.isfinite(_tree.largest(point))
        residual = jnp.zeros((), _tree.scalar_dtype(point))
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
        residual = _tree.norm(tangent)
        if state.gauge is None:
            tolerance, gauge = jnp.asarray(self.tol, residual.dtype), None
        else:
            residual = jnp.maximum(residual, _tree.largest(tangent))  # squares of a tiny F underflow
            tolerance, gauge = state.gauge.measure(state.point, value)

        evals = state.evals + running.astype(jnp.int32)
        status = jnp.where(evals >= state.deadline, state.verdict, RUNNING)
        status = jnp.where(jnp.isfinite(residual) | on_trial(state.opt_state), status, code(Status.NOT_FINITE))
        status = jnp.where(running, jnp.where(residual <= tolerance, code(Status.CONVERGED), status), state.status)

        point, opt_state = self._advance(state, value, domain, last=evals + 1 >= state.deadline)
        if gauge is not None:
            # A start too good for the method to move needs a nudge, or the slope would stay unknown.
            unmoved = (evals == 1) & (_tree.largest(optax.tree.sub(point, state.point)) == 0)
            point = _tree.add_scaled(point, jnp.where(unmoved, 4 * _tree.epsilon(point), 0), point)
        point = optax.tree.where(status == RUNNING, domains.project(domain, point), state.point)
        if gauge is not None:
            gauge = gauge._replace(stride=_tree.norm(optax.tree.sub(point, state.point)))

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
        size = _tree.largest(state.point)
        overflowed = (state.evals > 1) & (jnp.isinf(state.residual) | state.watch.is_far(size))
        failure = jnp.where(overflowed, code(Status.DIVERGED), code(Status.NOT_FINITE))
        status = jnp.where((state.status == code(Status.NOT_FINITE)) | ~jnp.isfinite(size), failure, state.status)
        return Solution(state.point, state.residual, state.evals, status, state.history)
