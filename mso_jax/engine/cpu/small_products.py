"""Writes tiny matrix products as sums of elementwise products.

Under `vmap`, XLA's CPU backend calls a library routine for each lane's product, and that call costs far more than
the arithmetic of a 4 x 4 transform. Elementwise operations fuse with their neighbours instead.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from mso_jax._core.programs import entries, rewritten, transformed
from mso_jax.engine import cpu

_MOST_TERMS, _MOST_ENTRIES = 4, 256  # in each sum, and in the product


def with_small_products(program: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """The same program for one lane, with its tiny products written out."""
    return (
        rewritten(program, frozenset({"dot_general"}), _written_out)
        if cpu.Trick.SMALL_PRODUCTS in cpu.tricks()
        else program
    )


def vmap_small(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.vmap(function)`, with the same rewriting, for code that does not run in the engine."""
    return jax.vmap(transformed(function, with_small_products))


def _written_out(eqn: core.JaxprEqn) -> list[core.JaxprEqn]:
    avals: list[Any] = [var.aval for var in (*eqn.invars, *eqn.outvars)]
    summed, batch = eqn.params["dimension_numbers"]
    terms, dtypes = math.prod(avals[0].shape[axis] for axis in summed[0]), {aval.dtype.name for aval in avals}
    if dtypes not in ({"float32"}, {"float64"}) or not (
        0 < terms <= _MOST_TERMS and 0 < entries(eqn.outvars[0]) <= _MOST_ENTRIES
    ):
        return [eqn]

    def arranged(operand: jax.Array, side: int) -> jax.Array:
        """With one axis each for the sum, the batch and the rest."""
        leading = (*summed[side], *batch[side])
        moved = jnp.moveaxis(operand, leading, tuple(range(len(leading))))
        return moved.reshape(terms, math.prod(operand.shape[axis] for axis in batch[side]), -1)

    def product(left: jax.Array, right: jax.Array) -> jax.Array:
        outer = (a[:, :, None] * b[:, None] for a, b in zip(arranged(left, 0), arranged(right, 1)))
        return functools.reduce(jnp.add, outer).reshape(avals[2].shape)

    (call,) = jax.make_jaxpr(jax.jit(product))(*avals[:2]).eqns
    return [call.replace(invars=eqn.invars, outvars=eqn.outvars)]
