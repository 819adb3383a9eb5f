"""The driver's strategy for lists of a fixed size, which stay on the device: one task, or thousands.

A round takes the first few tasks that are still open, gives each the same number of starts, and merges the ends into
that task's list. So memory is bounded, and an easy task costs little beside a hard one. Points that derivatives cannot
decide wait in the lists until the end.
"""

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
from mso_jax.engine.compiling import is_eager, tuned_jit
from mso_jax.engine.cpu.lapack import with_inline_lapack
from mso_jax.engine.cpu.small_products import vmap_small
from mso_jax.engine.rows import count_rows
from mso_jax.search import shortlist, starts
from mso_jax.search.driver import Budget, Report, drive, has_waited
from mso_jax.search.entries import Chart, Entries, Kind
from mso_jax.search.found import Effort, Ending
from mso_jax.search.local.base import (
    CALIBRATION_POINTS,
    FRESH_STRIDE,
    OWN_STRIDE,
    LocalMethod,
    Outcome,
    Start,
    Task,
    run_lanes,
)
from mso_jax.search.regularity import Verdict
from mso_jax.search.scrutiny import scrutinise
from mso_jax.search.workbench import round_size

_LEAST_STARTS, _MOST_STARTS = 32, 256  # for one task in one round
_SPARE_ROWS = 8  # in each list, for doubtful points
_ROUND_NUMBERS = 2**24  # in the arguments that a round copies for its starts
_EXAMINED_AT_ONCE, _SCRUTINISED_AT_ONCE = 128, 32
_WIDENING = 8  # of a lone task's round, so that its slowest runs are a small part of it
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
        count, lanes = 1 if own_args is None else count_rows(own_args), _WIDENING * round_size(method)
        lanes = min(2 ** int(np.ceil(np.log2(lanes))), max(_ROUND_NUMBERS * count // max(trees.size(own_args), 1), 1))
        # Merging a round into a list costs the square of its length, so a long list takes more starts at a time.
        each = max(2 ** int(np.log2(max(lanes // 4 // count, size))), min(_LEAST_STARTS, lanes))
        run_evals = method.usual_steps * method.evals_per_step
        each = min(
            each if explores else own.shape[-2],
            _MOST_STARTS,
            int(min(budget.max_evals, _MOST_EVALS) // (2 * run_evals)),
        )
        if each < 1:
            raise ValueError(f"max_evals = {budget.max_evals} is too small for a single start")
        layout = Layout(count, int(size), each, int(np.clip(lanes // each, 1, count)), explores, mesh)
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
    ending: Any  # `_OPEN` while the task goes on


_OPEN = -1


class Round(NamedTuple):
    positions: Any  # of its tasks; past the end for a spare place
    starts: Start  # those of each task in turn
    tasks: Task  # for each start


@tuned_jit
def _blank_lists(job: Job) -> Lists:
    layout, zeros = job.layout, jnp.zeros(job.layout.tasks, jnp.int32)
    entries = jax.vmap(lambda _: shortlist.blank(job.chart, layout.rows))(zeros)
    return Lists(entries, zeros, zeros, zeros + job.method.calibration_evals, zeros > 0, zeros + _OPEN)


@tuned_jit
def _propose(job: Job, lists: Lists) -> Round:
    layout, method, space = job.layout, job.method, job.method.space
    positions = jnp.flatnonzero(lists.ending == _OPEN, size=layout.chosen, fill_value=layout.tasks)

    def for_task(position: jax.Array) -> Start:
        done = lists.starts[position]
        numbers = done + jnp.arange(layout.starts, dtype=jnp.int32)
        points, scale = job.spread(numbers)
        fresh = numbers >= job.own_count
        if job.own_count:
            own = jnp.take(job.own if job.own.ndim == 2 else job.own[position], numbers, axis=0, mode="clip")
            points, scale = (
                jnp.where(fresh[:, None], points, own),
                jnp.where(fresh[:, None], scale, starts.own_units(space, own)),
            )
        steps = (job.max_evals - lists.evals[position]) // (2 * layout.starts * method.evals_per_step)
        wanted = (position < layout.tasks) & (~fresh | layout.explores) & jnp.isfinite(points).all(axis=1)
        steps = jnp.where(
            wanted, jnp.minimum(steps, method.max_steps if method.minimises else 2 * method.usual_steps), 0
        )
        return Start.at(points, steps, jnp.where(fresh, FRESH_STRIDE, OWN_STRIDE), scale, fresh)

    proposed = jax.tree.map(lambda column: column.reshape(-1, *column.shape[2:]), jax.vmap(for_task)(positions))
    return Round(positions, proposed, job.tasks_at(jnp.repeat(positions, layout.starts)))


def _run(job: Job, round_: Round) -> Outcome:
    return run_lanes(job.method, round_.starts, job.layout.mesh, round_.tasks)


@tuned_jit
def _absorb(job: Job, lists: Lists, positions: jax.Array, ends: Outcome) -> Lists:
    """The new rows of the round's tasks."""
    layout, method = job.layout, job.method
    patience = layout.starts * max(method.patience * (2 if method.minimises else 1), 1)
    ends = jax.tree.map(lambda column: column.reshape(layout.chosen, layout.starts, *column.shape[1:]), ends)
    old = jax.tree.map(lambda column: jnp.take(column, positions, axis=0, mode="clip"), lists)
    evals = old.evals + ends.steps.sum(axis=1, dtype=jnp.int32) * method.evals_per_step
    checks = (job.max_evals - evals) // method.evals_per_check
    candidates = jax.vmap(functools.partial(shortlist.pick, job.chart))(old.entries, ends, checks)
    examined, spent = _examine(job, positions, candidates.entries)

    def for_task(old: Lists, new: shortlist.Candidates, ends: Outcome, evals: jax.Array) -> Lists:
        (entries, news, spilled), done = shortlist.insert(job.chart, old.entries, new, ends), old.starts + layout.starts
        last_news = jnp.where(news > 0, old.starts + news, old.last_news)
        # A solution that only one start has reached suggests others that none has.
        rare = jnp.any((entries.kinds == Kind.ISOLATED) & (entries.hits < 2)) & ~spilled & (done < 8 * patience)
        saturated = has_waited(done, jnp.maximum(last_news, job.own_count), patience) & ~rare
        spent_all = job.max_evals - evals < layout.starts * method.evals_per_step * method.usual_steps
        ending = jnp.where(saturated, Ending.COMPLETE.value, jnp.where(spent_all, Ending.BUDGET.value, _OPEN))
        if not layout.explores:
            done, ending = (
                jnp.minimum(done, job.own_count),
                jnp.where(done >= job.own_count, Ending.OWN_STARTS.value, ending),
            )
        return Lists(entries, done, last_news, evals, old.spilled | spilled, ending.astype(jnp.int32))

    return jax.vmap(for_task)(old, candidates._replace(entries=examined), ends, evals + spent)


def _examine(job: Job, positions: jax.Array, candidates: Entries) -> tuple[Entries, jax.Array]:
    """The candidates with their kinds, and each task's evaluations. Spare rows, which are most, cost nothing."""
    count, waiting = min(_EXAMINED_AT_ONCE, candidates.kinds.size), candidates.kinds == Kind.DOUBTFUL

    def judged(task: Task, point: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        return shortlist.judged(job.method.for_task(task), job.chart, point)

    def examine_some(carry: tuple[jax.Array, Entries, jax.Array]) -> tuple[jax.Array, Entries, jax.Array]:
        waiting, entries, evals = carry
        at = jnp.nonzero(waiting, size=count, fill_value=(len(waiting), 0))
        kinds, reach, spent = with_inline_lapack(vmap_small(judged))(job.tasks_at(positions[at[0]]), entries.points[at])
        reach = jnp.where((kinds == Kind.ISOLATED)[:, None], reach, entries.reach[at])
        entries = entries._replace(
            kinds=entries.kinds.at[at].set(kinds, mode="drop"), reach=entries.reach.at[at].set(reach, mode="drop")
        )
        return waiting.at[at].set(False, mode="drop"), entries, evals.at[at[0]].add(spent, mode="drop")

    return jax.lax.while_loop(
        lambda carry: carry[0].any(), examine_some, (waiting, candidates, jnp.zeros(len(waiting), jnp.int32))
    )[1:]


@functools.partial(jax.jit, donate_argnums=0)
def _written(lists: Tree, positions: jax.Array, rows: Tree) -> Tree:
    """In place, so that a round's cost does not grow with the number of tasks."""
    return jax.tree.map(lambda column, new: column.at[positions].set(new, mode="drop"), lists, rows)


class _Rounds:
    """The driver's strategy. Under `jit` or `vmap`, a `while_loop` calls the same three stages."""

    def __init__(self, job: Job, lists: Lists, budget: Budget) -> None:
        self._job, self.lists, self._budget = job, lists, budget

    def round_size(self) -> int:
        return self._job.layout.chosen * self._job.layout.starts

    def propose(self, count: int) -> Round:
        return _propose(self._job, self.lists)

    def run(self, starts: Round) -> Outcome:
        return _run(self._job, starts)

    def absorb(self, starts: Round, ends: Outcome) -> Report:
        rows = _absorb(self._job, self.lists, starts.positions, ends)
        self.lists = _written(self.lists, starts.positions, jax.block_until_ready(rows))
        found, closed = map(int, jax.device_get(_progress(self.lists)))
        self._budget.evals = closed  # the bar shows the share of tasks
        return Report(True, found, sure=closed == self._job.layout.tasks)


@jax.jit
def _progress(lists: Lists) -> tuple[jax.Array, jax.Array]:
    return jnp.sum(lists.entries.kinds == Kind.ISOLATED), jnp.sum(lists.ending != _OPEN)


def search_all(job: Job, budget: Budget, progress: bool | None) -> tuple[Entries, Effort]:
    """Each task's solutions, in `size` rows, and what they took."""
    if not is_eager():
        return _search_traced(job)
    clock = dataclasses.replace(budget, max_evals=job.layout.tasks)
    rounds = _Rounds(job, _blank_lists(job), clock)
    stopped, lists = drive(rounds, clock, np.inf, progress).ending, rounds.lists
    while stopped == Ending.COMPLETE and not clock.out_of_time and _has_doubts(lists):
        lists = _decide_some(job, lists)
    return _finish(job, lists, np.int32(Ending.TIME_LIMIT if stopped == Ending.COMPLETE else stopped))


@tuned_jit
def _search_traced(job: Job) -> tuple[Entries, Effort]:
    def one_round(lists: Lists) -> Lists:
        round_ = _propose(job, lists)
        return _written(lists, round_.positions, _absorb(job, lists, round_.positions, _run(job, round_)))

    lists = jax.lax.while_loop(lambda lists: jnp.any(lists.ending == _OPEN), one_round, _blank_lists(job))
    lists = jax.lax.while_loop(_has_doubts, functools.partial(_decide_some, job), lists)
    return _finish(job, lists, np.int32(Ending.BUDGET))


@jax.jit
def _has_doubts(lists: Lists) -> jax.Array:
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
def _decide_some(job: Job, lists: Lists) -> Lists:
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


@tuned_jit
def _finish(job: Job, lists: Lists, stopped: jax.Array) -> tuple[Entries, Effort]:
    """`stopped` is the ending of the tasks that were cut short."""

    def for_task(own: Lists) -> tuple[Entries, Effort]:
        entries, ending = shortlist.conclude(own.entries, job.layout.size, own.spilled)
        cut_short = (own.ending == _OPEN) | jnp.any(own.entries.kinds == Kind.DOUBTFUL)
        ending = jnp.where(
            cut_short,
            stopped,
            jnp.where((own.ending == Ending.COMPLETE.value) | (ending == Ending.FULL.value), ending, own.ending),
        )
        return entries, Effort(own.starts, own.evals, ending)

    return map_tasks(for_task, lists)
