"""Applying a trained operator to many starts: in blocks, on threads or over devices."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from mso_jax._core import trees
from mso_jax._core.functions import full_precision
from mso_jax._core.trees import Tree
from mso_jax.engine.compiling import tuned_jit
from mso_jax.engine.cpu.threads import threaded, usable_threads
from mso_jax.engine.rows import in_groups, in_turns_under_vmap, map_blocks, mesh_of, shard_rows
from mso_jax.learned.network import Model

_WORK_PER_THREAD = 2**23
_USUAL_WIDTH = 64  # assumed of a user's own network


class Rollout(NamedTuple):
    steps: int
    keep_path: bool = False
    bfloat16: bool = False
    mesh: Mesh | None = None
    shares: int = 1  # threads that each take some of the starts


def _rollout(model: Model, x0: Tree, task: Tree, share: Any, job: Rollout) -> Tree:
    family, space, row_bytes = model.family, model.family.space, 4 * 4 * (model.architecture.width or _USUAL_WIDTH)

    def from_starts(shared: tuple[Model, Tree], starts: jax.Array) -> jax.Array:
        network = shared[0].network()

        def step(x: jax.Array, _: None) -> tuple[jax.Array, jax.Array | None]:
            return jax.vmap(space.project)(network(family, x, code, job.bfloat16)), x if job.keep_path else None

        def block(x: jax.Array) -> jax.Array:
            end, path = jax.lax.scan(step, x, length=job.steps)
            return space.wrap(end if path is None else jnp.concatenate([path, end[None]]).swapaxes(0, 1))

        with full_precision():  # or a GPU would round the factors to 10 bits, and give other points than a CPU
            code = network.encode(shared[1])
            return map_blocks(block, starts, row_bytes)

    flat = space.flatten_batch(x0, "x0")
    flat = flat if job.shares == 1 else in_groups(flat, job.shares)[share]
    if job.mesh is not None:
        return space.unflatten(shard_rows(from_starts, job.mesh, (model, task), flat))
    return space.unflatten(in_turns_under_vmap(from_starts, max(len(flat), 1) * row_bytes)((model, task), flat))


_in_one_call, _on_threads = tuned_jit(_rollout, static_argnums=4, heavy=True), threaded(_rollout)


@jax.jit(static_argnums=1)
def _joined(shares: list[Tree], count: int) -> Tree:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts)[:count], *shares)


def roll_out(model: Model, x0: Tree, task: Tree, job: Rollout) -> Tree:
    if not isinstance(job.steps, int | np.integer) or job.steps < 0:
        raise ValueError(f"steps must be a non-negative Python integer, got {job.steps!r}")
    task, expected = trees.lists_as_arrays(task), model.architecture.task_shapes
    if model.family.encoder is None and tuple(map(np.shape, jax.tree.leaves(task))) != expected:
        part = "task" if model.family.observe is None else "task (its observed part)"
        raise ValueError(
            f"{part} must hold arrays of shapes {list(expected)}, "
            f"got {trees.describe(task)}; for several tasks, use jax.vmap"
        )
    x0 = trees.as_floats(x0, "x0")
    job = job._replace(mesh=job.mesh or mesh_of(x0))
    count = (*np.shape(jax.tree.leaves(x0)[0]), 0)[0]
    work = count * job.steps * model.architecture.blocks * model.architecture.width**2
    # An encoder would run again on each thread, and a probe may hold factorisations; see `engine/cpu/lapack.py`.
    alone = job.mesh or model.family.encoder or model.family.probe
    threads = 1 if alone else usable_threads(min(count, work // _WORK_PER_THREAD))
    if threads == 1:
        return _in_one_call(model, x0, task, 0, job)
    calls = [(model, x0, task, np.int32(share)) for share in range(threads)]
    return _joined(_on_threads(job._replace(shares=threads), calls, True), count)
