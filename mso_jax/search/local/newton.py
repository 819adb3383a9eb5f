"""The local root finder: Newton's method on Robinson's normal map."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from optax.tree import where

from mso_jax._core import trees
from mso_jax._core.functions import full_precision
from mso_jax._core.linear import solve_dense
from mso_jax.search.local.base import CALIBRATION_POINTS, LocalMethod, Outcome, Start, typical
from mso_jax.search.regularity import Verdict, examine_zero

_SHIFT = 0.05
_MOST_ABSORBED = 2  # spans that h may lie past a bound
_FACE_STEP = 0.25  # of the step of G; a longer one would press a start against faces far from it
_FREE_STEPS = 40  # after which a lane must converge steadily, or stop
_MOST_NOISE = 0.01  # of the span: the error that rounding in F may cause in a solution


class State(NamedTuple):
    lifted: jax.Array  # h; the point is its projection
    residual: jax.Array  # G, in units of the start's scale
    noise: jax.Array  # its rounding error
    jacobian: jax.Array
    reach: jax.Array  # the longest step allowed, in spans
    start_value: jax.Array
    steps: jax.Array
    running: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Newton(LocalMethod):
    """Finds zeros of `G(h) = step F(P(h)) + h - P(h)`, whose projections are exactly the solutions.

    Unlike first-order dynamics it reaches unstable ones too, and it evaluates F only at feasible points.
    """

    max_steps = 150
    usual_steps = 60
    patience = 4  # equilibria's basins can be tiny
    calibration_evals = CALIBRATION_POINTS

    def raw_field(self, z: jax.Array) -> jax.Array:
        return self.space.flatten(self.function.field(self.space.unflatten(z), self.task.args))

    def weights(self, samples: jax.Array) -> jax.Array:
        """The step of G. For each part of the domain, it takes a typical F about across the part."""
        space = self.space
        fields = jax.vmap(lambda z: space.along_hull(z, self.raw_field(z)) / space.span(z))(samples)

        def step(part: jax.Array) -> jax.Array:
            size = typical(jnp.abs(part).reshape(len(part), -1).max(axis=1))
            return jnp.full_like(part[0], jnp.where(size > 0, 0.4 / size, 1))

        return space.flatten(jax.tree.map(step, space.unflatten(fields)))

    def field(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        """F, less what every point of the domain absorbs, such as a constant added to all payoffs; and its rounding.

        F is capped where a bound absorbs it. Only its sign counts there, and it may be infinite, as for a root.
        """
        space, raw = self.space, self.raw_field(z)
        field, cap = space.along_hull(z, raw), _MOST_ABSORBED * space.span(jax.lax.stop_gradient(z)) / self.task.weights
        capped = space.boxed & (space.tangent(z, field) == 0) & (jnp.abs(field) > cap)
        noise = jnp.where(capped, 0, trees.epsilon(z) * jnp.abs(raw))
        return jnp.where(capped, jnp.where(field > 0, cap, -cap), field), noise

    def _normal_map(self, lifted: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        point = self.space.project(lifted)
        field, noise = self.field(point)
        residual = self.task.weights * field + (lifted - point)
        return residual, (residual, self.task.weights * noise)

    def _linearise(self, lifted: jax.Array, scale: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        jacobian, (residual, noise) = jax.jacfwd(self._normal_map, has_aux=True)(lifted)
        # Past a bound, F's slope does not matter, but an infinite one makes its whole row NaN.
        outside = (self.space.project(lifted) != lifted)[:, None] & ~jnp.isfinite(jacobian)
        jacobian = jnp.where(outside, jnp.eye(len(lifted), dtype=lifted.dtype), jacobian * scale[None] / scale[:, None])
        return residual / scale, noise / scale, jacobian

    def _lift(self, point: jax.Array) -> jax.Array:
        """The h of a solution: the point, pushed out by the part of F that the constraints absorb."""
        field = self.field(point)[0]
        return point - self.task.weights * (field - self.space.tangent(point, field))

    def _lift_from_near(self, point: jax.Array) -> jax.Array:
        """As `_lift`, for a point that may lie just off its solution's face: a short step along F finds the face."""
        ahead = point - _FACE_STEP * self.task.weights * self.field(point)[0]
        return point + (ahead - self.space.project(ahead)) / _FACE_STEP

    def init(self, item: Start) -> State:
        space, point = self.space, self.space.project(item.point)
        # Stretching some fresh starts past the boundary tries faces of every dimension.
        middle = space.project(space.center)
        draw = jnp.sum(item.point / item.scale * jnp.arange(1, space.size + 1, dtype=point.dtype)) * 997 % 1
        stretched = middle + (item.point - middle) * (1 + 6 * jnp.maximum(draw - 0.4, 0) ** 2 * space.size**0.5)
        stretched = jnp.where(
            draw > 0.4, jnp.where(jnp.isinf(space.extent), point * (1 - 2 * (draw * 64 % 1 < 0.3)), stretched), point
        )
        lifted = jnp.where(item.fresh, stretched, self._lift_from_near(point))
        zero, blank = jnp.zeros((), point.dtype), jnp.zeros_like(point)
        return State(lifted, blank, blank, jnp.outer(blank, blank), zero + 0.5, zero, jnp.int32(0), item.max_steps > 0)

    def step(self, state: State, item: Start) -> State:
        """A Newton step with no line search: insisting on a smaller |G| traps lanes at the domain's edges."""
        first, previous, span = state.steps == 0, trees.norm(state.residual), self.space.span(state.lifted)
        move = _shifted_newton_step(state) * item.scale
        move = move / jnp.maximum(1, trees.largest(move / span) / state.reach)
        residual, noise, jacobian = self._linearise(state.lifted + move, item.scale)

        finite = jnp.isfinite(trees.norm(residual)) & jnp.isfinite(trees.largest(jacobian))
        no_gain = ~first & ~(trees.norm(residual) < previous)
        still = ~first & jnp.all(jnp.abs(move) <= self.space.resolution(state.lifted))
        stop = still | (no_gain & (self._is_zero(state, item) | (state.steps > _FREE_STEPS))) | (first & ~finite)
        steps = state.steps + state.running.astype(jnp.int32)
        accept = first | (state.running & finite & ~stop)
        lifted, kept, noise, jacobian = where(accept, (state.lifted + move, residual, noise, jacobian), state[:4])
        return State(
            lifted,
            kept,
            noise,
            jacobian,
            jnp.where(finite, jnp.minimum(2 * state.reach, 0.5), trees.largest(move / span) / 4),
            jnp.where(first, trees.norm(residual), state.start_value),
            steps,
            state.running & ~stop & (steps < item.max_steps),
        )

    def _is_zero(self, state: State, item: Start) -> jax.Array:
        """Whether G is no larger than what rounding, in h and in F, makes of it."""
        terms = (jnp.abs(state.lifted) + self.space.span(state.lifted)) / item.scale
        allowed = jnp.sum(jnp.abs(state.jacobian) * (32 * trees.epsilon(terms) * terms)[None], axis=1) + 2 * state.noise
        # Equations share their rounding in the units of this point, which may be far from those of the start.
        small = jnp.abs(state.residual) <= allowed + trees.epsilon(allowed) ** 0.5 * terms * jnp.max(allowed / terms)
        meaningful = jnp.all(state.noise <= _MOST_NOISE * terms)
        return small.all() & meaningful & jnp.isfinite(trees.norm(state.residual) + allowed.max())

    def result(self, state: State, item: Start) -> Outcome:
        point, zero = self.space.wrap(self.space.project(state.lifted)), self._is_zero(state, item)
        return Outcome(
            point, jnp.where(zero, jnp.zeros_like(state.start_value), jnp.nan), state.start_value, zero, state.steps
        )

    def examine(self, x: jax.Array) -> Verdict:
        lifted, span = self._lift(x), self.space.span(x)
        residual, noise, jacobian = self._linearise(lifted, span)

        def residual_at(probe: jax.Array) -> jax.Array:
            return self._normal_map(lifted + (probe - x))[0] / span

        verdict = examine_zero(self.space, x, residual, jacobian / span[None], residual_at, noise, projects=False)
        return verdict._replace(evals=verdict.evals + 1)


def _shifted_newton_step(state: State) -> jax.Array:
    """The shift (pseudo-transient continuation) makes the step follow -G where the Jacobian is singular, as on a face
    that holds no solution, and it vanishes at a zero."""
    size = trees.norm(state.residual)
    shift = _SHIFT * jnp.minimum(size, 1) * jnp.eye(len(state.residual), dtype=size.dtype)
    with full_precision():
        move = jnp.where(size > 0, -solve_dense(state.jacobian + shift, state.residual), 0)
    return jnp.where(jnp.isfinite(trees.largest(move)), move, -state.residual)
