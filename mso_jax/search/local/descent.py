"""The local minimiser: projected BFGS with a weak Wolfe line search, one evaluation per step."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from optax.tree import where

from mso_jax import engine
from mso_jax._core import trees
from mso_jax._core.checks import scalar_valued
from mso_jax._core.functions import BoundFunction, full_precision
from mso_jax.engine import LaneProgram
from mso_jax.engine.rows import to_host
from mso_jax.search.local import curvature
from mso_jax.search.local.base import FRESH_STRIDE, Outcome, Start
from mso_jax.search.local.curvature import Curvature
from mso_jax.search.space import Space

_MAX_HESSIAN = 256
_PATIENCE = 60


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
    """Gradients are per unit of the domain's extent, and over `unit`, so their scale never matters."""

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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Descent(LaneProgram):
    objective: BoundFunction
    space: Space

    evals_per_step = 2
    least_rounds = 1

    @property
    def max_steps(self) -> int:
        return min(600 + 100 * self.space.size, 10_000)

    @property
    def evals_per_check(self) -> int:
        return self.space.size + 6

    def _value(self, x: jax.Array) -> jax.Array:
        return scalar_valued(self.objective, "f")(self.space.unflatten(x)).astype(x.dtype)

    def init(self, item: Start) -> State:
        point = self.space.project(item.point)
        zero, blank, no = jnp.zeros((), point.dtype), jnp.zeros_like(point), jnp.array(False)
        line, inverse_hessian = Line(blank, zero, zero, zero), curvature.identity(point.size, zero)
        record = Record(zero + jnp.inf, zero + jnp.inf, jnp.int32(0))
        return State(point, zero, blank, zero, zero, line, inverse_hessian, no, record, jnp.int32(0), no, ~no)

    def running(self, state: State) -> jax.Array:
        return state.running

    def step(self, state: State, item: Start) -> State:
        space, line, first = self.space, state.line, state.steps == 0
        trial = space.project(state.point + line.length * line.direction * space.extent)
        value, raw = jax.value_and_grad(self._value)(trial)
        tangent = space.tangent(trial, raw) * space.extent
        unit = jnp.where(first, trees.largest(tangent), state.unit)
        gradient = trees.divide(tangent, unit)
        finite = jnp.isfinite(value) & jnp.isfinite(trees.largest(gradient))

        move = (trial - state.point) / space.extent
        before, after = trees.dot(state.gradient, move), trees.dot(gradient, move)
        lower = finite & (before < 0) & self._is_lower(state, value, gradient, move, before, after)
        at_limit = (line.long == line.short) | (line.length * trees.largest(line.direction) > 0.5)
        accept = state.running & (first | (lower & ((after >= 0.9 * before) | at_limit)))

        def on_face(vector: jax.Array) -> jax.Array:
            return space.along_face(trial, raw, vector)

        inverse_hessian, calibrated = _learn(state, on_face(move), on_face(gradient - state.gradient), accept & ~first)
        direction = -on_face(inverse_hessian.apply(gradient))
        # Rounding can cost the estimate its definiteness; it then starts again.
        calibrated &= ~accept | (trees.dot(direction, gradient) < 0) & jnp.isfinite(trees.largest(direction))
        stride = jnp.where(first, item.stride, trees.largest(move))
        direction = jnp.where(calibrated, direction, -stride * trees.divide(gradient, trees.largest(gradient)))

        # A step below the resolution is tried at the resolution: only the slope there shows convergence.
        resolution = space.resolution(trial) / space.extent
        length = jnp.maximum(1, trees.divide(3, trees.largest(direction / resolution)))
        length = jnp.minimum(length, trees.divide(0.51, trees.largest(direction)))
        narrowed, failed = _narrow(line, lower, (value - state.value) / (unit * before), resolution)
        arrived = ~first & finite & (trees.largest(move / resolution) < 4.5) & (after >= 0.5 * before)
        settled = arrived | jnp.where(accept, finite & (trees.largest(gradient) == 0), failed)
        steps = state.steps + state.running.astype(jnp.int32)
        start_value = jnp.where(first, value, state.start_value)
        point, value, gradient = where(accept, (trial, value, gradient), state[:3])
        return State(
            point,
            value,
            gradient,
            unit,
            start_value,
            where(accept, Line(direction, length, jnp.zeros_like(length), jnp.full_like(length, jnp.inf)), narrowed),
            inverse_hessian,
            calibrated,
            state.record,
            steps,
            jnp.where(state.running, settled, state.settled),
            state.running & ~settled & (finite | ~first) & (steps < item.max_steps),
        )

    def _is_lower(
        self, state: State, value: jax.Array, gradient: jax.Array, move: jax.Array, before: jax.Array, after: jax.Array
    ) -> jax.Array:
        """Armijo's test. Where rounding hides the change in f, the slopes at both ends stand in for it."""
        epsilon, by_slopes = trees.epsilon(value), after <= -0.8 * before
        hidden = jnp.abs(value - state.value) <= 4 * epsilon * jnp.abs(value)
        closing_in = (trees.largest(move) < epsilon ** (1 / 3)) & (
            trees.norm(gradient) < 0.9 * trees.norm(state.gradient)
        )
        by_value = value - state.value <= 1e-4 * before * state.unit
        return jnp.where(hidden, by_slopes, by_value | (closing_in & by_slopes))

    def review(self, state: State, item: Start) -> State:
        """Ends a lane that only wanders in the rounding noise of f."""
        old, slope = state.record, trees.norm(state.gradient)
        step = jnp.where((state.value < old.value) | (slope < old.slope), state.steps, old.step)
        record = Record(jnp.minimum(state.value, old.value), jnp.minimum(slope, old.slope), step)
        idle = state.running & (state.steps - step > _PATIENCE)
        return state._replace(record=record, settled=state.settled | idle, running=state.running & ~idle)

    def result(self, state: State, item: Start) -> Outcome:
        return Outcome(state.point, state.value, state.start_value, state.settled, state.steps)

    def is_regular(self, point: jax.Array, radius: jax.Array) -> jax.Array:
        space = self.space
        if space.size > _MAX_HESSIAN:
            return jnp.array(False)

        def gradient(x: jax.Array) -> jax.Array:
            return space.tangent(x, jax.grad(self._value)(x)) * space.extent

        try:
            hessian = jax.jacfwd(gradient)(point) * space.extent
        except (TypeError, ValueError, NotImplementedError):  # f has no second derivative that JAX can take
            return jnp.array(False)
        raw, eye = jax.grad(self._value)(point), jnp.eye(space.size, dtype=point.dtype)
        face = jax.vmap(lambda v: space.along_face(point, raw, v))(eye)
        with full_precision():
            hessian = face @ hessian @ face
            stiff = 2 * space.size * trees.largest(hessian)
            curvatures, axes = jnp.linalg.eigh(hessian + jnp.where(stiff > 0, stiff, 1) * (eye - face))
            newton = axes @ (gradient(point) @ axes / curvatures)
            softest = face @ axes[:, 0]
            # A constraint that is only just active gives a face that is no projector.
            clear_face = trees.largest(face @ face - face) < 0.01
        # One that is active only by rounding may hide a continuum that leaves the face.
        absorbed = jnp.abs(raw - space.tangent(point, raw)) * space.extent
        clear_face &= jnp.all((jnp.diag(face) > 0.01) | (absorbed > trees.largest(hessian) * radius))

        def follows_model(offset: jax.Array) -> jax.Array:
            """Fails near an inflection, where the Hessian is positive but changes sign close by."""
            slope = trees.dot(gradient(space.project(point + offset * softest * space.extent)), softest)
            return (
                jnp.abs(slope - curvatures[0] * offset * trees.dot(softest, softest)) <= 0.75 * curvatures[0] * radius
            )

        holds = jax.vmap(follows_model)(jnp.array([-2, 2], point.dtype) * radius).all()
        # On a continuum, rounding alone can make the least curvature positive.
        definite = curvatures[0] > 300 * trees.epsilon(point) * trees.largest(hessian)
        return clear_face & definite & (trees.norm(newton) < radius / 4) & holds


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
    descent, count = Descent(BoundFunction.of(f, args, "f", space.example), space), len(points)
    starts = Start(points, np.full(count, max_steps, np.int32), np.full(count, stride, points.dtype))
    return to_host(engine.run(descent, starts, mesh=mesh))


def _learn(state: State, move: jax.Array, change: jax.Array, accepted: jax.Array) -> tuple[Curvature, jax.Array]:
    """The inverse Hessian after one more secant. The first secant sets its scale."""
    scale = trees.dot(move, change) / trees.dot(change, change)
    usable = accepted & (scale > 0) & jnp.isfinite(scale)
    prior = where(state.calibrated, state.inverse_hessian, curvature.identity(move.size, scale))
    return where(usable, prior.update(move, change), state.inverse_hessian), state.calibrated | usable


def _narrow(line: Line, lower: jax.Array, realised: jax.Array, resolution: jax.Array) -> tuple[Line, jax.Array]:
    """The line search after a trial that was too short (`lower`) or too long, and whether it has failed.

    `realised` is the change in f over the change that its slope predicted.
    """
    short, long = jnp.where(lower, line.length, line.short), jnp.where(lower, line.long, line.length)
    parabola = jnp.where(realised < 0, jnp.maximum(0.5 / (1 - realised), 0.1), 0.5)
    length = jnp.where(jnp.isinf(long), 3 * short, jnp.where(short > 0, (short + long) / 2, parabola * long))
    closed = long - short < 0.01 * short  # settle for the short end
    failed = (length * trees.largest(line.direction / resolution) < 2) | (line.short == line.long)
    return Line(line.direction, jnp.where(closed, short, length), short, jnp.where(closed, short, long)), failed
