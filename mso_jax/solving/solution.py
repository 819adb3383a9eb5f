"""What a solve returns."""

import dataclasses
import enum
from typing import NamedTuple

import jax
import numpy as np

from mso_jax._core.trees import Tree


class Status(enum.IntEnum):
    """How a solve ended. `Solution.status` holds these codes."""

    CONVERGED = 0
    BUDGET_SPENT = 1
    STALLED = 2
    DIVERGED = 3
    NOT_FINITE = 4
    PRECISION_LIMIT = 5

    @property
    def advice(self) -> str:
        """What happened, and what to try next."""
        return _ADVICE[self]


_ADVICE = {
    Status.CONVERGED: "The residual met the tolerance.",
    Status.BUDGET_SPENT: "max_evals ran out. Look at history=True: raise max_evals if the residual is still "
    "falling; if it cycles, try auto_eg() or mdeg, or another start. F may have no zero.",
    Status.STALLED: "The iterate stopped moving away from any solution, as happens when rho is outside the "
    "method's range. Try a longer step, a rho nearer 0, or auto_eg(); diagnose() estimates L and rho.",
    Status.DIVERGED: "The iterate ran off. Try a shorter step, auto_eg(), or a bounded domain=. F may have no zero.",
    Status.NOT_FINITE: "The start, or F at an iterate, is NaN or infinite. Check the start and args, and give "
    "a domain= inside which F is defined.",
    Status.PRECISION_LIMIT: "The steps vanish in rounding before the residual meets tol. Raise tol, take a "
    "longer step, or use float64 (jax.config.update('jax_enable_x64', True)).",
}


class History(NamedTuple):
    """Every evaluation in order, along an axis of length `max_evals` that is NaN past the last."""

    points: Tree
    residuals: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Solution:
    """The outcome of a solve. After `solve_batch`, every field has a leading axis of starts.

    Attributes:
        value: The evaluated point that met the tolerance, or else the method's last iterate.
        residual: `|F(value)|`, less what the constraints absorb.
        evals: The number of evaluations of F.
        status: A `Status` code.
        history: A `History`, if it was asked for.
    """

    value: Tree
    residual: jax.Array
    evals: jax.Array
    status: jax.Array
    history: History | None = None

    @property
    def converged(self) -> jax.Array:
        return self.status == int(Status.CONVERGED)

    @property
    def message(self) -> str:
        """One line for each status that occurred, with what to try next. Not available under `jit`."""
        codes, counts = np.unique(np.asarray(self.status), return_counts=True)
        lines = []
        for status, count in zip(map(Status, codes), counts):
            share = f" ({count} of {counts.sum()})" if np.ndim(self.status) else ""
            lines.append(f"{status.name.lower().replace('_', ' ')}{share}: {status.advice}")
        return "\n".join(lines)
