"""A bench for objectives that give only values: black boxes, and JAX code that has no reverse derivative.

The descent is the usual one, stepped from the host, with forward differences for gradients.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mso_jax._core import trees
from mso_jax.engine.compiling import tuned_jit
from mso_jax.engine.rows import to_host
from mso_jax.search.driver import Budget, TimeIsUp
from mso_jax.search.entries import Chart
from mso_jax.search.local.base import Outcome, Start
from mso_jax.search.local.descent import Descent, State
from mso_jax.search.regularity import Verdict, patterns
from mso_jax.search.space import Space
from mso_jax.search.starts import own_units
from mso_jax.search.workbench import Workbench, in_batches

_MAX_HESSIAN = 40  # variables


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DifferencedDescent(Descent):
    @property
    def evals_per_step(self) -> int:  # type: ignore[override]
        return self.space.size + 1 + self.steps_inside

    @property
    def steps_inside(self) -> bool:
        """Whether differences are taken a little way in, because an axis may leave the domain both ways."""
        return not np.all(self.space.boxed | self.space.periodic)

    @property
    def max_steps(self) -> int:
        return 200 + 30 * self.space.size

    @property
    def usual_steps(self) -> int:
        return 24 + 4 * self.space.size

    @property
    def precision(self) -> float:
        return trees.epsilon(self.space.extent) ** 0.5

    def stencil(self, state: State, item: Start) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The next point; the base of its differences, then a probe along each axis; and their signed lengths."""
        space, point = self.space, self.next_point(state, item)
        lengths = self.precision * (jnp.abs(point) + 0.1 * jnp.minimum(item.scale, space.span(point)))
        inward = 4 * space.size * self.precision * (space.project(space.center) - point)
        base = space.project(point + jnp.where(space.boxed | space.periodic, 0, inward))
        lengths = (base + jnp.where(space.boxed & (base + lengths > space.corners()[1]), -lengths, lengths)) - base
        return point, jnp.vstack([base, jax.vmap(space.project)(base[None] + jnp.diag(lengths))]), lengths


@tuned_jit
def _begin(method: DifferencedDescent, starts: Start) -> tuple[State, Any]:
    state = jax.vmap(method.init)(starts)
    return state, (state.running, state.value + jnp.inf, *jax.vmap(method.stencil)(state, starts))


@tuned_jit
def _advance(method: DifferencedDescent, starts: Start, state: State, *found: jax.Array) -> tuple[State, Any]:
    state = jax.vmap(method.review)(jax.vmap(method.advance)(state, starts, *found), starts)
    return state, (state.running, state.value, *jax.vmap(method.stencil)(state, starts))


_results = tuned_jit(lambda method, state, starts: jax.vmap(method.result)(state, starts))
_projected = jax.jit(lambda space, points: jax.vmap(lambda x: space.wrap(space.project(x)))(points))


class DifferencingBench(Workbench):
    """`evaluate` maps rows of feasible points to their values."""

    def __init__(
        self, evaluate: Callable[[np.ndarray], np.ndarray], chart: Chart, budget: Budget, batch: int, patience: float
    ) -> None:
        self._evaluate, self._sizes = evaluate, (batch, batch, patience)
        super().__init__(DifferencedDescent(None, chart.space), chart, budget)  # type: ignore[arg-type]
        self.pairs = 1

    def _rounds_and_patience(self) -> tuple[int, int, float]:
        return self._sizes

    def affordable(self, wanted: int, allowance: float) -> tuple[int, int]:
        """With so few runs, each is let finish."""
        count = super().affordable(wanted, max(allowance, self.run_evals))[0]
        steps = min(3 * self.method.usual_steps, 0.8 * self.budget.evals_left / self.evals_per_step / max(count, 1))
        return count, int(steps)

    def _call(self, points: np.ndarray) -> np.ndarray:
        values, usable = np.full(points.shape[:-1], np.nan, points.dtype), np.isfinite(points).all(axis=-1)
        if self.budget.out_of_time:
            raise TimeIsUp
        if usable.any():
            self.budget.evals += int(usable.sum())
            values[usable] = self._evaluate(points[usable])
        return values

    def _values(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        points = in_batches(lambda rows: _projected(self.space, rows), 64, points)
        return points, self._call(points)

    def _most_examine_evals(self) -> int:
        return self.space.size * (self.space.size + 3) // 2 + 5 if self.space.size <= _MAX_HESSIAN else 1

    def _run_batch(self, starts: Start) -> Outcome:
        method: Any = self.method
        state, asked = _begin(method, starts)
        while (asked := to_host(asked))[0].any():
            running, current, point, stencil, lengths = asked
            value = self._call(np.where(running[:, None], point, np.nan))
            # A trial that is plainly no lower needs no gradient.
            wanted = value <= current + 8 * trees.epsilon(value) * np.abs(current)
            around = self._call(np.where(wanted[:, None, None], stencil, np.nan)[:, 1 - method.steps_inside :])
            base = around[:, :1] if method.steps_inside else value[:, None]
            with np.errstate(all="ignore"):
                gradient = (around[:, -self.space.size :] - base) / lengths
            state, asked = _advance(method, starts, state, point, value, gradient)
        return _results(method, state, starts)

    def _examine(self, points: np.ndarray) -> Verdict:
        began, reach = self.budget.evals, np.zeros_like(points)
        if self.space.size <= _MAX_HESSIAN and not self.method.steps_inside:  # type: ignore[attr-defined]
            with np.errstate(all="ignore"):
                reach = np.array([_quadratic_reach(self._call, self.space, x) for x in points], points.dtype)
        regular, evals = reach.any(axis=1), np.full(len(points), (self.budget.evals - began) // len(points), np.int32)
        return Verdict(
            regular,
            regular,
            np.zeros_like(regular),
            reach,
            np.maximum(own_units(self.space, points), 1e-3 * self.space.span(points)),
            evals,
        )


def _quadratic_reach(f: Callable[[np.ndarray], np.ndarray], space: Space, x: np.ndarray) -> np.ndarray:
    """As `examine_minimum`, from values: a convex quadratic through nearby points must predict others farther out.

    Gives the reach of the minimum, or zeros if it is not regular.
    """
    epsilon, span, (lower, upper) = trees.epsilon(x), space.span(x), space.corners()
    step = 2 * epsilon ** (1 / 3) * np.minimum(span, 300 * space.magnitude(x))
    at_lower, at_upper = (space.boxed & (gap <= epsilon * span) for gap in (x - lower, upper - x))
    axes, free = np.diag(step), ~at_lower & ~at_upper

    def rise(moves: np.ndarray) -> np.ndarray:
        inside = np.all(space.periodic | ((lower <= x + moves) & (x + moves <= upper)), axis=1)
        return f(np.where(inside[:, None], x + moves, np.nan).astype(x.dtype)) - level

    level = f(x[None])[0]
    noise, inward = 16 * epsilon * abs(level), (axes * np.where(at_upper, -1, 1))[at_lower != at_upper]
    once, twice = rise(inward), rise(2 * inward)
    # A bound must hold the point by a slope, or a continuum may leave it.
    if not np.all((once > noise) & (twice < 3 * once)):
        return 0 * x
    axes = axes[free]
    ahead, behind = rise(axes), rise(-axes)
    hessian, gradient = np.diag(ahead + behind), (ahead - behind) / 2
    if not np.all(np.diag(hessian) > noise):
        return 0 * x
    if not len(axes):
        return step
    first, second = np.array(list(itertools.combinations(range(len(axes)), 2)), int).reshape(-1, 2).T
    hessian[first, second] = hessian[second, first] = rise(axes[first] + axes[second]) - ahead[first] - ahead[second]
    if not np.isfinite(hessian).all() or np.linalg.eigvalsh(hessian)[0] <= noise:
        return 0 * x
    compliance = np.linalg.inv(np.linalg.cholesky(hessian).T)
    widths = np.abs(compliance).sum(axis=1)
    radius = max(4 * np.abs(gradient @ compliance).max(), 8 / widths.max())
    moves = radius * patterns(2, len(axes), float) @ compliance.T
    moves = np.vstack([moves, -moves])
    bend = np.sum(moves * (moves @ hessian), axis=1) / 2
    holds = np.all(np.abs(rise(moves @ axes) - moves @ gradient - bend) <= 0.3 * bend)
    return np.maximum(radius * widths @ axes, step) * (holds and radius * widths.max() < 200)
