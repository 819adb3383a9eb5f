"""The survey for minima, which turns to derivative-free rounds where descents alone will not do.

That is so where they stall (the landscape is rough), or where there are too many minima to list them all (it is
crowded), so that finding the best ones needs aim. Each kind of round then gets a share of the budget, which grows
when it finds a minimum as low as any.
"""

import enum

import numpy as np
from scipy.spatial.distance import cdist

from mso_jax._core import trees
from mso_jax.search.driver import Report
from mso_jax.search.entries import Entries, Kind
from mso_jax.search.local import evolution, sweep
from mso_jax.search.local.base import OWN_STRIDE, Outcome, Start
from mso_jax.search.local.evolution import Runs
from mso_jax.search.starts import own_units
from mso_jax.search.survey import Survey
from mso_jax.search.workbench import Workbench


class Round(enum.IntEnum):
    DESCENT = 0
    EVOLUTION = 1
    SWEEP = 2  # of one coordinate at a time, from a good minimum


_SHARES = {"smooth": (1, 0, 0), "crowded": (0.35, 0.3, 0.35), "rough": (0.05, 0.75, 0.2)}
_STALLING = 0.1  # the share of unresolved starts that makes a landscape rough
_RIPPLE = 1e-3  # of the usual reach: a minimum this narrow counts as a stall
_CROWDED = 0.3  # the share of starts that were alone in reaching their minimum
_MOST_SWEEPS = 4  # in a round
_MOST_SEED_SAMPLES = 8192
_MOST_RUNS = 256
_REVISITS, _REVISIT_DECADES = 0.4, (-3, -1)  # a share of the runs, and their first steps over the span
_FINEST_ROUGH, _FINEST_SMOOTH = 3e-12, 1e-3  # of the span: the step at which descent takes over from evolution
_LEAST_ROUNDS = 3  # of evolution, before a rough search may end
_HOPELESS = 0.03  # the spread of a run's values, over their distance from the lowest known


class RuggedSurvey(Survey):
    def __init__(self, bench: Workbench, random: np.random.Generator, own: np.ndarray, explores: bool) -> None:
        super().__init__(bench, random, own, explores)
        self._round, self._terrain, self._began = Round.DESCENT, "smooth", 0
        self._spent, self._successes, self._rounds = (
            np.zeros(len(Round)),
            np.zeros(len(Round)),
            np.zeros(len(Round), int),
        )
        self._descents = self._stalled = 0
        self._population = evolution.default_population(bench.space.size)
        self._run_cost = 50.0  # generations that a run takes, on average

    @property
    def allowance(self) -> float:
        """On rough ground, descents and restarts gain little."""
        return max(super().allowance / (4 if self._terrain == "rough" else 1), 2 * self.bench.run_evals)

    def round_size(self) -> int:
        shares = np.array(_SHARES[self._terrain]) * (1 + 2 * self._successes)
        costs = np.array([self.allowance, self.bench.allowance, self._sweep_cost])  # of one more round, roughly
        self._began, self._round = (
            self.bench.budget.evals,
            Round(int(np.argmax(shares / (self._spent + costs)))),
        )
        if self._round == Round.EVOLUTION and (count := self._plan_evolution()):
            return count
        if self._round == Round.SWEEP and (count := self._plan_sweep()):
            return count
        self._round = Round.DESCENT
        return super().round_size()

    def propose(self, count: int) -> Start:
        if self._round == Round.DESCENT:
            return super().propose(count)
        points, scale = self._seeds(count) if self._round == Round.EVOLUTION else self._good_minima(count)
        return Start.at(points, 0, OWN_STRIDE, scale, fresh=True)

    def run(self, starts: Start) -> Outcome:
        if self._round == Round.DESCENT:
            return super().run(starts)
        points, stride = self._evolve(starts) if self._round == Round.EVOLUTION else self._sweep(starts)
        count, steps = self.bench.affordable(len(points), max(self.bench.allowance / 4, self.bench.run_evals))
        points = points[
            : count or int(self.bench.budget.evals_left > self.bench.evals_per_step)
        ]  # a last look at the best
        scale = np.maximum(own_units(self.bench.space, points), 0.01 * self.bench.space.span(points))
        return self.bench.run(Start.at(points, steps if count else 1, stride, scale, fresh=False))

    def absorb(self, starts: Start, ends: Outcome) -> Report:
        catalogue, bench = self.catalogue, self.bench
        before, unresolved = self._best(), catalogue.unresolved
        if self._round == Round.DESCENT:
            self._descents += np.isfinite(ends.value).sum()
        report = super().absorb(starts, ends)
        if self._round == Round.DESCENT:
            self._stalled += catalogue.unresolved - unresolved
        after = self._best()
        success = len(after.values) > len(before.values) or not np.isin(before.values, after.values).any()
        self._successes[self._round] = 0.7 * self._successes[self._round] + (success and self._rounds.sum() > 0)
        self._spent[self._round] += bench.budget.evals - self._began
        self._rounds[self._round] += 1
        self._terrain = self._read_terrain(after)
        untried = self._terrain == "rough" and self._rounds[Round.EVOLUTION] < _LEAST_ROUNDS
        return report._replace(news=report.news or untried)

    def _best(self) -> Entries:
        """The minima that are as low as any, to a small part of the range of those known."""
        known = self.catalogue.listed()
        gap = trees.epsilon(known.values) ** 0.5 * np.ptp(known.values) if len(known.values) else 0
        return known.take(known.values - known.noise <= known.values[:1] + gap)

    def _read_terrain(self, best: Entries) -> str:
        catalogue, space = self.catalogue, self.bench.space
        if len(self.own) or not self._explores or space.size > evolution.MAX_VARIABLES or np.isinf(catalogue.lowest):
            return "smooth"
        doubtful_best = (
            not len(best.values)
            or best.kinds[0] >= Kind.PLATEAU
            or (catalogue.lowest < best.values[0] - best.noise[0] and catalogue.unresolved)
        )
        known = catalogue.known
        ripples = np.all(
            known.reach < _RIPPLE * self.bench.place(known.points, space.tolerance * space.span(known.points))[1],
            axis=1,
        )
        if doubtful_best or self._stalled + ripples.sum() > _STALLING * self._descents:
            return "rough"
        alone = np.sum((catalogue.known.hits == 1) & (catalogue.known.kinds == Kind.ISOLATED))
        return "crowded" if alone > _CROWDED * max(self._descents, 12) else "smooth"

    def _evaluate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with np.errstate(over="ignore"):
            points, values = self.bench.values(points.astype(self.bench.space.dtype), np.ones(points.shape[:-1], bool))
        return points, np.where(np.isfinite(values), values, np.inf)

    def _plan_evolution(self) -> int:
        """Rounds take turns with small populations, which allow many runs, and large ones, which see past ripples."""
        least, funds = evolution.default_population(self.bench.space.size), self._funds()
        most = max(funds / (3 * self._run_cost), least)
        self._population = int(min(least * 2 ** (self._rounds[Round.EVOLUTION] % 4), most))
        return int(min(max(funds / (self._population * self._run_cost), 1), _MOST_RUNS, funds // (20 * least)))

    def _funds(self) -> float:
        return min(self.bench.allowance, 0.7 * self.bench.budget.evals_left)

    def _seeds(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Where runs of evolution begin, and their first steps. Some look for a lower ripple beside a good minimum."""
        points, span = self._good_minima(self._random.binomial(count, _REVISITS))
        seeds = [(points, span * 10 ** self._random.uniform(*_REVISIT_DECADES, (len(points), 1)))]
        seeds += [self._new_seeds(count - len(points))] if len(points) < count else []
        return np.vstack([points for points, _ in seeds]), np.vstack([steps for _, steps in seeds])

    def _new_seeds(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Samples that are far from any better one, and so probably in a basin of their own; and their first steps."""
        space, best = self.bench.space, self._best()
        points, values = self._evaluate(self.spread(int(np.clip(self._funds() / 8, 4 * count, _MOST_SEED_SAMPLES)))[0])
        points = points[np.argsort(values)[: len(points) // 4]]
        unit = np.median(space.span(points), axis=0)
        distances = cdist(points / unit, np.vstack([points, best.points[:_MOST_RUNS]]) / unit)
        distances[np.triu_indices(len(points))] = np.inf
        clearing = np.minimum(distances.min(axis=1), 0.3 * space.size**0.5)
        chosen = np.argsort(-clearing, kind="stable")[:count]
        step = clearing[chosen] / space.size**0.5 * 2 ** self._random.uniform(-3, 0, count)
        return points[chosen], np.maximum(step, 1e-4)[:, None] * space.span(points[chosen])

    def _evolve(self, starts: Start) -> tuple[np.ndarray, float]:
        """The ends of the runs that are worth polishing, best first, and the size of their last steps."""
        space, budget, population = self.bench.space, self.bench.budget, self._population
        rough, rivals = self._terrain == "rough", self._best().take(slice(_MOST_RUNS))
        finest = (
            max(trees.epsilon(space.extent), self.bench.method.precision / 100, _FINEST_ROUGH)
            if rough
            else _FINEST_SMOOTH
        )
        runs, ends, lowest, generations = Runs.at(starts.point, starts.scale), [], self.catalogue.lowest, 0
        reserve = min(0.1 * budget.max_evals, 0.3 * budget.evals_left, 8 * self.bench.run_evals)
        while len(runs.step):
            runs, generations = (
                evolution.generation(runs, self._evaluate, population, self._random),
                generations + len(runs.step),
            )
            lowest, deviation, span = min(lowest, runs.best_value.min()), runs.deviation, space.span(runs.mean)
            hopeless = (runs.spread < _HOPELESS * (runs.best_value - lowest)) & (deviation < 0.3 * runs.unit).all(
                axis=1
            )
            finished = (
                (deviation < finest * span).all(axis=1)
                | runs.at_rest(population)
                | (deviation > 1e3 * span).any(axis=1)
            )
            # As the budget runs low, it goes to the best runs.
            room = (budget.evals_left - reserve) / population
            starved = np.argsort(np.argsort(runs.best_value)) >= (
                max(room // 100, room >= 1) if not budget.out_of_time else 0
            )
            doubled = _has_rival(runs, deviation, rivals)
            over = hopeless | finished | starved | doubled
            ends.append(
                runs.take(over & ~doubled & ((runs.best_value <= lowest) | (finished & ~hopeless) | (not rough)))
            )
            runs = runs.take(~over)
        self._run_cost = (self._run_cost + generations / len(starts.point)) / 2
        points, values = (np.concatenate([getattr(end, name) for end in ends]) for name in ("best_point", "best_value"))
        return points[np.argsort(values)[: np.isfinite(values).sum()]], finest

    def _plan_sweep(self) -> int:
        return int(min(self._funds() / self._sweep_cost, max(self.bench.batch // 32, 1)))

    @property
    def _sweep_cost(self) -> int:
        return sweep.EVALS_PER_AXIS * self.bench.space.size + 1

    def _good_minima(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The lowest point reached, as long as sweeps gain from it, and others near the top of the list."""
        ranked = np.vstack([self.catalogue.lowest_point, self.catalogue.listed().points])
        depth = self._random.random(count) ** (2 + 8 * self._successes[Round.SWEEP])
        points = ranked[((len(ranked) + 1) ** depth).astype(int) - 1]
        return points, self.bench.space.span(points)

    def _sweep(self, starts: Start) -> tuple[np.ndarray, float]:
        """The points that sweeps could lower, best first. Sweeping goes on while it moves them to other basins."""
        space, (points, values) = self.bench.space, self._evaluate(starts.point)
        began, moving = values.copy(), np.ones(len(points), bool)
        for _ in range(_MOST_SWEEPS):
            before = points.copy()
            points[moving], values[moving] = sweep.sweep(
                space, points[moving], values[moving], self._evaluate, self._random
            )
            moving = np.any(np.abs(points - before) > 0.02 * starts.scale, axis=1)
            if not 0 < moving.sum() * self._sweep_cost < self._funds():
                break
        order = np.argsort(values)
        return points[order[(values < began)[order]]], OWN_STRIDE


def _has_rival(runs: Runs, deviation: np.ndarray, known: Entries) -> np.ndarray:
    """Whether a run has closed in on a known minimum, or on the place of a better run."""
    places, values = np.vstack([known.points, runs.mean]), np.append(known.values, runs.best_value)
    narrow = np.flatnonzero((deviation < 0.1 * runs.unit).all(axis=1))
    gaps = np.mean(((runs.mean[narrow, None] - places) / deviation[narrow, None]) ** 2, axis=2)
    doubled = np.zeros(len(runs.step), bool)
    doubled[narrow] = np.any((gaps < 2**2) & (values < runs.best_value[narrow, None]), axis=1)
    return doubled
