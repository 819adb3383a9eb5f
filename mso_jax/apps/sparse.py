"""Sparse recovery with the non-convex penalty: `min |Ax - y|^2 / 2 + alpha sum |x_i|^p`."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from mso_jax import engine
from mso_jax._core import trees
from mso_jax._core.functions import full_precision
from mso_jax.apps.inputs import finite_array
from mso_jax.domains import Box
from mso_jax.engine import LaneProgram
from mso_jax.engine.rows import to_host
from mso_jax.learned.family import Family
from mso_jax.search.driver import Budget, Report, drive, starts_per_round
from mso_jax.search.found import Minima
from mso_jax.search.merging import distinct_rows
from mso_jax.search.space import host_generator

MAX_ENTRIES = 2**25
_MAX_STEPS = 2000
_COOLING = 0.85  # of the smoothing, at each step
_ROUND_WORK = 2**24  # multiplications in one step of all a round's starts
_TIP = 1e-3


def sparse_objective(x: jax.Array, A: ArrayLike, y: ArrayLike, alpha: ArrayLike, p: ArrayLike) -> jax.Array:
    """The objective. Its gradient is finite at zeros, where the penalty contributes none."""
    penalty = jnp.where(x == 0, 0, jnp.abs(jnp.where(x == 0, 1, x)) ** p)
    return jnp.sum((jnp.matmul(A, x, precision="highest") - y) ** 2) / 2 + alpha * penalty.sum()


class _Start(NamedTuple):
    x: Any
    smoothing: Any  # |x| counts as hypot(x, smoothing), which lets zeros come back until it has faded


class _State(NamedTuple):
    x: jax.Array
    smoothing: jax.Array
    move: jax.Array
    steps: jax.Array
    running: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Reweighting(LaneProgram):
    """A lane program of majorise-minimise steps: reweighted least squares, then reweighted thresholding.

    The first is indifferent to A's condition, and the second gives exact zeros. A has unit columns here,
    so `alpha` has an entry for each.
    """

    A: Any
    y: Any
    alpha: Any
    p: Any
    lipschitz: Any

    def init(self, item: _Start) -> _State:
        return _State(item.x, item.smoothing, jnp.zeros_like(item.x), jnp.int32(0), jnp.array(True))

    def running(self, state: _State) -> jax.Array:
        return state.running

    def _least_squares(self, x: jax.Array, size: jax.Array) -> jax.Array:
        """Minimises the quadratic that touches the objective at x, made stiffer where rounding needs it."""
        A, (rows, columns) = self.A, self.A.shape
        inverse_curvature = size ** (2 - self.p) / jnp.maximum(self.alpha * self.p, jnp.finfo(x.dtype).tiny)
        compliance = jnp.minimum(inverse_curvature, 1 / (100 * trees.epsilon(x) * self.lipschitz))
        base = x * (1 - trees.divide(compliance, inverse_curvature))
        root = jnp.sqrt(compliance)
        scaled, target = A * root, self.y - A @ base
        if rows <= columns:
            return base + root * (_solve_shifted(scaled @ scaled.T, target) @ scaled)
        return base + root * _solve_shifted(scaled.T @ scaled, target @ scaled)

    def step(self, state: _State, item: _Start) -> _State:
        p = self.p
        with full_precision():
            x = self._least_squares(state.x, jnp.hypot(state.x, state.smoothing))
            descended = x - (self.A @ x - self.y) @ self.A / self.lipschitz
        slope = jnp.where(self.alpha > 0, self.alpha * p * jnp.abs(x) ** (p - 1), 0)
        shrunk = jnp.sign(descended) * jnp.maximum(jnp.abs(descended) - slope / self.lipschitz, 0)
        x = jnp.where(state.smoothing > 0, x, shrunk + 0.0)
        # No local minimum has a non-zero below this, where the penalty's curvature outweighs the fit's.
        least = jnp.max((self.alpha * p * (1 - p)) ** (1 / (2 - p)))
        faded = state.smoothing < jnp.maximum(0.1 * least, 1e-4 * trees.largest(x))
        change = jnp.max(trees.divide(jnp.abs(x - state.x), jnp.abs(x) + 0.01 * trees.largest(x)))
        # An ill-conditioned support has a floor of rounding noise, at which steps start to turn back.
        in_noise = (trees.dot(x - state.x, state.move) < 0) & (change < 100 * _accuracy(x))
        still = (state.smoothing == 0) & ((change <= _accuracy(x)) | in_noise | jnp.isnan(change))
        return _State(
            jnp.where(state.running, x, state.x),
            jnp.where(faded, 0, _COOLING * state.smoothing),
            jnp.where(state.smoothing == 0, x - state.x, 0),
            state.steps + state.running.astype(jnp.int32),
            state.running & ~still & (state.steps < _MAX_STEPS),
        )

    def result(self, state: _State, item: _Start) -> tuple[jax.Array, jax.Array]:
        return state.x, state.steps


def _accuracy(x: jax.Array) -> float:
    return max(100 * trees.epsilon(x), 1e-11)


def _solve_shifted(gram: jax.Array, target: jax.Array) -> jax.Array:
    factor = jax.scipy.linalg.cho_factor(gram + jnp.eye(len(gram), dtype=gram.dtype))
    return jax.scipy.linalg.cho_solve(factor, target)


def _starts(random: np.random.Generator, count: int, rows: int, ranked: np.ndarray, scale: float) -> _Start:
    """A mix of smoothed descents, random supports, and variations on the best points so far."""
    columns = ranked.shape[1]
    noise = scale * random.normal(size=(count, columns))
    support = random.random((count, columns)).argsort(axis=1) < random.integers(1, min(rows, columns) + 1, (count, 1))
    parents = ranked[((len(ranked) + 1) ** random.random(count) ** 2).astype(int) - 1]
    varied = np.where(random.random(noise.shape) < 0.7, parents, 0) + 0.3 * noise * support
    # Random supports cover a small problem, and are hopeless on a large one.
    kind = random.choice(3, count, p=[0.2, 0.6, 0.2] if columns <= 32 else [0.3, 0, 0.7])
    x = np.choose(kind[:, None], [noise, 3 * noise * support, varied])
    smoothing = scale * np.choose(
        kind, [10 ** random.uniform(-1, 0.3, count), 0, 10 ** random.uniform(-2, -0.3, count)]
    )
    x[:2], smoothing[:2] = 0, (0, 3 * scale)  # zero itself, and the path from the least-norm solution
    return _Start(x, smoothing)


def sparse_recovery(
    A: ArrayLike,
    y: ArrayLike,
    alpha: float,
    p: float,
    key: jax.Array,
    *,
    max_starts: int = 8192,
    mesh: Mesh | None = None,
) -> Minima:
    """Local minima of `|Ax - y|^2 / 2 + alpha sum |x_i|^p` over all x, best first, with exact zeros.

    It adds starts until the best value stops improving, and lists the best point of each sign pattern met.

    Args:
        A: The measurement matrix, (m, n), with at most 2^25 entries.
        y: The measurements, (m,).
        alpha: The penalty's weight, at least 0. For unit columns and noise of deviation s, about
            `(3 s)^(2 - p)` separates signal from noise.
        p: The exponent, in (0, 1]. 1 is the LASSO; about 0.5 recovers denser signals.
        key: A random key.
        max_starts: The budget.
        mesh: Devices to split each round of starts over.

    >>> sparse_recovery([[1.0]], [0.3], 0.5, 1.0, jax.random.key(0)).points.tolist()
    [[0.0]]
    """
    matrix, target = finite_array(A, "A", 2).astype(float), finite_array(y, "y", 1).astype(float)
    if len(target) != len(matrix):
        raise ValueError(f"y must have one entry for each of A's {len(matrix)} rows, got {len(target)}")
    if matrix.size > MAX_ENTRIES:
        raise ValueError(f"A has {matrix.size} entries, over the limit of {MAX_ENTRIES}")
    if np.ndim(alpha) or not 0 <= alpha < np.inf:
        raise ValueError(f"alpha must be a non-negative number, got {alpha!r}")
    if np.ndim(p) or not 0 < p <= 1:
        raise ValueError(f"p must be a number in (0, 1], got {p!r}")
    budget = Budget(max_starts=max_starts)
    search = _SparseSearch(matrix, target, float(alpha), float(p), host_generator(key), budget, mesh)
    effort, dtype = drive(search, budget, patience=2 * search.round_size()), jnp.result_type(float)
    return Minima(
        points=np.array([_sharpened(x, matrix, target, alpha, p) for x in search.points], dtype),
        values=search.values.astype(dtype),
        isolated=np.full(len(search.values), alpha > 0),
        shares=search.hits / effort.starts,
        effort=effort,
    )


class _SparseSearch:
    """The driver's strategy. It keeps the best point of each sign pattern, best first."""

    def __init__(
        self,
        A: np.ndarray,
        y: np.ndarray,
        alpha: float,
        p: float,
        random: np.random.Generator,
        budget: Budget,
        mesh: Mesh | None,
    ) -> None:
        self._task, self._random, self._budget, self._mesh = (A, y, alpha, p), random, budget, mesh
        # In units where y and the columns have length 1, the data's scale cannot strain the floats.
        lengths, height = np.linalg.norm(A, axis=0), np.linalg.norm(y) or 1.0
        self._unit, self._used = height / np.where(lengths > 0, lengths, 1), lengths > 0
        normalised = A * self._unit / height
        lipschitz = max(np.linalg.norm(normalised, 2) ** 2, 1)
        fields = normalised, y / height, alpha * self._unit**p / height**2, p, lipschitz
        self._program = _Reweighting(*(jnp.asarray(field, float) for field in fields))
        self.points, self.values, self.hits = np.zeros((1, A.shape[1])), np.array([np.inf]), np.zeros(1)

    def round_size(self) -> int:
        A = self._program.A
        return starts_per_round(int(np.clip(_ROUND_WORK // (A.size * min(A.shape)), 4, 512)), A.size)

    def propose(self, count: int) -> _Start:
        A = self._program.A
        starts = _starts(self._random, count, len(A), self.points / self._unit, 2 / min(A.shape) ** 0.5)
        return _Start(*(column.astype(A.dtype) for column in starts))

    def run(self, starts: _Start) -> tuple[np.ndarray, np.ndarray]:
        ends, steps = to_host(engine.run(self._program, starts, mesh=self._mesh))
        self._budget.evals += 2 * int(steps.sum())
        return np.where(self._used, ends * self._unit, 0), steps

    def absorb(self, starts: _Start, ends: tuple[np.ndarray, np.ndarray]) -> Report:
        (A, y, alpha, p), (points, steps), best = self._task, ends, self.values[0]
        reached = np.sum((points @ A.T - y) ** 2, axis=1) / 2 + alpha * np.sum(np.abs(points) ** p, axis=1)
        # A run that was cut short is no minimum yet, so it counts only if it is the best.
        reached[(steps > _MAX_STEPS) & (reached > np.nanmin(reached, initial=best))] = np.inf
        self.points, self.values, self.hits = _best_of_each_pattern(
            np.vstack([self.points, points]), np.append(self.values, reached), np.append(self.hits, np.ones(len(steps)))
        )
        return Report(bool(self.values[0] < best * (1 - 1e-6)), len(self.values))


def _sharpened(x: np.ndarray, A: np.ndarray, y: np.ndarray, alpha: float, p: float) -> np.ndarray:
    """One Newton step on x's support in float64, which removes what an ill-conditioned support leaves."""
    support, sharp = np.flatnonzero(x), x.copy()
    columns, entries = A[:, support], x[support]
    slope = alpha * p * np.sign(entries) * np.abs(entries) ** (p - 1)
    hessian = columns.T @ columns + np.diag((p - 1) * slope / entries)
    step = np.linalg.lstsq(hessian, (columns @ entries - y) @ columns + slope)[0]
    sharp[support] -= step
    return sharp if np.all(np.abs(step) < 0.01 * np.abs(entries)) else x


def _best_of_each_pattern(points: np.ndarray, values: np.ndarray, hits: np.ndarray) -> tuple[np.ndarray, ...]:
    order = np.argsort(values, kind="stable")[: np.isfinite(values).sum()]
    first, pattern = distinct_rows(np.sign(points[order]).astype(np.int8))
    return points[order[first]], values[order[first]], np.bincount(pattern, hits[order])


def sparse_family(A: ArrayLike, y: ArrayLike | None = None, bound: float = 2.0) -> Family:
    """Sparse recovery as a family for `train_prox`, with starts in `[-bound, bound]^n`.

    A task is `{"alpha", "p"}`, uniform in [0, 1] and [0.2, 0.5]. If `y` is None the task also holds `"y"`,
    the measurement of a random signal with about m / 2 non-zeros.
    """
    matrix = finite_array(A, "A", 2)
    rows, columns = matrix.shape
    fixed = None if y is None else finite_array(y, "y", 1)
    if fixed is not None and len(fixed) != rows:
        raise ValueError(f"y must have one entry for each of A's {rows} rows, got {len(fixed)}")

    def sample_task(key: jax.Array) -> dict[str, jax.Array]:
        weight, exponent, support, entries = jax.random.split(key, 4)
        task = {"alpha": jax.random.uniform(weight), "p": jax.random.uniform(exponent, minval=0.2, maxval=0.5)}
        signal = jax.random.uniform(entries, (columns,), minval=-bound, maxval=bound)
        signal *= jax.random.bernoulli(support, rows / 2 / columns, (columns,))
        return task if fixed is not None else {**task, "y": matrix @ signal}

    def objective(x: jax.Array, task: dict[str, jax.Array]) -> jax.Array:
        # The penalty's slope is unbounded at 0, which no gradient method can follow, so round off its tip.
        fit = sparse_objective(x, matrix, task.get("y", fixed), 0, 1)  # type: ignore[arg-type]
        return fit + task["alpha"] * jnp.sum((x**2 + _TIP**2) ** (task["p"] / 2) - _TIP ** task["p"])

    return Family(objective, Box(np.full(columns, -bound), bound), sample_task, name="sparse recovery")
