"""One task's list of solutions in a fixed number of rows, best first: the catalogue's counterpart on a device."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from mso_jax.search.entries import Chart, Entries, Kind, is_spread, rounding_of
from mso_jax.search.found import Ending
from mso_jax.search.local.base import LocalMethod, Outcome


def blank(chart: Chart, rows: int) -> Entries:
    points, zeros = jnp.zeros((rows, chart.space.size), chart.space.dtype), jnp.zeros(rows, chart.space.dtype)
    return Entries(points, *chart.place(points, points), zeros, zeros, zeros, jnp.zeros(rows, jnp.int32))


def within_reach(centers: jax.Array, reach: jax.Array, points: jax.Array) -> jax.Array:
    """A flag for each center (first axis) and point."""
    return jnp.all(jnp.abs(centers[:, None] - points[None]) <= reach[:, None], axis=-1)


def _accounts_for(entries: Entries, coordinates: jax.Array, values: jax.Array) -> jax.Array:
    no_lower = (values[None] >= (entries.values - entries.noise)[:, None]) | (entries.kinds == Kind.ISOLATED)[:, None]
    return (
        within_reach(entries.coordinates, entries.reach, coordinates)
        & no_lower
        & (entries.kinds > Kind.NOTHING)[:, None]
    )


def _best_first(entries: Entries) -> jax.Array:
    return jnp.lexsort([entries.kinds < Kind.ISOLATED, entries.values, entries.kinds == Kind.NOTHING])


def _merged(entries: Entries) -> tuple[Entries, jax.Array]:
    """Ranked entries less those near a better one, and for each row the first row that stands for it."""
    near, real = within_reach(entries.coordinates, entries.reach, entries.coordinates), entries.kinds > Kind.NOTHING
    decided, spread = entries.kinds >= Kind.ISOLATED, is_spread(entries.kinds)
    alike = (decided[:, None] | ~decided[None]) & (spread[:, None] == spread[None])
    owner = jnp.argmax(((near | near.T) & alike & real[:, None]) | jnp.eye(len(real), dtype=bool), axis=0)
    own = owner[None] == jnp.arange(len(owner))[:, None]
    hits = jnp.sum(jnp.where(own, entries.hits[None], 0), axis=1)
    return entries._replace(kinds=jnp.where(jnp.diag(own), entries.kinds, Kind.NOTHING), hits=hits), owner


class Candidates(NamedTuple):
    """The ends of a round that the list does not account for, one of each, best first."""

    entries: Entries  # doubtful, or nothing in spare rows
    left_over: jax.Array  # whether there were more than rows


def pick(chart: Chart, known: Entries, ends: Outcome, most: jax.Array) -> Candidates:
    space, rows, values = chart.space, len(known.values), ends.value
    coordinates, cell = chart.place(ends.point, space.tolerance * (jnp.abs(ends.point) + 0.1 * space.span(ends.point)))
    unknown = _is_reached(ends) & ~_accounts_for(known, coordinates, values).any(axis=0)
    # Copies agree to many digits, so the best of each bunch stands for the rest.
    earlier = jnp.tri(len(values), k=-1, dtype=bool).T
    better = (values[:, None] < values[None]) | ((values[:, None] == values[None]) & earlier)
    leads = unknown & ~jnp.any(within_reach(coordinates, cell, coordinates) & better & unknown[:, None], axis=0)
    kinds = jnp.where(leads, Kind.DOUBTFUL, Kind.NOTHING).astype(jnp.int32)
    entries = Entries(ends.point, coordinates, cell, values, rounding_of(values), jnp.zeros_like(values), kinds)
    entries = entries.take(jnp.argsort(jnp.where(leads, values, jnp.inf))[:rows])
    kinds = jnp.where(jnp.arange(len(entries.kinds), dtype=jnp.int32) < most, entries.kinds, Kind.NOTHING)
    return Candidates(entries._replace(kinds=kinds), leads.sum() > rows)


def _is_reached(ends: Outcome) -> jax.Array:
    return jnp.isfinite(ends.value) & jnp.isfinite(ends.point).all(axis=1)


def judged(method: LocalMethod, chart: Chart, point: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A candidate's kind by its derivatives, its reach if it is isolated, and the evaluations."""
    verdict = method.examine(point)
    # A descent can be finished later, but a run that only came near a zero has done all it can.
    open_ = jnp.where(verdict.polished | method.minimises, Kind.DOUBTFUL, Kind.UNRESOLVED)
    kind = jnp.where(verdict.refuted, Kind.NOTHING, jnp.where(verdict.regular & verdict.polished, Kind.ISOLATED, open_))
    return kind.astype(jnp.int32), chart.place(point, verdict.reach)[1], jnp.asarray(verdict.evals, jnp.int32)


def insert(chart: Chart, known: Entries, new: Candidates, ends: Outcome) -> tuple[Entries, jax.Array, jax.Array]:
    """The list with a round's candidates; the starts that its last news took, or 0; whether a point was dropped."""
    rows, order = len(known.values), _best_first(both := known.plus(new.entries))
    merged, owner = _merged(both.take(order))
    was_known = (order < rows) & (both.kinds[order] > Kind.NOTHING)
    has_past = jnp.any((owner[None] == jnp.arange(len(owner))[:, None]) & was_known[None], axis=1)
    order = jnp.argsort(merged.kinds == Kind.NOTHING, stable=True)
    entries, is_new = merged.take(order[:rows]), ~has_past[order[:rows]]

    covers = _accounts_for(entries, chart.place(ends.point, ends.point)[0], ends.value) & _is_reached(ends)[None]
    covers &= jnp.cumsum(covers, axis=0) == 1
    is_news = is_new & ((entries.kinds == Kind.ISOLATED) | (entries.kinds == Kind.DOUBTFUL))
    news = jnp.where(is_news, jnp.argmax(covers, axis=1) + 1, 0).max().astype(jnp.int32)
    spilled = jnp.any(merged.kinds[order[rows:]] > Kind.NOTHING) | (new.left_over & (entries.kinds[-1] > Kind.NOTHING))
    return entries._replace(hits=entries.hits + covers.sum(axis=1).astype(entries.hits.dtype)), news, spilled


def conclude(entries: Entries, size: int, spilled: jax.Array) -> tuple[Entries, jax.Array]:
    """The first `size` solutions, and the ending of a search that has stopped finding new ones."""
    entries = _merged(entries.take(_best_first(entries)))[0]
    # So few points cannot show that a continuum above the lowest level is not a slope.
    listed = entries._replace(kinds=jnp.where(entries.kinds == Kind.CONTINUUM, Kind.PLATEAU, entries.kinds)).listable()
    doubts = jnp.where(
        listed, entries.kinds >= Kind.PLATEAU, (entries.kinds == Kind.CONTINUUM) | (entries.kinds == Kind.UNRESOLVED)
    )
    full = (listed.sum() > size) | (spilled & (listed & is_spread(entries.kinds)).any())
    endings = [Ending.FULL, Ending.UNRESOLVED, Ending.EMPTY]
    ending = jnp.select(
        [full, spilled | doubts.any(), ~listed.any()], [kind.value for kind in endings], Ending.COMPLETE.value
    )
    entries = entries._replace(kinds=jnp.where(listed, entries.kinds, Kind.NOTHING))
    return entries.take(jnp.argsort(~listed, stable=True)[:size]), ending.astype(jnp.int32)
