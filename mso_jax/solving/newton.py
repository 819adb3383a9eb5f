"""The default solver's strongest stage: a smoothed, shifted Newton method in units that it measures.

With scales s, the point is `z = prox(h)`, and it seeks a zero of Robinson's normal map `s F(z) + (h - z) / s`.
The corners of `prox` are rounded by a width that fades, as in an interior-point method. A shift, which also
fades, makes each step a proximal one, and is raised wherever a step could lead to a maximum or a saddle.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from mso_jax._core import linear, trees
from mso_jax._core.functions import full_precision
from mso_jax.engine import LaneProgram, Pace
from mso_jax.solving import scales
from mso_jax.solving.corrections import Slope
from mso_jax.solving.precise import Flat, Precise
from mso_jax.solving.problem import Item, code
from mso_jax.solving.solution import CANDIDATE, TOO_SLOW, History, Solution, Status

_MOST_STEPS = 200
_IDLE_STEPS = 15  # near a solution; enough for the shift to fall below any eigenvalue that counts
_EXACT = 50  # rounding errors
_MOST_RESCALING = 4  # in one step; a scale that jumps spoils what the shift and the width have learned
_ZERO = 1e-4  # a coordinate under this share of its peak is found to absolute accuracy

_FIRST_WIDTH, _WIDTH_FALL = 0.3, 0.1  # of the residual in each coordinate
_FIRST_SHIFT, _SHIFT_FALL, _SHIFT_RISE = 1e-2, 0.2, 3  # the balanced Jacobian has entries of about 1
_LEAST_SHIFT, _SHIFT_AFTER_FAILURE, _HOPELESS_SHIFT = 1e-14, 1e-4, 1e12
_SHIFT_OVER_ERROR = 1e-4  # a smaller shift gains nothing yet, and lets noise carry the point along a continuum
_LEAST_STIFFENING, _STIFFENING_RISE = 1e-6, 4
_ACROSS = 1e-4  # enough to outweigh rounding, and too little to hide a negative curvature

_MOST_HALVINGS = 12
_SHORT_STEP = 0.2  # of the full one
_LONGEST_MOVE = 10  # times the point's own size


class Iterate(NamedTuple):
    lifted: jax.Array  # h
    width: jax.Array


class State(NamedTuple):
    at: Iterate
    scale: jax.Array
    shift: jax.Array
    stiffening: jax.Array  # a further shift, on the coordinates that have curvature
    peak: jax.Array  # each coordinate's largest size so far
    best: jax.Array  # the point of least error, with its zeros made exact
    left: jax.Array  # what the constraints leave of F there
    error: jax.Array  # that, over the terms of F
    idle: jax.Array  # steps since then
    steps: jax.Array
    evals: jax.Array
    running: jax.Array
    history: History | None


class _Model(NamedTuple):
    """The linearisation at one iterate, in scaled coordinates."""

    z: jax.Array
    residual: jax.Array
    shifts: jax.Array
    solve: Callable[[jax.Array], jax.Array]
    by_width: jax.Array  # the residual's slope in the width
    move_in_z: Callable[[jax.Array, jax.Array], jax.Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Newton(LaneProgram):
    """A lane program. Its first step only measures the scales and the first width.

    Attributes:
        from_start: Whether to set out from the user's start. Slow steps often leave a worse place to begin.
    """

    precise: Precise
    from_start: Any

    @property
    def pace(self) -> Pace:
        scratch = 8 * 4 * self.precise.size**2
        return Pace(15, 3, keeps_lane=self.precise.problem.history_length > 0, scratch_bytes=scratch)

    def _can_afford(self, evals: jax.Array) -> jax.Array:
        return evals < self.precise.problem.max_evals - (self.precise.size + _MOST_HALVINGS + 2)

    def init(self, item: Item) -> State:
        flat, so_far = Flat(self.precise, item), self.precise.problem.so_far(item)
        z = flat.project(jnp.where(self.from_start, flat.flatten(item.start), flat.flatten(so_far.value)))
        zero = jnp.zeros((), flat.dtype)
        counts = jnp.int32(0), jnp.int32(0), so_far.evals, self._can_afford(so_far.evals)
        shifts = zero + _FIRST_SHIFT, zero
        return State(
            Iterate(z, zero), jnp.ones_like(z), *shifts, jnp.abs(z), z, z, zero + jnp.inf, *counts, so_far.history
        )

    def running(self, state: State) -> jax.Array:
        return state.running

    def step(self, state: State, item: Item) -> State:
        flat, first = Flat(self.precise, item), state.steps == 0
        z, prox_slope = jax.linearize(lambda at: _point(flat, at, state.scale), state.at)
        z = jnp.where(first, state.at.lifted, z)
        value, peak = flat.field(z), jnp.maximum(state.peak, jnp.abs(z))
        jacobian = flat.matrix(flat.slope(z, value, peak))
        scale = _balanced(flat, jacobian, value, jnp.maximum(jnp.abs(z), 0.01 * jnp.abs(flat.flatten(item.start))))
        scale = jnp.where(first, scale, jnp.clip(scale, state.scale / _MOST_RESCALING, state.scale * _MOST_RESCALING))
        scale = jnp.sqrt(flat.usable(scale**2))
        point = flat.prox(z - scale**2 * value, scale**2)
        left, terms = (z - point) / scale**2, _terms(z, value, jacobian, scale, peak)
        error = jnp.where(jnp.isnan(value).any(), jnp.nan, trees.largest(trees.divide(left, terms)))

        with full_precision():
            model, stiffening = _linearise(state, z, value, jacobian, prox_slope, flat.epsilon)
            at, moved, length, trials = _search_line(flat, state, model, peak, skip=first | ~state.running)
        # The same z, and the same normal to the domain there, in the new scales.
        at = at._replace(lifted=moved + (at.lifted - moved) * (scale / state.scale) ** 2)
        at = optax.tree.where(first, Iterate(z, _first_width(flat, z, point, scale)), at)

        shift = jnp.where(first, state.shift, _next_shift(state.shift, length, error))
        evals = state.evals + z.size + 1 + trials
        # Where rounded data leave a continuum without an exact zero, later points only drift along it.
        better = jnp.where(first, error < jnp.inf, error < trees.largest(trees.divide(state.left, terms)) / 2)
        best, left, least = optax.tree.where(better, (point, left, error), (state.best, state.left, state.error))
        idle = jnp.where(better, 0, state.idle + 1)
        patience = jnp.where(least < flat.epsilon**0.7, 1, jnp.where(_is_near(least, flat), _IDLE_STEPS, _MOST_STEPS))
        goes_on = (least > _EXACT * flat.epsilon) & (idle < patience) & ~jnp.isnan(error)
        goes_on &= (shift < _HOPELESS_SHIFT) & (state.steps < _MOST_STEPS)
        history = state.history and state.history.with_visit(*flat.rounded(z), state.evals, evals)
        counts = idle, state.steps + 1, evals, goes_on & self._can_afford(evals)
        following = State(at, scale, shift, stiffening, peak, best, left, least, *counts, history)
        return optax.tree.where(state.running, following, state)

    def has_arrived(self, state: State, item: Item) -> jax.Array:
        return _is_near(state.error, Flat(self.precise, item))

    def result(self, state: State, item: Item) -> Solution:
        problem, flat, arrived = self.precise.problem, Flat(self.precise, item), self.has_arrived(state, item)
        so_far = problem.so_far(item)
        point, residual = flat.rounded(state.best)
        if problem.tol is None:
            status = jnp.where(arrived, code(CANDIDATE), code(TOO_SLOW))
        else:
            status = jnp.where(arrived, code(Status.PRECISION_LIMIT), code(TOO_SLOW))
            status = jnp.where(residual <= problem.tol, code(Status.CONVERGED), status)
        status = jnp.where((so_far.evals == 0) & ~jnp.isfinite(residual), code(Status.NOT_FINITE), status)
        worse = (status == TOO_SLOW) & ~(residual < so_far.residual)
        point, residual = optax.tree.where(worse, (so_far.value, so_far.residual), (point, residual))
        return Solution(point, residual, state.evals, status, state.history, so_far.checks)


def _is_near(error: jax.Array, flat: Flat) -> jax.Array:
    """Whether a point is worth checking. Where solutions are not isolated, the steps may never quite settle."""
    return error < flat.epsilon**0.4


def _point(flat: Flat, at: Iterate, scale: jax.Array) -> jax.Array:
    return flat.smoothed_prox(at.lifted, scale**2, at.width * scale)


def _balanced(flat: Flat, jacobian: jax.Array, value: jax.Array, size: jax.Array) -> jax.Array:
    first = scales.from_terms(jacobian, value, size)
    balanced = scales.balanced(jacobian, first)
    return balanced if flat.is_convex else jnp.minimum(balanced, first)  # or a step could pass a sphere's centre


def _terms(z: jax.Array, value: jax.Array, jacobian: jax.Array, scale: jax.Array, peak: jax.Array) -> jax.Array:
    """The size of the terms in each row of F. The last is what rounding in z makes of a row with few others."""
    size = jnp.maximum(jnp.abs(z), _ZERO * peak)
    return Slope.dense(jacobian).row_sizes(size) + jnp.abs(value) + 0.01 * size / scale**2


def _first_width(flat: Flat, z: jax.Array, arrival: jax.Array, scale: jax.Array) -> jax.Array:
    """It follows the residual, but moves no coordinate by more than its own size or its room."""
    room = flat.room()
    limits = jnp.where(room > 0, jnp.minimum(jnp.where(z == 0, 1, jnp.abs(z)), room) / scale, jnp.inf)
    width = jnp.minimum(_FIRST_WIDTH * trees.norm((z - arrival) / scale) / z.size**0.5, limits.min())
    return jnp.where(jnp.any(room > 0), width, 0)


def _linearise(
    state: State, z: jax.Array, value: jax.Array, jacobian: jax.Array, prox_slope: Any, epsilon: float
) -> tuple[_Model, jax.Array]:
    scale, (lifted, width), identity = state.scale, state.at, jnp.eye(z.size, dtype=z.dtype)

    def move_in_z(move: jax.Array, widening: jax.Array) -> jax.Array:
        return prox_slope(Iterate(scale * move, widening)) / scale

    def times_free(matrix: jax.Array) -> jax.Array:
        """`matrix` times the slope of `prox`, which is symmetric, and a projector once the width is 0."""
        return jax.vmap(move_in_z, (0, None))(matrix, jnp.zeros_like(width))

    balanced = scale[:, None] * jacobian * scale[None]
    is_curved = jnp.abs(balanced + balanced.T).sum(axis=1) > epsilon**0.5  # multipliers are not
    coupled, free = times_free(balanced), times_free(identity)

    def shifted(stiffening: jax.Array) -> tuple[jax.Array, jax.Array]:
        shifts = state.shift + jnp.where(is_curved, stiffening, 0)
        return shifts, coupled + (shifts[:, None] - 1) * free + identity

    def on_the_face(stiffening: jax.Array) -> jax.Array:
        """The system times the slope of `prox`, with a little added across the face, where that is zero."""
        across = _ACROSS * (identity - free)
        return times_free(shifted(stiffening)[1].T - across) + across

    stiffening = _least_stiffening(on_the_face, balanced, state, epsilon)
    shifts, system = shifted(2 * stiffening)  # the least would leave it nearly singular
    by_width = move_in_z(jnp.zeros_like(z), jnp.ones_like(width))
    by_width = jnp.sum(balanced * by_width[None], axis=1) + (shifts - 1) * by_width
    residual = scale * value + (lifted - z) / scale
    return _Model(z, residual, shifts, linear.solver(system), by_width, move_in_z), stiffening


def _least_stiffening(
    matrix: Callable[[jax.Array], jax.Array], balanced: jax.Array, state: State, epsilon: float
) -> Any:
    """Rises until `S + A'A / shift` is positive definite, for the matrix's symmetric part S and skew part A.

    For a gradient that says that the Hessian is, and for a Lagrangian that the augmented Hessian is. A rotation
    passes even if it spirals outwards, since its zero is a game's solution.
    """

    def is_stable(stiffening: jax.Array) -> jax.Array:
        both = matrix(stiffening)
        skew, margin = (both - both.T) / 2, epsilon**0.55 * jnp.eye(len(both), dtype=both.dtype)
        return linear.is_definite(both - skew + skew.T @ skew / jnp.maximum(state.shift, epsilon**0.45) + margin)

    def attempt(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        stable = is_stable(carry[0]) | ~(carry[0] < _HOPELESS_SHIFT)
        return jnp.where(stable, carry[0], jnp.maximum(_STIFFENING_RISE * carry[0], _LEAST_STIFFENING)), stable

    symmetric = balanced + balanced.T
    is_dominant = jnp.all(jnp.abs(symmetric).sum(axis=1) <= 2 * jnp.diag(symmetric) + state.shift)
    eased = state.stiffening / _STIFFENING_RISE
    eased = jnp.where(is_dominant | (eased < _LEAST_STIFFENING / 100), 0, eased)
    needless = is_dominant | (state.steps == 0) | ~state.running
    return jax.lax.while_loop(lambda carry: ~carry[1], attempt, (eased, needless))[0]


def _search_line(
    flat: Flat, state: State, model: _Model, peak: jax.Array, skip: jax.Array
) -> tuple[Iterate, jax.Array, jax.Array, jax.Array]:
    """The next iterate, its z, the share of the full step that reaches it (0 if none will do), and the trials.

    A step must shrink the residual, or the next Newton correction, which is the better guide in a curved valley.
    """
    scale, (lifted, width) = state.scale, state.at
    bounded = jnp.maximum(jnp.sum(flat.room() > 0, dtype=width.dtype), 1)

    def merits(residual: jax.Array, width: jax.Array) -> jax.Array:
        squares = jnp.stack([trees.dot(x, x) for x in (residual, model.solve(residual))])
        return jnp.sqrt(squares + bounded * width**2)

    before = merits(model.residual, width)
    widening = jnp.minimum(_WIDTH_FALL * before[0] / jnp.sqrt(bounded) - width, 0)
    move = -model.solve(model.residual + model.by_width * widening)
    reach = _LONGEST_MOVE * trees.largest(jnp.where(peak > 0, peak, 1) / scale)
    longest = jnp.fmin(1, reach / trees.largest(model.move_in_z(move, widening)))

    def iterate(length: jax.Array) -> Iterate:
        return Iterate(lifted + length * scale * move, width + length * widening)

    def attempt(carry: Any) -> Any:
        length, trials, _, _ = carry
        z = _point(flat, at := iterate(length), scale)
        after = merits(scale * flat.field(z) + (at.lifted - z + model.shifts * (z - model.z)) / scale, at.width)
        good = (after[0] <= (1 - 0.01 * length) * before[0]) | (after[1] <= (1 - 0.25 * length) * before[1])
        return jnp.where(good, length, length / 2), trials + 1, good, z

    def unfinished(carry: Any) -> jax.Array:
        return ~carry[2] & (carry[1] < _MOST_HALVINGS) & ~skip & jnp.isfinite(trees.largest(move))

    length, trials, good, z = jax.lax.while_loop(unfinished, attempt, (longest, jnp.int32(0), np.False_, model.z))
    at, z = optax.tree.where(good, (iterate(length), z), (state.at, model.z))
    return at, z, jnp.where(good, length, 0), trials


def _next_shift(shift: jax.Array, length: jax.Array, error: jax.Array) -> jax.Array:
    least = jnp.maximum(_SHIFT_OVER_ERROR * error, _LEAST_SHIFT)
    factor = jnp.where(length == 1, _SHIFT_FALL, jnp.where(length >= _SHORT_STEP, 1, _SHIFT_RISE))
    after_failure = jnp.maximum(_SHIFT_RISE**3 * shift, _SHIFT_AFTER_FAILURE)
    return jnp.where(length > 0, jnp.maximum(factor.astype(shift.dtype) * shift, least), after_failure)
