"""`jax.jit`, with the compiler options that suit the backend."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core


def cpu_options() -> dict[str, Any]:
    """Compiler options that only an outermost `jit` may set."""
    return {"xla_cpu_prefer_vector_width": 512}  # XLA stops at 256 bits unless asked


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def is_eager() -> bool:
    """Whether we are outside every `jit`, `vmap` and `grad`."""
    with jax.core.eval_context():
        top_level = core.get_opaque_trace_state()
    return core.get_opaque_trace_state() == top_level


def tuned_jit(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.jit`, with `cpu_options` wherever they are allowed."""
    nested = jax.jit(function, **options)
    outermost = jax.jit(function, compiler_options=cpu_options(), **options)

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        return (outermost if is_eager() and on_cpu() else nested)(*args)

    return call
