"""The local root finder: Levenberg-Marquardt on Robinson's normal map."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from optax.tree import where

from mso_jax import _tree
from mso_jax.search.local import FRESH_STRIDE, Outcome, Start
from mso_jax.search.space import Space
from mso_jax.solving.program import BoundFunction, full_precision


class State(NamedTuple):
    lifted: jax.Array  # h; the point is its projection
    residual: jax.Array
    jacobian: jax.Array
    damping: jax.Array
    start_value: jax.Array
    steps: jax.Array
    running: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Newton:
    """Finds zeros of `G(h) = step F(P(h)) + h - P(h)`, whose projections are exactly the solutions.

    Unlike first-order dynamics it reaches unstable ones too, and it evaluates F only at feasible points.
    """

    operator: BoundFunction
    space: Space
    step_size: Any  # for each coordinate; makes the two terms of G comparable

    max_steps = 150

    @property
    def evals_per_step(self) -> int:
        return self.space.size + 1

    @property
    def evals_per_check(self) -> int:
        return self.space.size + 4

    def field(self, z: jax.Array) -> jax.Array:
        return self.space.flatten(self.operator.field(self.space.unflatten(z)))

    def _normal_map(self, lifted: jax.Array) -> jax.Array:
        point = self.space.project(lifted)
        return (self.step_size * self.field(point) + (lifted - point)) / self.space.extent

    def _linearise(self, lifted: jax.Array) -> tuple[jax.Array, jax.Array]:
        jacobian, residual = jax.jacfwd(lambda h: (self._normal_map(h),) * 2, has_aux=True)(lifted)
        return residual, jacobian * self.space.extent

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
        return State(lifted, blank, jnp.outer(blank, blank), zero + 1e-3, zero, jnp.int32(0), jnp.array(True))

    def running(self, state: State) -> jax.Array:
        return state.running

    def step(self, state: State, item: Start) -> State:
        first, size = state.steps == 0, self.space.size
        scales = jnp.linalg.norm(state.jacobian, axis=0)
        scales = jnp.where(scales > 0, scales, 1)
        with full_precision():
            # QR, because the normal equations would square the condition number.
            ridge = state.damping * jnp.eye(size, size + 1, dtype=scales.dtype)
            system = jnp.concatenate([jnp.column_stack([state.jacobian / scales, state.residual]), ridge])
            triangle = jnp.linalg.qr(system, mode="r")[:size]
            move = -jax.scipy.linalg.solve_triangular(triangle[:, :size], triangle[:, size]) / scales
        move = move / jnp.maximum(1, _tree.largest(move) / 2) * self.space.extent
        residual, jacobian = self._linearise(state.lifted + move)

        length, previous = _tree.norm(residual), _tree.norm(state.residual)
        finite = jnp.isfinite(length) & jnp.isfinite(_tree.largest(jacobian))
        accept = state.running & finite & (first | (length < previous))
        damping = jnp.where(
            accept, jnp.maximum(state.damping / 4, _tree.epsilon(move) ** 0.5), 0.01 + 4 * state.damping
        )
        stuck = jnp.all(jnp.abs(move) <= self.space.resolution(state.lifted)) | (accept & (length > 0.9999 * previous))
        steps = state.steps + state.running.astype(jnp.int32)
        lifted, residual, jacobian = where(accept | first, (state.lifted + move, residual, jacobian), state[:3])
        return State(
            lifted,
            residual,
            jacobian,
            damping,
            jnp.where(first, length, state.start_value),
            steps,
            state.running & jnp.where(first, finite, ~stuck & (damping < 1e3)) & (steps < item.max_steps),
        )

    def review(self, state: State, item: Start) -> State:
        return state

    def result(self, state: State, item: Start) -> Outcome:
        # At a zero, G is no larger than what rounding in h makes of it.
        rounding = 32 * _tree.epsilon(state.lifted) * (jnp.abs(state.lifted) / self.space.extent + 1)
        allowed = jnp.sum(jnp.abs(state.jacobian) * rounding, axis=1)
        settled = jnp.all(jnp.abs(state.residual) <= allowed + _tree.epsilon(allowed) ** 0.5 * allowed.max())
        settled &= jnp.isfinite(_tree.norm(state.residual))
        point = self.space.project(state.lifted)
        return Outcome(point, jnp.zeros_like(state.start_value), state.start_value, settled, state.steps)

    def is_regular(self, point: jax.Array, radius: jax.Array) -> jax.Array:
        lifted = self._lift(point)
        residual, jacobian = self._linearise(lifted)
        _, gains, axes = jnp.linalg.svd(jacobian)

        def follows_model(offset: jax.Array) -> jax.Array:
            change = self._normal_map(lifted + offset * axes[-1] * self.space.extent) - residual
            return _tree.norm(change - offset * jnp.sum(jacobian * axes[-1], axis=1)) < gains[-1] * radius

        holds = jax.vmap(follows_model)(jnp.array([-2, 2], point.dtype) * radius).all()
        return holds & (_tree.norm(residual) < gains[-1] * radius) & (gains[-1] > 10 * _tree.epsilon(point) * gains[0])
