"""Runs a lane program on many items, over the cores of a CPU or the devices of a mesh."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from mso_jax._core import trees
from mso_jax._core.trees import Tree
from mso_jax.engine import loops
from mso_jax.engine.compiling import is_eager, tuned_jit
from mso_jax.engine.cpu.threads import threaded, usable_threads
from mso_jax.engine.lanes import Columns, LaneProgram, Lanes
from mso_jax.engine.plan import Job
from mso_jax.engine.rows import count_rows, shard_rows

# Below this many numbers a thread, starting threads costs more than it gains.
_NUMBERS_PER_THREAD, _CHEAP_NUMBERS_PER_THREAD = 512, 8192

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


_in_one_call = tuned_jit(_run_share, static_argnums=4)
_on_threads = threaded(_run_share)


def _run_shares(program: LaneProgram, items: Tree, earlier: list[Any], job: Job) -> list[Progress]:
    calls = [(program, items, np.int32(share), progress) for share, progress in enumerate(earlier)]
    return [_in_one_call(*calls[0], job)] if job.shares == 1 else _on_threads(job, calls)


@jax.jit(static_argnums=1)
def _collect(shares: list[Tree], count: int) -> Tree:
    """The shares' results, in the order of the items."""

    def leaf(*parts: jax.Array) -> jax.Array:
        hands = len(parts[0]) // _hand(count, len(parts))
        merged = jnp.concatenate([part.reshape(hands, part.size // hands) for part in parts], axis=1)
        return merged.reshape(len(parts) * len(parts[0]), *parts[0].shape[1:])[:count]

    return jax.tree.map(leaf, *shares)


@functools.partial(tuned_jit, static_argnums=(2, 3))
def _run_on_mesh(program: LaneProgram, items: Tree, mesh: Mesh, job: Job) -> Tree:
    return shard_rows(lambda shared, rows: _run_share(shared, rows, 0, None, job)[0], mesh, program, items)


def run(
    program: LaneProgram,
    items: Tree,
    *,
    together: bool = False,
    narrowing: bool = False,
    cheap: bool = False,
    mesh: Mesh | None = None,
) -> Tree:
    """The program's result for each item along the leading axis of `items`.

    Args:
        program: What each lane does.
        items: A tree of arrays with a common, non-empty leading axis.
        together: Give every item its own lane, for states too large to copy at each refill.
        narrowing: Let an eager call compile a narrower block for its last slow items, if they need one.
        cheap: Whether a lane may need only a few operations for each of its numbers.
        mesh: Devices to split the items over. They do not communicate while they run.
    """
    if mesh is not None:
        return _run_on_mesh(program, items, mesh, Job(together))
    count = count_rows(items)
    least = _CHEAP_NUMBERS_PER_THREAD if cheap else _NUMBERS_PER_THREAD
    threads = usable_threads(min(count // 2, trees.size(items) // least))
    job = Job(together, threads, may_pause=narrowing and not together and is_eager())
    progress: list[Any] = [None] * job.shares
    while True:
        progress = _run_shares(program, items, progress, job)
        results = [part for part, _ in progress]
        collected = results[0] if job.shares == 1 else _collect(results, count)
        busy = max(0 if block is None else np.count_nonzero(np.asarray(block.busy)) for _, block in progress)
        if not busy:
            return collected
        job = job._replace(width=max(4, 1 << int(busy - 1).bit_length()))
