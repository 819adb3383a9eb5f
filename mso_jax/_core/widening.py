"""Replaying a traced program in float64, which shows what its float32 arithmetic hides."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from mso_jax._core.programs import CALLS, bind, calls_python, equations

_CALLS = CALLS | {"remat2": "jaxpr"}

# These depend on the bits of a float, or run code that is not in the program, so they keep their own precision.
_FIXED = {"bitcast_convert_type", "custom_vmap_call", "ffi_call", "fft", "pallas_call", "shard_map"}


def wide_dtype(dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return np.dtype("complex128")
    return np.dtype("float64") if jnp.issubdtype(dtype, jnp.floating) else dtype


def widen(array: Any) -> Any:
    """Call it with `jax.enable_x64()`."""
    dtype = wide_dtype(array.dtype)
    if dtype == array.dtype:
        return array
    return array.astype(dtype) if isinstance(array, jax.Array) else np.asarray(array, dtype)


def _is_fixed(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name in _FIXED or calls_python(eqn)


def can_widen(jaxpr: core.Jaxpr) -> bool:
    """Whether no float that depends on the inputs passes through an operation that keeps its precision."""

    def rounds(eqn: core.JaxprEqn) -> bool:
        takes, gives = ([jnp.issubdtype(x.aval.dtype, jnp.inexact) for x in side] for side in (eqn.invars, eqn.outvars))  # type: ignore[attr-defined]
        return any(takes) and any(gives)

    return not any(_is_fixed(eqn) and rounds(eqn) for eqn in equations(jaxpr))


def widened(program: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """The same program on float64 inputs. Custom derivatives are lost, so differentiate first."""
    with jax.enable_x64():
        inputs = [jax.ShapeDtypeStruct(aval.shape, wide_dtype(aval.dtype)) for aval in program.in_avals]  # type: ignore[attr-defined]
        return jax.make_jaxpr(functools.partial(_replay, program))(*inputs)


def _closed(program: core.Jaxpr | core.ClosedJaxpr) -> core.ClosedJaxpr:
    return core.ClosedJaxpr(program, ()) if isinstance(program, core.Jaxpr) else program


def _replay(program: core.ClosedJaxpr, *inputs: Any) -> list[Any]:
    jaxpr = program.jaxpr
    known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*map(widen, program.consts), *inputs)))

    def read(var: Any) -> Any:
        return widen(np.asarray(var.val, var.aval.dtype)) if isinstance(var, core.Literal) else known[var]  # type: ignore[attr-defined]

    for eqn in jaxpr.eqns:
        operands = list(map(read, eqn.invars))
        if eqn.primitive.name in _CALLS:
            results = _replay(_closed(eqn.params[_CALLS[eqn.primitive.name]]), *operands)
        elif _is_fixed(eqn):
            narrow = (jnp.asarray(x, var.aval.dtype) for x, var in zip(operands, eqn.invars))  # type: ignore[attr-defined]
            results = list(map(widen, jax.tree.leaves(bind(eqn, *narrow))))
        else:
            results = jax.tree.leaves(bind(eqn, *operands, **{name: _parameter(x) for name, x in eqn.params.items()}))
        known.update(zip(eqn.outvars, results))
    return list(map(read, jaxpr.outvars))


def _parameter(value: Any) -> Any:
    if isinstance(value, core.ClosedJaxpr):
        return widened(value)
    if isinstance(value, core.Jaxpr):
        return widened(_closed(value)).jaxpr
    if isinstance(value, tuple) and any(isinstance(part, core.ClosedJaxpr) for part in value):
        return getattr(value, "_make", tuple)(map(_parameter, value))
    return wide_dtype(value) if isinstance(value, np.dtype) else value
