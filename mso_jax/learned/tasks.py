"""Where training gets its tasks: a sampler, stacked arrays, or a data set that is read in pieces."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from mso_jax._core import trees
from mso_jax._core.functions import BoundFunction
from mso_jax._core.trees import Tree
from mso_jax.engine.rows import checked_rows, count_rows
from mso_jax.learned.family import Family

POOL_BYTES = 1024**3
"""A data set larger than this is held in memory a piece at a time."""

_VISITS = 8  # to each task of a piece, on average, before the next piece is read


def drawing(family: Family, pool: Tree, key: jax.Array) -> BoundFunction:
    """`(pool, key)` to a task and its observed part, by the family's functions as they are now.

    The task comes from the pool, or from the family's sampler if the pool is None.
    """

    def one(given: tuple[Tree, jax.Array]) -> tuple[Tree, Tree]:
        pool, (choose, vary) = given[0], jax.random.split(given[1])
        if pool is None:
            task = family.sample_task(choose)  # type: ignore[misc]
        else:
            position = jax.random.randint(choose, (), 0, count_rows(pool))
            task = jax.tree.map(lambda column: column[position], pool)
        task = task if family.augment is None else family.augment(task, vary)
        return task, family.observed(task)

    return BoundFunction.of(one, (), "sample_task", (pool, key))


def draw(one: BoundFunction, pool: Tree, key: jax.Array, count: int) -> tuple[Tree, Tree]:
    """A batch of tasks, and their observed parts."""
    return jax.vmap(lambda key: one((pool, key)))(jax.random.split(key, count))


def progress_bar(show: bool, *args: Any, **options: Any) -> Any:
    """It is drawn only on a terminal or in a notebook, because its redraws would fill a log."""
    return tqdm(*args, disable=None if show else True, **options)


class TaskSource:
    """Gives the pool of tasks for any training step. It depends on the step alone, so training can resume."""

    def __init__(self, family: Family, tasks: Any, batch: int, progress: bool) -> None:
        self.family, self._progress = family, progress
        self._pool: Tree = None
        self._piece = 0
        self._dataset: Sequence[Tree] | None = None
        self.steps_per_pool = 2**30
        if tasks is None:
            if family.sample_task is None:
                raise ValueError("the family has no sample_task, so train_prox needs tasks=")
        elif isinstance(tasks, dict | tuple | np.ndarray | jax.Array):
            self._pool = checked_rows(jax.tree.map(jnp.array, tasks, is_leaf=trees.is_number_list), "tasks")
        elif not len(tasks):
            raise ValueError("tasks is empty")
        else:
            self._dataset = tasks
            task_bytes = sum(np.asarray(leaf).nbytes for leaf in jax.tree.leaves(tasks[0]))
            self._pool_size = min(len(tasks), max(batch, POOL_BYTES // max(task_bytes, 1)))
            if self._pool_size < len(tasks):
                self.steps_per_pool = _VISITS * self._pool_size // batch

    def pool_at(self, step: int) -> Tree:
        piece = step // self.steps_per_pool
        if self._dataset is not None and (self._pool is None or piece != self._piece):
            self._pool = None  # freed before the next is read
            self._pool, self._piece = self._read(self._dataset, piece), piece
        return self._pool

    def _read(self, dataset: Sequence[Tree], piece: int) -> Tree:
        order = np.random.default_rng(0).permutation(len(dataset))  # data sets are often sorted
        chosen = order.take(piece * self._pool_size + np.arange(self._pool_size), mode="wrap")
        pool = None
        for row, position in enumerate(progress_bar(self._progress, chosen.tolist(), "reading", leave=False, delay=1)):
            task = jax.tree.map(np.asarray, dataset[position], is_leaf=trees.is_number_list)
            if pool is None:
                form = trees.describe(task)
                pool = jax.tree.map(lambda x: np.empty((len(chosen), *x.shape), x.dtype), task)
            if trees.describe(task) != form:
                raise ValueError(f"tasks must all have one form, {form}, but task {position} is {trees.describe(task)}")
            pool = jax.tree.map(lambda column, x: column.astype(np.result_type(column, x), copy=False), pool, task)
            for column, leaf in zip(jax.tree.leaves(pool), jax.tree.leaves(task)):
                column[row] = leaf
        return jax.device_put(pool)
