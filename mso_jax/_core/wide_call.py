"""Float64 inside a program whose caller has `jax_enable_x64` off.

JAX reads that switch again when it batches or lowers an operation, and would round the float64 parts then. So the
program becomes one operation, whose own rules turn the switch on.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import batching, mlir

_wide_call = core.Primitive("wide_call")
_wide_call.multiple_results = True
# Newer JAX expands some `jnp` functions in a pass of their own. Here that must wait for `_lower`, and its switch.
_wide_call.is_high = lambda *avals, jaxpr: False  # type: ignore[method-assign]


def call_with_wide_parts(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, where it turns on `jax.enable_x64()` inside. It has no derivative."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    jaxpr = traced.jaxpr.replace(constvars=[], invars=[*traced.jaxpr.constvars, *traced.jaxpr.invars])
    results = _wide_call.bind(*traced.consts, *jax.tree.leaves(args), jaxpr=core.ClosedJaxpr(jaxpr, ()))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _evaluate(*args: Any, jaxpr: core.ClosedJaxpr) -> list[Any]:
    with jax.enable_x64():
        return core.jaxpr_as_fun(jaxpr)(*args)


def _batch(args: list[Any], axes: list[int | None], *, jaxpr: core.ClosedJaxpr) -> tuple[list[Any], list[int]]:
    with jax.enable_x64():
        results = call_with_wide_parts(jax.vmap(core.jaxpr_as_fun(jaxpr), tuple(axes)), *args)
    return results, [0] * len(results)


def _lower(context: Any, *args: Any, jaxpr: core.ClosedJaxpr) -> Any:
    with jax.enable_x64():
        return mlir.lower_fun(_evaluate)(context, *args, jaxpr=jaxpr)


_wide_call.def_impl(_evaluate)
_wide_call.def_effectful_abstract_eval(lambda *avals, jaxpr: (jaxpr.out_avals, jaxpr.effects))
batching.primitive_batchers[_wide_call] = _batch
mlir.register_lowering(_wide_call, _lower)
