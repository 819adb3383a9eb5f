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


_EXPLANATIONS = {
    Ending.COMPLETE: "new ones stopped appearing",
    Ending.BUDGET: "the budget ran out, so there may be more",
    Ending.TIME_LIMIT: "the time ran out, so there may be more",
    Ending.INTERRUPTED: "it was interrupted, so there may be more",
    Ending.UNRESOLVED: "some starts stalled, so there may be more; float64 or a tighter domain may help",
    Ending.EMPTY: "no start reached one, which does not show that there is none",
    Ending.FULL: "there are more than size= has room for",
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Effort:
    """What a search spent, and why it stopped."""

    starts: Any
    evals: Any
    ending: Any  # an `Ending`, or an array of their numbers


@dataclasses.dataclass(frozen=True, kw_only=True)
class Found:
    """Distinct solutions, best first, in NumPy arrays with a leading axis of solutions.

    Attributes:
        points: The solutions, in the structure of the domain.
        isolated: False for points that stand for a continuum of solutions.
        shares: The share of starts that reached each.
        starts: How many starts were run.
        evals: Evaluations used; a gradient or a Hessian-vector product counts as one more.
        complete: True if new solutions stopped appearing, and False if the budget ran out first.
    """

    points: Tree
    isolated: np.ndarray
    shares: np.ndarray
    starts: int
    evals: int
    complete: bool

    def __len__(self) -> int:
        return len(self.isolated)

    @property
    def message(self) -> str:
        """How the search ended."""
        ending = "new ones stopped appearing" if self.complete else "the budget ran out, so there may be more"
        return f"{len(self)} found from {self.starts} starts and {self.evals} evaluations; {ending}."


@dataclasses.dataclass(frozen=True, kw_only=True)
class Minima(Found):
    """A `Found` with `values`, the objective at each point."""

    values: np.ndarray


@dataclasses.dataclass(frozen=True, kw_only=True)
class Equilibria(Found):
    """A `Found` with `residuals`, as in `solve`, and `is_nash`: whether no player gains by a small move."""

    residuals: np.ndarray
    is_nash: np.ndarray
