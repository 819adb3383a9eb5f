"""The stage that decides whether a point is a solution, in a way that no coordinate's unit can sway.

It takes Newton steps from the point, each from a fresh linearisation, in float64 where it can. They must
stay close, shrink, and end at a point where every coordinate's correction is tiny and F truly vanishes.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from mso_jax._core import trees
from mso_jax.engine import LaneProgram, Pace
from mso_jax.solving import false_zeros
from mso_jax.solving.corrections import Correction, Slope, Solver, correction, noise
from mso_jax.solving.precise import Flat, Precise, scattered
from mso_jax.solving.problem import Item, code
from mso_jax.solving.solution import CANDIDATE, REFUTED, Solution, Status
from mso_jax.solving.stopping import relative_accuracy

_ZERO = 1e-4  # a coordinate under this share of its start is found to that absolute accuracy
_CLOSE = 1e-3  # the farthest that a check may move a coordinate, over its unit or its start
_SHRINKS = 0.9  # of the correction before; a root of multiplicity 9 gives 8/9, and a fading F about 1
_ROUNDED_DATA = 16  # rounding errors by which F's own constants may leave a continuum without an exact zero
_MOST_GROWTH = 100  # a leftover must be negligible against F's terms at the start too, to within this factor
_RUNAWAY = 1e6  # times the terms that some row of F had at the start
_IDLE_STEPS = 5  # without progress, before giving up
_MOST_DIAGNOSED = 64  # variables; a larger problem is not worth steps that only choose between two failures
_MOST_STEPS = {Solver.LU: 4, Solver.SVD: 150, Solver.SHORT_KRYLOV: 30, Solver.LONG_KRYLOV: 2000}


class State(NamedTuple):
    point: jax.Array
    previous: jax.Array
    error: jax.Array  # the largest last correction, over its coordinate's scale
    move: jax.Array  # the size of each coordinate's last correction
    residual: jax.Array
    shrunk: jax.Array  # which coordinates have shown that they converge
    best: jax.Array  # the least error so far
    idle: jax.Array  # steps since then
    steps: jax.Array
    strayed: jax.Array  # whether the steps have left the candidate
    in_rounding: jax.Array  # whether F was zero to its own precision at the candidate
    found: jax.Array
    doubtful: jax.Array  # whether F vanishes, but rounding hides where
    running: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Check(LaneProgram):
    """A lane program. A quick check passes clear cases and leaves the rest as they are; a thorough one decides."""

    precise: Precise
    solver: Solver = dataclasses.field(metadata={"static": True})

    @property
    def is_thorough(self) -> bool:
        return self.solver in (Solver.SVD, Solver.LONG_KRYLOV)

    @property
    def pace(self) -> Pace:
        scratch = 8 * self.precise.size * 2 * self.solver.products(self.precise.size)
        return Pace(2, 2, keeps_lane=self.precise.problem.history_length > 0, scratch_bytes=scratch)

    def init(self, item: Item) -> State:
        flat = Flat(self.precise, item)
        point, no, zero = flat.project(flat.flatten(_given(item).value)), jnp.array(False), jnp.int32(0)
        blank, never = jnp.zeros_like(point), jnp.array(jnp.inf, flat.dtype)
        return State(point, point, never, blank, blank, blank != 0, never, zero, zero, no, no, no, no, ~no)

    def running(self, state: State) -> jax.Array:
        return state.running

    def step(self, state: State, item: Item) -> State:
        flat, z = Flat(self.precise, item), state.point
        start, candidate = flat.project(flat.flatten(item.start)), flat.flatten(_given(item).value)
        size = jnp.maximum(jnp.abs(z), _ZERO * jnp.abs(jnp.where(start == 0, candidate, start)))
        fix, vanishes, ran_away = self._examine(flat, item, z, start, size)

        move, doubt = fix.unit * jnp.abs(fix.move), fix.unit * fix.doubt
        own_scale = jnp.maximum(size, flat.epsilon**0.25 * fix.unit)  # a zero coordinate gets noise from the others
        error = trees.largest(move / own_scale)
        is_sharp = trees.largest(doubt / own_scale) <= flat.epsilon ** (1 / 3)
        accurate = is_sharp & jnp.all(move <= flat.epsilon**0.5 * own_scale + 10 * doubt)
        in_noise = move <= 10 * doubt + 20 * noise(flat) * fix.unit
        shrunk = state.shrunk | in_noise | (move <= _SHRINKS * state.move)
        stagnant = error >= _SHRINKS * state.error
        found = vanishes & accurate & shrunk.all() & (stagnant | (error <= relative_accuracy(z)))
        # Where F is as steep as a cube root, Newton's steps overshoot for ever, so go half way back.
        overshot = stagnant & (trees.dot(fix.residual, state.residual) < 0)
        next_point = jnp.where(overshot, flat.project((z + state.previous) / 2), fix.next_point)

        progress = error if self.solver.is_dense else trees.largest(fix.residual)
        idle = jnp.where(progress < 0.99 * state.best, 0, state.idle + 1)
        strayed = state.strayed | (~found & ~_is_close(fix, start, candidate, ran_away, item))
        diagnoses = self.is_thorough and self.precise.size <= _MOST_DIAGNOSED
        goes_on = ~found & (idle < _IDLE_STEPS) & (state.steps + 1 < _MOST_STEPS[self.solver]) & (diagnoses | ~strayed)
        in_rounding = vanishes & (trees.largest(fix.residual) <= _ROUNDED_DATA * trees.epsilon(item.start))
        following = State(
            jnp.where(found, z, next_point),
            z,
            error,
            move,
            fix.residual,
            shrunk,
            jnp.fmin(state.best, progress),
            idle,
            state.steps + 1,
            strayed,
            jnp.where(state.steps == 0, in_rounding, state.in_rounding),
            found,
            in_rounding & ~is_sharp,
            goes_on & jnp.isfinite(trees.largest(fix.next_point)),
        )
        return optax.tree.where(state.running, following, state)

    def _examine(
        self, flat: Flat, item: Item, z: jax.Array, start: jax.Array, size: jax.Array
    ) -> tuple[Correction, jax.Array, jax.Array]:
        """The correction at z, whether F would truly vanish after it, and whether z is far out from the start."""
        pattern = false_zeros.PROBE * scattered(z.size, 1, z.dtype)[0]
        offset = size * pattern
        points = jnp.concatenate([jnp.stack([z, start]), jax.vmap(flat.project)(jnp.stack([z + offset, z - offset]))])
        value, at_start, ahead, behind = jax.vmap(flat.field)(points)
        product = flat.slope(z, value, size)
        slope = Slope.dense(flat.matrix(product)) if self.solver.is_dense else Slope.probed(product)
        fix = correction(flat, z, value, slope, size, self.solver)

        change = slope.times(points[2] - z)
        start_shares = trees.divide(slope.row_sizes(jnp.abs(start)) + jnp.abs(at_start), fix.terms)
        level = fix.terms < jnp.finfo(z.dtype).tiny / flat.epsilon
        ran_away = jnp.any((start_shares > 0) & (start_shares < 1 / _RUNAWAY))
        is_false = false_zeros.is_only_steep(value, ahead, behind, change)
        # A row that misses zero by a little looks like a double root, until the steps come within that little.
        is_exact = jnp.all(jnp.abs(fix.move) <= 10 * fix.doubt + noise(flat) / 10)
        is_false |= false_zeros.only_touches(value, ahead, behind) & (ran_away | ~is_exact)
        is_false |= false_zeros.fades(flat, start, z, fix.unit * pattern, level) if self.is_thorough else level.any()
        if self.solver is Solver.LU:  # it leaves nothing over, unless it fails
            return fix, ~is_false & jnp.isfinite(trees.largest(fix.move)), ran_away
        # Along a continuum a point can run so far out that rounding in F's terms hides a contradiction.
        share, rounded_data = start_shares.max(), _ROUNDED_DATA * trees.epsilon(item.start) * self.solver.is_dense
        is_false |= ~fix.isolated & (share > 0) & (share < _MOST_GROWTH * noise(flat))
        is_false |= ~(fix.leftover <= noise(flat) + rounded_data * jnp.minimum(1, _MOST_GROWTH * share))
        return fix, ~is_false, ran_away

    def result(self, state: State, item: Item) -> Solution:
        given, passed = _given(item), state.found & ~state.strayed
        rounded = Flat(self.precise, item).rounded(jnp.where(passed, state.point, self.init(item).point))
        value, residual = optax.tree.where(passed, rounded, (given.value, given.residual))
        status = jnp.where(passed, code(Status.CONVERGED), self._failure(state, given))
        checks = given.checks + state.steps * (self.solver.products(self.precise.size) + 4) + 1
        return dataclasses.replace(given, value=value, residual=residual, status=status, checks=checks)

    def _failure(self, state: State, given: Solution) -> jax.Array:
        if not self.is_thorough:
            return given.status
        has_budget = given.evals < self.precise.problem.max_evals
        status = jnp.where(has_budget, code(REFUTED), code(Status.BUDGET_SPENT))
        status = jnp.where(given.status == CANDIDATE, status, given.status)
        if self.precise.size > _MOST_DIAGNOSED:
            return status
        hidden = state.doubtful | state.in_rounding
        no_zero = ~state.found & (status == code(Status.PRECISION_LIMIT))
        status = jnp.where(no_zero, code(Status.NO_ZERO), status)
        return jnp.where(hidden & (status != REFUTED), code(Status.PRECISION_LIMIT), status)


def _given(item: Item) -> Solution:
    assert item.so_far is not None
    return item.so_far


def _is_close(fix: Correction, start: jax.Array, candidate: jax.Array, ran_away: jax.Array, item: Item) -> jax.Array:
    """Whether the corrected point is still the candidate. A longer step could land on a maximum."""
    limit = max(_CLOSE, 16 * trees.epsilon(item.start))
    near = jnp.abs(fix.next_point - candidate) <= limit * jnp.maximum(fix.unit, jnp.abs(start))
    back_at_zero = (start == 0) & ~ran_away & (jnp.abs(fix.next_point) <= limit * jnp.abs(candidate))
    return jnp.all(near | back_at_zero)
