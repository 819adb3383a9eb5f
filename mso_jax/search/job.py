"""A search for lists of a fixed size: its tasks, how its rounds are laid out, and the lists so far."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from mso_jax._core import trees
from mso_jax._core.trees import Tree
from mso_jax.engine.compiling import tuned_jit
from mso_jax.engine.cpu.lapack import with_inline_lapack
from mso_jax.engine.rows import count_rows
from mso_jax.search import shortlist, starts
from mso_jax.search.driver import Budget
from mso_jax.search.entries import Chart, Entries
from mso_jax.search.local.base import (
    CALIBRATION_POINTS,
    LocalMethod,
    Task,
)
from mso_jax.search.workbench import round_size, widened

_LEAST_STARTS, _MOST_STARTS = 32, 256  # for one task in one round
_SPARE_ROWS = 8  # in each list, for doubtful points
_ROUND_NUMBERS = 2**24  # in the arguments that a round copies for its starts
_WIDENING = 8  # of a lone task's round, so that its slowest runs are a small part of it
_SHORTER_NEARBY = 8  # how much sooner a run from one of the user's own starts may end
_MAPPED_AT_ONCE = 128  # tasks
_MOST_EVALS = 2**31 - 2**24  # that an int32 can count


def map_tasks(function: Callable[[Tree], Tree], rows: Tree) -> Tree:
    """`vmap`, in bounded memory."""
    return with_inline_lapack(functools.partial(jax.lax.map, function, batch_size=_even_batch(count_rows(rows))))(rows)


def _even_batch(count: int) -> int:
    """A divisor where there is a large one, because a remainder is compiled separately."""
    sizes = range(min(count, _MAPPED_AT_ONCE), _MAPPED_AT_ONCE // 8, -1)
    return next((size for size in sizes if count % size == 0), min(count, _MAPPED_AT_ONCE))


class Layout(NamedTuple):
    tasks: int
    size: int  # of a result
    starts: int  # for each task in a round
    chosen: int  # tasks in a round
    explores: bool
    mesh: Mesh | None

    @property
    def rows(self) -> int:
        return self.size + _SPARE_ROWS


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Job:
    method: LocalMethod
    chart: Chart
    tasks: Task  # with a leading axis
    own: Any  # the user's starts: None, (n, size) or (tasks, n, size)
    shift: jax.Array  # of the lattice of starts
    max_evals: Any  # for each task
    layout: Layout = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls,
        method: LocalMethod,
        chart: Chart,
        own_args: Any,
        own: Any,
        key: jax.Array,
        budget: Budget,
        size: int,
        explores: bool,
        mesh: Mesh | None,
    ) -> "Job":
        count, usual = 1 if own_args is None else count_rows(own_args), round_size(method)
        most_lanes = max(_ROUND_NUMBERS * count // max(trees.size(own_args), 1), 1)
        # An accelerator takes more tasks at a time, and each task gets the starts that it would on a CPU.
        lanes, all_lanes = (
            min(2 ** int(np.ceil(np.log2(_WIDENING * each))), most_lanes) for each in (usual, widened(method, usual))
        )
        # Merging a round into a list costs the square of its length, so a long list takes more starts at a time.
        each = max(2 ** int(np.log2(max(lanes // 4 // count, size))), min(_LEAST_STARTS, lanes))
        run_evals = method.usual_steps * method.evals_per_step // (1 if explores else _SHORTER_NEARBY)
        each = min(
            each if explores else own.shape[-2],
            _MOST_STARTS,
            int(min(budget.max_evals, _MOST_EVALS) // (2 * run_evals)),
        )
        if each < 1:
            raise ValueError(f"max_evals = {budget.max_evals} is too small for a single start")
        layout = Layout(count, int(size), each, int(np.clip(all_lanes // each, 1, count)), explores, mesh)
        shift = jax.random.bits(key, (method.space.size + starts.EXTRA_DRAWS,), jnp.uint32)
        job = cls(method, chart, Task(own_args), own, shift, np.int32(min(budget.max_evals, _MOST_EVALS)), layout)
        return dataclasses.replace(job, tasks=Task(own_args, _weights(job))) if method.calibration_evals else job

    @property
    def own_count(self) -> int:
        return 0 if self.own is None else self.own.shape[-2]

    def tasks_at(self, positions: jax.Array) -> Task:
        return jax.tree.map(lambda column: jnp.take(column, positions, axis=0, mode="clip"), self.tasks)

    def spread(self, numbers: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The starts with these numbers, and their units."""
        space = self.method.space
        return jax.vmap(lambda u: starts.from_cube(space, self.method.mixes_scales, u))(
            starts.lattice(self.shift, numbers, space.dtype)
        )


@tuned_jit
def _weights(job: Job) -> jax.Array:
    samples = job.spread(jnp.arange(CALIBRATION_POINTS))[0]
    return map_tasks(
        lambda row: job.method.for_task(row[0]).weights(samples), (job.tasks, jnp.arange(job.layout.tasks))
    )


class Lists(NamedTuple):
    """Each field has a leading axis of tasks."""

    entries: Entries
    starts: Any
    last_news: Any
    evals: Any
    spilled: Any  # whether a point was dropped for want of room
    ending: Any  # `OPEN` while the task goes on


OPEN = -1


@tuned_jit
def blank_lists(job: Job) -> Lists:
    layout, zeros = job.layout, jnp.zeros(job.layout.tasks, jnp.int32)
    entries = jax.vmap(lambda _: shortlist.blank(job.chart, layout.rows))(zeros)
    return Lists(entries, zeros, zeros, zeros + job.method.calibration_evals, zeros > 0, zeros + OPEN)
