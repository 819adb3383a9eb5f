"""Keeps jaxlib 0.10.2's CPU backend from computing wrong sums.

That release fuses a reduction with neighbouring arithmetic, and tiles some such fusions wrongly once an array
passes about 128 KiB (jax-ml/jax#39103). An outermost `jit` can switch the fusion off, but a solve inside a user's
`jit` cannot. So reductions and products are followed by an identity that the fusion does not cross.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

_FUSED = frozenset({"reduce_sum", "reduce_max", "reduce_min", "reduce_window_sum", "dot_general"})


def _opaque_identity(x: jax.Array) -> jax.Array:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    layout = jnp.finfo(x.dtype)
    return jax.lax.reduce_precision(x, layout.nexp, layout.nmant)


def _has_fused(jaxpr: core.Jaxpr) -> bool:
    return any(eqn.primitive.name in _FUSED for eqn in jaxpr.eqns) or any(map(_has_fused, core.subjaxprs(jaxpr)))


def shielded(program: Any) -> Any:
    """The same traced program, or tuple of them, with every reduction fenced off. Anything else is returned."""
    if type(program) is tuple:
        return tuple(map(shielded, program))
    if not isinstance(program, core.ClosedJaxpr) or not _has_fused(program.jaxpr):
        return program
    jaxpr, equations = program.jaxpr, []
    for eqn in jaxpr.eqns:
        result: Any = eqn.outvars[0] if eqn.primitive.name in _FUSED else None
        if result is None or isinstance(result, core.DropVar):
            equations.append(eqn.replace(params={name: shielded(value) for name, value in eqn.params.items()}))
            continue
        raw, fences = core.Var(result.aval), jax.make_jaxpr(_opaque_identity)(result.aval).eqns
        equations.append(eqn.replace(outvars=[raw]) if fences else eqn)
        equations += [fence.replace(invars=[raw], outvars=[result]) for fence in fences]
    return program.replace(jaxpr=jaxpr.replace(eqns=equations))
