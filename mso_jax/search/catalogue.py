"""The verified, distinct solutions that a search has found so far."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from mso_jax._core import trees
from mso_jax._core.functions import BoundFunction
from mso_jax._core.trees import Tree
from mso_jax.engine.compiling import tuned_jit
from mso_jax.search.local.base import Outcome, Runner, in_batches
from mso_jax.search.merging import merge, nearest_within
from mso_jax.search.space import Space

SPACING = 0.02
"""Between the points that stand for a continuum, in units of the domain's extent."""

_WIDEST_PERTURBATION = 0.03
_PERTURBED_AT_ONCE = 80

Embedding = Callable[[Tree], jax.Array]


@tuned_jit
def _embedded(space: Space, embed: BoundFunction, points: jax.Array) -> jax.Array:
    return jax.vmap(lambda x: embed(space.unflatten(x)).ravel())(points)


def coordinates_for(space: Space, embed: Embedding | None) -> Callable[[np.ndarray], np.ndarray]:
    """Maps flat points to coordinates in which the domain has size 1 and equal solutions coincide."""
    if embed is None:
        return lambda points: (points.astype(float) - space.center) / space.extent

    bound = BoundFunction.of(embed, (), "embed", space.example)

    def raw(points: np.ndarray) -> np.ndarray:
        return in_batches(lambda rows: _embedded(space, bound, rows), 256, np.vstack([points, space.center]))[:-1]

    spread = np.ptp(raw(np.asarray(jax.jit(Space.sample, static_argnums=2)(space, jax.random.key(0), 256))), axis=0)
    return lambda points: raw(points).astype(float) / spread.max()


class Entries(NamedTuple):
    points: np.ndarray
    coordinates: np.ndarray
    values: np.ndarray
    hits: np.ndarray
    reach: np.ndarray  # within which another point is the same solution
    isolated: np.ndarray
    flat: np.ndarray  # whether nothing changes around it at all

    def take(self, which: Any) -> "Entries":
        return Entries(*(column[which] for column in self))

    def plus(self, other: "Entries") -> "Entries":
        return Entries(*map(np.concatenate, zip(self, other)))

    def merged(self, radius: float) -> "Entries":
        """The best of each group of near points, with the group's hits."""
        ranked = self.take(np.argsort(self.values, kind="stable"))
        kept, group = merge(ranked.coordinates, radius)
        return ranked.take(kept)._replace(
            hits=np.bincount(group, ranked.hits, len(kept)), reach=np.full(len(kept), radius)
        )


class Catalogue:
    def __init__(self, runner: Runner, random: np.random.Generator, embed: Embedding | None = None) -> None:
        space = runner.space
        self._runner, self._random, self._epsilon = runner, random, trees.epsilon(space.extent)
        self.coordinates = coordinates_for(space, embed)
        rounding = 8 * self._epsilon * np.max(np.abs(space.center) / space.extent)
        self.radius = float(max(1e-4 if self._epsilon > 1e-10 else 1e-6, rounding))
        self.known = self._entries(np.zeros((0, space.size), space.extent.dtype), np.zeros(0, space.extent.dtype))

    def _entries(self, points: np.ndarray, values: np.ndarray) -> Entries:
        ones = np.ones(len(points))
        return Entries(points, self.coordinates(points), values, ones, self.radius * ones, ones > 0, ones < 0)

    def listed(self) -> Entries:
        """The solutions, best first. A plateau may be a slope that underflows, so it counts only if lowest."""
        known = self.known.take(np.argsort(self.known.values, kind="stable"))
        return known.take(~known.flat | (known.values == known.values[:1]))

    def add(self, outcome: Outcome) -> bool:
        """Takes in the ends of local runs, and says whether they held a new solution."""
        before = self.known
        found = self._entries(outcome.point[outcome.settled], outcome.value[outcome.settled]).merged(self.radius)
        found = self._unknown(found, self.known.isolated)
        regular = self._runner.are_regular(found.points, self.radius)
        self.known = self.known.plus(found.take(regular))
        doubtful, spread = found.take(~regular), -1
        for _ in range(4):  # further passes only while they fill in a continuum
            if not len(doubtful.values) or spread == (spread := np.sum(~self.known.isolated)):
                break
            doubtful = self._unknown(doubtful, np.ones(len(self.known.values), bool))
            self._perturb_and_descend(doubtful)
        new = self.known.take(slice(len(before.values), None))
        # A continuum never runs out of points, so one is new only at a new level.
        levels = before.values[~before.isolated]
        scale = np.abs(outcome.start_value[outcome.settled] - outcome.value[outcome.settled])
        gap = self._epsilon**0.5 * (np.median(scale) if len(new.values) and len(levels) else 0)
        return bool(new.isolated.any() or any(np.abs(levels - value).min(initial=np.inf) > gap for value in new.values))

    def _unknown(self, found: Entries, among: np.ndarray) -> Entries:
        """Those of `found` that no chosen known solution covers; the rest count as hits."""
        chosen = np.flatnonzero(among)
        match = nearest_within(found.coordinates, self.known.coordinates[chosen], self.known.reach[chosen])
        np.add.at(self.known.hits, chosen[match[match >= 0]], found.hits[match >= 0])
        return found.take(match < 0)

    def _perturb_and_descend(self, doubtful: Entries) -> None:
        """Decides on points that derivatives could not, by ever wider perturbations.

        If all runs come back, the point is an isolated solution. If one ends lower elsewhere, it is none.
        If they stay apart at its level even from the widest, it lies on a continuum.
        """
        radius = 3 * self.radius
        while len(doubtful.values):
            doubtful = doubtful.merged(radius / 3)
            directions = self._directions()
            # The best half go first; chance picks the rest, so that a continuum cannot crowd others out.
            order = np.arange(len(doubtful.values))
            self._random.shuffle(order[_PERTURBED_AT_ONCE // 2 :])
            affordable = self._runner.affordable(_PERTURBED_AT_ONCE * len(directions))[0] // len(directions)
            doubtful = doubtful.take(np.sort(order[:affordable]))
            if not len(doubtful.values):
                return
            doubtful, returned, escaped = self._perturb(doubtful, radius, directions)
            self._admit(doubtful.take(returned), radius / 3, isolated=True)
            doubtful = doubtful.take(~returned & ~escaped)
            if radius >= 0.99 * _WIDEST_PERTURBATION:
                return self._admit(doubtful, SPACING, isolated=False)
            radius = min(10 * radius, _WIDEST_PERTURBATION)

    def _directions(self) -> np.ndarray:
        """Opposite pairs of orthogonal directions, about 1 long in each coordinate."""
        size = self._runner.space.size
        axes = np.linalg.qr(self._random.normal(size=(size, min(size, 6))))[0].T * size**0.5
        return np.concatenate([axes, -axes])

    def _perturb(
        self, doubtful: Entries, radius: float, directions: np.ndarray
    ) -> tuple[Entries, np.ndarray, np.ndarray]:
        """The points, moved to a lower end if one is close; which ones all runs returned to; which one fled."""
        count, space = len(doubtful.values), self._runner.space
        starts = doubtful.points[:, None] + radius * directions * space.extent
        outcome = self._runner.run(starts.reshape(-1, space.size), radius / 2)
        ends = self.coordinates(outcome.point).reshape(count, len(directions), -1)
        points, values, start_values, settled, _ = (x.reshape(count, len(directions), *x.shape[1:]) for x in outcome)
        level = doubtful.values[:, None]
        rise = np.nan_to_num(np.abs(start_values - level), posinf=0).max(axis=1, keepdims=True)
        noise = 16 * self._epsilon * np.abs(level) + 1e-3 * rise
        distance = np.linalg.norm(ends - doubtful.coordinates[:, None], axis=2)
        # On the edge of a region where f is undefined, nothing shows that it is a minimum.
        undefined = ~np.isfinite(start_values).all(axis=1)

        close = np.where(settled & (distance < radius / 4) & (values < level), values, np.inf)
        best = np.arange(count), close.argmin(axis=1)
        improved = np.isfinite(close[best])
        polished = self._entries(
            np.where(improved[:, None], points[best], doubtful.points),
            np.where(improved, values[best], doubtful.values),
        )
        flat = rise[:, 0] <= 4 * self._epsilon * np.abs(doubtful.values)
        returned = np.all(~settled | (distance < radius / 4), axis=1) & settled.any(axis=1)
        escaped = undefined | np.any((values < level - noise) & (distance >= radius / 4), axis=1)
        return polished._replace(hits=doubtful.hits, flat=flat & ~returned), returned & ~escaped, escaped

    def _admit(self, entries: Entries, reach: float, isolated: bool) -> None:
        entries = entries.merged(reach)
        wide = np.maximum(self.known.reach, reach)
        entries = entries.take(nearest_within(entries.coordinates, self.known.coordinates, wide) < 0)
        self.known = self.known.plus(entries._replace(isolated=np.full(len(entries.values), isolated)))
