"""What a search returns."""

import dataclasses
import enum
from typing import Any

import jax
import numpy as np

from mso_jax._core.trees import Tree

_ROWS_SHOWN, _NUMBERS_SHOWN = 10, 6


class Ending(enum.IntEnum):
    """Why a search stopped."""

    COMPLETE = 0
    BUDGET = 1
    TIME_LIMIT = 2
    INTERRUPTED = 3
    UNRESOLVED = 4
    EMPTY = 5
    FULL = 6
    OWN_STARTS = 7
    SETTLED = 8


_EXPLANATIONS = {
    Ending.COMPLETE: "new ones stopped appearing",
    Ending.BUDGET: "the budget ran out, so there may be more",
    Ending.TIME_LIMIT: "the time ran out, so there may be more",
    Ending.INTERRUPTED: "it was interrupted, so there may be more",
    Ending.UNRESOLVED: "some starts stalled, so there may be more; float64 or a tighter domain may help",
    Ending.EMPTY: "no start reached one, which does not show that there is none",
    Ending.FULL: "there are more than size= has room for",
    Ending.OWN_STARTS: "only the given starts were run, so there may be more",
    Ending.SETTLED: "the best one stopped improving, and there may be more",
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Effort:
    """What a search spent, and why it stopped."""

    starts: Any
    evals: Any
    ending: Any  # an `Ending`, or an array of their numbers


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Found:
    """Distinct solutions, best first, along a leading axis. It prints as a short table.

    The arrays are NumPy's. With `size=` they are JAX's and have that many rows, NaN or False past `count`, and
    with `args_axes=` every attribute has an axis of tasks in front.

    Attributes:
        points: The solutions, in the structure of the domain.
        isolated: False for points that stand for a continuum of solutions.
        shares: The share of starts that reached each.
        effort: Holds `starts`, `evals`, and the `ending` that `message` explains.
        multipliers: With `constraints=`, those of each minimum or equilibrium, as `.equal` and `.at_most`.
        violation: With `constraints=`, the most by which each point breaks one, which is rounding error.
    """

    points: Tree
    isolated: Any
    shares: Any
    effort: Effort
    multipliers: Any = None
    violation: Any = None

    @property
    def count(self) -> Any:
        """How many solutions there are."""
        count = (self.shares == self.shares).sum(axis=-1)  # NaN is unequal to itself
        return int(count) if isinstance(count, np.generic) else count

    @property
    def starts(self) -> Any:
        """How many starts were run."""
        return self.effort.starts

    @property
    def evals(self) -> Any:
        """Evaluations used; a gradient or a Jacobian-vector product counts as one more."""
        return self.effort.evals

    @property
    def complete(self) -> Any:
        """Whether solutions were found, new ones stopped appearing, and no start stalled on its way to one."""
        return self.effort.ending == Ending.COMPLETE.value

    def __len__(self) -> int:
        if np.ndim(self.count):
            raise TypeError("a search over many tasks has no single length; read count")
        return int(self.count)

    @property
    def message(self) -> str:
        """How the search ended."""
        starts, evals, endings = (np.asarray(x) for x in (self.starts, self.evals, self.effort.ending))
        spent = f"{np.sum(self.count)} found from {starts.sum()} starts and {int(evals.sum(dtype=float))} evaluations"
        if not endings.ndim:
            return f"{spent}; {_EXPLANATIONS[Ending(int(endings))]}."
        kinds = zip(*np.unique(endings, return_counts=True))
        reasons = "; ".join(f"in {tasks}, {_EXPLANATIONS[Ending(int(kind))]}" for kind, tasks in kinds)
        return f"{spent} in {endings.size} tasks; {reasons}."

    def __repr__(self) -> str:
        name = type(self).__name__
        if not isinstance(self.shares, np.ndarray | jax.Array) or isinstance(self.shares, jax.core.Tracer):
            return f"{name}(shares={self.shares}, ...)"
        if self.shares.ndim > 1 or not len(self):
            return f"{name}: {self.message}"
        more = [f"... and {len(self) - _ROWS_SHOWN} more"] if len(self) > _ROWS_SHOWN else []
        return "\n".join([f"{name}: {self.message}", *self._table(min(len(self), _ROWS_SHOWN)), *more])

    def _table(self, rows: int) -> list[str]:
        own = [field.name for field in dataclasses.fields(self)[len(dataclasses.fields(Found)) :]]
        own = [name for name in own if getattr(self, name) is not None]
        columns = {name: map(_cell, np.asarray(getattr(self, name))[:rows]) for name in (*own, "isolated", "shares")}
        points = np.hstack([np.asarray(leaf)[:rows].reshape(rows, -1) for leaf in jax.tree.leaves(self.points)])
        rest = " ..." if points.shape[1] > _NUMBERS_SHOWN else ""
        cells = [[name, *column] for name, column in columns.items()]
        cells.append(["points", *(" ".join(map(_cell, point[:_NUMBERS_SHOWN])) + rest for point in points)])
        widths = [max(map(len, column)) for column in cells]
        return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in zip(*cells)]


def _cell(value: np.generic) -> str:
    return str(value) if value.dtype == bool else f"{value:.6g}"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Minima(Found):
    """A `Found` with `values`, the objective at each point, and `at_bound`: whether it lies on the domain's edge."""

    values: Any
    at_bound: Any = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Roots(Found):
    """A `Found` with `residuals`, the norm of F at each point."""

    residuals: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Equilibria(Found):
    """A `Found` with more attributes.

    Attributes:
        residuals: As in `solve`.
        is_nash: Whether no player gains by a small move.
        at_bound: Whether a bound creates the solution, by absorbing a part of F that is not zero.
    """

    residuals: Any
    is_nash: Any
    at_bound: Any
