"""Has XLA's CPU backend compile a function as one kernel, loops and all, as it does tiny loops by itself.

Otherwise each fused operation is a task for its runtime, which costs more than a narrow block's arithmetic.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata

from mso_jax._core.trees import Tree


def one_kernel(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """The same function, which must hold only arithmetic and loops: no scatter, sort, barrier or library call."""

    def call(*args: Tree) -> Tree:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)

        @jax.jit
        def kernel(constants: list[Any], leaves: list[Any]) -> tuple[list[Any], Any]:
            # XLA aborts on a kernel that it has left with an unused parameter, so one result reads them all.
            reading = sum(jnp.abs(jnp.ravel(x)[0]).astype(jnp.float32) for x in (*constants, *leaves))
            # Flags wait for it, and so does what they select. Otherwise nothing could be updated in place.
            leaves = [x & ~(reading < 0) if x.dtype == bool else x for x in leaves]
            return jax.core.eval_jaxpr(traced.jaxpr, constants, *leaves), reading

        results, reading = kernel(traced.consts, jax.tree.leaves(args))
        # The mark goes to the call through that result, so the call is marked only as long as it has it.
        marked = set_xla_metadata(reading, xla_cpu_small_call="true", inlineable="false")
        results, _ = jax.lax.optimization_barrier((results, marked))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return call
