"""Runs a lane program on many items, over the cores of a CPU or the devices of a mesh."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from mso_jax._core.trees import Tree
from mso_jax.engine import loops, rows
from mso_jax.engine.compiling import is_eager, jitted_for, options_for, tuned_jit
from mso_jax.engine.cpu.threads import threaded
from mso_jax.engine.loops import Progress
from mso_jax.engine.plan import Plan, dealt_at_once, plan_for, trace
from mso_jax.engine.program import LaneProgram

# Compiled code cannot be interrupted, so an eager run returns to Python this often, for Ctrl-C.
_STRETCH_SECONDS = 0.25
_FIRST_STRETCH_WORK = 3e8  # operations, before the machine's speed is known
_STRETCH_GROWTH = 16
_ALL_ROUNDS = 2**31 - 1

_PROGRESS, _PLAN = (4,), (6,)  # among the arguments of `advance`; progress is donated, or each stretch would copy it
_on_threads = threaded(loops.advance, _PROGRESS)


def run(
    program: LaneProgram, items: Tree, *, only: Any = None, otherwise: Tree = None, mesh: Mesh | None = None
) -> Tree:
    """The program's result for each item along the leading axis of `items`.

    Args:
        program: What each lane does.
        items: A tree of arrays with a common, non-empty leading axis.
        only: Flags for the items to run. The others take no time.
        otherwise: The results of those others.
        mesh: Devices to split the items over. They do not communicate while they run.
    """
    count, devices = rows.count_rows(items), 1 if mesh is None else mesh.size
    wanted = int(only.sum()) if isinstance(only, np.ndarray) else count
    plan = plan_for(
        trace(program, items), program.pace, -(-count // devices), wanted, eager=is_eager(), on_mesh=mesh is not None
    )
    if mesh is None:
        results = _run_on_device(plan, program, items, only)
    else:
        results = [_run_on_mesh(plan, mesh, program, items, only)]
    structure = jax.tree.structure(plan.traces.outputs)
    results = [jax.tree.unflatten(structure, share) for share in results]
    return results[0] if len(results) == 1 and only is None else _collect(results, only, otherwise, count)


def _run_on_device(plan: Plan, program: LaneProgram, items: Tree, only: Any) -> list[Any]:
    """The results of each share."""

    def advance(shares: list[Progress], rounds: np.int32) -> list[Progress]:
        calls = [(program, items, only, np.int32(number), share, rounds) for number, share in enumerate(shares)]
        if plan.shares > 1:
            return _on_threads(plan, calls, plan.is_heavy)
        options = options_for(calls[0], heavy=plan.is_heavy, optimised=plan.optimised)
        return [jitted_for(loops.advance, (*calls[0], plan), _PLAN, options, _PROGRESS)(*calls[0], plan)]

    shares = [loops.blank_progress(plan) for _ in range(plan.shares)]
    while True:
        shares = _to_the_end(plan, advance, shares)
        if not plan.optimised and shares[0].unfinished:
            plan = plan._replace(optimised=True)
            continue
        busy = max(np.count_nonzero(np.asarray(share.block.busy)) for share in shares) if plan.narrows else 0
        if not busy:
            return [share.results for share in shares]
        plan = plan.narrowed(int(busy))
        shares = [_narrowed(share, plan.width) for share in shares]


def _to_the_end(plan: Plan, advance: Callable[..., list[Progress]], shares: list[Progress]) -> list[Progress]:
    """Advances the shares until all have stopped or paused, in short stretches where that is possible."""
    if not is_eager():
        return advance(shares, np.int32(_ALL_ROUNDS))
    rounds = 1.0 if plan.traces.has_open_ended_cost else max(1.0, _FIRST_STRETCH_WORK / plan.round_cost)
    left = plan.most_rounds
    while True:
        began, rounds = time.perf_counter(), int(min(rounds, left, _ALL_ROUNDS))
        shares, left = advance(shares, np.int32(rounds)), left - rounds
        if not left or not any(rows.to_host(share.unfinished).any() for share in shares):
            return shares
        if jax.process_count() == 1:  # clocks differ, but all processes must make the same calls
            rounds = max(1.0, rounds * min(_STRETCH_GROWTH, _STRETCH_SECONDS / (time.perf_counter() - began)))


def _narrowed(share: Progress, width: int) -> Progress:
    """The same progress, in a block that has room only for its busy lanes and a few idle ones."""
    position, busy, state, started, _ = jax.device_get(share.block)
    kept = np.argsort(~busy, kind="stable")[:width]
    block = loops.Block(position[kept], busy[kept], [column[kept] for column in state], started, np.float32(0))
    return share._replace(block=block)


@functools.partial(jax.jit, static_argnums=3)
def _collect(shares: list[Tree], only: Any, otherwise: Tree, count: int) -> Tree:
    """The shares' results, in the order of the items."""

    def in_order(*parts: jax.Array) -> jax.Array:
        turns = len(parts[0]) // dealt_at_once(count, len(parts))
        merged = jnp.concatenate([part.reshape(turns, part.size // turns) for part in parts], axis=1)
        return merged.reshape(len(parts) * len(parts[0]), *parts[0].shape[1:])[:count]

    results = shares[0] if len(shares) == 1 else jax.tree.map(in_order, *shares)
    return results if only is None else rows.where_rows(only, results, otherwise)


def _run_on_mesh(plan: Plan, mesh: Mesh, program: LaneProgram, items: Tree, only: Any) -> Any:
    def advance(shares: list[Progress], rounds: np.int32) -> list[Progress]:
        return [_advance_on_devices(program, (items, only), shares[0], rounds, plan, mesh)]

    (progress,) = _to_the_end(plan, advance, [loops.blank_progress(plan, mesh.size)])
    return _from_devices(progress.results, rows.count_rows(items), mesh)


@functools.partial(tuned_jit, static_argnums=(4, 5), heavy=True)
def _advance_on_devices(program: Tree, work: Tree, progress: Progress, rounds: Any, plan: Plan, mesh: Mesh) -> Progress:
    """`progress` has a leading axis of devices."""

    def on_device(shared: Tree, own: Tree) -> Progress:
        (program, rounds), ((items, only), progress) = shared, own
        progress = loops.advance(program, items, only, 0, jax.tree.map(lambda x: x[0], progress), rounds, plan)
        return jax.tree.map(lambda x: x[None], progress)

    own = rows.pad_rows(work, mesh.size), progress
    return rows.on_devices(on_device, mesh, (program, rounds), own, jax.P(mesh.axis_names))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _from_devices(results: Tree, count: int, mesh: Mesh) -> Tree:
    return rows.first_rows(jax.tree.map(lambda x: x.reshape(len(x) * x.shape[1], *x.shape[2:]), results), count, mesh)
