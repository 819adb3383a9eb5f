"""Every CPU-only trick and tuned number, behind one switch. The plain path without them is the reference."""

import contextlib
import contextvars
import enum
from collections.abc import Iterator
from typing import Any

import jax
import jaxlib


class Trick(enum.Flag):
    NONE = 0
    BLOCKS = enum.auto()  # blocks sized for the caches; see `widths.py`
    SCALARS = enum.auto()  # see `scalarize.py`
    ONE_KERNEL = enum.auto()  # see `kernel.py`
    FOLDING = enum.auto()  # see `folding.py`
    THREADS = enum.auto()  # see `threads.py`
    WIDE_VECTORS = enum.auto()
    FUSED_SUMS = enum.auto()
    QUICK_COMPILE = enum.auto()
    ALL = BLOCKS | SCALARS | ONE_KERNEL | FOLDING | THREADS | WIDE_VECTORS | FUSED_SUMS | QUICK_COMPILE


_HAS_OLDER_EMITTERS = jaxlib.__version__.startswith("0.10.")
# These hand sums to a library, apart from what makes their terms. The option is experimental, so no later one gets it.
_OFFLOADS_SUMS = (0, 11) <= jax.version.__version_info__ <= (0, 12, 2)
_PRODUCTS_ONLY = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
_MANY_ARRAYS = 100  # past this, the older emitters take longer than the newer to join them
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


def compiler_options(optimised: bool = True, arrays: int | None = None) -> dict[str, Any]:
    """Options that only an outermost `jit` may set.

    Code that is not `optimised` compiles sooner and runs slower. Given the number of its input `arrays`, it may
    take XLA's older emitters, which compile in a third of the time but are far slower on a network.
    """
    options: dict[str, Any] = {}
    if Trick.WIDE_VECTORS in tricks():
        options["xla_cpu_prefer_vector_width"] = 512  # XLA stops at 256 bits unless asked
    if Trick.FUSED_SUMS in tricks() and _OFFLOADS_SUMS:
        options["xla_cpu_experimental_ynn_fusion_type"] = _PRODUCTS_ONLY
    if not optimised:  # never with the older emitters, which then round copies apart and lose the gradient of a `max`
        return options | {"xla_backend_optimization_level": 0}
    if Trick.QUICK_COMPILE in tricks() and _HAS_OLDER_EMITTERS and (arrays or _MANY_ARRAYS) < _MANY_ARRAYS:
        options["xla_cpu_use_fusion_emitters"] = False
    return options
