"""Runs a local method from the host, on any number of points, and charges the budget for it."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from mso_jax.engine.compiling import tuned_jit
from mso_jax.engine.cpu.lapack import with_inline_lapack
from mso_jax.engine.rows import to_host
from mso_jax.search.driver import Budget, starts_per_round
from mso_jax.search.entries import Chart
from mso_jax.search.local.base import LocalMethod, Outcome, Start, Task, run_lanes
from mso_jax.search.regularity import Verdict

MOST_PAIRS = 6
_ROUND_WORK = 2e9  # operations in a round on a CPU: about a second
_LEAST_ROUND, LEAST_PATIENCE = 8, 24  # starts
_ROUND_SHARE = 0.1  # of the budget, at most: a function on which runs stall must not take it all at once
_VALUED_AT_ONCE = 32, 512  # points; each size is a compilation
_CHECKED_NUMBERS = 4096  # in the points that are examined at once


def round_size(method: LocalMethod) -> int:
    """Starts in a round on a CPU: many for a cheap function of few variables, and few for a costly one."""
    size, work = method.space.size, method.function.cost * method.evals_per_step * method.pace.steps
    most = 1008 if size <= 16 else 256 if size <= 256 else 64
    affordable = 2 ** int(math.log2(max(_ROUND_WORK / max(work, 1), _LEAST_ROUND)))
    return min(most, affordable)


def widened(method: LocalMethod, on_a_cpu: int) -> int:
    """How many runs or checks of the method to make at once on the backend at hand."""
    size = method.space.size
    return starts_per_round(on_a_cpu, size * min(size, 48) + int(method.function.cost))


def in_batches(function: Callable[..., Any], size: int, *columns: Any) -> Any:
    """Applies `function` to at least one row, `size` at a time. The fixed shape means one compilation."""
    count = len(jax.tree.leaves(columns)[0])

    def batch(first: int) -> Any:
        return jax.tree.map(lambda column: column.take(np.arange(first, first + size), axis=0, mode="clip"), columns)

    results = [to_host(function(*batch(first))) for first in range(0, count, size)]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *results)


def where_active(function: Callable[[Any], Any], rows: Any, active: np.ndarray, otherwise: Any) -> Any:
    """`function` of the active rows, which may lie along several axes, and `otherwise` for the rest."""
    if not active.any():
        return otherwise

    def filled(blank: np.ndarray, results: np.ndarray) -> np.ndarray:
        whole = np.array(blank)
        whole[active] = results
        return whole

    return jax.tree.map(filled, otherwise, function(jax.tree.map(lambda column: column[active], rows)))


@tuned_jit
def _examined(method: LocalMethod, points: jax.Array) -> Verdict:
    return with_inline_lapack(jax.vmap(method.examine))(points)


@tuned_jit
def values_at(method: LocalMethod, points: jax.Array) -> tuple[jax.Array, jax.Array]:
    points = jax.vmap(method.space.project)(points)
    return points, jax.vmap(method.value)(points)


_weights = tuned_jit(lambda method, samples: method.weights(samples))
_placed = tuned_jit(Chart.place)


class Workbench:
    """The host's `Bench`. Whoever calls it has checked that the budget allows the call."""

    def __init__(self, method: LocalMethod, chart: Chart, budget: Budget, mesh: Mesh | None = None) -> None:
        self.method, self.space, self.budget, self._chart, self._mesh = method, method.space, budget, chart, mesh
        self.pairs, self.evals_per_step = MOST_PAIRS, method.evals_per_step
        self._usual_round, most, self.patience = self._rounds_and_patience()
        self.run_evals = method.usual_steps * self.evals_per_step
        self.evals_per_check = self._most_examine_evals()
        self.allowance = max(_ROUND_SHARE * budget.max_evals, 2 * self.run_evals)
        """What the runs of a round may spend, and then again what checking them may."""
        self.batch = min(most, 4 ** math.ceil(math.log(min(self.allowance / self.run_evals, most), 4)))

    def _rounds_and_patience(self) -> tuple[int, int, float]:
        """The usual and the most starts in a round, and the fewest with no news after which the search may end."""
        usual = round_size(self.method)
        return usual, widened(self.method, usual), max(usual * self.method.patience, LEAST_PATIENCE)

    def next_round(self) -> int:
        """Starts wanted. On an accelerator rounds widen as a search goes on, so a short one is the same as on a CPU.

        At the mean cost so far, they leave half the allowance for the runs that take longer.
        """
        paid_for = self.budget.starts * min(1, self.allowance / max(self.budget.evals, 1))
        return min(self.batch, max(self._usual_round, int(paid_for / 2)))

    def _most_examine_evals(self) -> int:
        return self.method.evals_per_check

    def calibrate(self, samples: np.ndarray) -> None:
        self.method = self.method.for_task(Task(weights=_weights(self.method, samples)))
        self.budget.evals += len(samples)

    def affordable(self, wanted: int, allowance: float) -> tuple[int, int]:
        """How many of the wanted runs fit, and their limit of steps. Some of the budget is kept for checks."""
        steps = min(allowance, 0.8 * self.budget.evals_left) / self.evals_per_step
        count = int(min(wanted, steps / self.method.usual_steps))
        return count, int(min(self.method.max_steps, steps / max(count, 1)))

    def run(self, starts: Start) -> Outcome:
        return where_active(self._run, starts, starts.max_steps > 0, Outcome.of_none(starts.point))

    def examine(self, points: np.ndarray, active: np.ndarray) -> Verdict:
        return where_active(self._examine, points, active, Verdict.undecided(points, self.space.span(points)))

    def values(self, points: np.ndarray, active: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return where_active(self._values, points, active, (points, np.full(active.shape, np.nan, points.dtype)))

    def place(self, points: np.ndarray, radius: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self._chart.embed is None:
            return self._chart.place(points, radius)
        rows = (np.vstack([column.reshape(-1, self.space.size), self.space.center]) for column in (points, radius))
        placed = in_batches(lambda *rows: _placed(self._chart, *rows), 256, *rows)
        return jax.tree.map(lambda column: column[:-1].reshape(*points.shape[:-1], column.shape[-1]), placed)

    def _run(self, starts: Start) -> Outcome:
        count = len(starts.point)
        idle = Start.at(starts.point[np.zeros(-count % self.batch, int)], 0, 1, 1, fresh=False)
        padded = Start(*map(np.concatenate, zip(starts, idle)))
        return Outcome(*(column[:count] for column in in_batches(self._run_batch, self.batch, padded)))

    def _run_batch(self, starts: Start) -> Outcome:
        ends = to_host(run_lanes(self.method, starts, self._mesh))
        self.budget.evals += int(ends.steps.sum()) * self.evals_per_step
        return ends

    def _examine(self, points: np.ndarray) -> Verdict:
        size = max(1, min(128, self.batch // 4, _CHECKED_NUMBERS // self.space.size))
        verdict = in_batches(lambda rows: _examined(self.method, rows), size, points)
        self.budget.evals += int(verdict.evals.sum())
        return verdict

    def _values(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self.budget.evals += len(points)
        size = next(
            (size for size in _VALUED_AT_ONCE if 3 * size > len(points) or size >= self.batch), _VALUED_AT_ONCE[-1]
        )
        return in_batches(lambda rows: values_at(self.method, rows), size, points)
