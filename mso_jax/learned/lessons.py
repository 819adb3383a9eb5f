"""Ways of training. A lesson says where starts lie, and how hard and which way each output is pulled."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from mso_jax._core.functions import BoundFunction
from mso_jax._core.trees import Tree
from mso_jax.learned.family import Family
from mso_jax.learned.losses import PointLoss
from mso_jax.search.space import Space

_NEARER = 0.7  # in squared distance
_PULL_LIMIT = 0.05  # of weight x half the domain's side
# Most starts lie within a quarter of the extent of a solution: from farther off, the nearest one is hard to tell, and
# its pull is mostly noise. A few lie close, for solutions with small basins, and a few anywhere.
_AROUND, _CLOSE = 0.25, 0.02  # of the extent
_CLOSE_SHARE, _UNIFORM_SHARE = 0.05, 0.05
_WRONG_BASIN = 0.1  # of the extent: farther than this, the pull fades too
_SMOOTHING = 1e-3  # of the extent: nearer than this, the pull fades
_FADE = 1 / 3  # the share of training over which the first weight fades


class Lesson:
    """All that differs between ways of training."""

    def starts(self, space: Space, key: jax.Array, tasks: Tree, shape: tuple[int, int]) -> jax.Array:
        """Flat points for a batch of tasks, so many for each."""
        return space.sample(key, *shape)

    def teach(
        self, space: Space, x: jax.Array, output: jax.Array, task: Tree, first: bool, done: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The loss at each of one task's points, and the gradient to follow with respect to each output.

        `first` marks the first step of a rollout, and `done` is the share of training that has passed.
        """
        raise NotImplementedError


@functools.partial(jax.tree_util.register_dataclass, data_fields=["measure"], meta_fields=["weight", "first_weight"])
@dataclasses.dataclass(frozen=True)
class Descend(Lesson):
    """Follows the gradient of a point loss, with its strength capped.

    Each point has its own minimiser, so the cap moves no optimum, and it keeps the steep parts of the objective
    from drowning out the rest.
    """

    measure: BoundFunction  # `(output, start, task)` to the loss and its gradient
    weight: float
    first_weight: float

    @staticmethod
    def on(loss: PointLoss, first_weight: float, family: Family, task: Tree) -> "Descend":
        """The lesson for a family whose tasks have the form of `task`, with its objective as it is now."""
        point = family.space.center
        measure = jax.value_and_grad(functools.partial(loss, family))
        bound = BoundFunction.of(lambda given: measure(*given), (), "objective", (point, point, task))
        return (Descend if family.observe is None else Guess)(bound, loss.weight, first_weight)

    def teach(
        self, space: Space, x: jax.Array, output: jax.Array, task: Tree, first: bool, done: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        loss, pull = jax.vmap(lambda y, start: self.measure((y, start, task)))(output, x)
        # Short steps follow the gradient flow, so each start learns its own basin. With long steps from the
        # outset, the network sends whole basins to a neighbouring minimum and never gets them back.
        weight = jnp.float32(self.weight * (self.first_weight / self.weight) ** jnp.maximum(1 - done / _FADE, 0))
        pull += (weight - self.weight) * (output - x)
        if first and self.first_weight > self.weight:
            pull = self._back_to_own_basin(space, x, output, loss, pull, weight)
        side = float(space.extent.mean())
        return loss, pull / (self._strength(pull, weight, side) * side)

    def _strength(self, pull: jax.Array, weight: jax.Array, side: float) -> Any:
        return jnp.hypot(_PULL_LIMIT * weight * side / 2, jnp.linalg.norm(pull, axis=-1, keepdims=True))

    def _back_to_own_basin(
        self, space: Space, x: jax.Array, output: jax.Array, loss: jax.Array, pull: jax.Array, weight: jax.Array
    ) -> jax.Array:
        """Pulls a start towards another start's output, if that is nearer and has a lower proximal loss.

        A gradient never leads out of a wrong basin, so without this the borders between basins drift until one is gone.
        """
        squares = jnp.sum(space.offset(x[:, None], output[None]) ** 2, axis=-1)
        own = jnp.diag(squares)
        nearer = (squares < _NEARER * own[:, None]) & jnp.isfinite(loss)[None]
        losses = jnp.where(nearer, loss[None] + self.weight / 2 * (squares - own[None]), jnp.inf)
        strayed = losses.min(axis=1) < loss
        return jnp.where(strayed[:, None], weight * space.offset(output, output[losses.argmin(axis=1)]), pull)


@functools.partial(jax.tree_util.register_dataclass, data_fields=["measure"], meta_fields=["weight", "first_weight"])
class Guess(Descend):
    """For a task that is partly hidden, where the best output is a compromise that depends on every pull's size."""

    def _strength(self, pull: jax.Array, weight: jax.Array, side: float) -> Any:
        return self.weight * side

    def _back_to_own_basin(
        self, space: Space, x: jax.Array, output: jax.Array, loss: jax.Array, pull: jax.Array, weight: jax.Array
    ) -> jax.Array:
        return pull


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Match(Lesson):
    """Sends each point to the known solution nearest to it: the proximal operator of the set of solutions.

    That target depends on the input, not on the network, so no solution is given up. The loss is the distance and not
    its square, so that a point on the border between two solutions goes to one, and not to their mean.
    """

    def starts(self, space: Space, key: jax.Array, tasks: Tree, shape: tuple[int, int]) -> jax.Array:
        solutions, cube = tasks["solutions"], jax.random.uniform(key, (*shape, space.size + 2), jnp.float32)
        kind, choice, u = cube[..., :1], cube[..., 1], cube[..., 2:]
        counts = jnp.isfinite(solutions[..., :1]).sum(axis=1, dtype=jnp.float32)
        chosen = jnp.take_along_axis(solutions, (choice * counts).astype(jnp.int32)[..., None], axis=1)
        offsets = jnp.where(kind < _CLOSE_SHARE, _CLOSE, _AROUND) * (2 * u - 1) * space.extent[None, None]
        uniform, near = jax.vmap(jax.vmap(space.from_unit))(u), jax.vmap(jax.vmap(space.project))(chosen + offsets)
        return jnp.where(kind < 1 - _UNIFORM_SHARE, near, uniform)

    def teach(
        self, space: Space, x: jax.Array, output: jax.Array, task: Tree, first: bool, done: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        extent = space.extent[None]
        offsets = space.offset(task["solutions"][None], x[:, None])
        nearest = jnp.nanargmin(jnp.sum((offsets / extent[None]) ** 2, axis=-1), axis=1)
        miss = space.offset(output, task["solutions"][nearest]) / extent
        distance = jnp.linalg.norm(miss, axis=-1)
        return distance, miss / ((jnp.hypot(distance, _SMOOTHING) * (1 + distance / _WRONG_BASIN))[:, None] * extent)
