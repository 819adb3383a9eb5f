"""How wide a block of lanes is, and in what form it runs, for the backend at hand."""

import math
from typing import Any, NamedTuple

import jax
from jax.extend import core

from mso_jax._core import trees
from mso_jax._core.trees import Tree
from mso_jax.engine.compiling import on_cpu
from mso_jax.engine.cpu import scalarize


class Job(NamedTuple):
    """How a caller runs a program."""

    together: bool = False  # every item has its own lane
    shares: int = 1  # threads that each run a share of the items
    may_pause: bool = False  # whether the caller can go on with a narrower block
    width: int | None = None  # of that block


class Plan(NamedTuple):
    width: int  # lanes that advance together
    round_steps: int  # steps between reviews and refills; prime, so that reviews see every phase of a method
    on_scalars: bool
    one_kernel: bool
    patience: float | None  # idle rounds, summed over lanes, before a block may pause; None if it never does


_CACHE_BYTES = 192 * 1024  # a block's state, so that it and its temporaries stay in L2
_SHARED_CACHE_BYTES = 12 * 1024**2
_ACCELERATOR_BYTES = 512 * 1024**2
_MAX_CPU_WIDTH = 1008  # columns 4,096 bytes apart would compete for the same cache sets
_KERNEL_WIDTH = 320  # with no cost for each operation, a block can be narrow enough for L1
_MATMUL_WIDTH = 256
_MAX_SCALARS = 96
_LEAST_BLOCKS = 64


def block_bytes() -> int:
    """How much working memory one block of rows may take."""
    return 3 * _CACHE_BYTES if on_cpu() else _ACCELERATOR_BYTES


def _bytes(leaves: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(leaves))


def _shared_matrix_bytes(step: core.ClosedJaxpr) -> int:
    return _bytes([var.aval for var in step.jaxpr.constvars if len(var.aval.shape) > 1])  # type: ignore[attr-defined]


def _cpu_width(count: int, lane_bytes: int, matrix_bytes: int, on_scalars: bool, one_kernel: bool, job: Job) -> int:
    cached = min(_MAX_CPU_WIDTH, (1 if on_scalars else 2) * _CACHE_BYTES // lane_bytes)
    # Lanes that share a matrix go together, so that it is read once for all of them.
    cached = max(cached, min(_MATMUL_WIDTH, 16 * matrix_bytes // lane_bytes))
    if on_scalars or job.shares > 1:
        # A few widths more do not repay the compile time of refilling.
        width = count if count <= (4 if on_scalars else 2) * cached else _KERNEL_WIDTH if one_kernel else cached
    else:  # XLA spreads only large arrays over the cores
        width = max(_SHARED_CACHE_BYTES // lane_bytes, cached)
        width = count if count <= 2 * width else width
    # The last slow item keeps its whole block running, so a block that cannot narrow starts narrow.
    if not job.may_pause and count >= (4 if on_scalars else 12) * max(cached, 16):
        width = min(width, max(count // _LEAST_BLOCKS, cached // 8))
    if not job.may_pause and job.shares > 1 and not on_scalars:
        width = min(width, max(count // 4, 16))
    if on_scalars and count < 8:  # XLA compiles a lone lane of scalars into one kernel
        return 1
    return width if width == count else max(1, width - width % 16 or width)


def plan_for(count: int, state: Tree, step: core.ClosedJaxpr, plain: bool, job: Job) -> Plan:
    """The plan for `count` items. `plain` says that the whole program is arithmetic on small arrays."""
    scalars, lane_bytes = trees.size(state), _bytes(state)
    # Each scalar costs compile time, which only a large batch repays, and a caller's `jit` later still.
    most = min(_MAX_SCALARS, 32 + count // 256)
    if not job.may_pause:
        most = min(most, max(32, len(jax.tree.leaves(state)) * (65_536 + count) // 32_768))
    on_scalars = scalars <= most and scalarize.is_all_small(step.jaxpr)
    one_kernel = on_scalars and plain and on_cpu()
    if job.together or job.width:
        width = job.width or count
    elif on_cpu():
        width = _cpu_width(count, lane_bytes, _shared_matrix_bytes(step), on_scalars, one_kernel, job)
    else:
        width = min(count, max(1, _ACCELERATOR_BYTES // lane_bytes))
    # A method with much state for few variables takes few steps, so its lanes must be refilled often.
    round_steps = 5 if on_scalars and scalars > 32 else 31
    if job.shares > 1 and not job.may_pause and not on_scalars:  # the local methods of searches do too
        round_steps = 11
    if width == 1 and lane_bytes > 4 * _CACHE_BYTES:  # a review of so much memory costs as much as a step
        round_steps = 127
    # Narrowing costs a compilation, so it waits until milliseconds have gone on idle lanes.
    may_pause = job.may_pause and width >= 8 and width * lane_bytes >= 4096
    patience = (256 if one_kernel else 64) * block_bytes() / (lane_bytes * round_steps) if may_pause else None
    return Plan(width, round_steps, on_scalars, one_kernel and width > 1, patience)
