"""One task's list of solutions in a fixed number of rows, best first: the catalogue's counterpart on a device."""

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


def absorb(
    method: LocalMethod, chart: Chart, known: Entries, ends: Outcome, checks: jax.Array
) -> tuple[Entries, jax.Array, jax.Array, jax.Array]:
    """Takes in a round's ends, and examines at most `checks` of them.

    Returns:
        The list; the number of starts that it took to bring the last news, or 0; whether a point was dropped for
        want of room; and the evaluations.
    """
    space, rows, count = method.space, len(known.values), len(ends.value)
    coordinates, cell = chart.place(ends.point, space.tolerance * (jnp.abs(ends.point) + 0.1 * space.span(ends.point)))
    reached = jnp.isfinite(ends.value) & jnp.isfinite(ends.point).all(axis=1)
    unknown = reached & ~_accounts_for(known, coordinates, ends.value).any(axis=0)

    # Copies agree to many digits, so the best of each bunch stands for the rest.
    number = jnp.arange(count, dtype=jnp.int32)
    better = (ends.value[:, None] < ends.value[None]) | (
        (ends.value[:, None] == ends.value[None]) & (number[:, None] < number[None])
    )
    leads = unknown & ~jnp.any(within_reach(coordinates, cell, coordinates) & better & unknown[:, None], axis=0)
    chosen = jnp.argsort(jnp.where(leads, ends.value, jnp.inf))[:rows]
    examined = leads[chosen] & (jnp.arange(len(chosen)) < checks)
    verdict = jax.vmap(method.examine)(ends.point[chosen])
    regular, values = verdict.regular & verdict.polished, ends.value[chosen]
    kinds = jnp.where(examined & ~verdict.refuted, jnp.where(regular, Kind.ISOLATED, Kind.DOUBTFUL), Kind.NOTHING)
    reach = jnp.where(regular[:, None], chart.place(ends.point[chosen], verdict.reach)[1], cell[chosen])
    new = Entries(
        ends.point[chosen],
        coordinates[chosen],
        reach,
        values,
        rounding_of(values),
        jnp.zeros_like(values),
        kinds.astype(jnp.int32),
    )

    order = _best_first(both := known.plus(new))
    merged, owner = _merged(both.take(order))
    has_past = jnp.any(
        (owner[None] == jnp.arange(len(owner))[:, None]) & ((order < rows) & (both.kinds[order] > Kind.NOTHING))[None],
        axis=1,
    )
    order = jnp.argsort(merged.kinds == Kind.NOTHING, stable=True)
    entries, is_new = merged.take(order[:rows]), ~has_past[order[:rows]]

    covers = _accounts_for(entries, coordinates, ends.value) & reached[None]
    covers &= jnp.cumsum(covers, axis=0) == 1
    first_hit = jnp.where(is_new & (entries.kinds > Kind.NOTHING), jnp.argmax(covers, axis=1) + 1, 0)
    full = entries.kinds[-1] > Kind.NOTHING
    spilled = jnp.any(merged.kinds[order[rows:]] > Kind.NOTHING) | (full & (leads.sum() > rows))
    entries = entries._replace(hits=entries.hits + covers.sum(axis=1).astype(entries.hits.dtype))
    return (
        entries,
        first_hit.max().astype(jnp.int32),
        spilled,
        jnp.sum(jnp.where(examined, verdict.evals, 0), dtype=jnp.int32),
    )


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
