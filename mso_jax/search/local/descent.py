"""The local minimiser: projected BFGS with a weak Wolfe line search, one evaluation per step.

Each step evaluates one trial point. What follows depends on the phase that the trial puts the lane in:

    the trial is              the point    the next trial is
    the start                 moves        a short stride downhill
    lower, and flatter        moves        the quasi-Newton step, from the updated curvature
    lower, and still steep    stays        farther along the same line
    not lower                 stays        nearer along the same line
    within the resolution     is final     none
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from optax.tree import where

from mso_jax._core import trees
from mso_jax._core.checks import scalar_valued
from mso_jax._core.functions import BoundFunction
from mso_jax.engine.rows import to_host
from mso_jax.search.local import curvature
from mso_jax.search.local.base import FRESH_STRIDE, Minimiser, Outcome, Start, run_lanes
from mso_jax.search.local.curvature import Curvature
from mso_jax.search.space import Space

_PATIENCE = 60  # steps with no new least value or slope
_ENOUGH_FALL, _ENOUGH_FLATTENING = 1e-4, 0.9  # Wolfe's constants, as in Nocedal and Wright
_LONGEST_STEP = 0.5  # of the span


class Line(NamedTuple):
    """The search along `direction`: the next length to try, between one too short and one too long."""

    direction: jax.Array
    length: jax.Array
    short: jax.Array
    long: jax.Array


class Record(NamedTuple):
    """The least value and slope that reviews have seen, and the step at which either last fell."""

    value: jax.Array
    slope: jax.Array
    step: jax.Array


class State(NamedTuple):
    """Gradients are per unit of the start's `scale`, and over `unit`, so the size of f never matters."""

    point: jax.Array
    value: jax.Array
    gradient: jax.Array
    unit: jax.Array
    start_value: jax.Array
    line: Line
    inverse_hessian: Curvature
    calibrated: jax.Array
    record: Record
    steps: jax.Array
    settled: jax.Array
    running: jax.Array


class Trial(NamedTuple):
    """A point that has been evaluated, in the units of `State`."""

    point: jax.Array
    value: jax.Array
    gradient: jax.Array
    unit: jax.Array
    raw_gradient: jax.Array
    move: jax.Array
    slope_before: jax.Array  # along the move, at each of its ends
    slope_after: jax.Array
    finite: jax.Array
    room: jax.Array  # the span here
    resolution: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Descent(Minimiser):
    evals_per_step = 2

    @property
    def max_steps(self) -> int:
        return min(600 + 100 * self.space.size, 10_000)

    @property
    def usual_steps(self) -> int:
        return min(60 + 8 * self.space.size, 1000)

    def value(self, x: jax.Array) -> jax.Array:
        return scalar_valued(self.evaluate, "f")(x).astype(x.dtype)

    def init(self, item: Start) -> State:
        point = self.space.project(item.point)
        zero, blank, no = jnp.zeros((), point.dtype), jnp.zeros_like(point), jnp.array(False)
        line, inverse_hessian = Line(blank, zero, zero, zero), curvature.identity(point.size, zero)
        record = Record(zero + jnp.inf, zero + jnp.inf, jnp.int32(0))
        return State(
            point, zero, blank, zero, zero, line, inverse_hessian, no, record, jnp.int32(0), no, item.max_steps > 0
        )

    def step(self, state: State, item: Start) -> State:
        point = self.next_point(state, item)
        return self.advance(state, item, point, *jax.value_and_grad(self.value)(point))

    def next_point(self, state: State, item: Start) -> jax.Array:
        return self.space.project(state.point + state.line.length * state.line.direction * item.scale)

    def advance(self, state: State, item: Start, point: jax.Array, value: jax.Array, gradient: jax.Array) -> State:
        """The state once the value and gradient at `next_point` are known."""
        trial, first = self._measure(state, item, point, value, gradient), state.steps == 0
        lower = _is_lower(state, trial)
        accept = state.running & (first | (lower & _is_far_enough(state.line, trial)))
        narrowed, exhausted = _narrow(state, trial, lower)
        settled = (~first & _has_arrived(trial)) | jnp.where(accept, _is_stationary(trial), exhausted)
        steps = state.steps + state.running.astype(jnp.int32)
        return where(accept, self._turn(state, item, trial), state._replace(line=narrowed))._replace(
            start_value=jnp.where(first, trial.value, state.start_value),
            steps=steps,
            settled=jnp.where(state.running, settled, state.settled),
            running=state.running & ~settled & (trial.finite | ~first) & (steps < item.max_steps),
        )

    def _measure(self, state: State, item: Start, point: jax.Array, value: jax.Array, raw: jax.Array) -> Trial:
        tangent = self.space.tangent(point, raw) * item.scale
        unit = jnp.where(state.unit == 0, trees.largest(tangent), state.unit)
        gradient, move = trees.divide(tangent, unit), (point - state.point) / item.scale
        finite = jnp.isfinite(value) & jnp.isfinite(trees.largest(gradient))
        slopes, room = (trees.dot(state.gradient, move), trees.dot(gradient, move)), self.space.span(point) / item.scale
        resolution = self.precision * (jnp.abs(point) / item.scale + 0.01 * jnp.minimum(room, 1))
        return Trial(point, value, gradient, unit, raw, move, *slopes, finite, room, resolution)

    def _turn(self, state: State, item: Start, trial: Trial) -> State:
        """The state that has moved to the trial point, and starts a new line there."""
        on_face, first = functools.partial(self.space.along_face, trial.point, trial.raw_gradient), state.steps == 0
        inverse_hessian, calibrated = _learn(state, on_face(trial.move), on_face(trial.gradient - state.gradient))
        direction = -on_face(inverse_hessian.apply(trial.gradient))
        # Rounding can cost the estimate its definiteness; it then starts again.
        calibrated &= (trees.dot(direction, trial.gradient) < 0) & jnp.isfinite(trees.largest(direction))
        stride = jnp.where(first, item.stride, trees.largest(trial.move))
        direction = jnp.where(
            calibrated, direction, -stride * trees.divide(trial.gradient, trees.largest(trial.gradient))
        )
        # A step below the resolution is tried at the resolution: only the slope there shows convergence.
        length = jnp.maximum(1, trees.divide(3, trees.largest(direction / trial.resolution)))
        length = jnp.minimum(length, trees.divide(1.02 * _LONGEST_STEP, trees.largest(direction / trial.room)))
        line = Line(direction, length, jnp.zeros_like(length), jnp.full_like(length, jnp.inf))
        return State(*trial[:4], state.start_value, line, inverse_hessian, calibrated, *state[8:])

    def review(self, state: State, item: Start) -> State:
        """Ends a lane that only wanders in the rounding noise of f."""
        old, slope = state.record, trees.norm(state.gradient)
        step = jnp.where((state.value < old.value) | (slope < old.slope), state.steps, old.step)
        record = Record(jnp.minimum(state.value, old.value), jnp.minimum(slope, old.slope), step)
        idle = state.running & (state.steps - step > _PATIENCE)
        return state._replace(record=record, settled=state.settled | idle, running=state.running & ~idle)

    def result(self, state: State, item: Start) -> Outcome:
        # So near overflow the gradient overflows, and a start is as useless as one at which f is NaN.
        value = jnp.where(state.value < float(jnp.finfo(state.value.dtype).max) ** 0.8, state.value, jnp.nan)
        return Outcome(self.space.wrap(state.point), value, state.start_value, state.settled, state.steps)


def reopened(state: State) -> State:
    """The state for a descent on a slightly different function, from the same point and with the same curvature."""
    zero = jnp.zeros_like(state.value)
    return state._replace(
        line=state.line._replace(direction=jnp.zeros_like(state.point), length=zero),
        record=Record(zero + jnp.inf, zero + jnp.inf, jnp.int32(0)),
        steps=jnp.int32(0),
        running=jnp.array(True),
    )


def descend(
    f: Callable[..., Any],
    args: tuple[Any, ...],
    space: Space,
    points: np.ndarray,
    max_steps: Any,
    stride: float = FRESH_STRIDE,
    mesh: Mesh | None = None,
) -> Outcome:
    """Where at most `max_steps` of descent (one number, or one a point) take flat points. Nothing is verified."""
    descent = Descent(BoundFunction.of(f, args, "f", space.example), space)
    return to_host(run_lanes(descent, Start.at(points, max_steps, stride, space.span(points), fresh=True), mesh))


def _is_lower(state: State, trial: Trial) -> jax.Array:
    """Armijo's test. Where rounding hides the change in f, the slopes at both ends stand in for it."""
    epsilon, change = trees.epsilon(trial.value), trial.value - state.value
    by_value = change <= _ENOUGH_FALL * trial.slope_before * state.unit
    by_slopes = trial.slope_after <= -0.8 * trial.slope_before
    hidden = jnp.abs(change) <= 4 * epsilon * jnp.abs(trial.value)
    short = trees.largest(trial.move / jnp.minimum(trial.room, 1)) < epsilon ** (1 / 3)
    # Leaving a narrow well flattens the gradient too, but that climbs above the start.
    short &= trial.value <= state.start_value + epsilon**0.5 * jnp.abs(state.start_value)
    closing_in = short & (trees.norm(trial.gradient) < 0.9 * trees.norm(state.gradient))
    return trial.finite & (trial.slope_before < 0) & jnp.where(hidden, by_slopes, by_value | (closing_in & by_slopes))


def _is_far_enough(line: Line, trial: Trial) -> jax.Array:
    at_limit = (line.long == line.short) | (line.length * trees.largest(line.direction / trial.room) > _LONGEST_STEP)
    return at_limit | (trial.slope_after >= _ENOUGH_FLATTENING * trial.slope_before)


def _has_arrived(trial: Trial) -> jax.Array:
    """Whether a move of a few roundings has halved the slope."""
    return (
        trial.finite
        & (trees.largest(trial.move / trial.resolution) < 4.5)
        & (trial.slope_after >= 0.5 * trial.slope_before)
    )


def _is_stationary(trial: Trial) -> jax.Array:
    return trial.finite & (trees.largest(trial.gradient) == 0)


def _learn(state: State, move: jax.Array, change: jax.Array) -> tuple[Curvature, jax.Array]:
    """The inverse Hessian after one more secant. The first secant sets its scale."""
    scale = trees.dot(move, change) / trees.dot(change, change)
    usable = (state.steps > 0) & (scale > 0) & jnp.isfinite(scale)
    prior = where(state.calibrated, state.inverse_hessian, curvature.identity(move.size, scale))
    return where(usable, prior.update(move, change), state.inverse_hessian), state.calibrated | usable


def _narrow(state: State, trial: Trial, lower: jax.Array) -> tuple[Line, jax.Array]:
    """The line search after a trial that was too short (`lower`) or too long, and whether it has no room left."""
    line, realised = state.line, (trial.value - state.value) / (trial.unit * trial.slope_before)
    short, long = jnp.where(lower, line.length, line.short), jnp.where(lower, line.long, line.length)
    parabola = jnp.where(realised < 0, jnp.maximum(0.5 / (1 - realised), 0.1), 0.5)
    length = jnp.where(jnp.isinf(long), 3 * short, jnp.where(short > 0, (short + long) / 2, parabola * long))
    closed = long - short < 0.01 * short  # settle for the short end
    exhausted = (length * trees.largest(line.direction / trial.resolution) < 2) | (line.short == line.long)
    return Line(line.direction, jnp.where(closed, short, length), short, jnp.where(closed, short, long)), exhausted
