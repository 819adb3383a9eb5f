"""Max-cut by the rank-2 relaxation of Burer, Monteiro and Zhang: one unit vector in the plane a vertex."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from mso_jax import engine
from mso_jax._core.functions import full_precision
from mso_jax.apps.inputs import finite_array
from mso_jax.domains import Sphere
from mso_jax.engine import LaneProgram
from mso_jax.engine.rows import to_host
from mso_jax.learned.family import Family
from mso_jax.search.driver import Budget, Report, drive, starts_per_round
from mso_jax.search.found import Effort, Ending, Minima
from mso_jax.search.local.descent import descend
from mso_jax.search.merging import distinct_rows
from mso_jax.search.space import Space, host_generator

MAX_VERTICES = 10_000
MAX_CUTS = 2**14
_MAX_ENUMERATED = 24
_RELAXATION_STEPS = 20, 60  # for a small graph, and a large one
_MAX_IDLE_FLIPS = 250
_ROUND = 32
_SURE = 16  # random starts that must reach each best cut, on average, for the search to end early


def relaxed_cut(vectors: jax.Array, weights: jax.Array) -> jax.Array:
    """The sum over edges of `w_ij <x_i, x_j> / 2`. Low values mean large cuts."""
    return jnp.sum(vectors * (weights @ vectors)) / 4


class _Cut(NamedTuple):
    signs: jax.Array
    pull: jax.Array  # weights @ signs; flipping vertex i adds signs[i] * pull[i] to the cut
    barred_until: jax.Array  # the step at which each vertex may flip again
    best: jax.Array
    shortfall: jax.Array  # of this cut, from the best
    steps: jax.Array
    last_gain: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Rounding(LaneProgram):
    """A lane program: split the vectors by the best of several lines, then flip vertices by tabu search."""

    weights: Any
    noise: Any  # the gain that rounding can fake at each vertex

    def init(self, item: tuple[jax.Array, jax.Array]) -> _Cut:
        vectors, angles = item
        with full_precision():
            signs = jnp.where(vectors @ jnp.stack([jnp.cos(angles), jnp.sin(angles)]) < 0, -1, 1).astype(vectors.dtype)
            pulls = self.weights @ signs
        best, zero = jnp.argmin(jnp.sum(signs * pulls, axis=0)), jnp.int32(0)
        free, level = jnp.zeros(len(signs), jnp.int32), jnp.zeros((), signs.dtype)
        return _Cut(signs[:, best], pulls[:, best], free, signs[:, best], level, zero, zero)

    def running(self, state: _Cut) -> jax.Array:
        size = len(self.weights)
        return (state.steps - state.last_gain < min(2 * size, _MAX_IDLE_FLIPS)) & (state.steps < 50 * size)

    def step(self, state: _Cut, item: Any) -> _Cut:
        """Makes the best flip that is not barred, even at a loss. One that sets a record is never barred."""
        size, gains = len(self.weights), state.signs * state.pull
        allowed = (state.barred_until <= state.steps) | (gains > state.shortfall + self.noise)
        vertex = jnp.argmax(jnp.where(allowed, gains, -jnp.inf))
        flipped, shortfall = jnp.arange(size) == vertex, state.shortfall - gains[vertex]
        signs = jnp.where(flipped, -state.signs, state.signs)
        record = self.running(state) & (shortfall < -self.noise[vertex])
        tenure = size // 16 + 2 + (state.steps * 7 + vertex.astype(jnp.int32)) % min(size // 4 + 1, 11)
        return _Cut(
            signs,
            state.pull - 2 * state.signs[vertex] * self.weights[vertex],
            jnp.where(flipped, state.steps + tenure, state.barred_until),
            jnp.where(record, signs, state.best),
            jnp.where(record, 0, shortfall),
            state.steps + 1,
            jnp.where(record, state.steps, state.last_gain),
        )

    def result(self, state: _Cut, item: Any) -> jax.Array:
        return (state.best * state.best[0]).astype(jnp.int8)


def _checked(weights: ArrayLike) -> tuple[np.ndarray, float]:
    """The weights with no diagonal, and the difference in value within which two cuts tie."""
    if max(np.shape(weights), default=0) > MAX_VERTICES:
        raise ValueError(f"weights has shape {np.shape(weights)}, over the limit of {MAX_VERTICES} vertices")
    matrix = finite_array(weights, "weights", 2)
    epsilon = float(np.finfo(matrix.dtype).eps)
    if len(matrix) != matrix.shape[1] or np.abs(matrix - matrix.T).max() > 16 * epsilon * np.abs(matrix).max():
        raise ValueError(f"weights must be a symmetric matrix, with each edge on both sides; got shape {matrix.shape}")
    matrix = (matrix.astype(float) + matrix.T) / 2
    np.fill_diagonal(matrix, 0)
    whole = np.array_equal(matrix, matrix.round())
    return matrix, 0 if whole else 1e-14 * np.abs(matrix).sum() + epsilon * np.linalg.norm(matrix)


def max_cut(weights: ArrayLike, key: jax.Array, *, max_starts: int | None = None, mesh: Mesh | None = None) -> Minima:
    """Every best cut found, as rows of +-1 that start with +1; `values` holds their weight.

    Each start descends on the relaxation, is rounded, and is improved by tabu search. It adds starts, some near the
    best cuts so far, until no better or further cut appears. At most 16,384 cuts are listed.

    Args:
        weights: A symmetric matrix of at most 10,000 vertices. Weights may be negative; the diagonal is ignored.
        key: A random key.
        max_starts: The budget of starts. None is 65,536 for a small graph, down to 512 for a large one; with
            up to 24 vertices it tries every cut instead, which is exact and faster.
        mesh: Devices to split each round of starts over.

    >>> ring = np.roll(np.eye(5), 1, axis=0)
    >>> found = max_cut(ring + ring.T, jax.random.key(0))
    >>> len(found), float(found.values[0])
    (5, 4.0)
    """
    (matrix, tie), random = _checked(weights), host_generator(key)
    if max_starts is None and len(matrix) <= _MAX_ENUMERATED:
        cuts, tried = _enumerated(matrix, tie), 2 ** (len(matrix) - 1)
        hits, effort = np.ones(len(cuts)), Effort(tried, tried, Ending.COMPLETE)
    else:
        budget = Budget(max_starts=max(2**27 // max(matrix.size, 2**11), 512) if max_starts is None else max_starts)
        search = _CutSearch(matrix, tie, random, budget, mesh)
        effort = drive(search, budget, patience=int(np.clip(2**24 // matrix.size, 4 * _ROUND, 1536)))
        cuts, hits = search.cuts, search.hits
    order = np.lexsort(-cuts.T[::-1])
    cuts, shares = cuts[order].astype(int), hits[order] / effort.starts
    return Minima(
        points=cuts, values=_weight(cuts, matrix), isolated=np.ones(len(cuts), bool), shares=shares, effort=effort
    )


def _weight(cuts: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return (matrix.sum() - np.sum(cuts * (cuts @ matrix), axis=1)) / 4


def _enumerated(matrix: np.ndarray, tie: float) -> np.ndarray:
    """The best of all cuts. Splitting the vertices in two makes the table of their weights one matrix product."""
    half = (len(matrix) + 1) // 2
    left, right = (1.0 - 2 * (np.arange(2**n)[:, None] >> np.arange(n) & 1) for n in (half, len(matrix) - half))
    left = left[::2]  # the first vertex is +1
    within = _weight(left, matrix[:half, :half]), _weight(right, matrix[half:, half:])
    rows = np.column_stack([left @ matrix[:half, half:] / -2, within[0], np.ones(len(left))])
    table = rows @ np.column_stack([right, np.ones(len(right)), within[1]]).T
    row, column = np.divmod(np.flatnonzero(table >= table.max() - tie)[:MAX_CUTS], len(right))
    return np.hstack([left[row], right[column]])


class _Starts(NamedTuple):
    vectors: np.ndarray
    steps: np.ndarray  # of descent on the relaxation
    fresh: np.ndarray  # whether it is random, and not near a best cut


class _CutSearch:
    """The driver's strategy. It keeps the best cuts that the relaxation has reached, and how often it reached each."""

    def __init__(
        self, matrix: np.ndarray, tie: float, random: np.random.Generator, budget: Budget, mesh: Mesh | None
    ) -> None:
        self._matrix, self._tie, self._random, self._budget, self._mesh = matrix, tie, random, budget, mesh
        self._scaled = jnp.asarray(matrix / (np.abs(matrix).max() or 1), float)
        self._rounding = _Rounding(
            self._scaled, 64 * jnp.finfo(self._scaled.dtype).eps * jnp.abs(self._scaled).max(axis=1)
        )
        self.cuts, self.hits = np.ones((0, len(matrix)), np.int8), np.zeros(0)
        self._values, self._arrivals = np.zeros(0), 0

    def round_size(self) -> int:
        return starts_per_round(_ROUND, 32 * len(self._matrix))

    def propose(self, count: int) -> _Starts:
        random, best, size = self._random, self.cuts, len(self._matrix)
        angles = random.uniform(0, 2 * np.pi, (count, size))
        fresh = (random.random(count) < 0.5) | (not len(best))
        if len(best):
            sides, spread = best[random.integers(len(best), size=count)] < 0, random.uniform(0.1, 0.6, (count, 1))
            angles = np.where(fresh[:, None], angles, np.pi * sides + spread * (angles - np.pi))
        # The relaxation favours some of several tied cuts, so on a small graph half the starts skip it.
        skips = random.random(count) < min(0.5, 16 / size)
        vectors = np.stack([np.cos(angles), np.sin(angles)], axis=-1).reshape(count, -1)
        return _Starts(
            vectors.astype(self._scaled.dtype), np.where(skips, 1, np.clip(size // 4, *_RELAXATION_STEPS)), fresh
        )

    def run(self, starts: _Starts) -> np.ndarray:
        count, size = len(starts.steps), len(self._matrix)
        space = Space.of(Sphere((size, 2)))
        relaxed = descend(relaxed_cut, (self._scaled,), space, starts.vectors, starts.steps, 0.1, self._mesh)
        self._budget.evals += 2 * int(relaxed.steps.sum())
        lines = (np.pi / 16 * (np.arange(16) + self._random.random((count, 1)))).astype(self._scaled.dtype)
        lines = np.where(starts.steps[:, None] > 1, lines, lines[:, :1])
        return to_host(engine.run(self._rounding, (relaxed.point.reshape(count, size, 2), lines), mesh=self._mesh))

    def absorb(self, starts: _Starts, ends: np.ndarray) -> Report:
        known, best = len(self.cuts), self._values.max(initial=-np.inf)
        cuts, hits = np.vstack([self.cuts, ends]), np.append(self.hits, np.ones(len(ends)))
        values = np.append(self._values, _weight(ends, self._matrix))
        tied, better = np.flatnonzero(values >= values.max() - self._tie), values.max() > best + self._tie
        self._arrivals = (0 if better else self._arrivals) + int(starts.fresh[tied[tied >= known] - known].sum())
        first, kind = distinct_rows(cuts[tied])
        kept = tied[first[:MAX_CUTS]]
        self.cuts, self._values, self.hits = (
            cuts[kept],
            values[kept],
            np.bincount(kind, hits[tied])[:MAX_CUTS].astype(float),
        )
        return Report(better or len(first) > known, len(kept), sure=self._arrivals >= _SURE * len(kept))


def max_cut_family(vertices: int = 8) -> Family:
    """The relaxation on the complete graph, as a family for `train_prox`.

    x has shape (vertices, 2) and a task is the weight matrix: uniform in [0, 1] for half the tasks, and 0 or 1
    for the rest. Solutions that differ by a rotation or a reflection, such as a flipped cut, count as one.
    """
    upper = np.triu_indices(vertices, 1)

    def sample_task(key: jax.Array) -> jax.Array:
        draws, kind = jax.random.split(key)
        weights = jnp.triu(jax.random.uniform(draws, (vertices, vertices)), 1)
        weights = jnp.where(jax.random.bernoulli(kind), weights, weights.round())
        return weights + weights.T

    def angles_between(vectors: jax.Array) -> jax.Array:
        return (vectors @ vectors.T)[upper]

    return Family(relaxed_cut, Sphere((vertices, 2)), sample_task, name="max-cut", embed=angles_between)
