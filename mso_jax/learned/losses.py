"""What the network is trained to output at a point: the proximal step, or the GOL baseline's."""

import dataclasses
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np

from mso_jax._core import trees
from mso_jax._core.functions import BoundFunction
from mso_jax._core.trees import Tree
from mso_jax.engine.compiling import tuned_jit
from mso_jax.engine.rows import count_rows
from mso_jax.learned.family import Family


class PointLoss(Protocol):
    """A loss on the network's output for one start and task. Its dataclass fields go into checkpoints."""

    @property
    def weight(self) -> float:
        """The curvature of its quadratic term, which sets the scale of its gradients."""

    def __call__(self, family: Family, output: jax.Array, start: jax.Array, task: Tree) -> jax.Array: ...


@dataclasses.dataclass(frozen=True)
class ProximalLoss:
    """`f(y) + weight |y - x|^2 / 2` at the projected output y."""

    weight: float

    def __call__(self, family: Family, output: jax.Array, start: jax.Array, task: Tree) -> jax.Array:
        feasible = family.space.project(output)
        # The last term changes no minimiser, and brings back an output that the projection has flattened.
        squares = jnp.sum((feasible - start) ** 2) + jnp.sum((output - feasible) ** 2)
        return family.value(feasible, task) + self.weight / 2 * squares


@dataclasses.dataclass(frozen=True)
class GradientLoss:
    """The squared distance to the result of a few projected gradient steps."""

    step_size: float
    descent_steps: int
    weight: float = 1.0

    def __call__(self, family: Family, output: jax.Array, start: jax.Array, task: Tree) -> jax.Array:
        def descend(_: int, x: jax.Array) -> jax.Array:
            return family.space.project(x - self.step_size * jax.grad(family.value)(x, task))

        return self.weight / 2 * jnp.sum((output - jax.lax.fori_loop(0, self.descent_steps, descend, start)) ** 2)


@tuned_jit
def _slopes(gradient: BoundFunction, points: jax.Array, tasks: Tree) -> jax.Array:
    return jax.vmap(jax.vmap(lambda x, task: trees.norm(gradient((x, task))), (0, None)))(points, tasks)


def typical_slope(family: Family, tasks: Tree, key: jax.Array) -> float:
    """The median `|grad f|` over uniform points, over the domain's radius: a curvature, like lam."""
    points = family.space.sample(key, count_rows(tasks), 16)
    like = family.space.center, trees.row_like(tasks)
    gradient = BoundFunction.of(lambda given: jax.grad(family.value)(*given), (), "objective", like)
    measured = np.asarray(_slopes(gradient, points, tasks))
    usable = measured[np.isfinite(measured) & (measured > 0)]
    if not usable.size:
        raise ValueError(
            "the objective's gradient is zero or non-finite at every point tried, so nothing can be learned"
        )
    return float(np.median(usable) / (np.linalg.norm(family.space.extent) / 2))
