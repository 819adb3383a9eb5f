"""The default solver's first, cheapest stage: optimistic steps of a measured length."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from mso_jax import domains
from mso_jax._core import trees
from mso_jax._core.trees import Tree
from mso_jax.engine import Pace
from mso_jax.solving.iterating import Iteration, State
from mso_jax.solving.problem import Item

_PROBE = 1e-3  # the first step's length, over |z|
_STEP = 0.5  # over the last secant's slope; at 0.58 a plain rotation stops contracting
_MOST_GROWTH = 3
_REVIEW_EVERY = 23  # steps; a refill costs about five
_LONGER_PERIOD = 1.4  # each time the leaves are balanced: over a short one, a slow leaf only looks settled
_LEAST_COSINE = 0.1  # between a leaf's move and the change in its part of F, which a rotation sets at right angles


class _Last(NamedTuple):
    value: Tree
    step: jax.Array
    stride: jax.Array  # the length of the move
    most_growth: jax.Array

    @classmethod
    def before_probing(cls, point: Tree, size: jax.Array) -> "_Last":
        zero = jnp.zeros_like(size)
        return cls(optax.tree.zeros_like(point), zero, _PROBE / _STEP * jnp.where(size > 0, size, 1), zero)


class _Balance(NamedTuple):
    """A factor on each leaf's step, and where the period that will revise it began."""

    factors: Tree
    point: Tree
    value: Tree
    due: jax.Array  # the evaluation at which it ends

    def revised(self, point: Tree, value: Tree, evals: jax.Array) -> "_Balance":
        """Halfway to each leaf's Barzilai-Borwein step. For two players, that weighs how far each has to travel."""

        def factor(old: jax.Array, move: jax.Array, change: jax.Array) -> jax.Array:
            work = jnp.abs(trees.dot(move, change)) + _LEAST_COSINE * trees.norm(move) * trees.norm(change)
            return jnp.sqrt(old * trees.dot(move, move) / work).astype(old.dtype)

        new = jax.tree.map(factor, self.factors, optax.tree.sub(point, self.point), optax.tree.sub(value, self.value))
        is_measured = jnp.isfinite(trees.total(jax.tree.map(jnp.log, new)))
        factors = optax.tree.where(is_measured, optax.tree.scale(1 / trees.largest(new), new), self.factors)
        return _Balance(factors, point, value, (_LONGER_PERIOD * evals.astype(jnp.float32)).astype(evals.dtype))


def _length(tree: Tree, balance: _Balance | None, power: float) -> jax.Array:
    """In the metric of the factors: `power` is -1/2 for a move, and 1/2 for a value of F."""
    if balance is None:
        return trees.norm(tree)
    return trees.norm(jax.tree.map(lambda leaf, factor: trees.norm(leaf) * factor**power, tree, balance.factors))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Optimistic(Iteration):
    """`z <- prox(z - g F - min(g, g_before) dF)`. The first move is a short probe.

    Attributes:
        balances: Whether each leaf of the point gets a step of its own, for want of a Jacobian to scale by.
    """

    balances: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def pace(self) -> Pace:
        return super().pace._replace(review_every=_REVIEW_EVERY)

    def first_opt_state(self, point: Tree) -> tuple[_Last, _Balance | None]:
        last = _Last.before_probing(point, trees.norm(point))
        ones = jax.tree.map(lambda _: jnp.ones_like(last.step), point)
        return last, _Balance(ones, point, last.value, jnp.int32(0)) if self.balances else None

    def next_point(self, state: State, value: Tree) -> tuple[Tree, tuple[_Last, _Balance | None]]:
        last, balance = state.opt_state
        first, change = last.step == 0, optax.tree.sub(value, last.value)
        reach = _STEP * last.stride / _length(change, balance, 0.5)
        step = jnp.where(first, reach, jnp.fmin(reach, last.most_growth * last.step))
        factors = jax.tree.map(lambda _: 1, value) if balance is None else balance.factors

        def pushed(z: jax.Array, value: jax.Array, change: jax.Array, factor: jax.Array) -> jax.Array:
            ahead = trees.add_scaled(z, -factor * step, value)
            return trees.add_scaled(ahead, -factor * jnp.minimum(step, last.step), change)

        target = jax.tree.map(pushed, state.point, value, change, factors)
        point = domains.prox(self.problem.terms, target, jax.tree.map(lambda factor: factor * step, factors))
        stride = _length(optax.tree.sub(point, state.point), balance, -0.5)
        most_growth = jnp.where(first, 1 / _PROBE, _MOST_GROWTH).astype(step.dtype)
        return point, (_Last(value, step, stride, most_growth), balance)

    def review(self, state: State, item: Item) -> State:
        state = super().review(state, item)
        last, balance = state.opt_state
        if balance is None:
            return state
        revised = balance.revised(state.point, last.value, state.evals)
        # The old step means nothing in the new metric. A probe as long as the last move does not set the point back.
        afresh = _Last.before_probing(state.point, last.stride / _PROBE), revised
        return state._replace(opt_state=optax.tree.where(state.evals >= balance.due, afresh, state.opt_state))
