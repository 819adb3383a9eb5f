"""Max-cut: by enumeration or annealing, and as a family through the relaxation of Burer, Monteiro and Zhang."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from scipy import sparse

from mso_jax import engine
from mso_jax._core.checks import check_between
from mso_jax.apps import annealing
from mso_jax.apps.inputs import finite_array
from mso_jax.domains import Sphere
from mso_jax.engine.rows import to_host
from mso_jax.learned.family import Family
from mso_jax.search.driver import Budget, Report, drive, starts_per_round
from mso_jax.search.found import Effort, Ending, Minima
from mso_jax.search.merging import distinct_rows
from mso_jax.search.space import host_generator

MAX_VERTICES, MAX_ENTRIES = 2_000_000, 10**8
MAX_CUTS, _MOST_LISTED_SIGNS = 2**14, 2**25
_MAX_ENUMERATED = 24
_ROUND, _ROUND_SIGNS = 32, 2**13  # the fewest starts of a round; a small graph has more, up to this many signs
_SWEEPS_PER_VERTEX, _MOST_SWEEPS = 7, 9000
_MOST_START_COST, _SEARCH_COST = 5e9, 7e9  # edges visited by default: by one start, and by all unless one round is more
_SURE_MEAN, _SURE_LEAST = 16, 4  # starts that must reach each best cut, on average and at least, to end a search


def relaxed_cut(vectors: jax.Array, weights: jax.Array) -> jax.Array:
    """The sum over edges of `w_ij <x_i, x_j> / 2`. Low values mean large cuts."""
    return jnp.sum(vectors * (weights @ vectors)) / 4


def _as_sparse(weights: Any) -> sparse.csr_array:
    if hasattr(weights, "adjacency") and len(weights):
        import networkx

        weights = networkx.to_scipy_sparse_array(weights)
    shape = np.shape(weights)
    if max(shape, default=0) > MAX_VERTICES or getattr(weights, "nnz", math.prod(shape)) > MAX_ENTRIES:
        raise ValueError(
            f"weights has shape {shape}, over the limit of {MAX_VERTICES:,} vertices or {MAX_ENTRIES:,} stored entries"
        )
    if not sparse.issparse(weights):
        weights = finite_array(weights, "weights", 2)
        return sparse.csr_array(weights.astype(np.promote_types(weights.dtype, "f4"), copy=False))
    if len(shape) != 2 or not math.prod(shape) or weights.dtype.kind not in "biuf":
        raise ValueError(f"weights must be a non-empty real matrix, got {weights.dtype}{list(shape)}")
    graph = sparse.csr_array(weights.astype(weights.dtype if weights.dtype.kind == "f" else float))
    if not np.isfinite(graph.data).all():
        raise ValueError("weights holds NaN or infinity")
    return graph


def _checked(weights: Any) -> tuple[sparse.csr_array, float]:
    """The weights with no diagonal, and the difference in value within which two cuts tie."""
    graph = _as_sparse(weights)
    epsilon = float(np.finfo(graph.dtype).eps)
    if graph.shape[0] != graph.shape[1] or abs(graph - graph.T).max() > 16 * epsilon * abs(graph).max():
        raise ValueError(f"weights must be a symmetric matrix, with each edge on both sides; got shape {graph.shape}")
    graph = (graph.astype(float) + graph.T) / 2
    graph = sparse.csr_array(graph - sparse.diags_array(graph.diagonal()))
    whole = np.array_equal(graph.data, graph.data.round())
    return graph, 0 if whole else 1e-14 * np.abs(graph.data).sum() + epsilon * np.linalg.norm(graph.data)


def max_cut(
    weights: Any,
    key: jax.Array,
    *,
    max_starts: int | None = None,
    sweeps: int | None = None,
    mesh: Mesh | None = None,
) -> Minima:
    """Every best cut found, as rows of +-1 that start with +1; `values` holds their weight.

    Each start is a run of simulated annealing. The result is `complete` if every cut was tried, or if independent
    starts reached each listed cut many times and nothing better. At most 16,384 cuts are listed.

    Args:
        weights: A symmetric matrix, dense or SciPy sparse, or a networkx graph, whose vertices keep their order.
            Weights may be negative; the diagonal is ignored.
        key: A random key.
        max_starts: The budget of starts. None is 65,536 for a small graph, down to 32 for a large one; with
            up to 24 vertices it tries every cut instead, which is exact and faster.
        sweeps: Of each start. More give better cuts of a large graph. None is 7 a vertex, and at most 9,000.
        mesh: Devices to split each round of starts over.

    Examples:
        >>> ring = np.roll(np.eye(5), 1, axis=0)
        >>> found = max_cut(ring + ring.T, jax.random.key(0))
        >>> len(found), float(found.values[0])
        (5, 4.0)
    """
    (graph, tie), random = _checked(weights), host_generator(key)
    if sweeps is not None:
        check_between("sweeps", sweeps, 0, 2**31)
    if max_starts is None and graph.shape[0] <= _MAX_ENUMERATED:
        cuts, tried = _enumerated(graph.toarray(), tie), 2 ** (graph.shape[0] - 1)
        effort = Effort(tried, tried, Ending.COMPLETE if len(cuts) <= MAX_CUTS else Ending.BUDGET)
        cuts, hits = cuts[:MAX_CUTS], np.ones(len(cuts))
    else:
        search = _CutSearch(graph, tie, random, max_starts, sweeps, mesh)
        # On a large graph, a long wait for a better cut shows nothing, so only `sure` completes a search.
        effort = drive(search, search.budget, patience=math.inf)
        cuts, hits = search.cuts, search.hits
    order = np.argsort(np.ascontiguousarray(cuts < 0).view(f"V{cuts.shape[1]}")[:, 0])
    cuts, shares = cuts[order].astype(int), hits[order] / effort.starts
    return Minima(
        points=cuts, values=_weight(cuts, graph), isolated=np.ones(len(cuts), bool), shares=shares, effort=effort
    )


def _weight(cuts: np.ndarray, matrix: Any) -> np.ndarray:
    return (matrix.sum() - np.sum(cuts * (cuts @ matrix), axis=1)) / 4


def _enumerated(matrix: np.ndarray, tie: float) -> np.ndarray:
    """The best of all cuts. Splitting the vertices in two makes the table of their weights one matrix product."""
    half = (len(matrix) + 1) // 2
    left, right = (1.0 - 2 * (np.arange(2**n)[:, None] >> np.arange(n) & 1) for n in (half, len(matrix) - half))
    left = left[::2]  # the first vertex is +1
    within = _weight(left, matrix[:half, :half]), _weight(right, matrix[half:, half:])
    rows = np.column_stack([left @ matrix[:half, half:] / -2, within[0], np.ones(len(left))])
    table = rows @ np.column_stack([right, np.ones(len(right)), within[1]]).T
    row, column = np.divmod(np.flatnonzero(table >= table.max() - tie)[: MAX_CUTS + 1], len(right))
    return np.hstack([left[row], right[column]])


class _CutSearch:
    """The driver's strategy. It keeps the best cuts that annealing has reached, and how often it reached each."""

    def __init__(
        self,
        graph: sparse.csr_array,
        tie: float,
        random: np.random.Generator,
        max_starts: int | None,
        sweeps: int | None,
        mesh: Mesh | None,
    ) -> None:
        self._graph, self._tie, self._random, self._mesh = graph, tie, random, mesh
        size, scaled = graph.shape[0], graph / 2.0 ** np.frexp(abs(graph).max())[1]  # a power of 2 rounds nothing
        self._layout, (self._hot, cold) = annealing.Layout(scaled), annealing.temperatures(scaled)
        affordable = max(_MOST_START_COST / self._layout.cost, 100)
        self._sweeps = math.ceil(sweeps or min(_SWEEPS_PER_VERTEX * size, _MOST_SWEEPS, affordable))
        self._program = annealing.Annealing.of(self._layout, cold, self._sweeps)
        usual = np.clip(_SEARCH_COST / (self._sweeps * self._layout.cost) // _ROUND * _ROUND, _ROUND, 2**16)
        self.budget = Budget(max_starts=usual if max_starts is None else max_starts)
        self._widest_round = math.inf if max_starts is None else max_starts
        self.cuts, self.hits, self._values = np.ones((0, size), np.int8), np.zeros(0), np.zeros(0)

    def round_size(self) -> int:
        rows = self._layout.rows
        return starts_per_round(_ROUND * max(_ROUND_SIGNS // (_ROUND * rows), 1), rows, self._widest_round)

    def propose(self, count: int) -> annealing.Start:
        signs = 2 * self._random.integers(2, size=(count, self._layout.rows), dtype=np.int8) - 1
        # Slow cooling favours some of several tied cuts, so on a small graph half the starts are cold.
        cold = self._random.random(count) < min(0.5, 16 / self._graph.shape[0])
        heat = np.where(cold, self._program.cold, self._hot).astype(self._program.cold.dtype)
        return annealing.Start(signs, heat, self._random.integers(2**32, size=count, dtype=np.uint32))

    def run(self, starts: annealing.Start) -> np.ndarray:
        cuts = to_host(engine.run(self._program, starts, mesh=self._mesh))[:, self._layout.position]
        self.budget.evals += len(cuts) * self._sweeps
        return cuts * cuts[:, :1]

    def absorb(self, starts: annealing.Start, ends: np.ndarray) -> Report:
        cuts, hits = np.vstack([self.cuts, ends]), np.append(self.hits, np.ones(len(ends)))
        values = np.append(self._values, _weight(ends, self._graph))
        tied = np.flatnonzero(values >= values.max() - self._tie)
        first, kind = distinct_rows(cuts[tied])
        kept = tied[first[: min(MAX_CUTS, _MOST_LISTED_SIGNS // cuts.shape[1])]]
        news, hits = kept.max() >= len(self.cuts), np.bincount(kind, hits[tied]).astype(float)
        self.cuts, self._values, self.hits = cuts[kept], values[kept], hits[: len(kept)]
        sure = len(kept) == len(first) and hits.mean() >= _SURE_MEAN and hits.min() >= _SURE_LEAST
        return Report(news, len(kept), bool(sure))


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
