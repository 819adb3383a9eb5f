"""Every CPU-only trick and tuned number, behind one switch. The plain path without them is the reference."""

import contextlib
import contextvars
import enum
from collections.abc import Iterator
from typing import Any

import jax


class Trick(enum.Flag):
    NONE = 0
    BLOCKS = enum.auto()  # blocks sized for the caches; see `widths.py`
    SCALARS = enum.auto()  # see `scalarize.py`
    ONE_KERNEL = enum.auto()  # see `kernel.py`
    THREADS = enum.auto()  # see `threads.py`
    WIDE_VECTORS = enum.auto()
    ALL = BLOCKS | SCALARS | ONE_KERNEL | THREADS | WIDE_VECTORS


_allowed = contextvars.ContextVar("allowed_tricks", default=Trick.ALL)


def is_backend() -> bool:
    return jax.default_backend() == "cpu"


def tricks() -> Trick:
    """The tricks in force: none on an accelerator, or with `jit` disabled."""
    return _allowed.get() if is_backend() and not jax.config.jax_disable_jit else Trick.NONE  # type: ignore[attr-defined]


@contextlib.contextmanager
def using(allowed: Trick) -> Iterator[None]:
    """The switch. `Trick.NONE` gives the path that an accelerator takes."""
    token = _allowed.set(allowed)
    try:
        yield
    finally:
        _allowed.reset(token)


def compiler_options() -> dict[str, Any]:
    """Options that only an outermost `jit` may set. XLA stops at 256-bit vectors unless asked."""
    return {"xla_cpu_prefer_vector_width": 512} if Trick.WIDE_VECTORS in tricks() else {}
