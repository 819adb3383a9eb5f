"""Equilibria under shared `Constraints`: Newton's method on the point and its multipliers together."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mso_jax._core import trees
from mso_jax.domains import Box
from mso_jax.search.limits import Limits, Linearised
from mso_jax.search.local import newton
from mso_jax.search.local.base import CALIBRATION_POINTS, Constrained, Outcome, Start, Task, typical
from mso_jax.search.local.newton import Newton
from mso_jax.search.regularity import Verdict, most_evals, patterns
from mso_jax.search.space import Space

_NEAR = 0.05  # of the span: a constraint this close to a start near a solution may be active
_QUICK_PASSES = 3  # for a start's multipliers, of which only the signs count
_HOLDING = 100  # over F's size: the stiffness that keeps a player's trial move from gaining by a violation


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _OnPairs(Newton):
    """The Lagrangian's operator. Constraints are in `units` that make their multipliers about 1."""

    limits: Any = None
    units: Any = None

    def raw_field(self, z: jax.Array) -> jax.Array:
        own = self.limits.space
        values, pull_back = jax.vjp(lambda x: self.limits.values(x) * self.units, z[: own.size])
        field = Newton(self.function, own, self.task).raw_field(z[: own.size])
        return jnp.concatenate([field + pull_back(z[own.size :])[0], -values])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Held(Newton):
    """F and the pull of the augmented Lagrangian, which stands for the constraints near one solution."""

    limits: Any = None
    multipliers: Any = None
    stiffness: Any = None

    def raw_field(self, z: jax.Array) -> jax.Array:
        return super().raw_field(z) + jax.grad(self.limits.penalty)(z, self.multipliers, self.stiffness)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LiftedNewton(Constrained):
    """The search sees only the points. A task's weights are the constraints' units and the normal map's steps."""

    max_steps, usual_steps, patience = Newton.max_steps, Newton.usual_steps, Newton.patience
    calibration_evals = 2 * CALIBRATION_POINTS

    @property
    def evals_per_step(self) -> int:
        return self.space.size + self.limits.count + 1

    @property
    def evals_per_check(self) -> int:
        return most_evals(self.evals_per_step)

    def _field(self, x: jax.Array) -> jax.Array:
        return Newton(self.function, self.space, self.task).raw_field(x)

    def _on_pairs(self, weights: Any = None) -> _OnPairs:
        units, steps = weights or self.task.weights
        limits: Limits = self.limits
        both = Space.of((self.space.domain, Box(limits.floor, np.inf)), bounded=False)
        return _OnPairs(self.function, both, Task(self.task.args, steps), limits, units)

    def weights(self, samples: jax.Array) -> tuple[jax.Array, jax.Array]:
        def sizes(x: jax.Array) -> tuple[jax.Array, jax.Array]:
            field = self.space.along_hull(x, self._field(x))
            return trees.norm(field * self.space.span(x)), self.limits.linearised(x).sizes

        of_field, of_limits = (jnp.where(size > 0, size, 1) for size in map(typical, jax.vmap(sizes)(samples)))
        pairs = jnp.pad(samples, ((0, 0), (0, self.limits.count)))
        return of_field / of_limits, self._on_pairs((of_field / of_limits, None)).weights(pairs)

    def _pressed_on(self, x: jax.Array, at: Linearised) -> jax.Array:
        """The constraints near x that hold F back. Taking any other as active would pull a continuum to its end."""
        near = at.values > -_NEAR * at.sizes
        touching = at._replace(values=jnp.where(near, 0, at.values))
        multipliers = self.limits.multipliers(x, touching, self._field(x), _QUICK_PASSES)
        return self.limits.bind(multipliers / self.task.weights[0])

    def _paired(self, item: Start) -> Start:
        """A fresh start tries its own set of active constraints."""
        x = self.space.project(item.point)
        at = self.limits.linearised(x)
        draws = jnp.sum(
            patterns(len(at.values), len(item.point), item.point.dtype) * (item.point / item.scale)[None], 1
        )
        active = jnp.where(item.fresh, draws * 997 % 1 < 0.5, self._pressed_on(x, at))
        point = jnp.append(item.point, jnp.where(active, 0.5, -0.5).astype(item.point.dtype))
        return item._replace(point=point, scale=jnp.pad(item.scale, (0, len(active)), constant_values=10))

    def init(self, item: Start) -> newton.State:
        return self._on_pairs().init(self._paired(item))

    def step(self, state: newton.State, item: Start) -> newton.State:
        return self._on_pairs().step(state, self._paired(item))

    def result(self, state: newton.State, item: Start) -> Outcome:
        ends = self._on_pairs().result(state, self._paired(item))
        point = ends.point[: self.space.size]
        met = self.limits.are_met(self.limits.linearised(point))
        return ends._replace(point=point, value=jnp.where(met, ends.value, jnp.nan), settled=ends.settled & met)

    def multipliers(self, x: jax.Array) -> jax.Array:
        return self.limits.multipliers(x, self.limits.linearised(x), self._field(x))

    def examine(self, x: jax.Array) -> Verdict:
        verdict = self._on_pairs().examine(jnp.append(x, self.multipliers(x) / self.task.weights[0]))
        return verdict._replace(reach=verdict.reach[: len(x)], scale=verdict.scale[: len(x)])

    def held_at(self, x: jax.Array, multipliers: jax.Array) -> Newton:
        """The game with no constraints that has the same solution at x, and the same gains near it."""
        (units, steps), sizes = self.task.weights, self.limits.linearised(x).sizes
        task, stiffness = Task(self.task.args, steps[: len(x)]), trees.divide(_HOLDING * units, sizes)
        return _Held(self.function, self.space, task, self.limits, multipliers, stiffness)
