"""Rewrites the reductions that XLA's CPU backend runs slowly as elementwise operations on slices.

It fuses those with whatever makes the terms. It does not fuse a long sum, nor vectorise across very short rows.
"""

import functools
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from mso_jax._core.programs import bind, rewritten, substitute

_COMBINE = {"reduce_sum": lax.add, "reduce_max": lax.max}
_LONGEST_FUSED = 32  # terms; XLA splits a longer sum into passes of its own
_FOLDS = 8
_SHORT_ROW = 4


def _folded(eqn: core.JaxprEqn) -> list[core.JaxprEqn]:
    operand: Any = eqn.invars[0].aval
    combine = _COMBINE[eqn.primitive.name]

    def of_short_rows(rows: jax.Array) -> jax.Array:
        return functools.reduce(combine, jax.numpy.unstack(rows, axis=-1))

    def of_long_vector(terms: jax.Array) -> jax.Array:
        *folds, rest = lax.split(terms, [len(terms) // _FOLDS] * _FOLDS + [len(terms) % _FOLDS])
        return combine(bind(eqn, functools.reduce(combine, folds)), bind(eqn, rest))

    if operand.dtype not in (np.float32, np.float64) or tuple(eqn.params["axes"]) != (operand.ndim - 1,):
        return [eqn]
    if operand.ndim > 1:
        return substitute(eqn, of_short_rows) if 1 < operand.shape[-1] <= _SHORT_ROW else [eqn]
    return substitute(eqn, of_long_vector) if combine is lax.add and operand.size > _LONGEST_FUSED else [eqn]


def with_folded_reductions(program: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """The same program, but for the order in which sums are rounded."""
    return rewritten(program, frozenset(_COMBINE), _folded)
