"""Solving under `Constraints`: the problem in z and the multipliers, and the search for any feasible point."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from mso_jax import domains
from mso_jax._core import trees
from mso_jax._core.functions import BoundFunction, OwnArgs
from mso_jax._core.trees import Tree
from mso_jax.domains import Domain, Terms
from mso_jax.domains.constraints import Constraints, Multipliers, excess
from mso_jax.engine import LaneProgram, Pace
from mso_jax.engine.compiling import tuned_jit
from mso_jax.solving import newton
from mso_jax.solving.precise import Flat, Precise, scattered
from mso_jax.solving.problem import Item, Problem, code
from mso_jax.solving.solution import TOO_SLOW, Solution, Status

_NUDGE = 0.01  # of the start, which may be a maximum of the violation, as the centre of a sphere is
_UNLIMITED = np.int32(2**31 - 1)


def least_violation(rules: Constraints) -> Callable[..., Tree]:
    """An operator on `(z, multipliers)` that is zero where the squared violation is least and they are 0."""

    def operator(point: tuple[Tree, Multipliers], *args: Any) -> Tree:
        values, pull_back = jax.vjp(lambda z: rules.values(z, *args), point[0])
        return *pull_back(excess(values)), point[1]

    return operator


def _sets_only(terms: Terms) -> Terms:
    """A penalty would pull the search away from feasible points."""
    return domains.map_parts(lambda part: part if isinstance(part, Domain) else getattr(part, "domain", None), terms)


@tuned_jit
def with_multipliers(values: BoundFunction, starts: Tree, own: OwnArgs) -> tuple[Tree, Multipliers]:
    return starts, optax.tree.zeros_like(jax.vmap(values)(starts, own))


@tuned_jit
def without_multipliers(values: BoundFunction, solution: Solution, own: OwnArgs) -> tuple[Solution, Multipliers]:
    """The solution as users see it, and the largest violation of each kind of constraint."""

    def violations(z: Tree, own: OwnArgs) -> Multipliers:
        return Multipliers(*map(trees.largest, excess(values(z, own))))

    z, multipliers = solution.value
    worst = jax.lax.stop_gradient(jax.vmap(violations)(z, own))
    violation = jnp.maximum(*trees.cast_like(worst, Multipliers(solution.residual, solution.residual)))
    history = solution.history and solution.history._replace(points=solution.history.points[0])
    return dataclasses.replace(solution, value=z, multipliers=multipliers, violation=violation, history=history), worst


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Restoration(LaneProgram):
    """A lane program for a start that has failed: Newton's method on the violation alone.

    If that ends at a minimum above zero, the start is INFEASIBLE. Its evaluations count as checks.

    Attributes:
        restarts: Whether a feasible point becomes the start of the next stage.
    """

    problem: Problem
    search: newton.Newton
    restarts: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, problem: Problem, like: Tree, restarts: bool) -> "Restoration":
        assert problem.least_violation is not None
        alone = Problem(problem.least_violation, _sets_only(problem.terms), None, _UNLIMITED, 0)
        return cls(problem.in_dtype_of(like), newton.Newton(Precise.of(alone, like), np.False_), restarts)

    @property
    def precise(self) -> Precise:
        return self.search.precise

    @property
    def pace(self) -> Pace:
        return self.search.pace._replace(keeps_lane=self.problem.history_length > 0)

    def _fresh(self, item: Item) -> Item:
        flat = Flat(self.precise, item)
        start = flat.flatten(item.start)
        nudged = start + _NUDGE * jnp.where(start == 0, 1, start) * scattered(start.size, 1, start.dtype)[0]
        return Item(flat.point(nudged), item.args)

    def init(self, item: Item) -> newton.State:
        return self.search.init(self._fresh(item))

    def running(self, state: newton.State) -> jax.Array:
        return state.running

    def step(self, state: newton.State, item: Item) -> newton.State:
        return self.search.step(state, self._fresh(item))

    def result(self, state: newton.State, item: Item) -> Solution:
        flat, so_far = Flat(self.precise, item), self.problem.so_far(item)
        least = flat.point(state.best)
        tried = jnp.stack([flat.flatten(so_far.value), (1 + _NUDGE) * state.best, flat.flatten(item.start), state.best])
        fields = jax.vmap(lambda z: self.problem.operator.field(flat.point(flat.project(z)), item.args))(tried)
        values = jax.tree.map(jnp.negative, fields[1])
        _, nearby, first, last = jax.vmap(flat.flatten)(values)
        broken = jnp.abs(jax.vmap(flat.flatten)(excess(values)))
        noise = trees.epsilon(item.start) ** 0.5 * (jnp.abs(first) + jnp.abs(nearby - last) / _NUDGE)
        infeasible = self.search.has_arrived(state, item) & jnp.any(broken[-1] > noise) & jnp.any(broken[0] > noise)

        status = jnp.where(infeasible, code(Status.INFEASIBLE), code(TOO_SLOW) if self.restarts else so_far.status)
        with jax.enable_x64(self.precise.callers_x64):
            residual = self.problem.residual(least, jax.tree.map(lambda x: x[-1], fields))
        moves = infeasible | (self.restarts & jnp.isfinite(residual))
        value, residual = optax.tree.where(moves, (least, residual), (so_far.value, so_far.residual))
        return dataclasses.replace(
            so_far, value=value, residual=residual, status=status, checks=so_far.checks + state.evals + 4
        )
