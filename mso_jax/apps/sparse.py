"""Sparse recovery with the non-convex penalty: `min |Ax - y|^2 / 2 + alpha sum |x_i|^p`."""

import contextlib
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike
from threadpoolctl import threadpool_limits

from mso_jax import engine
from mso_jax._core import trees
from mso_jax._core.functions import full_precision
from mso_jax.apps.inputs import finite_array
from mso_jax.domains import Box
from mso_jax.engine import LaneProgram
from mso_jax.engine.rows import to_host
from mso_jax.learned.family import Family
from mso_jax.search.driver import Budget, Report, drive, starts_per_round
from mso_jax.search.found import Ending, Minima
from mso_jax.search.merging import distinct_rows
from mso_jax.search.space import host_generator

MAX_ENTRIES = 2**25
_MAX_STEPS, _MAX_LARGE_STEPS = 2000, 250
_COOLING = 0.85  # of the smoothing, at each step
_ROUND_WORK = 2**24  # multiplications in one step of all a round's starts
_LEAST_ROUNDS = 8  # in the budget, so that wide rounds leave room to see the best value settle
_LARGE = 2**17  # entries of A, from which forming its weighted Gram matrix is most of a step
_COVERED = 32  # columns, up to which random supports cover a problem
_SURE = 3  # starts that must reach every minimum for the list to count as complete
_CONTRAST = 30  # how much stiffer than the limit a zero entry stays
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
    gram: Any  # A A^T for a large, wide A, or else None

    @property
    def max_steps(self) -> int:
        return _MAX_LARGE_STEPS if self.A.size >= _LARGE else _MAX_STEPS

    def init(self, item: _Start) -> _State:
        return _State(item.x, item.smoothing, jnp.zeros_like(item.x), jnp.int32(0), jnp.array(True))

    def running(self, state: _State) -> jax.Array:
        return state.running

    def _most_compliance(self, x: jax.Array) -> jax.Array:
        """Past this, rounding would break the factorisation."""
        return 1 / (100 * trees.epsilon(x) * self.lipschitz)

    def _weight(self, state: _State) -> jax.Array:
        """`alpha`, raised to where the floats can still tell a small entry from a large one, and from noise."""
        smoothed = _CONTRAST * state.smoothing ** (2 - self.p) / (self.p * self._most_compliance(state.x))
        noise = (_accuracy(state.x) * trees.largest(state.x)) ** (2 - self.p)
        return jnp.where(self.alpha > 0, jnp.maximum(self.alpha, jnp.maximum(smoothed, noise)), 0)

    def _least_squares(self, x: jax.Array, size: jax.Array, alpha: jax.Array) -> jax.Array:
        """Minimises the quadratic that touches the objective at x, made stiffer where rounding needs it."""
        A, (rows, columns) = self.A, self.A.shape
        inverse_curvature = size ** (2 - self.p) / jnp.maximum(alpha * self.p, jnp.finfo(x.dtype).tiny)
        compliance = jnp.minimum(inverse_curvature, self._most_compliance(x))
        if self.gram is not None:
            # All but the largest entries take the least compliance, so that their columns need no product.
            least, (largest, chosen) = compliance.min(), jax.lax.top_k(compliance, rows)
            compliance, few = jnp.full_like(x, least).at[chosen].set(largest), A.T[chosen]
            few *= jnp.sqrt(largest - least)[:, None]
        base = x * (1 - trees.divide(compliance, inverse_curvature))
        target = self.y - A @ base
        if self.gram is not None:
            return base + compliance * (_solve_shifted(least * self.gram + few.T @ few, target) @ A)
        root = jnp.sqrt(compliance)
        scaled = A * root
        if rows <= columns:
            return base + root * (_solve_shifted(scaled @ scaled.T, target) @ scaled)
        return base + root * _solve_shifted(scaled.T @ scaled, target @ scaled)

    def step(self, state: _State, item: _Start) -> _State:
        p, alpha = self.p, self._weight(state)
        with full_precision():
            x = self._least_squares(state.x, jnp.hypot(state.x, state.smoothing), alpha)
            descended = x - (self.A @ x - self.y) @ self.A / self.lipschitz
        slope = jnp.where(alpha > 0, alpha * p * jnp.abs(x) ** (p - 1), 0)
        shrunk = jnp.sign(descended) * jnp.maximum(jnp.abs(descended) - slope / self.lipschitz, 0)
        x = jnp.where(state.smoothing > 0, x, shrunk)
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
            state.running & ~still & (state.steps < self.max_steps),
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
    kind = random.choice(3, count, p=[0.2, 0.6, 0.2] if columns <= _COVERED else [0.3, 0, 0.7])
    kind[(kind == 2) & ~parents.any(axis=1) & (columns > _COVERED)] = 0  # zero gives nothing to vary
    x = np.choose(kind[:, None], [noise, 3 * noise * support, varied])
    smoothing = scale * np.choose(
        kind, [10 ** random.uniform(-1, 0.3, count), 0, 10 ** random.uniform(-2, -0.3, count)]
    )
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
    With p < 1, a large problem has far more local minima than that, so its result is never `complete`.

    Args:
        A: The measurement matrix, (m, n), with at most 2^25 entries.
        y: The measurements, (m,).
        alpha: The penalty's weight, at least 0. For unit columns and noise of deviation s, about
            `(3 s)^(2 - p)` separates signal from noise.
        p: The exponent, in (0, 1]. 1 is the LASSO; about 0.5 recovers denser signals.
        key: A random key.
        max_starts: The budget.
        mesh: Devices to split each round of starts over.

    Examples:
        >>> sparse_recovery([[1.0]], [0.3], 0.5, 1.0, jax.random.key(0)).points.tolist()
        [[0.0]]
    """
    matrix, target = (finite_array(*named, MAX_ENTRIES).astype(float) for named in ((A, "A", 2), (y, "y", 1)))
    if len(target) != len(matrix):
        raise ValueError(f"y must have one entry for each of A's {len(matrix)} rows, got {len(target)}")
    if np.ndim(alpha) or not 0 <= alpha < np.inf:
        raise ValueError(f"alpha must be a non-negative number, got {alpha!r}")
    if np.ndim(p) or not 0 < p <= 1:
        raise ValueError(f"p must be a number in (0, 1], got {p!r}")
    budget = Budget(max_starts=max_starts)
    search = _SparseSearch(matrix, target, float(alpha), float(p), host_generator(key), budget, mesh)
    # On a large problem, starts mostly agree, because the smoothing leads them the same way.
    patience = _usual_round(matrix) * (1 if matrix.size >= _LARGE else 2)
    effort, dtype = drive(search, budget, patience), jnp.result_type(float)
    is_convex, is_covered = p == 1 or alpha == 0, matrix.shape[1] <= _COVERED and search.hits.min() >= _SURE
    if effort.ending == Ending.COMPLETE and not (search.all_settled and (is_convex or is_covered)):
        effort = dataclasses.replace(effort, ending=Ending.SETTLED)
    points = np.array([_sharpened(x, matrix, target, alpha, p) for x in search.points])
    order = np.argsort(values := _values(points, matrix, target, alpha, p), kind="stable")
    return Minima(
        points=points[order].astype(dtype),
        values=values[order].astype(dtype),
        isolated=np.full(len(search.values), alpha > 0),
        shares=search.hits[order] / effort.starts,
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
        rows, columns = A.shape
        gram = normalised @ normalised.T if rows <= columns else normalised.T @ normalised
        lipschitz = max(np.linalg.eigvalsh(gram)[-1], 1)
        fields = normalised, y / height, alpha * self._unit**p / height**2, p, lipschitz
        shortcut = gram if A.size >= _LARGE and columns >= 2 * rows else None
        self._program = _Reweighting(*jax.tree.map(lambda x: jnp.asarray(x, float), (*fields, shortcut)))
        self.points, self.values, self.hits = np.zeros((1, A.shape[1])), np.array([np.inf]), np.zeros(1)
        self.all_settled, self._rounding = True, (_accuracy(self._program.y) * height) ** 2

    def round_size(self) -> int:
        A = self._program.A
        return starts_per_round(_usual_round(A), A.size, self._budget.max_starts / _LEAST_ROUNDS)

    def propose(self, count: int) -> _Start:
        A = self._program.A
        scale = 2 / min(A.shape) ** 0.5
        starts = _starts(self._random, count, len(A), self.points / self._unit, scale)
        if not self._budget.starts:  # zero itself, and the path from the least-norm solution
            starts.x[:2], starts.smoothing[:2] = 0, (0, 3 * scale)
        return _Start(*(column.astype(A.dtype) for column in starts))

    def run(self, starts: _Start) -> tuple[np.ndarray, np.ndarray]:
        # The engine has a thread on each core already. LAPACK's own would double the time of a large factorisation.
        with threadpool_limits(1, "blas") if self._program.A.size >= _LARGE else contextlib.nullcontext():
            ends, steps = to_host(engine.run(self._program, starts, mesh=self._mesh))
        self._budget.evals += 2 * int(steps.sum())
        return np.where(self._used & (ends != 0), ends * self._unit, 0), steps  # and no -0.0

    def absorb(self, starts: _Start, ends: tuple[np.ndarray, np.ndarray]) -> Report:
        (points, steps), best = ends, self.values[0]
        reached = _values(points, *self._task)
        cut_short = steps > self._program.max_steps
        self.all_settled &= not cut_short.any()
        # A run that was cut short is no minimum yet, so it counts only if it is the best.
        reached[cut_short & (reached > np.nanmin(reached, initial=best))] = np.inf
        self.points, self.values, self.hits = _best_of_each_pattern(
            np.vstack([self.points, points]), np.append(self.values, reached), np.append(self.hits, np.ones(len(steps)))
        )
        return Report(bool(self.values[0] < best * (1 - 1e-6) - self._rounding), len(self.values))


def _usual_round(A: Any) -> int:
    return int(np.clip(_ROUND_WORK // (A.size * min(A.shape)), 4, 512))


def _values(points: np.ndarray, A: np.ndarray, y: np.ndarray, alpha: float, p: float) -> np.ndarray:
    return np.sum((points @ A.T - y) ** 2, axis=1) / 2 + alpha * np.sum(np.abs(points) ** p, axis=1)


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
    matrix = finite_array(A, "A", 2, MAX_ENTRIES)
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
