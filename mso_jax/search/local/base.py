"""What a multi-start search needs of its local method, and the budget that it runs under."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax.sharding import Mesh

from mso_jax import engine
from mso_jax.engine import LaneProgram
from mso_jax.engine.compiling import tuned_jit
from mso_jax.engine.cpu.lapack import with_inline_lapack
from mso_jax.engine.rows import to_host
from mso_jax.search.driver import Budget, starts_per_round
from mso_jax.search.space import Space


class Start(NamedTuple):
    point: Any
    max_steps: Any
    stride: Any  # of the first step, in units of the domain's extent; below FRESH_STRIDE near a known solution


FRESH_STRIDE = 0.02


class Outcome(NamedTuple):
    point: Any
    value: Any
    start_value: Any
    settled: Any  # whether it stopped by itself at a finite point
    steps: Any


class LocalMethod(LaneProgram, Protocol):
    """A lane program from a `Start` to an `Outcome`."""

    @property
    def space(self) -> Space: ...

    @property
    def max_steps(self) -> int: ...

    @property
    def least_rounds(self) -> int:
        """With no new solution, before a search may end."""

    @property
    def evals_per_step(self) -> int: ...

    @property
    def evals_per_check(self) -> int: ...

    def is_regular(self, point: jax.Array, radius: jax.Array) -> jax.Array:
        """Whether derivatives alone show a solution within `radius` of `point`, with no other near it."""


def in_batches(function: Callable[..., Any], size: int, *columns: np.ndarray) -> Any:
    """Applies `function` to rows, `size` at a time. The fixed shape means one compilation."""
    count = len(columns[0])
    results = [
        function(*(column.take(np.arange(first, first + size), axis=0, mode="clip") for column in columns))
        for first in range(0, max(count, 1), size)
    ]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *to_host(results))


@tuned_jit
def _are_regular(method: LocalMethod, points: jax.Array, radius: jax.Array) -> jax.Array:
    return with_inline_lapack(jax.vmap(method.is_regular, (0, None)))(points, radius)


class Runner:
    """Runs a local method from the host, and never past `max_evals`."""

    def __init__(self, method: LocalMethod, budget: Budget, mesh: Mesh | None = None) -> None:
        self.space, self.budget, self._method, self._mesh = method.space, budget, method, mesh
        size = self.space.size
        self.batch = starts_per_round(1008 if size <= 16 else 256 if size <= 256 else 64, size * min(size, 48))

    def affordable(self, wanted: int) -> tuple[int, int]:
        """How many of the wanted runs fit, and their limit of steps. Some budget is kept for checks."""
        steps = 0.8 * self.budget.evals_left / self._method.evals_per_step
        count = int(min(wanted, steps / min(self._method.max_steps, 60 + 8 * self.space.size)))
        return count, int(min(self._method.max_steps, steps / max(count, 1)))

    def run(self, points: np.ndarray, stride: float = FRESH_STRIDE) -> Outcome:
        """The outcome from each point, or from as many of the first as the budget allows."""
        count, limit = self.affordable(len(points))
        dtype = self.space.extent.dtype
        strides, limits = np.full(self.batch, stride, dtype), np.full(self.batch, limit, np.int32)
        outcome = in_batches(
            lambda rows: engine.run(self._method, Start(rows, limits, strides), mesh=self._mesh),
            self.batch,
            points[: max(count, 1)].astype(dtype),
        )
        outcome = Outcome(*(column[:count] for column in outcome))
        self.budget.evals += int(outcome.steps.sum()) * self._method.evals_per_step
        return outcome

    def are_regular(self, points: np.ndarray, radius: float) -> np.ndarray:
        """`is_regular` for each point, and False for those past the budget."""
        count = int(min(len(points), self.budget.evals_left / self._method.evals_per_check))
        regular = np.zeros(len(points), bool)
        if count:
            self.budget.evals += count * self._method.evals_per_check
            size = max(1, min(128, 4096 // self.space.size))
            regular[:count] = in_batches(lambda rows: _are_regular(self._method, rows, radius), size, points[:count])
        return regular
