"""Functions of independent rows, split into blocks or over devices."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, PartitionSpec

from mso_jax._tree import Tree
from mso_jax.solving.lanes import block_bytes


def count_rows(rows: Tree) -> int:
    return jax.tree.leaves(rows)[0].shape[0]


def _pad_rows(rows: Tree, multiple: int) -> Tree:
    spare = -count_rows(rows) % multiple
    return jax.tree.map(lambda x: jnp.concatenate([x, jnp.repeat(x[-1:], spare, 0)]) if spare else x, rows)


def map_blocks(function: Any, rows: jax.Array, row_bytes: int) -> jax.Array:
    """`function(rows)`, for one that treats each row alone, in blocks that suit the backend's memory."""
    blocks = -(-len(rows) * row_bytes // block_bytes())
    if blocks <= 1:
        return function(rows)
    results = jax.lax.map(function, _pad_rows(rows, blocks).reshape(blocks, -1, *rows.shape[1:]))
    return results.reshape(-1, *results.shape[2:])[: len(rows)]


def with_auto_axes(mesh: Mesh) -> Mesh:
    """Explicit axes break `vmap` of `while_loop`, and `jax.make_mesh` gives those by default."""
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def to_host(array: Any) -> np.ndarray:
    """A result in NumPy, gathered from every process if it is spread over several."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        from jax.experimental import multihost_utils

        return np.asarray(multihost_utils.process_allgather(array, tiled=True))
    return np.asarray(array)


def shard_rows(function: Any, mesh: Mesh, shared: Tree, rows: Tree) -> Tree:
    """`function(shared, rows)` with the leading axis of `rows` and of the result split over a mesh."""
    split = PartitionSpec(mesh.axis_names)
    sharded = jax.shard_map(
        function, mesh=with_auto_axes(mesh), in_specs=(PartitionSpec(), split), out_specs=split, check_vma=False
    )
    return jax.tree.map(lambda x: x[: count_rows(rows)], sharded(shared, _pad_rows(rows, mesh.size)))
