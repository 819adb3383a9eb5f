"""The local root finder: Newton's method on Robinson's normal map."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from optax.tree import where

from mso_jax import domains
from mso_jax._core import trees
from mso_jax._core.functions import BoundFunction, full_precision
from mso_jax._core.linear import solve_dense
from mso_jax.engine import LaneProgram
from mso_jax.search.local.base import FRESH_STRIDE, Outcome, Start
from mso_jax.search.space import Space

_SHIFT = 0.05
_MOST_ABSORBED = 2  # extents that h may lie past a bound
_FREE_STEPS = 40  # after which a lane must converge steadily, or stop


class State(NamedTuple):
    lifted: jax.Array  # h; the point is its projection
    residual: jax.Array
    jacobian: jax.Array
    reach: jax.Array  # the longest step allowed, in units of the domain's extent
    start_value: jax.Array
    steps: jax.Array
    running: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Newton(LaneProgram):
    """Finds zeros of `G(h) = step F(P(h)) + h - P(h)`, whose projections are exactly the solutions.

    Unlike first-order dynamics it reaches unstable ones too, and it evaluates F only at feasible points.
    """

    operator: BoundFunction
    space: Space
    step_size: Any  # for each coordinate; makes the two terms of G comparable

    max_steps = 150
    least_rounds = 4  # equilibria's basins can be tiny

    @property
    def evals_per_step(self) -> int:
        return self.space.size + 1

    @property
    def evals_per_check(self) -> int:
        return self.space.size + 4

    def field(self, z: jax.Array) -> jax.Array:
        """F, capped where a bound absorbs it. Only its sign counts there, and it may be infinite, as for a root."""
        space = self.space
        field = space.flatten(self.operator.field(space.unflatten(z)))
        if self.step_size is None:
            return field
        boxed = domains.map_parts(lambda part: np.full(part.shape, isinstance(part, domains.Box)), space.domain)
        cap = _MOST_ABSORBED * space.extent / self.step_size
        capped = space.flatten(boxed) & (space.tangent(z, field) == 0) & (jnp.abs(field) > cap)
        return jnp.where(capped, jnp.where(field > 0, cap, -cap), field)

    def _normal_map(self, lifted: jax.Array) -> jax.Array:
        point = self.space.project(lifted)
        return (self.step_size * self.field(point) + (lifted - point)) / self.space.extent

    def _linearise(self, lifted: jax.Array) -> tuple[jax.Array, jax.Array]:
        jacobian, residual = jax.jacfwd(lambda h: (self._normal_map(h),) * 2, has_aux=True)(lifted)
        # Past a bound, F's slope does not matter, but an infinite one makes its whole row NaN.
        outside = (self.space.project(lifted) != lifted)[:, None] & ~jnp.isfinite(jacobian)
        return residual, jnp.where(outside, jnp.eye(len(lifted), dtype=lifted.dtype), jacobian * self.space.extent)

    def _lift(self, point: jax.Array) -> jax.Array:
        """The h of a solution: the point, pushed out by the part of F that the constraints absorb."""
        field = self.field(point)
        return point - self.step_size * (field - self.space.tangent(point, field))

    def init(self, item: Start) -> State:
        space, point = self.space, self.space.project(item.point)
        # Stretching some fresh starts past the boundary tries faces of every dimension.
        middle = space.project(space.center)
        draw = jnp.sum((item.point - space.center) / space.extent) * 997 % 1
        stretched = middle + (item.point - middle) * (1 + 6 * jnp.maximum(draw - 0.4, 0) ** 2 * space.size**0.5)
        near_solution = self._lift(space.project(point - 1e-3 * self.step_size * self.field(point)))
        lifted = jnp.where(item.stride < FRESH_STRIDE, near_solution, stretched)
        zero, blank = jnp.zeros((), point.dtype), jnp.zeros_like(point)
        return State(lifted, blank, jnp.outer(blank, blank), zero + 0.5, zero, jnp.int32(0), jnp.array(True))

    def running(self, state: State) -> jax.Array:
        return state.running

    def step(self, state: State, item: Start) -> State:
        """A Newton step with no line search: insisting on a smaller |G| traps lanes at the domain's edges.

        The shift (pseudo-transient continuation) makes the step follow -G where the Jacobian is singular,
        as on a face that holds no solution, and it vanishes at a zero.
        """
        first, previous = state.steps == 0, trees.norm(state.residual)
        shift = _SHIFT * jnp.minimum(previous, 1) * jnp.eye(self.space.size, dtype=previous.dtype)
        with full_precision():
            move = jnp.where(previous > 0, -solve_dense(state.jacobian + shift, state.residual), 0)
        move = jnp.where(jnp.isfinite(trees.largest(move)), move, -state.residual)
        move = move / jnp.maximum(1, trees.largest(move) / state.reach) * self.space.extent
        residual, jacobian = self._linearise(state.lifted + move)

        finite = jnp.isfinite(trees.norm(residual)) & jnp.isfinite(trees.largest(jacobian))
        no_gain = ~first & ~(trees.norm(residual) < previous)
        still = ~first & jnp.all(jnp.abs(move) <= self.space.resolution(state.lifted))
        stop = still | (no_gain & (self._is_zero(state) | (state.steps > _FREE_STEPS))) | (first & ~finite)
        steps = state.steps + state.running.astype(jnp.int32)
        accept = first | (state.running & finite & ~stop)
        lifted, kept_residual, jacobian = where(accept, (state.lifted + move, residual, jacobian), state[:3])
        return State(
            lifted,
            kept_residual,
            jacobian,
            jnp.where(finite, jnp.minimum(2 * state.reach, 0.5), trees.largest(move / self.space.extent) / 4),
            jnp.where(first, trees.norm(residual), state.start_value),
            steps,
            state.running & ~stop & (steps < item.max_steps),
        )

    def _is_zero(self, state: State) -> jax.Array:
        """Whether G is no larger than what rounding in h makes of it."""
        rounding = 32 * trees.epsilon(state.lifted) * (jnp.abs(state.lifted) / self.space.extent + 1)
        allowed = jnp.sum(jnp.abs(state.jacobian) * rounding, axis=1)
        small = jnp.abs(state.residual) <= allowed + trees.epsilon(allowed) ** 0.5 * allowed.max()
        return small.all() & jnp.isfinite(trees.norm(state.residual) + allowed.max())

    def result(self, state: State, item: Start) -> Outcome:
        point = self.space.project(state.lifted)
        return Outcome(point, jnp.zeros_like(state.start_value), state.start_value, self._is_zero(state), state.steps)

    def is_regular(self, point: jax.Array, radius: jax.Array) -> jax.Array:
        lifted = self._lift(point)
        residual, jacobian = self._linearise(lifted)
        _, gains, axes = jnp.linalg.svd(jacobian)

        def follows_model(offset: jax.Array) -> jax.Array:
            change = self._normal_map(lifted + offset * axes[-1] * self.space.extent) - residual
            return trees.norm(change - offset * jnp.sum(jacobian * axes[-1], axis=1)) < gains[-1] * radius

        holds = jax.vmap(follows_model)(jnp.array([-2, 2], point.dtype) * radius).all()
        return holds & (trees.norm(residual) < gains[-1] * radius) & (gains[-1] > 10 * trees.epsilon(point) * gains[0])
