"""Runs one compiled function on several cores at once, which only an eager call on a CPU can."""

import concurrent.futures
import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax

from mso_jax._core import trees
from mso_jax.engine import cpu
from mso_jax.engine.compiling import Positions, is_eager, jitted_for, options_for

# With a thread on each core already, splitting a kernel across threads only adds waiting.
_ONE_THREAD = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner", "xla_cpu_multi_thread_eigen": False}


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_threads(wanted: int) -> int:
    """Several CPU devices share the cores already, and their arrays may lie on any of them."""
    usable = wanted > 1 and cpu.Trick.THREADS in cpu.tricks() and jax.local_device_count() == 1 and is_eager()
    return min(wanted, _cores()) if usable else 1


@functools.cache
def _pool() -> concurrent.futures.ThreadPoolExecutor:
    return concurrent.futures.ThreadPoolExecutor(_cores(), thread_name_prefix="mso_jax")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Executable:
    call: Any


def threaded(function: Callable[..., Any], donated: Positions = ()) -> Callable[[Any, Sequence[Any], bool], list[Any]]:
    """Maps `(static, calls, heavy)` to `[function(*call, static) for call in calls]`, for calls of the same shapes.

    `heavy` is as in `tuned_jit`.
    """

    # Returning the executable from a `jit` puts it in JAX's fastest cache, under all that it depends on.
    def executable(call: Any, static: Any, heavy: bool) -> _Executable:
        with jax.core.eval_context():
            options = options_for(call, heavy=heavy) | _ONE_THREAD
            jitted = jax.jit(lambda *call: function(*call, static), donate_argnums=donated, compiler_options=options)
            return _Executable(jitted.lower(*jax.tree.map(trees.form_of, call)).compile())

    def run(static: Any, calls: Sequence[Any], heavy: bool) -> list[Any]:
        # Threads do not inherit JAX's context managers, so compile here and pass on the one that shapes inputs.
        compiled = jitted_for(executable, (calls[0], static, heavy), (1, 2), {})(calls[0], static, heavy).call
        x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]

        def start(call: Any) -> Any:
            with jax.enable_x64(x64):
                return compiled(*call)

        # Calls from one thread run in turn, and calls from several at once.
        others = _pool().map(start, calls[1:])
        return [compiled(*calls[0]), *others]

    return run
