"""The particle descent baseline."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from mso_jax import domains, engine
from mso_jax._core import trees
from mso_jax._core.checks import check_between, scalar_valued
from mso_jax._core.functions import BoundFunction
from mso_jax._core.trees import Tree
from mso_jax.domains import Domains
from mso_jax.engine import LaneProgram
from mso_jax.engine.rows import as_rows, count_rows, in_groups, out_of_groups
from mso_jax.minmax.hyperparameters import check_step

_SWARM_NUMBERS = 8192


class _Swarm(NamedTuple):
    points: Tree
    opt_state: Any
    steps: jax.Array


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["objective", "domain", "steps"], meta_fields=["step_size"]
)
@dataclasses.dataclass(frozen=True)
class _Adam(LaneProgram):
    """A lane program. Particles keep in step, so a lane holds a swarm of them and works out each rate once."""

    objective: BoundFunction
    domain: Domains
    steps: Any
    step_size: optax.ScalarOrSchedule

    def _project(self, points: Tree) -> Tree:
        return jax.vmap(domains.project, (None, 0))(self.domain, points)

    def init(self, item: Tree) -> _Swarm:
        domains.check(self.domain, jax.tree.map(lambda x: x[0], item))
        return _Swarm(self._project(item), optax.adam(self.step_size).init(item), jnp.int32(0))

    def running(self, state: _Swarm) -> jax.Array:
        return state.steps < self.steps

    def step(self, state: _Swarm, item: Tree) -> _Swarm:
        gradients = jax.vmap(jax.grad(scalar_valued(self.objective, "f")))(state.points)
        updates, opt_state = optax.adam(self.step_size).update(gradients, state.opt_state)
        moved = self._project(optax.apply_updates(state.points, updates))
        return _Swarm(optax.tree.where(self.running(state), moved, state.points), opt_state, state.steps + 1)

    def result(self, state: _Swarm, item: Tree) -> Tree:
        return state.points


_grouped, _ungrouped = jax.jit(in_groups, static_argnums=1), jax.jit(out_of_groups, static_argnums=1)


def particle_descent(
    f: Callable[..., Any],
    starts: Tree,
    steps: int = 1000,
    step_size: optax.ScalarOrSchedule = 1e-2,
    args: tuple[Any, ...] = (),
    domain: Domains = None,
) -> Tree:
    """Where `steps` of projected Adam on `f(x, *args)` take each start. A baseline: prefer `find_minima`."""
    check_step("step_size", step_size)
    check_between("steps", steps, low=-1)
    starts, rate = as_rows(starts, "starts"), step_size if callable(step_size) else float(step_size)
    count = count_rows(starts)
    swarms = _grouped(starts, min(count, -(-trees.size(starts) // _SWARM_NUMBERS)))
    objective = BoundFunction.of(f, args, "f", trees.row_like(starts))
    return _ungrouped(engine.run(_Adam(objective, domain, steps, rate), swarms), count)
