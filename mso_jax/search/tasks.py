"""The driver's strategy for lists of a fixed size, which stay on the device: one task, or thousands.

A round takes the first few tasks that are still open, gives each the same number of starts, and merges the ends into
that task's list. So memory is bounded, and an easy task costs little beside a hard one. Points that derivatives cannot
decide wait in the lists until the end.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mso_jax._core.trees import Tree
from mso_jax.engine.compiling import is_eager, tuned_jit
from mso_jax.engine.cpu.lapack import with_inline_lapack
from mso_jax.search import shortlist, starts
from mso_jax.search.doubts import decide_some, has_doubts
from mso_jax.search.driver import Budget, Report, drive, has_waited
from mso_jax.search.entries import Entries, Kind
from mso_jax.search.found import Effort, Ending
from mso_jax.search.job import OPEN, Job, Lists, blank_lists, map_tasks
from mso_jax.search.local.base import (
    FRESH_STRIDE,
    OWN_STRIDE,
    Outcome,
    Start,
    Task,
    run_lanes,
)
from mso_jax.search.workbench import widened

_EXAMINED_AT_ONCE = 128
_BRED_EVERY = 3  # starts


class Round(NamedTuple):
    positions: Any  # of its tasks; past the end for a spare place
    starts: Start  # those of each task in turn
    tasks: Task  # for each start


@tuned_jit
def _propose(job: Job, lists: Lists) -> Round:
    layout, method, space = job.layout, job.method, job.method.space
    positions = jnp.flatnonzero(lists.ending == OPEN, size=layout.chosen, fill_value=layout.tasks)

    def for_task(position: jax.Array) -> Start:
        done = lists.starts[position]
        numbers = done + jnp.arange(layout.starts, dtype=jnp.int32)
        (points, scale), fresh = job.spread(numbers), numbers >= job.own_count
        if layout.explores:
            is_bred, bred = _bred(job, lists.entries.take(position), numbers)
            points, scale = jnp.where(is_bred, bred, points), jnp.where(is_bred, space.span(bred), scale)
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


def _bred(job: Job, known: Entries, numbers: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Which starts are bred from the task's solutions, once it has two, and where they then lie."""
    space, isolated = job.method.space, known.kinds == Kind.ISOLATED
    parents, count = known.points[jnp.argsort(~isolated)], isolated.sum(dtype=jnp.int32)
    draws = starts.lattice(jnp.resize(job.shift, (3,)), numbers, space.dtype)
    bred = jax.vmap(lambda u: space.project(starts.shifted(parents, count, u)))(draws)
    return ((numbers % _BRED_EVERY == 0) & (count > 1))[:, None], bred


def _run(job: Job, round_: Round) -> Outcome:
    return run_lanes(job.method, round_.starts, job.layout.mesh, round_.tasks)


@tuned_jit
def _absorb(job: Job, lists: Lists, positions: jax.Array, ends: Outcome) -> Lists:
    """The new rows of the round's tasks."""
    layout, method = job.layout, job.method
    patience = layout.starts * max(method.patience * (2 if method.minimises else 1), 1)
    patience *= _BRED_EVERY / (_BRED_EVERY - 1)  # only spread starts can show that nothing is missing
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
        ending = jnp.where(saturated, Ending.COMPLETE.value, jnp.where(spent_all, Ending.BUDGET.value, OPEN))
        if not layout.explores:
            done, ending = (
                jnp.minimum(done, job.own_count),
                jnp.where(done >= job.own_count, Ending.OWN_STARTS.value, ending),
            )
        return Lists(entries, done, last_news, evals, old.spilled | spilled, ending.astype(jnp.int32))

    return jax.vmap(for_task)(old, candidates._replace(entries=examined), ends, evals + spent)


def _examine(job: Job, positions: jax.Array, candidates: Entries) -> tuple[Entries, jax.Array]:
    """The candidates with their kinds, and each task's evaluations. Spare rows, which are most, cost nothing."""
    count, waiting = (
        min(widened(job.method, _EXAMINED_AT_ONCE), candidates.kinds.size),
        candidates.kinds == Kind.DOUBTFUL,
    )

    def judged(task: Task, point: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        return shortlist.judged(job.method.for_task(task), job.chart, point)

    def examine_some(carry: tuple[jax.Array, Entries, jax.Array]) -> tuple[jax.Array, Entries, jax.Array]:
        waiting, entries, evals = carry
        at = jnp.nonzero(waiting, size=count, fill_value=(len(waiting), 0))
        kinds, reach, spent = with_inline_lapack(jax.vmap(judged))(job.tasks_at(positions[at[0]]), entries.points[at])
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
    return jnp.sum(lists.entries.kinds == Kind.ISOLATED), jnp.sum(lists.ending != OPEN)


def search_all(job: Job, budget: Budget, progress: bool | None) -> tuple[Entries, Effort]:
    """Each task's solutions, in `size` rows, and what they took."""
    if not is_eager():
        return _search_traced(job)
    clock = dataclasses.replace(budget, max_evals=job.layout.tasks)
    rounds = _Rounds(job, blank_lists(job), clock)
    stopped, lists = drive(rounds, clock, np.inf, progress).ending, rounds.lists
    while stopped == Ending.COMPLETE and not clock.out_of_time and has_doubts(lists):
        lists = decide_some(job, lists)
    return _finish(job, lists, np.int32(Ending.TIME_LIMIT if stopped == Ending.COMPLETE else stopped))


@tuned_jit
def _search_traced(job: Job) -> tuple[Entries, Effort]:
    def one_round(lists: Lists) -> Lists:
        round_ = _propose(job, lists)
        return _written(lists, round_.positions, _absorb(job, lists, round_.positions, _run(job, round_)))

    lists = jax.lax.while_loop(lambda lists: jnp.any(lists.ending == OPEN), one_round, blank_lists(job))
    lists = jax.lax.while_loop(has_doubts, functools.partial(decide_some, job), lists)
    return _finish(job, lists, np.int32(Ending.BUDGET))


@tuned_jit
def _finish(job: Job, lists: Lists, stopped: jax.Array) -> tuple[Entries, Effort]:
    """`stopped` is the ending of the tasks that were cut short."""

    def for_task(own: Lists) -> tuple[Entries, Effort]:
        entries, ending = shortlist.conclude(own.entries, job.layout.size, own.spilled)
        cut_short = (own.ending == OPEN) | jnp.any(own.entries.kinds == Kind.DOUBTFUL)
        ending = jnp.where(
            cut_short,
            stopped,
            jnp.where((own.ending == Ending.COMPLETE.value) | (ending == Ending.FULL.value), ending, own.ending),
        )
        return entries, Effort(own.starts, own.evals, ending)

    return map_tasks(for_task, lists)
