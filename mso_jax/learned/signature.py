"""Telling families with no name apart, by what their functions return on a few stored tasks."""

import ast
import contextlib
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mso_jax._core import trees
from mso_jax._core.functions import BoundFunction
from mso_jax._core.trees import Tree
from mso_jax.engine.compiling import tuned_jit
from mso_jax.learned.family import Family
from mso_jax.learned.network import flat_task

_TASKS, _POINTS, _OBSERVED = 4, 8, 64  # how many of each are kept
_TOLERANCE = 1e-3  # far above the rounding that differs between machines


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Signature:
    leaves: list[Any]  # of the tasks
    points: Any  # in the unit cube
    values: Any  # of the objective at those points
    observed: Any
    layout: str = dataclasses.field(metadata={"static": True})  # a task's containers, as Python source

    @classmethod
    def of(cls, family: Family, tasks: Tree) -> "Signature | None":
        leaves, structure = jax.tree.flatten(tasks)
        if family.name is not None or any(getattr(leaf.dtype, "kind", "V") not in "biuf" for leaf in leaves):
            return None
        leaves = [np.asarray(leaf)[:_TASKS] for leaf in leaves]
        cube = np.random.default_rng(0).random((len(leaves[0]), _POINTS, family.space.size), "f4")
        layout = repr(jax.tree.unflatten(structure, range(len(leaves))))
        return cls(leaves, cube, *_measure(family, jax.tree.unflatten(structure, leaves), cube), layout)

    def difference(self, family: Family) -> str | None:
        """Which of the family's functions differs from the recorded one, if any is known to."""
        structure = None
        with contextlib.suppress(ValueError, SyntaxError):  # the tasks are objects of the user's own
            structure = jax.tree.structure(ast.literal_eval(self.layout))
        if structure is None and family.sample_task is not None:
            structure = jax.tree.structure(family.task_form())
        if structure is None:
            return None
        try:
            values, observed = _measure(family, jax.tree.unflatten(structure, self.leaves), self.points)
        except (TypeError, ValueError, LookupError, AttributeError) as error:
            return f"this objective does not take the same tasks ({error})"
        if not _is_close(values, self.values):
            return "its objective has other values"
        return None if _is_close(observed, self.observed) else "its observe shows other values"


@tuned_jit
def _on_each(function: BoundFunction, rows: Tree) -> Tree:
    return jax.vmap(function)(rows)


def _measure(family: Family, tasks: Tree, cube: Any) -> tuple[Any, Any]:
    def one(row: tuple[Tree, jax.Array]) -> tuple[jax.Array, jax.Array]:
        task, cube = row
        values = jax.vmap(
            lambda u: flat_task(family.objective(family.space.unflatten(family.space.from_unit(u)), task))
        )
        return values(cube), flat_task(family.observed(task))[:_OBSERVED]

    rows = jax.tree.map(jnp.asarray, (tasks, cube))
    return jax.device_get(_on_each(BoundFunction.of(one, (), "objective", trees.row_like(rows)), rows))


def _is_close(found: Any, recorded: Any) -> bool:
    sizes = np.abs(np.nan_to_num(recorded, posinf=0, neginf=0))
    floor = _TOLERANCE * np.median(sizes) if sizes.size else 0
    return found.shape == recorded.shape and np.allclose(found, recorded, _TOLERANCE, floor, equal_nan=True)
