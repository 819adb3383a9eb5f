"""Runs a lane program on many items: blocks, refilling, threads and devices."""

import concurrent.futures
import functools
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, Mesh, PartitionSpec

from mso_jax import _tree
from mso_jax._static import CPU_OPTIONS, is_eager, on_cpu, tuned_jit
from mso_jax._tree import Tree
from mso_jax.solving.lanes import Columns, LaneProgram, Lanes, block_bytes

# Below this many numbers a thread, starting threads costs more than it gains.
_NUMBERS_PER_THREAD = 8192


def _round(lanes: Lanes, state: Columns, item: Columns, refilling: bool) -> Columns:
    """A few steps and a review."""
    # For cheap steps, asking whether any lane runs can cost more than the steps that it saves.
    blind = lanes.plan.on_scalars and (refilling or 1 < lanes.plan.width < 256)

    def unfinished(carry: tuple[Any, Columns]) -> jax.Array:
        within = carry[0] < lanes.plan.round_steps
        return within if blind else within & lanes.running(carry[1]).any()

    _, state = lax.while_loop(unfinished, lambda c: (c[0] + 1, lanes.step(c[1], item)), (np.int32(0), state))
    return lanes.review(state, item)


def _run_block(lanes: Lanes, items: Columns) -> Columns:
    """Runs one lane for each item until all have stopped."""
    item = lanes.split(items)
    state = lax.while_loop(lambda s: lanes.running(s).any(), lambda s: _round(lanes, s, item, False), lanes.init(item))
    return lanes.result(state, item)


def _run_refilling(lanes: Lanes, fetch: Any, count: int) -> Columns:
    """Keeps one block busy: after each round, lanes that have stopped take the next items."""
    width = lanes.plan.width

    def body(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        handed_out, owner, busy, state, results = carry
        ticket = handed_out + jnp.cumsum(~busy, dtype=jnp.int32) - 1
        owner = jnp.where(busy, owner, ticket)  # past the last item, a lane is idle and its results are dropped
        item = lanes.split(fetch(owner))
        state = [
            lax.select(lax.broadcast_in_dim(busy, old.shape, (0,)), old, new)
            for old, new in zip(state, lanes.init(item))
        ]
        state = _round(lanes, state, item, True)
        results = [
            every.at[owner].set(latest, mode="drop", wrap_negative_indices=False)
            for every, latest in zip(results, lanes.result(state, item))
        ]
        return jnp.minimum(ticket[-1] + 1, count), owner, lanes.running(state) & (owner < count), state, results

    owner = np.zeros(width, np.int32)
    shapes = jax.eval_shape(lambda: lanes.init(lanes.split(fetch(owner))))
    state = [jnp.zeros(column.shape, column.dtype) for column in shapes]
    results = [jnp.zeros((count, *leaf.shape), leaf.dtype) for leaf in jax.tree.leaves(lanes.outputs)]
    start = (np.int32(0), owner, np.zeros(width, bool), state, results)
    return lax.while_loop(lambda carry: (carry[0] < count) | carry[2].any(), body, start)[-1]


def _count(items: Tree) -> int:
    return jax.tree.leaves(items)[0].shape[0]


def _run_share(program: LaneProgram, items: Tree, first: Any, stride: int, together: bool) -> Tree:
    """Runs items `first`, `first + stride` and so on; the last item stands in for any past the end."""
    count = -(-_count(items) // stride)
    lanes = Lanes(program, items, count, together, own_core=stride > 1)
    leaves = jax.tree.leaves(items)

    def fetch(positions: Any) -> Columns:
        return [jnp.take(leaf, first + stride * positions, axis=0, mode="clip") for leaf in leaves]

    if 1 < lanes.plan.width < count:
        results = _run_refilling(lanes, fetch, count)
    else:
        share = leaves if stride == 1 else fetch(jnp.arange(count))
        if lanes.plan.width > 1:
            results = _run_block(lanes, share)
        elif count > 1:
            results = lax.map(lambda item: _run_block(lanes, item), share)
        else:
            results = [leaf[None] for leaf in _run_block(lanes, [leaf[0] for leaf in share])]
    return jax.tree.unflatten(jax.tree.structure(lanes.outputs), results)


_in_one_call = tuned_jit(_run_share, safe_sums=True, static_argnums=(3, 4))
# With a thread on each core already, splitting a kernel across threads only adds waiting. The second pass
# would drop `optimization_barrier` before fusion.
_on_one_thread = jax.jit(
    _run_share,
    static_argnums=(3, 4),
    compiler_options={**CPU_OPTIONS, "xla_disable_hlo_passes": "cpu-parallel-task-assigner,cse_barrier_expander"},
)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _pool() -> concurrent.futures.ThreadPoolExecutor:
    return concurrent.futures.ThreadPoolExecutor(_cores(), thread_name_prefix="mso_jax")


def _run_on_threads(program: LaneProgram, items: Tree, threads: int, together: bool) -> Tree:
    # Threads do not inherit JAX's context managers, so compile here and pass on the one that shapes inputs.
    compiled = _on_one_thread.lower(program, items, np.int32(0), threads, together).compile()
    x64, count = jax.config.jax_enable_x64, _count(items)  # type: ignore[attr-defined]
    outputs, structure = jax.tree.flatten(compiled.out_info)
    results = [np.empty((count, *output.shape[1:]), output.dtype) for output in outputs]

    def work(first: int) -> None:
        with jax.enable_x64(x64):
            shares = jax.tree.leaves(compiled(program, items, np.int32(first)))
        for result, share in zip(results, shares):
            mine = _rows(result)[first::threads]
            mine[:] = _rows(np.ascontiguousarray(share))[: len(mine)]

    list(_pool().map(work, range(threads)))
    return jax.tree.unflatten(structure, jax.device_put(results))


def _rows(array: np.ndarray) -> np.ndarray:
    """A view with one opaque element for each row, which NumPy copies far faster than short rows."""
    flat = array.reshape(len(array), -1)
    return flat.view(f"V{flat.shape[1] * flat.itemsize}")[:, 0] if flat.shape[1] > 1 else flat


def _pad_rows(rows: Tree, multiple: int) -> Tree:
    spare = -_count(rows) % multiple
    return jax.tree.map(lambda x: jnp.concatenate([x, jnp.repeat(x[-1:], spare, 0)]) if spare else x, rows)


def map_blocks(function: Any, rows: jax.Array, row_bytes: int) -> jax.Array:
    """`function(rows)`, for one that treats each row alone, in blocks that suit the backend's memory."""
    blocks = -(-len(rows) * row_bytes // block_bytes())
    if blocks <= 1:
        return function(rows)
    results = lax.map(function, _pad_rows(rows, blocks).reshape(blocks, -1, *rows.shape[1:]))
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
    return jax.tree.map(lambda x: x[: _count(rows)], sharded(shared, _pad_rows(rows, mesh.size)))


@functools.partial(tuned_jit, safe_sums=True, static_argnums=(2, 3))
def _run_on_mesh(program: LaneProgram, items: Tree, mesh: Mesh, together: bool) -> Tree:
    return shard_rows(lambda shared, rows: _run_share(shared, rows, 0, 1, together), mesh, program, items)


def run(program: LaneProgram, items: Tree, *, together: bool = False, mesh: Mesh | None = None) -> Tree:
    """The program's result for each item along the leading axis of `items`.

    Args:
        program: What each lane does.
        items: A tree of arrays with a common, non-empty leading axis.
        together: Give every item its own lane, for states too large to copy at each refill.
        mesh: Devices to split the items over. They do not communicate while they run.
    """
    if mesh is not None:
        return _run_on_mesh(program, items, mesh, together)
    threads = min(_cores(), _count(items) // 2, _tree.size(items) // _NUMBERS_PER_THREAD)
    if threads > 1 and on_cpu() and is_eager():
        return _run_on_threads(program, items, threads, together)
    return _in_one_call(program, items, np.int32(0), 1, together)
