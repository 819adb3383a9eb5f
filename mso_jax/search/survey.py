"""The driver's strategy for one task with a list of any length, which is kept on the host."""

import warnings
from collections.abc import Callable

import jax
import numpy as np
from scipy.stats import qmc

from mso_jax.engine.compiling import tuned_jit
from mso_jax.search import starts
from mso_jax.search.catalogue import Catalogue
from mso_jax.search.driver import Report
from mso_jax.search.entries import Kind
from mso_jax.search.local.base import CALIBRATION_POINTS, FRESH_STRIDE, OWN_STRIDE, Outcome, Start
from mso_jax.search.merging import distinct_rows
from mso_jax.search.space import Space
from mso_jax.search.workbench import Workbench, in_batches

_MAX_SOBOL = 32


def _from_cubes(space: Space, mixes_scales: bool, cubes: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jax.vmap(lambda u: starts.from_cube(space, mixes_scales, u))(cubes)


from_cubes = tuned_jit(_from_cubes, static_argnums=1)


def _cube_sampler(size: int, random: np.random.Generator) -> Callable[[int], np.ndarray]:
    """In many dimensions, Sobol points are no better spread than random ones, and slow to set up."""
    return qmc.Sobol(size, rng=random).random if size <= _MAX_SOBOL else lambda count: random.random((count, size))


class Survey:
    """Rounds of the local method: first from the user's own starts, then from spread and bred ones."""

    def __init__(self, bench: Workbench, random: np.random.Generator, own: np.ndarray, explores: bool) -> None:
        self.bench, self.catalogue = bench, Catalogue(bench, random)
        self._random, self.own, self._explores = random, own, explores
        self._draw = _cube_sampler(bench.space.size + starts.EXTRA_DRAWS, random)
        if bench.method.calibration_evals:
            bench.calibrate(self.spread(CALIBRATION_POINTS)[0])

    @property
    def allowance(self) -> float:
        """On a tight budget the first round is a small one, because nothing is known yet of what runs cost."""
        bench = self.bench
        if bench.budget.starts or bench.allowance >= bench.patience * bench.run_evals:
            return bench.allowance
        return max(bench.allowance / 4, 2 * bench.run_evals)

    def round_size(self) -> int:
        wanted = len(self.own) or self.bench.next_round() * self._explores
        return self.bench.affordable(wanted, self.allowance)[0]

    def propose(self, count: int) -> Start:
        space, steps = self.bench.space, self.bench.affordable(count, self.allowance)[1]
        if len(self.own):
            points, self.own = self.own[:count], self.own[count:]
            return Start.at(points, steps, OWN_STRIDE, starts.own_units(space, points), fresh=False)
        bred = self._bred(count)[: count // 2]
        points, scale = self.spread(count - len(bred))
        return Start.at(
            np.vstack([bred, points]), steps, FRESH_STRIDE, np.vstack([space.span(bred), scale]), fresh=True
        )

    def spread(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Points all over the domain, and their units."""
        space, mixes_scales = self.bench.space, self.bench.method.mixes_scales
        with warnings.catch_warnings(action="ignore"):  # Sobol prefers powers of two
            cubes = self._draw(count).astype(space.dtype)
        return in_batches(lambda rows: from_cubes(space, mixes_scales, rows), max(self.bench.batch, 64), cubes)

    def _bred(self, count: int) -> np.ndarray:
        known, space = self.catalogue.listed(), self.bench.space
        children = starts.offspring(known.points[known.kinds == Kind.ISOLATED], space, self._random, count)
        children = children[~self.catalogue.covers(children)]
        return children[distinct_rows(np.round(children / (space.tolerance * space.span(children))) + 0.0)[0]]

    def run(self, starts: Start) -> Outcome:
        bench, ends = self.bench, self.bench.run(starts)
        # An unfinished descent goes to the catalogue, but a run to a zero or a feasible point has to arrive first.
        cut_short = (ends.steps == starts.max_steps) & (ends.steps < bench.method.max_steps) & np.isnan(ends.value)
        if not cut_short.any():
            return ends
        count, steps = bench.affordable(int(cut_short.sum()), self.allowance)
        chosen = cut_short & (np.cumsum(cut_short) <= count)
        later = bench.run(Start.at(ends.point, steps * chosen, OWN_STRIDE, starts.scale, fresh=False))
        return ends._replace(point=later.point, value=np.where(chosen, later.value, ends.value))

    def absorb(self, starts: Start, ends: Outcome) -> Report:
        news = self.catalogue.add(ends, self.allowance)
        if self.bench.method.minimises and np.isinf(self.catalogue.lowest):  # f may be finite on a small set only
            news |= self.bench.budget.evals < self.allowance / 2
        # Only the search's own starts can show that nothing is missing.
        return Report(news or not starts.fresh.all(), len(self.catalogue.known.values))
