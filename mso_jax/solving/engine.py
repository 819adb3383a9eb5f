"""Runs a lane program on many items, over the cores of a CPU or the devices of a mesh."""

import concurrent.futures
import functools
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from mso_jax import _tree
from mso_jax._static import CPU_OPTIONS, is_eager, on_cpu, tuned_jit
from mso_jax._tree import Tree
from mso_jax.solving import loops
from mso_jax.solving.lanes import Columns, Job, LaneProgram, Lanes
from mso_jax.solving.rows import count_rows, shard_rows

# Below this many numbers a thread, starting threads costs more than it gains.
_NUMBERS_PER_THREAD = 8192

Progress = tuple[Tree, loops.Block | None]
"""A share's results, and its lanes if they may have paused."""


def _hand(count: int, shares: int) -> int:
    """How many neighbouring items are dealt to a share at a time. Dealing in turns evens out sorted work."""
    return 1 if shares == 1 else max(1, min(64, count // shares // 64))


def _run_share(program: LaneProgram, items: Tree, share: Any, earlier: Progress | None, job: Job) -> Progress:
    """Runs one of several equal shares of the items; the last item stands in for any past the end."""
    hand, leaves = _hand(count_rows(items), job.shares), jax.tree.leaves(items)
    count = -(-count_rows(items) // (job.shares * hand)) * hand
    lanes = Lanes(program, items, count, job)

    def fetch(positions: Any) -> Columns:
        dealt = positions + hand * (share + (job.shares - 1) * lax.div(positions, np.int32(hand)))
        return [jnp.take(leaf, dealt, axis=0, mode="clip") for leaf in leaves]

    block = None
    if earlier is not None and earlier[1] is not None:
        results, block = loops.run_rest(lanes, fetch, jax.tree.leaves(earlier[0]), earlier[1])
    elif 1 < lanes.plan.width < count:
        results, block = loops.run_refilling(lanes, fetch, count)
    else:
        rows = leaves if job.shares == 1 else fetch(jnp.arange(count, dtype=jnp.int32))
        if lanes.plan.width > 1:
            results, block = loops.run_block(lanes, rows)
        elif count > 1:
            results = lax.map(lambda item: loops.run_block(lanes, item)[0], rows)
        else:
            results = [leaf[None] for leaf in loops.run_block(lanes, [leaf[0] for leaf in rows])[0]]
    paused = None if lanes.plan.patience is None else block
    return jax.tree.unflatten(jax.tree.structure(lanes.outputs), results), paused


_in_one_call = tuned_jit(_run_share, safe_sums=True, static_argnums=4)
# With a thread on each core already, splitting a kernel across threads only adds waiting.
_ONE_THREAD = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner", "xla_cpu_multi_thread_eigen": False}
_on_one_thread = jax.jit(_run_share, static_argnums=4, compiler_options=CPU_OPTIONS | _ONE_THREAD)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _pool() -> concurrent.futures.ThreadPoolExecutor:
    return concurrent.futures.ThreadPoolExecutor(_cores(), thread_name_prefix="mso_jax")


def _run_shares(program: LaneProgram, items: Tree, earlier: list[Any], job: Job) -> list[Progress]:
    if job.shares == 1:
        return [_in_one_call(program, items, np.int32(0), earlier[0], job)]
    # Threads do not inherit JAX's context managers, so compile here and pass on the one that shapes inputs.
    compiled = _on_one_thread.lower(program, items, np.int32(0), earlier[0], job).compile()
    x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]

    def start(share: int) -> Progress:
        with jax.enable_x64(x64):
            return compiled(program, items, np.int32(share), earlier[share])

    # Calls from one thread run in turn, and calls from several at once.
    others = _pool().map(start, range(1, job.shares))
    return [start(0), *others]


@jax.jit(static_argnums=1)
def _collect(shares: list[Tree], count: int) -> Tree:
    """The shares' results, in the order of the items."""

    def leaf(*parts: jax.Array) -> jax.Array:
        hands = len(parts[0]) // _hand(count, len(parts))
        merged = jnp.concatenate([part.reshape(hands, part.size // hands) for part in parts], axis=1)
        return merged.reshape(len(parts) * len(parts[0]), *parts[0].shape[1:])[:count]

    return jax.tree.map(leaf, *shares)


@functools.partial(tuned_jit, safe_sums=True, static_argnums=(2, 3))
def _run_on_mesh(program: LaneProgram, items: Tree, mesh: Mesh, job: Job) -> Tree:
    return shard_rows(lambda shared, rows: _run_share(shared, rows, 0, None, job)[0], mesh, program, items)


def run(
    program: LaneProgram, items: Tree, *, together: bool = False, narrowing: bool = False, mesh: Mesh | None = None
) -> Tree:
    """The program's result for each item along the leading axis of `items`.

    Args:
        program: What each lane does.
        items: A tree of arrays with a common, non-empty leading axis.
        together: Give every item its own lane, for states too large to copy at each refill.
        narrowing: Let an eager call compile a narrower block for its last slow items, if they need one.
        mesh: Devices to split the items over. They do not communicate while they run.
    """
    if mesh is not None:
        return _run_on_mesh(program, items, mesh, Job(together))
    eager, count = is_eager(), count_rows(items)
    threads = min(_cores(), count // 2, _tree.size(items) // _NUMBERS_PER_THREAD) if eager and on_cpu() else 1
    job = Job(together, max(threads, 1), may_pause=narrowing and eager and not together)
    progress: list[Any] = [None] * job.shares
    while True:
        progress = _run_shares(program, items, progress, job)
        results = [part for part, _ in progress]
        collected = results[0] if job.shares == 1 else _collect(results, count)
        busy = max(0 if block is None else np.count_nonzero(np.asarray(block.busy)) for _, block in progress)
        if not busy:
            return collected
        job = job._replace(width=max(4, 1 << int(busy - 1).bit_length()))
