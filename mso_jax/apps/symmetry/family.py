"""Mirror symmetry as a `Family`, on a distance field, and the training of its operator."""

import functools
import importlib.resources
import itertools
import os
import pathlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import ndimage

from mso_jax.apps.symmetry.files import SUFFIXES, load_shape
from mso_jax.apps.symmetry.procedural import random_shape
from mso_jax.apps.symmetry.shape import Shape
from mso_jax.apps.symmetry.verify import reflect_columns, unsigned
from mso_jax.domains import Box, Sphere
from mso_jax.learned.family import Family

if TYPE_CHECKING:
    from mso_jax.learned.operator import ProxOperator

GRID, _HALF_WIDTH = 48, 1.1
POINTS, _PROBED = 256, 24
_CELL = 2 * _HALF_WIDTH / (GRID - 1)

Task = dict[str, Any]
PlaneTree = dict[str, jax.Array]


def task_of(shape: Shape) -> Task:
    """Surface points, the distance to the surface on a grid, and the principal moments. Its size is fixed."""
    samples = shape.sample(20_000, np.random.default_rng(0))
    occupant = np.full((GRID,) * 3, -1)
    occupant[tuple(np.rint((samples + _HALF_WIDTH) / _CELL).astype(int).T)] = np.arange(len(samples))
    nearest = occupant[tuple(ndimage.distance_transform_edt(occupant < 0, return_distances=False, return_indices=True))]
    nodes = np.moveaxis(np.indices(occupant.shape, np.float32), 0, -1) * _CELL - _HALF_WIDTH
    field = np.linalg.norm(nodes - samples.astype("f4")[nearest], axis=-1)
    return {
        "points": np.resize(samples, (POINTS, 3)).astype("f4"),
        "field": field,
        "moments": shape.moments.astype("f4"),
    }


def distance(field: jax.Array, points: Sequence[jax.Array]) -> jax.Array:
    """The field at points given as three arrays of coordinates. Outside the grid it grows with the way in."""
    inside = [jnp.clip(x, -_HALF_WIDTH, _HALF_WIDTH) for x in points]
    position = [(x + _HALF_WIDTH) / _CELL for x in inside]
    cell = [jnp.minimum(x.astype(jnp.int32), GRID - 2) for x in position]
    first, values = (cell[0] * GRID + cell[1]) * GRID + cell[2], jnp.ravel(field)
    corners = [
        values.at[first + (i * GRID + j) * GRID + k].get(mode="promise_in_bounds", wrap_negative_indices=False)
        for i, j, k in itertools.product((0, 1), repeat=3)
    ]
    for axis in (2, 1, 0):
        share = position[axis] - cell[axis]
        corners = [low + share * (high - low) for low, high in zip(corners[::2], corners[1::2])]
    return corners[0] + sum(jnp.abs(x - clipped) for x, clipped in zip(points, inside))


def as_row(plane: PlaneTree) -> jax.Array:
    return jnp.concatenate([plane["normal"], plane["offset"][..., None]], axis=-1)


def misfit(plane: PlaneTree, task: Task) -> jax.Array:
    """The mean distance from the reflected surface points to the surface."""
    return jnp.mean(distance(task["field"], reflect_columns(task["points"], as_row(plane))))


def _probe(task: Task, plane: PlaneTree) -> tuple[jax.Array, jax.Array]:
    """The misfit of a few points, and directions to step in: downhill, towards a principal axis, along axes."""
    normal, moments = plane["normal"], task["moments"] / task["moments"][2]

    def rough(row: jax.Array) -> tuple[jax.Array, jax.Array]:
        distances = distance(task["field"], reflect_columns(task["points"][:_PROBED], row))
        return distances.mean(), distances

    slope, distances = jax.grad(rough, has_aux=True)(as_row(plane))
    vectors = jnp.concatenate([jnp.stack([slope[:3], moments * normal]), jnp.eye(3, dtype=normal.dtype)])
    vectors -= jnp.sum(vectors * normal, axis=1, keepdims=True) * normal
    frame = jnp.zeros((4, 6), normal.dtype).at[:3, :5].set(0.3 * vectors.T).at[3, 5].set(0.1)
    levels = jnp.log(jnp.stack([distances.mean(), distances.max()]) + 0.01) + 2.5
    return jnp.concatenate([levels, 5 * vectors[0], 3 * slope[3:], 3 * vectors[1], 2 * normal**2]), frame


def _encoder(rngs: Any) -> Any:
    from mso_jax.apps.symmetry.encoder import PointEncoder

    return PointEncoder(rngs)


@functools.cache
def symmetry_family() -> Family:
    """Planes `{"normal", "offset"}` in a shape's own coordinates, for tasks from `task_of`."""
    return Family(
        misfit,
        {"normal": Sphere(3), "offset": Box(-0.2, 0.2)},
        name="mirror symmetry",
        embed=lambda plane: unsigned(as_row(plane)),
        proximal_weight=0.3,
        encoder=_encoder,
        probe=_probe,
    )


class _Tasks(Sequence[Task]):
    def __init__(self, sources: Sequence[int | pathlib.Path]) -> None:
        self._sources = sources

    def __len__(self) -> int:
        return len(self._sources)

    def __getitem__(self, position: Any) -> Any:
        source = self._sources[position]
        try:
            mesh = random_shape(np.random.default_rng(source)) if isinstance(source, int) else load_shape(source)
            return task_of(Shape(*mesh))
        except ValueError as error:
            raise ValueError(f"{source}: {error}") from None


def train_symmetry(key: jax.Array, meshes: str | os.PathLike[str] | None = None, **options: Any) -> "ProxOperator":
    """Trains an operator on 2,000 generated shapes in random poses, or on the mesh files under a folder.

    `options` go to `train_prox`.
    """
    from mso_jax.learned.training import train_prox

    sources: Sequence[Any] = range(2000)
    if meshes is not None:
        sources = sorted(path for path in pathlib.Path(meshes).rglob("*") if path.suffix.lower() in SUFFIXES)
        if not sources:
            raise ValueError(f"{meshes} holds no file that ends in {', '.join(SUFFIXES)}")
    defaults = {"steps": 6000, "blocks": 3, "batch_tasks": 16, "batch_points": 16, "rollout_steps": 3}
    # The probe hands the network the gradient, which keeps basins apart with no stiff start.
    return train_prox(symmetry_family(), key, tasks=_Tasks(sources), stiff_start=False, **{**defaults, **options})


@functools.cache
def shipped_operator() -> "ProxOperator":
    from mso_jax.learned.operator import load_prox

    file = importlib.resources.files(__package__) / "operator.safetensors"
    # The first call may come inside a `jit`, and the cache must not keep that trace's values.
    with importlib.resources.as_file(file) as path, jax.core.eval_context():
        return load_prox(path, symmetry_family())
