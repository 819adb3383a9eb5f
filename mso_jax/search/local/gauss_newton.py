"""Damped Gauss-Newton steps (Levenberg-Marquardt), for fits and for roots. Each step takes one Jacobian."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from optax.tree import where

from mso_jax._core import trees
from mso_jax._core.functions import full_precision
from mso_jax.engine import Pace
from mso_jax.search.local.base import CALIBRATION_POINTS, Constrained, LocalMethod, Minimiser, Outcome, Start, typical
from mso_jax.search.regularity import Verdict, examine_zero, patterns

_MAX_UNROLLED = 12  # variables; more go to the backend's own factorisation
_FIRST_DAMPING = 0.5  # a step of one unit in a variable then costs half the residual
_LONGEST_STEP = 0.5  # of the span
_SCRATCH_BYTES = 640  # for each variable
_FIT_STEPS = 40_000  # in a whole search


class State(NamedTuple):
    point: jax.Array
    residual: jax.Array
    columns: jax.Array  # of the Jacobian, one a row
    length: jax.Array  # of the residual
    start_length: jax.Array
    damping: jax.Array
    radius: jax.Array  # the longest step allowed, in units
    steps: jax.Array
    settled: jax.Array
    running: jax.Array


class Proposal(NamedTuple):
    point: jax.Array
    size: jax.Array  # of the step, in units
    promise: jax.Array  # the share of the squared residual that the linear model expects it to remove
    negligible: jax.Array  # whether it is within the resolution


def length(vector: jax.Array) -> jax.Array:
    """The Euclidean norm, with no overflow or underflow in the squares."""
    largest = trees.largest(vector)
    return largest * jnp.maximum(trees.norm(trees.divide(vector, largest)), 1)  # near overflow, 1 / largest is 0


def _change(columns: jax.Array, error: jax.Array) -> jax.Array:
    """The most that this error in the point does to each residual."""
    return jnp.sum(jnp.abs(columns) * error[:, None], axis=0)


def _least_squares(columns: jax.Array, target: jax.Array) -> jax.Array:
    """The weights of the columns that come nearest to the target. Normal equations would lose half the digits."""
    if len(columns) > _MAX_UNROLLED:
        with full_precision():
            upper = jnp.linalg.qr(jnp.vstack([columns, target]).T, mode="r")
            return jax.scipy.linalg.solve_triangular(upper[: len(columns), :-1], upper[: len(columns), -1])
    # Modified Gram-Schmidt vectorises over lanes, where LAPACK takes each small matrix in turn.
    rest, shares = jnp.vstack([columns, target]), []
    for _ in columns:
        products = jnp.sum(rest * rest[:1], axis=1)
        shares.append(products[1:] / products[0])
        rest = rest[1:] - shares[-1][:, None] * rest[:1]
    weights = jnp.zeros(0, target.dtype)
    for row in reversed(shares):
        weights = jnp.append(row[-1] - jnp.sum(row[:-1] * weights), weights) if len(weights) else row
    return weights


class GaussNewton(LocalMethod):
    """The damping is in proportion to the residual, so it fades at a zero, and each variable is its own unit."""

    @property
    def pace(self) -> Pace:
        """Runs are short, and a Jacobian's temporaries are several times the state."""
        return Pace(steps=20, review_every=3, scratch_bytes=_SCRATCH_BYTES * self.space.size)

    def residual(self, x: jax.Array) -> jax.Array:
        leaves = jax.tree.leaves(self.evaluate(x))
        parts = [part for leaf in leaves for part in ((leaf.real, leaf.imag) if jnp.iscomplexobj(leaf) else (leaf,))]
        flat = jnp.concatenate([jnp.ravel(part).astype(x.dtype) for part in parts])
        return flat if self.task.weights is None else flat * self.task.weights

    def _linearise(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        try:
            eye = jnp.eye(len(x), dtype=x.dtype)
            return jax.vmap(lambda v: jax.jvp(self.residual, (x,), (v,)), out_axes=(None, 0))(eye)
        except TypeError:  # a custom_vjp has no forward derivative
            jacobian, residual = jax.jacrev(lambda x: (self.residual(x),) * 2, has_aux=True)(x)
            return residual, jacobian.T

    def init(self, item: Start) -> State:
        point = self.space.project(item.point)
        zero, residual = jnp.zeros((), point.dtype), jnp.zeros_like(jax.eval_shape(self.residual, point))
        columns, damping = jnp.zeros((len(point), len(residual)), point.dtype), zero + _FIRST_DAMPING
        return State(
            point,
            residual,
            columns,
            zero,
            zero,
            damping,
            zero + jnp.inf,
            jnp.int32(0),
            jnp.array(False),
            item.max_steps > 0,
        )

    def step(self, state: State, item: Start) -> State:
        first, proposal = state.steps == 0, self._propose(state, item)
        residual, columns = self._linearise(proposal.point)
        reached = length(residual)
        # An infinite slope at a bound leaves that variable where it is.
        finite, columns = jnp.isfinite(reached), jnp.where(jnp.isfinite(columns), columns, 0)
        gain = jnp.where(finite, 1 - (reached / state.length) ** 2, -jnp.inf)
        accept = state.running & (first | self._accepts(state, proposal, gain))
        moved = state._replace(point=proposal.point, residual=residual, columns=columns, length=reached)
        steps, (damping, radius) = state.steps + state.running.astype(jnp.int32), _adapt(state, proposal, gain, accept)
        after = where(accept, moved, state)._replace(
            start_length=jnp.where(first, reached, state.start_length), damping=damping, radius=radius, steps=steps
        )
        settled = (after.length == 0) | (~first & (proposal.negligible | self._is_over(after, proposal, gain, accept)))
        return after._replace(
            settled=jnp.where(state.running, settled, state.settled),
            running=state.running & ~settled & (finite | ~first) & (steps < item.max_steps),
        )

    def _propose(self, state: State, item: Start) -> Proposal:
        """The damped step on the face that the gradient presses the point against."""
        space, x = self.space, state.point
        span, target = space.span(x), -trees.divide(state.residual, state.length)
        units = jnp.where(space.boxed, jnp.minimum(jnp.abs(x) + 0.1 * jnp.minimum(item.scale, span), span), span / 2)
        gradient = -jnp.sum(state.columns * target[None], axis=1)
        free = jax.vmap(lambda row: space.along_face(x, gradient, row), 1, 1)(state.columns) * units[:, None]
        sizes = jnp.abs(free).max(axis=1)
        # The floor keeps rounding from steering where the Jacobian is singular.
        damping = jnp.maximum(state.damping * state.length, 16 * trees.epsilon(x) * sizes + jnp.finfo(x.dtype).tiny)
        sizes = jnp.maximum(sizes, damping)
        system = jnp.hstack([free, damping[:, None] * np.eye(len(x), dtype=x.dtype)]) / sizes[:, None]
        move = _least_squares(system, jnp.pad(target, (0, len(x)))) * (state.length / sizes)
        move = space.along_face(x, gradient, move * units)
        excess = jnp.maximum(trees.largest(move / units) / state.radius, trees.largest(move / span) / _LONGEST_STEP)
        point = space.project(jnp.where(state.steps == 0, x, x + move / jnp.maximum(excess, 1)))
        change = trees.divide(jnp.sum(state.columns * (point - x)[:, None], axis=0), state.length)
        negligible = jnp.all(jnp.abs(move) / jnp.maximum(excess, 1) <= 2 * space.resolution(x))
        return Proposal(point, trees.largest((point - x) / units), trees.dot(change, 2 * target - change), negligible)

    def _accepts(self, state: State, proposal: Proposal, gain: jax.Array) -> jax.Array:
        return gain > 0

    def _is_over(self, state: State, proposal: Proposal, gain: jax.Array, accepted: jax.Array) -> jax.Array:
        raise NotImplementedError


def _adapt(state: State, proposal: Proposal, gain: jax.Array, accepted: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The next damping and radius, from how much of its promise the step kept."""
    good, fair = gain > 0.75 * proposal.promise, gain > 0.25 * proposal.promise
    factor = jnp.where(accepted, jnp.where(good, 0.4, jnp.where(fair, 1, 1.5)), 3).astype(gain.dtype)
    damping = jnp.clip(state.damping * factor, trees.epsilon(gain), 1 / trees.epsilon(gain))
    radius = jnp.where(accepted, 4 * state.radius, jnp.where(proposal.size > 0, proposal.size / 2, 0))
    return where(state.steps == 0, (state.damping, state.radius), (damping, radius))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fit(GaussNewton, Minimiser):
    """Minimises the sum of squares."""

    mixes_scales = True
    patience = 0.25
    max_steps = 500
    usual_steps = 100

    @property
    def default_evals(self) -> int:
        """A model with poles has no end of minima, and the best comes early."""
        return min(super().default_evals, _FIT_STEPS * self.evals_per_step)

    def value(self, x: jax.Array) -> jax.Array:
        return jnp.sum(self.residual(x) ** 2)

    def _accepts(self, state: State, proposal: Proposal, gain: jax.Array) -> jax.Array:
        """The last digits of a fit change the sum by less than its rounding, so there the model decides."""
        rounding = 16 * trees.epsilon(gain)
        return (gain > 0) | ((jnp.abs(proposal.promise) < rounding) & (gain > -rounding))

    def _is_over(self, state: State, proposal: Proposal, gain: jax.Array, accepted: jax.Array) -> jax.Array:
        levelled = (jnp.abs(proposal.promise) < trees.epsilon(gain)) & (gain < 4 * trees.epsilon(gain))
        return levelled | self._is_exact(state.point, state.residual, state.columns, roundings=0.5)

    def _is_exact(self, x: jax.Array, residual: jax.Array, columns: jax.Array, roundings: float) -> jax.Array:
        return length(residual) <= roundings * length(_change(columns, trees.epsilon(x) * self.space.term_sizes(x)))

    def result(self, state: State, item: Start) -> Outcome:
        return Outcome(self.space.wrap(state.point), state.length**2, state.start_length**2, state.settled, state.steps)

    @property
    def evals_per_check(self) -> int:
        return 2 * super().evals_per_check

    def examine(self, x: jax.Array) -> Verdict:
        """An exact fit is also tested as a root, which does not square the condition number as the Hessian does."""
        as_minimum, (residual, columns) = super().examine(x), self._linearise(x)
        as_zero = examine_zero(self.space, x, residual, columns.T, self.residual, jnp.zeros_like(residual))
        is_exact = self._is_exact(x, residual, columns, roundings=2)
        verdict = where(is_exact & as_zero.regular, as_zero, as_minimum)
        return verdict._replace(evals=as_minimum.evals + as_zero.evals)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RootFinder(GaussNewton):
    """Finds zeros, with each equation weighed by its typical size. A minimum that is no zero counts for nothing."""

    calibration_evals = CALIBRATION_POINTS
    max_steps = 200
    usual_steps = 40

    def weights(self, samples: jax.Array) -> jax.Array:
        sizes = typical(jnp.abs(jax.vmap(self.residual)(samples)))
        return jnp.where(sizes > 0, 1 / sizes, 1)

    def _explained(self, state: State, error: jax.Array) -> jax.Array:
        """Whether an error of this size in the point accounts for every equation's residual."""
        return jnp.all(jnp.abs(state.residual) <= _change(state.columns, error))

    def _is_near_zero(self, state: State) -> jax.Array:
        epsilon = trees.epsilon(state.point)
        return self._explained(state, epsilon**0.5 * self.space.term_sizes(state.point)) | (state.length < 16 * epsilon)

    def _is_over(self, state: State, proposal: Proposal, gain: jax.Array, accepted: jax.Array) -> jax.Array:
        exact = self._explained(state, self.space.resolution(state.point) / 2)
        in_noise = ~accepted & (proposal.size < trees.epsilon(gain) ** 0.5) & self._is_near_zero(state)
        # The model offers next to nothing even with little damping: this is a minimum above zero.
        stuck = (jnp.abs(proposal.promise) < 1e-5 * jnp.minimum(1 / state.damping**2, 1)) & (gain < 1e-5)
        return exact | in_noise | stuck

    def result(self, state: State, item: Start) -> Outcome:
        zero = self._is_near_zero(state) & jnp.isfinite(state.length)
        value = jnp.where(zero, jnp.zeros_like(state.length), jnp.nan)
        return Outcome(self.space.wrap(state.point), value, state.start_length, zero, state.steps)

    def examine(self, x: jax.Array) -> Verdict:
        space, (residual, columns) = self.space, self._linearise(x)
        columns = jnp.where(jnp.isfinite(columns), columns, 0)
        noise, vanishes = self._rounding(x, residual, columns)
        is_zero = (length(residual) <= 8 * length(noise)) & jnp.all(
            jnp.abs(residual) <= 8 * noise + self._slack(x, columns)
        )
        # The domain's own equalities complete the equations, as sum(x) = 1 does on a simplex.
        eye = jnp.eye(0 if np.all(space.boxed | space.periodic) else space.size, space.size, dtype=x.dtype)
        across = (eye - jax.vmap(lambda v: space.along_hull(x, v))(eye)) * trees.largest(columns)
        jacobian = jnp.vstack([jax.vmap(lambda row: space.along_hull(x, row))(columns.T), across])

        def padded(vector: jax.Array) -> jax.Array:
            return jnp.pad(vector, (0, len(across)))

        verdict = examine_zero(
            space, x, padded(residual), jacobian, lambda y: padded(self.residual(y)), padded(0 * noise)
        )
        refuted = ~is_zero | (vanishes & ~verdict.regular)
        # Along a nearly singular valley, points far from the zero come within several roundings of it.
        polished = verdict.regular | (length(residual) <= length(noise))
        return verdict._replace(
            regular=verdict.regular & is_zero, polished=polished, refuted=refuted, evals=verdict.evals + 6
        )

    def _slack(self, x: jax.Array, columns: jax.Array) -> jax.Array:
        """What the rounding of other equations can add to each, through the point."""
        return _change(columns, trees.epsilon(x) ** 0.5 * self.space.term_sizes(x))

    def _rounding(self, x: jax.Array, residual: jax.Array, columns: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The rounding error of each equation, and whether one is zero all over a region, as by underflow.

        At the root of epsilon from x, the linear model errs by about one rounding of the equation's terms.
        """
        space, epsilon = self.space, trees.epsilon(x)
        first, second = patterns(2, space.size, x.dtype)
        near, far = epsilon**0.5 / 2 * self.space.term_sizes(x), 0.01 * space.span(x)
        moves = jnp.stack([near * first, near * second, far * first])
        probes = jax.vmap(space.project)(x[None] + jnp.vstack([moves, -moves]))
        values, moves = jax.vmap(self.residual)(probes), probes - x[None]
        errors = jnp.abs(values - residual[None] - jnp.sum(moves[:, :, None] * columns[None], axis=1))
        errors = jnp.where(jnp.isfinite(errors), errors, 0).reshape(2, 3, -1)
        # A jump or a kink shows on one side only, so the smaller side counts.
        measured = errors[:, :2].min(axis=0).max(axis=0)
        from_point = _change(columns, epsilon * self.space.term_sizes(x))
        moved = jnp.any(jnp.abs(moves[2::3]) > far[None] / 4, axis=1)
        vanishes = moved[:, None] & (values[2::3] == 0) & self._can_underflow()[None]
        return measured + from_point, vanishes.any()

    def _can_underflow(self) -> jax.Array:
        """Not the equations that are zero everywhere, which have kept a weight of 1."""
        return self.task.weights != 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FeasibleRootFinder(Constrained, RootFinder):
    """The amount by which each constraint is broken is one more equation."""

    def evaluate(self, x: jax.Array) -> Any:
        return super().evaluate(x), self.limits.excess(self.limits.values(x))

    def _can_underflow(self) -> jax.Array:
        """An inequality is rightly zero wherever it holds."""
        flags = super()._can_underflow()
        return flags & np.pad(self.limits.floor != 0, (len(flags) - self.limits.count, 0), constant_values=True)
