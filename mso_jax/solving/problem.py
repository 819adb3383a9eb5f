"""What every stage of a solve works on."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mso_jax import domains
from mso_jax._core import trees
from mso_jax._core.functions import BoundFunction, OwnArgs
from mso_jax._core.trees import Tree
from mso_jax.domains import Terms
from mso_jax.solving.solution import RUNNING, History, Solution


class Item(NamedTuple):
    """One lane's own data."""

    start: Tree
    args: OwnArgs
    so_far: Solution | None = None  # what the earlier stages made of it


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """The checked arguments of a solve that all its starts share."""

    operator: BoundFunction
    terms: Terms
    tol: Any
    max_evals: Any
    history_length: int = dataclasses.field(metadata={"static": True})
    has_ordinary_tol: bool = dataclasses.field(default=False, metadata={"static": True})  # see `is_ordinary`
    least_violation: BoundFunction | None = None  # under constraints; see `constrained.py`

    @property
    def is_convex(self) -> bool:
        return all(getattr(part, "convex", True) for part in domains.parts(self.terms))

    def in_dtype_of(self, like: Tree) -> "Problem":
        """With its set held in the start's dtype, so that it stays the same set when float64 is turned on."""
        terms = jax.tree.map(lambda x: jnp.asarray(x, trees.scalar_dtype(like)), self.terms)
        return dataclasses.replace(self, terms=terms)

    def so_far(self, item: Item) -> Solution:
        if item.so_far is not None:
            return item.so_far
        point, zero = domains.project(self.terms, item.start), jnp.int32(0)
        history = History.blank(point, self.history_length) if self.history_length else None
        return Solution(point, jnp.array(jnp.inf, trees.scalar_dtype(point)), zero, jnp.int32(RUNNING), history, zero)

    def residual(self, point: Tree, value: Tree) -> jax.Array:
        """The length of what the constraints leave of F. Where squares would leave the floats, a bound on it."""
        left = domains.tangent(self.terms, point, value)
        length, limits = trees.norm(left), np.finfo(trees.scalar_dtype(left))
        if self.has_ordinary_tol:
            return length
        is_safe = (length > (limits.tiny / limits.eps) ** 0.5) & (length < np.inf)
        return jnp.where(is_safe, length, trees.total(jax.tree.map(lambda x: jnp.abs(x).sum(dtype=length.dtype), left)))


def is_ordinary(tol: Any) -> bool:
    """Whether `tol` is known to be so large that a residual whose square underflows meets it."""
    return isinstance(tol, np.ndarray) and bool(tol > 1e-12)


def code(status: int) -> np.int32:
    return np.int32(status)
