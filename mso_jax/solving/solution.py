"""What a solve returns."""

import dataclasses
import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mso_jax._core import trees
from mso_jax._core.trees import Tree
from mso_jax.domains.constraints import Multipliers
from mso_jax.engine.rows import where_rows


class Status(enum.IntEnum):
    """How a solve ended. `Solution.status` holds these codes."""

    CONVERGED = 0
    BUDGET_SPENT = 1
    STALLED = 2
    DIVERGED = 3
    NOT_FINITE = 4
    PRECISION_LIMIT = 5
    NO_ZERO = 6
    INFEASIBLE = 7

    @property
    def advice(self) -> str:
        """What happened, and what to try next."""
        return _ADVICE[self]


_OTHER_ZEROS = "F may have no zero, or one that repels: then solve -F, or use find_roots."
_ADVICE = {
    Status.CONVERGED: "The tolerance was met.",
    Status.BUDGET_SPENT: "max_evals ran out. Look at history=True: raise max_evals if the residual is still "
    f"falling; if it cycles, try the default method or another start. {_OTHER_ZEROS}",
    Status.STALLED: "The iterate stopped moving away from any solution, as happens when rho is outside the "
    "method's range. Try a longer step, a rho nearer 0, or the default method; diagnose() estimates L and rho.",
    Status.DIVERGED: f"The iterate ran off. Try a shorter step, the default method, or a bounded domain=. "
    f"{_OTHER_ZEROS}",
    Status.NOT_FINITE: "The start, or F at an iterate, is NaN or infinite. Check the start and args, and give "
    "a domain= inside which F is defined.",
    Status.PRECISION_LIMIT: "Rounding hides the remaining error. In float32, use float64 "
    "(jax.config.update('jax_enable_x64', True)). Otherwise rescale the problem, raise tol, or take a longer step.",
    Status.NO_ZERO: "The iterate stopped where F fades, jumps or has a pole, but has no zero. F may have none: "
    "try another start, or a bounded domain=.",
    Status.INFEASIBLE: "The constraints cannot all be met near this start; value is where they are broken least. "
    "If they are not convex, another start may meet them.",
}

# Codes that pass between the stages of a solve, and never reach a result.
RUNNING = -1
CANDIDATE = -2  # it passed the cheap test, and waits for the check
REFUTED = -3  # it failed that check
TOO_SLOW = -4  # it is left to the next stage


class History(NamedTuple):
    """Every evaluation in order, along an axis of length `max_evals` that is NaN past the last."""

    points: Tree
    residuals: jax.Array

    @classmethod
    def blank(cls, point: Tree, length: int) -> "History":
        entry = cls(point, jnp.zeros((), trees.scalar_dtype(point)))
        return jax.tree.map(lambda x: jnp.full((length, *x.shape), jnp.nan, x.dtype), entry)

    def with_visit(self, point: Tree, residual: jax.Array, first: jax.Array, end: jax.Array) -> "History":
        """The history with one point for the evaluations from `first` up to `end`, as for a Jacobian."""
        numbers = jnp.arange(len(self.residuals), dtype=first.dtype)
        entries = jax.tree.map(lambda x: x[None], History(point, residual))
        return where_rows((first <= numbers) & (numbers < end), entries, self)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Solution:
    """The outcome of a solve. After `solve_batch`, every field has a leading axis of starts.

    Attributes:
        value: The point that met the tolerance, or else the method's last iterate.
        residual: `|F(value)|`, less what the constraints absorb.
        evals: The evaluations of F that led to `value`. A Jacobian-vector product counts as one.
        status: A `Status` code.
        history: A `History`, if it was asked for.
        checks: The further evaluations that checked `value`, with the default tolerance.
        multipliers: With `constraints=`, their `Multipliers`.
        violation: With `constraints=`, the largest amount by which `value` breaks one.
    """

    value: Tree
    residual: jax.Array
    evals: jax.Array
    status: jax.Array
    history: History | None
    checks: jax.Array
    multipliers: Multipliers | None = None
    violation: jax.Array | None = None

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
