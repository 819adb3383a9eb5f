"""The verified, distinct solutions that a search on the host has found so far.

The end of a run passes through these stages, and stops at the first that settles it:

    within the reach of a known solution    a hit
    regular, by its derivatives             a new solution
    regular after a restart in its units    a new solution
    otherwise                               decided by `scrutinise`, or counted as unresolved
"""

import numpy as np

from mso_jax.search.entries import Entries, Kind, is_spread, rounding_of
from mso_jax.search.local.base import OWN_STRIDE, Outcome, Start
from mso_jax.search.merging import distinct_rows, pairs_within
from mso_jax.search.scrutiny import look_cost, scrutinise
from mso_jax.search.workbench import Workbench

_RESTARTS = 3
_SCRUTINISED_AT_ONCE = 80
_CONTINUUM_PASSES = 4  # in a round: a continuum never runs out of points


class Catalogue:
    def __init__(self, bench: Workbench, random: np.random.Generator) -> None:
        self._bench, self._random = bench, random
        self.lowest, self.lowest_point = np.inf, bench.space.center  # that any run has reached
        self.known = self._doubtful(Outcome.of_none(np.zeros((0, bench.space.size), bench.space.dtype)))
        self._false_levels = self.known  # where points that seemed at rest turned out to lie on a slope
        self._stalled = self.known  # runs that came only near a zero
        self.unresolved = 0  # starts that may have been on their way to another solution

    def listed(self) -> Entries:
        """The solutions, best first."""
        known = self.known.take(np.argsort(self.known.values, kind="stable"))
        suspect = (known.kinds == Kind.CONTINUUM) & (_on_levels(known, self._false_levels) | _is_lone(known))
        return known.take(known._replace(kinds=np.where(suspect, Kind.PLATEAU, known.kinds)).listable())

    def covers(self, points: np.ndarray) -> np.ndarray:
        """Which points are known solutions already."""
        inside = pairs_within(self.known.coordinates, self.known.reach, self._bench.place(points, 0 * points)[0])[1]
        return np.bincount(inside, minlength=len(points)) > 0

    def add(self, ends: Outcome, allowance: float) -> bool:
        """Takes in the ends of runs, and says whether they changed the list. Restarts may spend `allowance`."""
        before, pending = self.listed(), self._doubtful(ends)
        pending, scale = self._sift(pending, trusting=False)
        for _ in range(_RESTARTS if self._bench.method.minimises else 0):
            pending, scale, falling = self._restart(pending, scale, allowance / _RESTARTS)
            if not falling:
                break
        self._scrutinise(pending, allowance)
        self.unresolved += int(self._unknown(self._stalled, spread_too=True).sum())
        self._stalled = self._stalled.take(slice(0))
        return _differs(before, self.listed())

    def _note_lowest(self, points: np.ndarray, values: np.ndarray) -> None:
        if len(values) and values.min() < self.lowest:
            self.lowest, self.lowest_point = values.min(), points[values.argmin()]

    def _doubtful(self, ends: Outcome, hits: np.ndarray | None = None) -> Entries:
        reached, space = np.isfinite(ends.value) & np.isfinite(ends.point).all(axis=1), self._bench.space
        points, values = ends.point[reached], ends.value[reached]
        self._note_lowest(points, values)
        hits, kinds = np.ones(len(values)) if hits is None else hits[reached], np.full(len(values), Kind.DOUBTFUL)
        return Entries(
            points,
            *self._bench.place(points, space.tolerance * space.span(points)),
            values,
            rounding_of(values),
            hits,
            kinds,
        )

    def _unknown(self, found: Entries, spread_too: bool) -> np.ndarray:
        """Which of `found` no known solution accounts for; the rest count as hits."""
        known = self.known
        entry, point = pairs_within(known.coordinates, known.reach, found.coordinates)
        same = (found.values[point] >= known.values[entry] - known.noise[entry]) & (
            spread_too | ~is_spread(known.kinds[entry])
        )
        owner = np.full(len(found.values), -1)
        owner[point[same]] = entry[same]
        np.add.at(known.hits, owner[owner >= 0], found.hits[owner >= 0])
        return owner < 0

    def _sift(self, found: Entries, trusting: bool) -> tuple[Entries, np.ndarray]:
        """Admits the regular points. Returns the doubtful ones, best first, and units in which to restart them."""
        bench, doubtful, scales = self._bench, found.take(slice(0)), [found.points[:0]]
        found = found.take(np.argsort(found.values, kind="stable"))
        while len((found := found.take(self._unknown(found, spread_too=False))).values):
            # Copies agree to many digits, so one point in each cell of a fine grid stands for the rest.
            unit = 0.1 * found.reach.min(axis=0) / bench.space.tolerance + np.finfo(np.float32).tiny
            first, cell = distinct_rows(np.round(np.arcsinh(found.coordinates / unit) / bench.space.tolerance) + 0.0)
            first = first[: int(min(len(first), bench.budget.evals_left // bench.evals_per_check))]
            if not len(first):
                self.unresolved += int(found.hits.sum())
                break
            chosen = found.take(first)
            verdict = bench.examine(chosen.points, np.ones(len(first), bool))
            regular = verdict.regular & (verdict.polished | trusting)
            reach = bench.place(chosen.points[regular], verdict.reach[regular])[1]
            self._admit(chosen.take(regular)._replace(reach=reach, kinds=np.full(len(reach), Kind.ISOLATED)))
            # A descent can be finished, but a run that only came near a zero has done all it can.
            stalled = ~verdict.polished & ~verdict.refuted & (not bench.method.minimises)
            self._stalled = self._stalled.plus(chosen.take(stalled))
            open_ = ~regular & ~verdict.refuted & ~stalled
            doubtful = doubtful.plus(chosen._replace(hits=np.bincount(cell, found.hits)[: len(first)]).take(open_))
            scales.append(verdict.scale[open_])
            # A regular point stands only for what its own reach covers, so the rest of its cell goes round again.
            again = np.append(regular, True)[np.minimum(cell, len(first))]
            again[first] = False
            found = found.take(again)
        left = np.flatnonzero(self._unknown(doubtful, spread_too=True))
        left = left[np.argsort(doubtful.values[left], kind="stable")]
        return doubtful.take(left), np.concatenate(scales)[left]

    def _restart(self, pending: Entries, scale: np.ndarray, allowance: float) -> tuple[Entries, np.ndarray, bool]:
        """Finishes runs that stalled or were cut short. Also says whether any was still falling."""
        bench = self._bench
        count, steps = bench.affordable(len(pending.values), allowance)
        if not count:
            return pending, scale, False
        chosen, rest = pending.take(slice(count)), pending.take(slice(count, None))
        ends = bench.run(Start.at(chosen.points, steps, OWN_STRIDE, scale[:count], fresh=False))
        pending, own = self._sift(self._doubtful(ends, chosen.hits), trusting=True)
        falling = np.mean(~ends.settled | (ends.value < chosen.values - 1e-3 * np.abs(chosen.values))) > 0.05
        return pending.plus(rest), np.concatenate([own, scale[count:]]), bool(falling)

    def _scrutinise(self, pending: Entries, allowance: float) -> None:
        bench, size, passes = self._bench, self._bench.space.size, 0
        limit = bench.budget.evals + allowance
        least = look_cost(bench) + (2 * min(size, bench.pairs) + 1) * bench.evals_per_step * bench.method.usual_steps
        while len((pending := pending.take(self._unknown(pending, spread_too=True))).values):
            on_continuum = _on_levels(pending, self.known.take(is_spread(self.known.kinds)))
            passes += bool(on_continuum.any())
            if passes > _CONTINUUM_PASSES and len((pending := pending.take(~on_continuum)).values) == 0:
                break
            # The best point of all is worth more than its share of the budget.
            is_record = pending.values.min() < self.known.values.min(initial=np.inf)
            funds = min(max(limit - bench.budget.evals, 4 * least * is_record), bench.budget.evals_left)
            count = int(min(_SCRUTINISED_AT_ONCE, max(funds // (4 * least), is_record), len(pending.values)))
            if not count or funds < look_cost(bench) or bench.budget.out_of_time:
                self.unresolved += int(
                    pending.hits[~_on_levels(pending, self.known.take(is_spread(self.known.kinds)))].sum()
                )
                break
            # The best half go first; chance picks the rest, so that a continuum cannot crowd others out.
            order = np.argsort(pending.values, kind="stable")
            self._random.shuffle(order[(count + 1) // 2 :])
            chosen, pending = pending.take(order[:count]), pending.take(order[count:])
            lowest = min(chosen.values.min(), self.known.values.min(initial=np.inf))
            judged, left_level, _ = scrutinise(bench, chosen, lowest, np.full(count, int(min(funds // count, 2**30))))
            self._note_lowest(judged.points, judged.values)
            self._false_levels = self._false_levels.plus(chosen._replace(noise=judged.noise).take(left_level))
            self._admit(judged.take(judged.kinds >= Kind.ISOLATED))
            failed = judged.take(judged.kinds == Kind.UNRESOLVED)
            self.unresolved += int(failed.hits[self._unknown(failed, spread_too=True)].sum())
            if 2 * len(failed.values) > count:  # more of the same would fail too
                self.unresolved += int(pending.hits.sum())
                break

    def _admit(self, new: Entries) -> None:
        """Adds solutions. Where one is within the reach of another of its sort, the better stands for both."""
        if not len(new.values):
            return
        known = self.known
        touched = np.zeros(len(known.values), bool)
        touched[pairs_within(known.coordinates, known.reach, new.coordinates)[0]] = True
        touched[pairs_within(new.coordinates, new.reach, known.coordinates)[1]] = True
        self.known = known.take(~touched).plus(_merged(known.take(touched).plus(new)))


def _merged(entries: Entries) -> Entries:
    entries = entries.take(np.argsort(entries.values, kind="stable"))
    pairs = np.sort(pairs_within(entries.coordinates, entries.reach, entries.coordinates), axis=0)
    pairs = pairs[
        :, (pairs[0] != pairs[1]) & (is_spread(entries.kinds[pairs[0]]) == is_spread(entries.kinds[pairs[1]]))
    ]
    kept = np.ones(len(entries.values), bool)
    for better, worse in pairs[:, np.argsort(pairs[0], kind="stable")].T.tolist():
        if kept[better] and kept[worse]:
            kept[worse] = False
            entries.hits[better] += entries.hits[worse]
            if entries.kinds[better] == entries.kinds[worse] == Kind.ISOLATED:
                entries.reach[better] = np.maximum(entries.reach[better], entries.reach[worse])
    return entries.take(kept)


def _on_levels(entries: Entries, levels: Entries) -> np.ndarray:
    """Which entries have the value of one of `levels`, within the noise of either."""
    own, theirs = (column[:, None].astype(float) for column in (entries.values, levels.values))
    found = np.zeros(len(own), bool)
    found[pairs_within(theirs, levels.noise[:, None], own)[1]] = True
    found[pairs_within(own, entries.noise[:, None], theirs)[0]] = True
    return found


def _is_lone(ranked: Entries) -> np.ndarray:
    """Which entries one start alone has reached, with no other at their level. A true continuum draws many."""
    level_with_next = np.diff(ranked.values) <= np.maximum(ranked.noise[1:], ranked.noise[:-1])
    has_company = np.append(level_with_next, False) | np.append(False, level_with_next)
    return (ranked.hits < 2) & ~has_company[: len(ranked.hits)]


def _differs(before: Entries, after: Entries) -> bool:
    """Whether there is a new isolated solution, or another kind at a new level."""
    others = [listed.take(listed.kinds != Kind.ISOLATED) for listed in (before, after)]
    gained = len(after.values) - len(others[1].values) > len(before.values) - len(others[0].values)
    return gained or not _on_levels(others[1], others[0]).all()
