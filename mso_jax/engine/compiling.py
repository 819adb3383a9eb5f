"""`jax.jit`, with the compiler options that suit the backend and a bound on what stays compiled."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

from mso_jax.engine import cpu

KEPT_PROGRAMS = 64
"""Each takes about 10 MB and up to 400 of the 65,000 memory maps that Linux allows a process."""

Positions = tuple[int, ...]


def is_eager() -> bool:
    """Whether we are outside every `jit`, `vmap` and `grad`."""
    with jax.core.eval_context():
        top_level = core.get_opaque_trace_state()
    return core.get_opaque_trace_state() == top_level


def options_for(args: Any, *, heavy: bool, optimised: bool = True) -> dict[str, Any]:
    """The compiler's options for a call with these arguments. `heavy` is as in `tuned_jit`."""
    return cpu.compiler_options(optimised, None if heavy else len(jax.tree.leaves(args))) if is_eager() else {}


@functools.lru_cache(maxsize=KEPT_PROGRAMS)
def _jitted(function: Callable[..., Any], static: Positions, donated: Positions, options: Any, variant: Any) -> Any:
    """Each variant has a wrapper of its own, because JAX frees compiled code only with the function it came from."""
    wrapper = functools.wraps(function, updated=())(lambda *args: function(*args))
    return jax.jit(wrapper, static_argnums=static, donate_argnums=donated, compiler_options=dict(options) or None)


def jitted_for(
    function: Callable[..., Any], args: Any, static: Positions, options: dict[str, Any], donated: Positions = ()
) -> Any:
    """`jax.jit(function)`, for arguments with the structure and static values of these."""
    forms = tuple(arg if at in static else jax.tree.structure(arg) for at, arg in enumerate(args))
    return _jitted(function, static, donated, tuple(options.items()), (forms, cpu.tricks()))


def tuned_jit(
    function: Callable[..., Any], static_argnums: int | Positions = (), *, heavy: bool = False
) -> Callable[..., Any]:
    """`jax.jit`. Use it for whatever takes a user's function or method, of which there is no end.

    `heavy` marks a network or a whole solve, whose speed matters more than the time that it takes to compile.
    """
    static = (static_argnums,) if isinstance(static_argnums, int) else static_argnums

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        return jitted_for(function, args, static, options_for(args, heavy=heavy))(*args)

    return call
