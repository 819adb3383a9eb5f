"""Deciding, on the device, the entries of many lists that derivatives left in doubt."""

import dataclasses

import jax
import jax.numpy as jnp

from mso_jax.engine.compiling import tuned_jit
from mso_jax.engine.cpu.lapack import with_inline_lapack
from mso_jax.search import starts
from mso_jax.search.entries import Kind
from mso_jax.search.job import Job, Lists
from mso_jax.search.local.base import (
    LocalMethod,
    Outcome,
    Start,
    Task,
    run_lanes,
)
from mso_jax.search.regularity import Verdict
from mso_jax.search.scrutiny import scrutinise

_SCRUTINISED_AT_ONCE = 32


@jax.jit
def has_doubts(lists: Lists) -> jax.Array:
    return jnp.any(lists.entries.kinds == Kind.DOUBTFUL)


@dataclasses.dataclass(frozen=True)
class _DeviceBench:
    """A `Bench` whose rows belong to different tasks. The masks save nothing here, except in runs."""

    job: Job
    tasks: Task
    pairs = 3

    @property
    def method(self) -> LocalMethod:
        return self.job.method

    @property
    def evals_per_step(self) -> int:
        return self.method.evals_per_step

    @property
    def evals_per_check(self) -> int:
        return 0

    def run(self, starts: Start) -> Outcome:
        rows, each = starts.max_steps.shape
        tasks = jax.tree.map(lambda column: jnp.repeat(column, each, axis=0), self.tasks)
        ends = run_lanes(self.method, jax.tree.map(lambda x: x.reshape(rows * each, *x.shape[2:]), starts), None, tasks)
        return jax.tree.map(lambda x: x.reshape(rows, each, *x.shape[1:]), ends)

    def examine(self, points: jax.Array, active: jax.Array) -> Verdict:
        """These points have been examined once, and a second copy of that code would double the compile time."""
        space = self.method.space
        return Verdict.undecided(points, starts.own_units(space, points))

    def values(self, points: jax.Array, active: jax.Array) -> tuple[jax.Array, jax.Array]:
        def of_task(task: Task, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
            rows = jnp.vectorize(self.method.space.project, signature="(n)->(n)")(rows)
            return rows, jnp.vectorize(self.method.for_task(task).value, signature="(n)->()")(rows)

        points, values = with_inline_lapack(jax.vmap(of_task))(self.tasks, points)
        return points, jnp.where(active, values, jnp.nan)

    def place(self, points: jax.Array, radius: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.job.chart.place(points, radius)


@tuned_jit
def decide_some(job: Job, lists: Lists) -> Lists:
    """Scrutinises the first few doubtful entries, of any tasks."""
    layout, entries = job.layout, lists.entries
    count = min(_SCRUTINISED_AT_ONCE, layout.tasks * layout.rows)
    task, row = jnp.nonzero(entries.kinds == Kind.DOUBTFUL, size=count, fill_value=(layout.tasks, 0))
    chosen = jax.tree.map(lambda column: column[task, row], entries)
    chosen = chosen._replace(kinds=jnp.where(task < layout.tasks, chosen.kinds, Kind.NOTHING))
    lowest = jnp.min(jnp.where(entries.kinds[task] > Kind.NOTHING, entries.values[task], jnp.inf), axis=1)
    allowance = (job.max_evals - lists.evals[task]) // jnp.maximum(
        jnp.sum(entries.kinds[task] == Kind.DOUBTFUL, axis=1, dtype=jnp.int32), 1
    )
    judged, _, evals = scrutinise(_DeviceBench(job, job.tasks_at(task)), chosen, lowest, allowance)
    entries = jax.tree.map(lambda column, new: column.at[task, row].set(new, mode="drop"), entries, judged)
    return lists._replace(entries=entries, evals=lists.evals.at[task].add(evals, mode="drop"))
