"""What a search needs of its local method."""

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from mso_jax import engine
from mso_jax._core import trees
from mso_jax._core.functions import BoundFunction
from mso_jax.engine import LaneProgram, Pace
from mso_jax.search.limits import Limits
from mso_jax.search.regularity import Verdict, examine_minimum, most_evals
from mso_jax.search.space import Space, namespace

FRESH_STRIDE, OWN_STRIDE = 0.02, 0.005
"""The first step from a random start, and from one that may be near its solution already."""

CALIBRATION_POINTS = 16
_MOST_EVALS = 5_000_000
_MOST_WORK = 2e11  # operations: a minute or two on a CPU
_LEAST_RUNS = 100


class Start(NamedTuple):
    point: Any
    max_steps: Any  # 0 leaves it out
    stride: Any  # the first step, in units of `scale`
    scale: Any  # the unit of each coordinate
    fresh: Any  # False near a solution, where the run should not wander off

    @classmethod
    def at(cls, points: Any, max_steps: Any, stride: Any, scale: Any, fresh: Any) -> "Start":
        """Starts at rows of points. Each other argument is one value, or one for each."""
        xp, rows = namespace(points), points.shape[:-1]
        steps, stride = xp.asarray(max_steps).astype(np.int32), xp.asarray(stride, points.dtype)
        steps, stride, fresh = (xp.broadcast_to(column, rows) for column in (steps, stride, xp.asarray(fresh)))
        return cls(points, steps, stride, xp.broadcast_to(scale, points.shape).astype(points.dtype), fresh)


class Outcome(NamedTuple):
    point: Any
    value: Any  # of the objective; 0 at a zero, and NaN if the run reached nothing of interest
    start_value: Any
    settled: Any  # whether it stopped by itself
    steps: Any

    @classmethod
    def of_none(cls, points: Any) -> "Outcome":
        xp, rows = namespace(points), points.shape[:-1]
        nothing = xp.full(rows, np.nan, points.dtype)
        return cls(points, nothing, nothing, xp.zeros(rows, bool), xp.zeros(rows, np.int32))


class Task(NamedTuple):
    """What differs between the problems of a batch."""

    args: Any = None
    weights: Any = None  # what the method measured of the function's size


@dataclasses.dataclass(frozen=True)
class LocalMethod(LaneProgram):
    """A lane program from a `Start` to an `Outcome`, which can also examine the points that it reaches."""

    function: BoundFunction
    space: Space
    task: Task = Task()  # noqa: RUF009 (a tuple)

    minimises: ClassVar[bool] = False
    patience: ClassVar[float] = 1  # rounds with no new solution, before a search may end
    mixes_scales: ClassVar[bool] = False  # whether even an ordinary box gets starts of many magnitudes
    calibration_evals: ClassVar[int] = 0

    @property
    def pace(self) -> Pace:
        return Pace(steps=20, review_every=5)

    @property
    @abc.abstractmethod
    def max_steps(self) -> int: ...

    @property
    @abc.abstractmethod
    def usual_steps(self) -> int:
        """Enough for most runs. The budget must allow each start this many."""

    @property
    def evals_per_step(self) -> int:
        return self.space.size + 1

    @property
    def evals_per_check(self) -> int:
        """The most that `examine` takes."""
        return most_evals(self.space.size)

    @property
    def default_evals(self) -> int:
        """The budget where the user gives none: less for a costly function."""
        affordable = max(_MOST_WORK / max(self.function.cost, 1), _LEAST_RUNS * self.usual_steps * self.evals_per_step)
        return int(min(affordable, _MOST_EVALS))

    @property
    def precision(self) -> float:
        """The relative change in a point that the method can still act on."""
        return trees.epsilon(self.space.extent)

    def for_task(self, task: Task) -> Self:
        return dataclasses.replace(self, task=task)

    def evaluate(self, x: jax.Array) -> Any:
        return self.function(self.space.unflatten(x), self.task.args)

    def weights(self, samples: jax.Array) -> Any:
        """The task's `weights`, from points spread over the domain."""

    def running(self, state: Any) -> jax.Array:
        return state.running

    def value(self, x: jax.Array) -> jax.Array:
        """The objective, for a method that minimises."""
        raise NotImplementedError

    @abc.abstractmethod
    def examine(self, x: jax.Array) -> Verdict:
        """What derivatives alone show of a point that a run has reached."""


class Minimiser(LocalMethod):
    minimises = True

    def examine(self, x: jax.Array) -> Verdict:
        return examine_minimum(self.value, self.space, x)


@dataclasses.dataclass(frozen=True)
class Constrained(LocalMethod):
    """A method whose runs end on feasible points, or with nothing."""

    constraints: BoundFunction = dataclasses.field(kw_only=True)

    @property
    def limits(self) -> Limits:
        return Limits(self.constraints, self.space, self.task.args)


def run_lanes(program: LaneProgram, starts: Start, mesh: Mesh | None, tasks: Task | None = None) -> Outcome:
    """The outcome of each start. With `tasks`, each start has its own."""
    if tasks is not None:
        program = _PerTask(program)  # type: ignore[arg-type]
    items = starts if tasks is None else (tasks, starts)
    return engine.run(program, items, only=starts.max_steps > 0, otherwise=Outcome.of_none(starts.point), mesh=mesh)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _PerTask(LaneProgram):
    """A local method whose items are pairs of a task and a start."""

    method: LocalMethod

    @property
    def pace(self) -> Pace:
        return self.method.pace

    def init(self, item: tuple[Task, Start]) -> Any:
        return self.method.for_task(item[0]).init(item[1])

    def running(self, state: Any) -> jax.Array:
        return self.method.running(state)

    def step(self, state: Any, item: tuple[Task, Start]) -> Any:
        return self.method.for_task(item[0]).step(state, item[1])

    def review(self, state: Any, item: tuple[Task, Start]) -> Any:
        return self.method.for_task(item[0]).review(state, item[1])

    def result(self, state: Any, item: tuple[Task, Start]) -> Outcome:
        return self.method.for_task(item[0]).result(state, item[1])


def typical(sizes: jax.Array) -> jax.Array:
    """The lower quartile along the first axis, of the sizes that are finite and not zero; 0 if there are none."""
    usable = jnp.isfinite(sizes) & (sizes > 0)
    ranked = jnp.sort(jnp.where(usable, sizes, jnp.inf), axis=0)
    chosen = jnp.take_along_axis(ranked, usable.sum(axis=0, keepdims=True) // 4, axis=0)[0]
    return jnp.where(jnp.isfinite(chosen), chosen, 0)
