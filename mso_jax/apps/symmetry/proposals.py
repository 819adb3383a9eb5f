"""Rough candidate planes, from descent or from the learned operator."""

import functools
from typing import TYPE_CHECKING

import jax
import numpy as np

from mso_jax.apps.symmetry.family import Task, as_row, distance, misfit, symmetry_family
from mso_jax.apps.symmetry.shape import spread_directions
from mso_jax.apps.symmetry.verify import distinct
from mso_jax.engine.compiling import tuned_jit
from mso_jax.search.local.descent import descend

if TYPE_CHECKING:
    from mso_jax.learned.operator import ProxOperator

STARTS, ROLLOUT_STEPS = 128, 5
_DESCENT_STEPS = 16
_MOST = 60


def through_centroid(normals: np.ndarray) -> np.ndarray:
    """A mirror plane passes through the centroid, so every search starts there."""
    return np.column_stack([normals, np.zeros(len(normals))])


def by_descent(task: Task) -> np.ndarray:
    starts = through_centroid(spread_directions(STARTS)).astype("f4")
    return descend(misfit, (task,), symmetry_family().space, starts, _DESCENT_STEPS).point


def by_rollout(task: Task, operator: "ProxOperator", starts: int = STARTS, steps: int = ROLLOUT_STEPS) -> np.ndarray:
    planes = symmetry_family().space.unflatten(through_centroid(spread_directions(starts)).astype("f4"))
    return np.asarray(as_row(operator.rollout(planes, task, steps)))


@functools.partial(tuned_jit, heavy=True)
def _excess(planes: jax.Array, task: Task) -> jax.Array:
    """The misfit of each plane, above what the grid's coarseness gives to the surface itself."""
    values = jax.vmap(misfit, (0, None))(symmetry_family().space.unflatten(planes), task)
    return values - distance(task["field"], list(task["points"].T)).mean()


def promising(planes: np.ndarray, task: Task, slack: float) -> np.ndarray:
    """The distinct proposals that are worth polishing, best first."""
    excess = np.asarray(_excess(planes, task))
    ranked = planes[np.argsort(excess)][: np.sum(excess < 0.015 + slack)].astype(float)
    return distinct(ranked, np.radians(4))[:_MOST]
