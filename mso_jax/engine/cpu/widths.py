"""How many lanes advance together on a CPU, and when they are worth running as scalars."""

CACHE_BYTES = 192 * 1024
"""For a block's state, so that it and its temporaries stay in L2."""

WORK_PER_THREAD = 500_000
"""Elementwise operations, below which starting a thread costs more than it gains."""

SELF_THREADING_BYTES = 2 * 1024**2
"""In one lane, above which its own operations use every core, and our threads only compete with LAPACK's."""

LIGHT_WORK = 3e6
"""Operations, below which a run takes milliseconds even if its code is not optimised."""

LONGEST_UNOPTIMISED = 2e8
"""Operations, after which a run that seemed light has earned optimised code."""

_SHARED_CACHE_BYTES = 12 * 1024**2
_MOST_LANES = 1008  # columns 4,096 bytes apart would compete for the same cache sets
_KERNEL_LANES = 320  # with no cost for each operation, a block can be narrow enough for L1
_MATRIX_LANES = 256  # past this, a matrix that lanes share is read no faster for each
_VECTOR_LANES = 16  # float32 numbers in the widest vector register
_LEAST_VECTORISED = 8  # fewer lanes of scalars run sooner one by one, as XLA makes a lone lane one kernel

# The last slow item keeps its whole block running, so a block that cannot narrow is this share of a large batch.
_BLOCK_SHARE = 1 / 64

# Each scalar costs compile time, which only a larger batch repays.
_FREE_SCALARS, _MOST_SCALARS, _ITEMS_PER_SCALAR = 40, 96, 256


def is_worth_scalars(scalars: int, count: int) -> bool:
    """Whether `count` lanes whose state has this many numbers repay compiling each number apart."""
    return scalars <= min(_MOST_SCALARS, _FREE_SCALARS + count // _ITEMS_PER_SCALAR)


def block_width(
    count: int, lane_bytes: int, matrix_bytes: int, *, scalars: bool, one_kernel: bool, threads: bool, narrows: bool
) -> int:
    """The lanes for `count` items, each with a state of `lane_bytes`, that share matrices of `matrix_bytes`."""
    if (scalars and count < _LEAST_VECTORISED) or lane_bytes > SELF_THREADING_BYTES:
        return 1
    cached = min(_MOST_LANES, (1 if scalars else 2) * CACHE_BYTES // lane_bytes)
    cached = max(cached, min(_MATRIX_LANES, _VECTOR_LANES * matrix_bytes // lane_bytes))
    if one_kernel:
        width = _KERNEL_LANES
    elif scalars or threads:
        width = cached
    else:  # XLA spreads only large arrays over the cores
        width = max(_SHARED_CACHE_BYTES // lane_bytes, cached)
    if not narrows and (threads or count >= 4 * max(cached, _VECTOR_LANES)):
        width = min(width, max(int(count * _BLOCK_SHARE), cached // 8, _VECTOR_LANES))
    return count if count <= 2 * width else max(1, width - width % _VECTOR_LANES or width)
