"""Tasks that the batched search has solved: to learn from, and to score an operator against."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mso_jax._core import trees
from mso_jax._core.functions import BoundFunction
from mso_jax._core.trees import Tree
from mso_jax.engine.compiling import tuned_jit
from mso_jax.learned.family import Family
from mso_jax.learned.network import Model
from mso_jax.learned.polishing import search_of
from mso_jax.learned.rollout import Rollout, roll_out
from mso_jax.search.found import Ending

_EVALS = 20_000, 200_000  # the least and most budget for one task
_MOST_WORK = 1e10  # operations for one task, or a rare one whose runs keep stalling costs more than all the rest
_REACHED = 0.02  # of the domain's extent
_STARTS_PER_SOLUTION, _LEAST_STARTS = 8, 64


class Solved(NamedTuple):
    """Each field has a leading axis of tasks."""

    observed: Tree
    solutions: np.ndarray  # flat, with NaN in spare rows
    evals: np.ndarray
    overflows: np.ndarray  # whether it has more solutions than rows
    has_continuum: np.ndarray

    @classmethod
    def of(cls, family: Family, tasks: Tree, observed: Tree, key: jax.Array, size: int) -> "Solved":
        max_evals = int(np.clip(_MOST_WORK / max(cost_of(family, tasks), 1), *_EVALS))
        limits = {"size": size, "max_evals": max_evals, "progress": False}
        found = jax.device_get(search_of(family)(key, (tasks,), args_axes=0, **limits))
        solutions = np.asarray(family.space.flatten(found.points), "f4")
        has_continuum = found.isolated.sum(axis=1) < found.count
        return cls(jax.device_get(observed), solutions, found.evals, found.effort.ending == Ending.FULL, has_continuum)

    @property
    def counts(self) -> np.ndarray:
        return np.isfinite(self.solutions[..., 0]).sum(axis=1)

    def as_data_set(self) -> dict[str, Tree]:
        rows = {"observed": self.observed, "solutions": self.solutions[:, : self.counts.max()]}
        return jax.tree.map(lambda column: column[self.counts > 0], rows)


def cost_of(family: Family, tasks: Tree) -> float:
    """Of one evaluation, in elementwise operations."""
    like = family.space.example, trees.row_like(tasks)
    return BoundFunction.of(lambda given: family.objective(*given), (), "objective", like).cost


@dataclasses.dataclass(frozen=True)
class Score:
    """How a rollout of 5 steps compares with the search, on tasks that training did not see.

    Attributes:
        reached: The share of the search's solutions with a rolled-out point within 2% of the domain's extent.
        error: The median distance from a solution to the nearest such point, as a share of the domain's extent.
        tasks: How many tasks there were.
        starts: How many uniform starts each had.
    """

    reached: float
    error: float
    tasks: int
    starts: int

    def __str__(self) -> str:
        return f"reaches {self.reached:.0%} of unseen solutions, with a median error of {self.error:.2%} of the domain"

    @classmethod
    def of(cls, model: Model, unseen: Solved, key: jax.Array) -> "Score | None":
        if not unseen.counts.any():
            return None
        starts = max(_LEAST_STARTS, _STARTS_PER_SOLUTION * round(unseen.counts.mean()))
        gaps = np.asarray(_gaps(model, unseen.observed, unseen.solutions, key, starts))
        gaps = gaps[np.isfinite(unseen.solutions[..., 0])]
        return cls(float(np.mean(gaps <= _REACHED)), float(np.median(gaps)), len(unseen.counts), starts)


def _nearest_ends(model: Model, observed: Tree, solutions: jax.Array, key: jax.Array, starts: int) -> jax.Array:
    space = model.family.space

    def one(row: tuple[Tree, jax.Array, jax.Array]) -> jax.Array:
        observed, solutions, key = row
        ends = space.flatten(roll_out(model, space.unflatten(space.sample(key, starts)), observed, Rollout(5)))
        offsets = space.offset(ends[None], solutions[:, None]) / space.extent[None, None]
        return jnp.linalg.norm(offsets, axis=-1).min(axis=1)

    return jax.lax.map(one, (observed, solutions, jax.random.split(key, len(solutions))))


_gaps = tuned_jit(_nearest_ends, static_argnums=4, heavy=True)
