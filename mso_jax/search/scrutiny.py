"""Deciding on points that derivatives could not: kinks, flat minima, continua, plateaus and stalled runs.

Each pass restarts the local method at a point and around it, at a radius that grows from pass to pass:

    what the runs do                                the point is
    one ends lower                                  replaced by that end, and looked at afresh
    all come back                                   isolated
    some stay apart at its level, from the widest   on a continuum
    none of these, even from the widest             rough

The same code serves NumPy rows on the host and fixed shapes on a device, through a `Bench`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import numpy as np

from mso_jax.search.entries import SPACING, Entries, Kind, rounding_of
from mso_jax.search.local.base import LocalMethod, Outcome, Start
from mso_jax.search.regularity import Verdict
from mso_jax.search.space import namespace

WIDEST = 0.03  # of the span
_LAST_RUNG = 2
_MOST_MOVES = 8
_MOST_AXES = 32
_RAY = np.array([2, 4, 8, 16, 33, 130, 1e3, 3e4]) * WIDEST  # spans, along an axis on which f is flat


class Bench(Protocol):
    """Runs a local method and its function on rows of points. Rows that are not `active` cost nothing."""

    @property
    def method(self) -> LocalMethod: ...

    @property
    def pairs(self) -> int:
        """How many opposite pairs of perturbations a point gets."""

    @property
    def evals_per_step(self) -> int: ...

    @property
    def evals_per_check(self) -> int:
        """The most that `examine` takes for a point."""

    def run(self, starts: Start) -> Outcome: ...

    def examine(self, points: Any, active: Any) -> Verdict: ...

    def values(self, points: Any, active: Any) -> tuple[Any, Any]:
        """The points, projected onto the domain, and the objective there."""

    def place(self, points: Any, radius: Any) -> tuple[Any, Any]:
        """As `Chart.place`."""


class _Case(NamedTuple):
    """Each field has a row for each point."""

    point: Any
    value: Any
    kind: Any
    reach: Any
    noise: Any
    scale: Any
    terrain: Any  # the kind that its surroundings impose, if it is a solution at all
    rung: Any
    moves: Any
    seen: Any  # whether it has been looked at where it is
    evals: Any


class Judgement(NamedTuple):
    entries: Entries
    left_level: Any  # whether it fell away from where it had seemed to be at rest
    evals: Any


State = TypeVar("State")


def _repeat(condition: Callable[[State], Any], body: Callable[[State], State], state: State) -> State:
    if namespace(*jax.tree.leaves(state)) is not np:
        return jax.lax.while_loop(condition, body, state)
    with np.errstate(all="ignore"):
        while condition(state):
            state = body(state)
    return state


def _where(flags: Any, chosen: _Case, others: _Case) -> _Case:
    def leaf(new: Any, old: Any) -> Any:
        return namespace(flags).where(flags.reshape(-1, *[1] * (old.ndim - 1)), new, old).astype(old.dtype)

    return _Case(*map(leaf, chosen, others))


def look_cost(bench: Bench) -> int:
    """The most evaluations that one look at a point takes."""
    return bench.evals_per_check + 2 * min(bench.method.space.size, _MOST_AXES) * (5 + len(_RAY))


def scrutinise(bench: Bench, entries: Entries, lowest: Any, allowance: Any) -> Judgement:
    """Decides on each doubtful entry, with at most `allowance` evaluations. `lowest` is the best value known."""
    xp, space = namespace(entries.points), bench.method.space
    none = xp.zeros(len(entries.values), np.int32)
    radius = space.tolerance * space.magnitude(entries.points)
    case = _Case(
        entries.points, entries.values, entries.kinds, radius, entries.noise, radius, none, none, none, none > 0, none
    )

    def one_pass(case: _Case) -> _Case:
        case = _look(bench, case, lowest, allowance - case.evals >= look_cost(bench))
        return _perturb(bench, case, allowance - case.evals)

    case = _repeat(lambda case: xp.any(case.kind == Kind.DOUBTFUL), one_pass, case)
    judged = Entries(case.point, *bench.place(case.point, case.reach), case.value, case.noise, entries.hits, case.kind)
    return Judgement(judged, case.value < entries.values - case.noise, case.evals)


def _look(bench: Bench, case: _Case, lowest: Any, affordable: Any) -> _Case:
    """Examines the points that have moved, and for a minimum also the lie of the land around them."""
    xp, unseen = namespace(case.point), (case.kind == Kind.DOUBTFUL) & ~case.seen
    verdict = bench.examine(case.point, unseen & affordable)
    regular = verdict.regular & (verdict.polished | (case.moves > 0))
    kind = xp.where(regular, Kind.ISOLATED, xp.where(verdict.refuted, Kind.NOTHING, Kind.DOUBTFUL))
    looked = case._replace(
        reach=verdict.reach,
        scale=verdict.scale,
        noise=rounding_of(case.value),
        seen=unseen,
        evals=case.evals + verdict.evals,
    )
    if bench.method.minimises:
        terrain, falls, noise, evals = _survey_axes(bench, case, unseen & affordable & ~regular)
        higher = case.value - noise > lowest
        kind = xp.where(
            ~regular & (terrain > 0) & higher, Kind.NOTHING, xp.where(~regular & falls, Kind.UNRESOLVED, kind)
        )
        looked = looked._replace(
            terrain=terrain, noise=xp.where(regular, looked.noise, noise), evals=looked.evals + evals
        )
    return _where(unseen, looked._replace(kind=xp.where(affordable, kind, Kind.UNRESOLVED)), case)


def _survey_axes(bench: Bench, case: _Case, active: Any) -> tuple[Any, Any, Any, Any]:
    """Values along each axis give the terrain, whether a flat axis leads downhill, the noise in f, and their cost."""
    xp, space, x = namespace(case.point), bench.method.space, case.point
    chosen, span = np.linspace(0, space.size - 1, min(space.size, _MOST_AXES)).astype(int), space.span(x)
    axes = np.multiply.outer([1, -1], chosen[:, None] == np.arange(space.size)).astype(x.dtype)[None, None]

    def probe(origins: Any, distances: Any, wanted: Any) -> tuple[Any, Any]:
        """How far each probe got, as a share of its distance, and the change in f; (point, distance, side, axis)."""
        moves, origins = distances[:, :, None, None] * axes, origins[:, :, None, None]
        probes, values = bench.values(origins + moves, xp.broadcast_to(wanted, moves.shape[:-1]))
        travelled = xp.sum((probes - origins) * moves, axis=-1) / xp.sum(moves * moves, axis=-1)
        return travelled, values - case.value[:, None, None, None]

    distances = xp.stack(
        [8 * bench.method.precision * (abs(x) + 0.01 * space.magnitude(x)), space.tolerance * span, WIDEST * span],
        axis=1,
    )
    travelled, change = probe(x[:, None], distances, active[:, None, None, None])
    noise, too_steep = _noise(
        case.value, abs(change), (abs(x) < 0.01 * space.magnitude(x))[:, chosen], bench.method.precision
    )
    flat = xp.any((abs(change[:, 2]) <= noise[:, None, None]) & (travelled[:, 2] > 0.5), axis=1) & active[:, None]

    far = probe(x[:, None], span[:, None] * _RAY[None, :, None].astype(x.dtype), flat[:, None, None])[1]
    ray = xp.concatenate([change[:, 2:], far], axis=1)
    differs = ~(abs(ray) <= noise[:, None, None, None])
    first, changed = xp.take_along_axis(ray, xp.argmax(differs, axis=1)[:, None], axis=1)[:, 0], differs.any(axis=1)
    falls = xp.any(flat[:, None] & changed & (first < 0), axis=(1, 2))
    walled = xp.all(changed & (first > 0), axis=1)  # a well with a flat bottom
    # An axis that changes nothing, here or a little way off, is a variable that f ignores.
    aside = WIDEST * span[:, None] * np.array([1, -1], x.dtype)[None, :, None]
    beside = probe(x[:, None] + aside, 10 * abs(aside), flat[:, None, None])[1]
    ignored = ~changed.any(axis=1) & xp.all(beside[:, :, 0] == beside[:, :, 1], axis=1)

    plateau = xp.any(flat & ~walled & ~ignored, axis=1) | xp.all(ignored, axis=1)
    on_edge = ~xp.all(xp.isfinite(change[:, 1]), axis=(1, 2))
    terrain = xp.where(plateau, Kind.PLATEAU, xp.where(on_edge | too_steep, Kind.ROUGH, 0))
    return terrain, falls, noise, xp.where(active, 6 * len(chosen), 0) + 2 * (len(_RAY) + 2) * flat.sum(axis=1)


def _noise(value: Any, change: Any, near_zero: Any, precision: float) -> tuple[Any, Any]:
    """What a few roundings of the point do to f; and whether f changes on a finer scale than the search resolves.

    That can be so only in a coordinate near zero, whose resolution is a convention.
    """
    xp = namespace(value)
    finest = xp.max(xp.where(change[:, 0] < 0.1 * change[:, 2], change[:, 0], 0), axis=1)  # a jump is no noise
    plausible = (1e-4 * abs(value) + precision**0.5)[:, None]
    too_steep = near_zero & (finest > plausible)
    return 2 * xp.max(xp.where(too_steep, plausible, finest), axis=1) + rounding_of(value), too_steep.any(axis=1)


def _directions(size: int, pairs: int, dtype: Any) -> np.ndarray:
    """No move, then opposite pairs of orthogonal directions that are 1 long in their longest coordinate."""
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(size, min(size, pairs))))[0].T
    axes /= np.abs(axes).max(axis=1, keepdims=True)
    return np.vstack([np.zeros(size), axes, -axes]).astype(dtype)


def _perturb(bench: Bench, case: _Case, allowance: Any) -> _Case:
    xp, space, x = namespace(case.point), bench.method.space, case.point
    directions = _directions(space.size, bench.pairs, x.dtype)
    steps = xp.minimum(allowance // (2 * len(directions) * bench.evals_per_step), bench.method.max_steps)
    active = (case.kind == Kind.DOUBTFUL) & (steps >= bench.method.usual_steps // 8)
    # The rungs lead from the point's own units to those of the domain.
    height = (case.rung / _LAST_RUNG).astype(x.dtype)
    share = (3 * space.tolerance) ** (1 - height) * WIDEST**height
    scale = case.scale ** (1 - height[:, None]) * space.span(x) ** height[:, None]
    radius = xp.maximum(share[:, None] * scale, 32 * space.resolution(x))
    points = x[:, None] + radius[:, None] * directions[None]
    ends = bench.run(
        Start.at(points, xp.where(active, steps, 0)[:, None], share[:, None] / 2, scale[:, None], fresh=False)
    )

    here, unit = bench.place(x, radius)
    there = bench.place(ends.point, xp.zeros_like(ends.point))[0]
    close = xp.all(abs(there - here[:, None]) <= unit[:, None] / 4, axis=-1)
    after = _conclude(bench, case, ends, close, radius)
    after = after._replace(evals=case.evals + ends.steps.sum(axis=1) * bench.evals_per_step)
    return _where(active, after, case._replace(kind=xp.where(case.kind == Kind.DOUBTFUL, Kind.UNRESOLVED, case.kind)))


def _conclude(bench: Bench, case: _Case, ends: Outcome, close: Any, radius: Any) -> _Case:
    """The table at the top of this file."""
    xp, span, last = namespace(case.point), bench.method.space.span(case.point), case.rung == _LAST_RUNG
    arrived, level, noise = xp.isfinite(ends.value), case.value[:, None], case.noise[:, None]
    rise = xp.max(xp.where(xp.isfinite(ends.start_value), ends.start_value - level, 0), axis=1)
    # Within the noise of f, runs can come back by chance.
    returned = xp.all(close | ~arrived, axis=1) & arrived[:, 1:].any(axis=1) & (last | (rise > 8 * case.noise))
    apart = xp.any(~close & (ends.value <= level + noise), axis=1)
    kind = xp.where(returned, Kind.ISOLATED, xp.where(apart, Kind.CONTINUUM, Kind.ROUGH))
    kind = xp.where(case.terrain > 0, case.terrain, kind)
    reach = xp.where((kind == Kind.ISOLATED)[:, None], radius / 3, SPACING * span)
    stayed = case._replace(kind=xp.where(returned | last, kind, Kind.DOUBTFUL), reach=reach, rung=case.rung + 1)

    best = xp.arange(len(last)), xp.argmin(xp.where(arrived, ends.value, np.inf), axis=1)
    moved = case._replace(
        point=ends.point[best],
        value=ends.value[best],
        kind=xp.where(case.moves < _MOST_MOVES, Kind.DOUBTFUL, Kind.UNRESOLVED),
        rung=xp.where(close[best], case.rung, 0),
        moves=case.moves + 1,
        seen=xp.zeros_like(last),
    )
    return _where(ends.value[best] < case.value - case.noise, moved, stayed)
