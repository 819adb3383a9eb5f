"""Keeps batched factorisations from deadlocking jaxlib's CPU backend, by rewriting traced programs."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jaxlib
from jax.extend import core

from mso_jax._core.programs import FACTORISATIONS, bind, rewritten, substitute, uses
from mso_jax.engine import cpu

_CAN_DEADLOCK = jaxlib.__version__.startswith(("0.10.", "0.11.0", "0.11.1"))
_INLINE_WORK = 2048  # matrices x side^3, safely below the size at which jaxlib splits a batch


def _in_small_batches(eqn: core.JaxprEqn) -> list[core.JaxprEqn]:
    avals: list[Any] = [var.aval for var in eqn.invars]
    matrix = max((aval.shape for aval in avals), key=len)
    batch, side = matrix[:-2], max(max(aval.shape[len(matrix) - 2 :], default=1) for aval in avals)
    count, at_once = math.prod(batch), max(1, _INLINE_WORK // max(side, 1) ** 3)
    if count <= at_once:
        return [eqn]

    def looped(*operands: jax.Array) -> Any:
        rows = [x.reshape(count, *x.shape[len(batch) :]) for x in operands]
        results = jax.lax.map(lambda row: bind(eqn, *row), rows, batch_size=at_once)
        return jax.tree.map(lambda x: x.reshape(*batch, *x.shape[1:]), results)

    return substitute(eqn, looped)


def with_inline_lapack(function: Callable[..., Any], one_row: core.ClosedJaxpr | None = None) -> Callable[..., Any]:
    """The same function of arrays, with its factorisations in batches that stay on the calling thread.

    jaxlib hands a large batch to its thread pool and waits, even from inside that pool, so as many such calls as
    there are cores wait for ever. Giving the program that `function` maps, `one_row`, can save a trace.
    """
    if not (_CAN_DEADLOCK and cpu.is_backend()) or (one_row is not None and not uses(one_row.jaxpr, FACTORISATIONS)):
        return function

    def call(*args: Any) -> Any:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        results = core.jaxpr_as_fun(rewritten(traced, FACTORISATIONS, _in_small_batches))(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return call
