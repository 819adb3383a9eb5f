"""Descent under `Constraints`, by the method of multipliers: a series of descents on the augmented Lagrangian.

A feasible minimum of that function is a minimum of the constrained problem, so the usual test verifies it.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from optax.tree import where

from mso_jax._core import trees
from mso_jax.search.limits import Linearised
from mso_jax.search.local import descent
from mso_jax.search.local.base import Constrained, Minimiser, Outcome, Start
from mso_jax.search.local.descent import Descent
from mso_jax.search.regularity import Verdict, examine_minimum, most_evals

# A violation of one span costs this many times what f changes over one. A run near a solution must not stray.
_FRESH_STIFFNESS, _OWN_STIFFNESS = 30, 3000
_ENOUGH_PROGRESS, _STIFFENING = 0.25, 8  # a constraint whose error falls less in a stage is stiffened
_STAGE_FALL = 0.01  # of the slope, after which the multipliers are worth updating
_MOST_STAGES = 60
_HOPELESS = 10  # stages in a row that leave the worst violation as it was
_TESTED_STIFFNESS = 10, 300, 10_000  # over the curvature: too little hides a minimum, and so does too much
_NEARBY = 0.01  # of the span
_EXACT_PENALTY = 30  # over f's slope; it outweighs the multipliers unless normals are nearly dependent


class State(NamedTuple):
    inner: descent.State
    multipliers: jax.Array
    stiffness: jax.Array
    errors: jax.Array  # of each constraint after the last stage: its violation, or its gap if it has a multiplier
    first_slope: jax.Array  # of this stage
    stages: jax.Array
    idle: jax.Array  # stages
    steps: jax.Array  # in the earlier stages
    running: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AugmentedDescent(Constrained, Minimiser):
    evals_per_step = 2
    patience = 0.5

    @property
    def _descent(self) -> Descent:
        return Descent(self.function, self.space, self.task)

    @property
    def max_steps(self) -> int:
        return 2 * self._descent.max_steps

    @property
    def usual_steps(self) -> int:
        return 4 * self._descent.usual_steps

    @property
    def evals_per_check(self) -> int:
        return (1 + len(_TESTED_STIFFNESS)) * most_evals(self.space.size)

    def value(self, x: jax.Array) -> jax.Array:
        """f, and outside the feasible set a penalty, so that a probe past a constraint does not seem lower."""
        at, (value, gradient) = self.limits.linearised(x), jax.value_and_grad(self._descent.value)(x)
        distance = jnp.sum(trees.divide(jnp.maximum(jnp.abs(self.limits.excess(at.values)) - at.slack, 0), at.sizes))
        price = _EXACT_PENALTY * trees.norm(gradient * self.space.span(x))
        return value + jnp.where(distance == 0, 0, price * distance)

    def init(self, item: Start) -> State:
        inner, zero = self._descent.init(item), jnp.int32(0)
        at, slope = self.limits.linearised(inner.point), jax.grad(self._descent.value)(inner.point)
        change = trees.norm(slope * item.scale)
        sizes = jnp.linalg.norm(at.normals * item.scale[None], axis=1) + jnp.abs(at.values)
        stiffness = jnp.where(change > 0, change, 1) / jnp.where(sizes > 0, sizes, 1) ** 2
        stiffness = jnp.where(item.fresh, _FRESH_STIFFNESS * stiffness, _OWN_STIFFNESS * stiffness)
        none = jnp.zeros_like(stiffness)
        return State(inner, none, stiffness, none + jnp.inf, inner.value + 1, zero, zero, zero, inner.running)

    def step(self, state: State, item: Start) -> State:
        def lagrangian(x: jax.Array) -> jax.Array:
            return self._descent.value(x) + self.limits.penalty(x, state.multipliers, state.stiffness)

        item = item._replace(max_steps=item.max_steps - state.steps)
        point = self._descent.next_point(state.inner, item)
        inner = self._descent.advance(state.inner, item, point, *jax.value_and_grad(lagrangian)(point))
        is_first = state.inner.running & (state.inner.steps == 0)
        return state._replace(
            inner=inner, first_slope=jnp.where(is_first, trees.largest(inner.gradient), state.first_slope)
        )

    def review(self, state: State, item: Start) -> State:
        """Once a stage has done enough, either the run ends or the next stage begins."""
        inner = self._descent.review(state.inner, item)
        state, at = state._replace(inner=inner), self.limits.linearised(inner.point)
        errors = jnp.maximum(at.values, self.limits.floor - state.multipliers / state.stiffness)
        in_noise = (jnp.abs(errors) <= at.slack) & (jnp.abs(errors) >= state.errors) & ~inner.running
        balanced = jnp.all((jnp.abs(errors) <= at.rounding) | in_noise)
        enough = (trees.largest(inner.gradient) < _STAGE_FALL * state.first_slope) & ~balanced
        following = self._next_stage(state, errors, at)
        goes_on = ~balanced & (following.steps < item.max_steps) & jnp.isfinite(inner.value)
        goes_on &= (following.stages < _MOST_STAGES) & (following.idle < _HOPELESS)
        stage_over = state.running & (~inner.running | enough)
        stopped = state._replace(inner=inner._replace(running=jnp.array(False)), running=jnp.array(False))
        return where(stage_over, where(goes_on, following, stopped), state)

    def _next_stage(self, state: State, errors: jax.Array, at: Linearised) -> State:
        sizes = jnp.abs(errors)
        slow = (sizes > _ENOUGH_PROGRESS * state.errors) & (sizes > 4 * at.rounding)
        stuck = jnp.any(slow & (sizes > 0.99 * state.errors)) & jnp.all(slow | (sizes <= at.slack))
        return state._replace(
            inner=descent.reopened(state.inner),
            multipliers=jnp.maximum(state.multipliers + state.stiffness * errors, self.limits.floor),
            stiffness=jnp.where(slow, _STIFFENING * state.stiffness, state.stiffness),
            errors=sizes,
            stages=state.stages + 1,
            idle=jnp.where(stuck, state.idle + 1, 0),
            steps=state.steps + state.inner.steps,
        )

    def result(self, state: State, item: Start) -> Outcome:
        ends, point = self._descent.result(state.inner, item), state.inner.point
        at, start_value = self.limits.linearised(point), self.value(self.space.project(item.point))
        # Of the runs that reach one minimum, the lowest must not be the one that breaks its constraints most.
        value = self._descent.value(point) + 2 * jnp.sum(jnp.abs(state.multipliers * self.limits.excess(at.values)))
        value = jnp.where(self.limits.are_met(at) & jnp.isfinite(ends.value), value, jnp.nan)
        return Outcome(ends.point, value, start_value, ends.settled, ends.steps + state.steps)

    def multipliers(self, x: jax.Array) -> jax.Array:
        return self.limits.multipliers(x, self.limits.linearised(x), jax.grad(self._descent.value)(x))

    def _curvature(self, x: jax.Array, multipliers: jax.Array) -> jax.Array:
        """Roughly, how much the Lagrangian's slope changes over a span."""
        slope = jax.grad(lambda y: self._descent.value(y) + trees.dot(multipliers, self.limits.values(y)))
        span = self.space.span(x)
        changes = jax.vmap(lambda move: slope(self.space.project(x + move)))(jnp.diag(_NEARBY * span)) - slope(x)[None]
        return trees.largest(jnp.nan_to_num(changes, posinf=0, neginf=0) * span[None]) / _NEARBY

    def examine(self, x: jax.Array) -> Verdict:
        f, span = self._descent.value, self.space.span(x)
        at, multipliers = self.limits.linearised(x), self.multipliers(x)
        size = self._curvature(x, multipliers) + trees.norm(jax.grad(f)(x) * span)
        # An inequality that nothing presses on may be the end of a continuum, which its stiffness would hide.
        binds = self.limits.bind(trees.divide(multipliers * at.sizes, size))
        multipliers = jnp.where(binds, multipliers, 0)

        def with_stiffness(factor: jax.Array) -> Verdict:
            stiffness = jnp.where(binds, trees.divide(factor * size, at.sizes**2), 0)
            return examine_minimum(lambda y: f(y) + self.limits.penalty(y, multipliers, stiffness), self.space, x)

        verdicts = jax.tree.map(jnp.asarray, jax.vmap(with_stiffness)(jnp.array(_TESTED_STIFFNESS, x.dtype)))
        best = jnp.argmax(verdicts.regular.astype(jnp.int32) + (verdicts.regular & verdicts.polished))
        verdict = jax.tree.map(lambda column: column[best], verdicts)
        reach, evals = verdict.reach + self.limits.play(x, at), verdicts.evals.sum() + 2 * self.space.size + 4
        return verdict._replace(reach=reach, scale=span, evals=evals)
