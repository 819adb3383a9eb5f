"""Functions of independent rows, split into blocks or over devices."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from mso_jax._core import trees
from mso_jax._core.trees import Tree
from mso_jax.engine.plan import block_bytes


def count_rows(rows: Tree) -> int:
    return jax.tree.leaves(rows)[0].shape[0]


def checked_rows(rows: Tree, name: str) -> Tree:
    """The same arrays, if they share one non-empty leading axis."""
    lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(rows)}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        raise ValueError(f"{name} must have one non-empty leading axis, got {trees.describe(rows)}")
    return rows


def as_rows(tree: Tree, name: str) -> Tree:
    """A user's batch of points, as float arrays with one leading axis."""
    return checked_rows(trees.as_floats(tree, name), name)


def pad_rows(rows: Tree, multiple: int) -> Tree:
    spare = -count_rows(rows) % multiple
    return jax.tree.map(lambda x: jnp.concatenate([x, jnp.repeat(x[-1:], spare, 0)]) if spare else x, rows)


def where_rows(flags: jax.Array, chosen: Tree, others: Tree) -> Tree:
    """The rows of `chosen` that are flagged, and those of `others` elsewhere."""
    return jax.tree.map(lambda a, b: jnp.where(flags.reshape(-1, *[1] * (a.ndim - 1)), a, b), chosen, others)


def in_groups(rows: Tree, groups: int) -> Tree:
    """Equal runs of rows along a new leading axis; the last row stands in for any past the end."""
    return jax.tree.map(lambda x: x.reshape(groups, len(x) // groups, *x.shape[1:]), pad_rows(rows, groups))


def out_of_groups(groups: Tree, count: int) -> Tree:
    """The inverse of `in_groups`, for `count` rows."""
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], groups)


def map_blocks(function: Any, rows: jax.Array, row_bytes: int) -> jax.Array:
    """`function(rows)`, for one that treats each row alone, in blocks that suit the backend's memory."""
    blocks = -(-len(rows) * row_bytes // block_bytes())
    if blocks <= 1:
        return function(rows)
    return out_of_groups(jax.lax.map(function, in_groups(rows, blocks)), len(rows))


def in_turns_under_vmap(function: Any, call_bytes: int) -> Any:
    """The same function, whose `vmap` takes only as many calls at once as suit the backend's memory."""
    looped = jax.custom_batching.custom_vmap(function)

    @looped.def_vmap
    def rule(size: int, batched: Any, *args: Tree) -> tuple[Tree, Tree]:
        (leaves, structure), flags = jax.tree.flatten(args), jax.tree.leaves(batched)

        def one(own: list[Any]) -> Tree:
            merged = (mine if flag else leaf for mine, flag, leaf in zip(own, flags, leaves))
            return function(*jax.tree.unflatten(structure, merged))

        own, at_once = [leaf if flag else None for leaf, flag in zip(leaves, flags)], block_bytes() // call_bytes
        results = jax.lax.map(one, own, batch_size=min(at_once, size) if at_once > 1 else None)
        return results, jax.tree.map(lambda _: True, results)

    # A custom `vmap` cannot be transposed, so derivatives come from the plain function.
    differentiable = jax.custom_jvp(looped)
    differentiable.defjvp(lambda primals, tangents: jax.jvp(function, primals, tangents))
    return differentiable


def mesh_of(rows: Tree) -> Mesh | None:
    """The mesh that concrete rows already lie on, if it has several devices."""
    leaf = next(iter(jax.tree.leaves(rows)), None)
    mesh = None if isinstance(leaf, jax.core.Tracer) else getattr(getattr(leaf, "sharding", None), "mesh", None)
    return mesh if mesh is not None and mesh.size > 1 else None


def to_host(results: Tree) -> Tree:
    """Results in NumPy, gathered from every process if they are spread over several."""

    def leaf(array: Any) -> np.ndarray:
        if isinstance(array, jax.Array) and not array.is_fully_addressable:
            from jax.experimental import multihost_utils

            array = multihost_utils.process_allgather(array, tiled=True)
        return np.asarray(array)

    return jax.tree.map(leaf, results)


def _is_explicit(*trees: Tree) -> bool:
    """Whether the caller works with Explicit mesh axes, and so expects them on results."""
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(trees)]
    return any(AxisType.Explicit in mesh.axis_types for mesh in (jax.sharding.get_abstract_mesh(), *meshes))


def _reshard(tree: Tree, mesh: Mesh, spec: PartitionSpec) -> Tree:
    return jax.sharding.reshard(tree, NamedSharding(mesh, spec))


def on_devices(function: Any, mesh: Mesh, shared: Tree, rows: Tree, out_specs: PartitionSpec) -> Tree:
    """`function(shared, rows)` on each device, with its equal part of the leading axis of `rows`."""
    specs = PartitionSpec(), PartitionSpec(mesh.axis_names)
    if _is_explicit(shared, rows):
        shared, rows = _reshard(shared, mesh, specs[0]), _reshard(rows, mesh, specs[1])
    else:  # `jax.make_mesh` gives Explicit axes by default, on which even indexing a result can raise
        mesh = Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))
    return jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=out_specs, check_vma=False)(shared, rows)


def shard_rows(function: Any, mesh: Mesh, shared: Tree, rows: Tree) -> Tree:
    """`function(shared, rows)` with the leading axis of `rows` and of the result split over a mesh."""
    results = on_devices(function, mesh, shared, pad_rows(rows, mesh.size), PartitionSpec(mesh.axis_names))
    return first_rows(results, count_rows(rows), mesh)


def first_rows(padded: Tree, count: int, mesh: Mesh) -> Tree:
    """The first `count` of some rows that are split over a mesh."""
    if count % mesh.size and _is_explicit(padded):
        padded = _reshard(padded, mesh, PartitionSpec())
    return jax.tree.map(lambda x: x[:count], padded)
