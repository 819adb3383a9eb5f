"""Rewrites a function on small arrays as the same arithmetic on scalars.

Under `vmap`, a pair of variables becomes an (n, 2) array, and XLA's CPU backend neither vectorises nor
fuses well across its short last axis. As two (n,) arrays the same work runs several times faster. The
rewrite happens on the traced program, so user code sees only its own trees. An operation that has no
rule here runs unchanged on reassembled arrays.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
from jax import lax
from jax.extend import core

from mso_jax._core.programs import CALLS, bind, entries, equations

MAX_ELEMENTS = 16
"""Larger arrays stay whole."""

_ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp convert_element_type copy
    cos cosh div eq erf erfc exp exp2 expm1 floor ge gt integer_pow is_finite le log log1p logistic lt max min
    mul ne neg not or pow rem round rsqrt select_n sign sin sinh sqrt square stop_gradient sub tan tanh
    xor""".split()  # noqa: SIM905
)
_REDUCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "reduce_sum": lax.add,
    "reduce_prod": lax.mul,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
}
_MOVES = frozenset(
    "broadcast_in_dim concatenate iota pad reshape rev slice split squeeze stack transpose unstack".split()  # noqa: SIM905
)
# Sums of narrower floats are accumulated in float32, and complex numbers are not ordered, so those stay whole.
_DTYPES = frozenset(map(np.dtype, "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float32 float64".split()))  # noqa: SIM905


def is_small(aval: Any) -> bool:
    return getattr(aval, "dtype", None) in _DTYPES and 0 < math.prod(aval.shape) <= MAX_ELEMENTS


def _fits(eqn: core.JaxprEqn) -> bool:
    """Whether an operation's arrays are small. Those that only move elements may be empty too."""
    moves = eqn.primitive.name in _MOVES
    return all(is_small(var.aval) or (moves and not entries(var)) for var in (*eqn.invars, *eqn.outvars))


def is_all_small(jaxpr: core.Jaxpr) -> bool:
    """Whether every array in a program is small. Crossing to large ones and back costs more than it gains."""
    return all(entries(var) <= MAX_ELEMENTS for eqn in equations(jaxpr) for var in (*eqn.invars, *eqn.outvars))


def is_plain_arithmetic(jaxpr: core.Jaxpr) -> bool:
    """Whether a program becomes arithmetic on scalars throughout, with no loop or library call."""

    def is_plain(eqn: core.JaxprEqn) -> bool:
        name, avals = eqn.primitive.name, cast(Any, [var.aval for var in (*eqn.invars, *eqn.outvars)])
        known = any(name in group for group in (_ELEMENTWISE, _REDUCTIONS, _MOVES, CALLS))
        return _fits(eqn) and (known or _is_simple_product(name, avals))

    return all(map(is_plain, equations(jaxpr)))


def _is_simple_product(name: str, avals: list[Any]) -> bool:
    return name == "dot_general" and len({aval.dtype for aval in avals}) == 1 and avals[0].dtype != bool


def _grid(scalars: Sequence[Any], shape: Sequence[int]) -> np.ndarray:
    grid = np.empty(len(scalars), object)
    for position, scalar in enumerate(scalars):
        grid[position] = scalar
    return grid.reshape(shape)


def split(array: Any) -> list[Any]:
    """The elements of a small array, in row-major order."""
    if isinstance(array, np.ndarray | np.generic):
        return list(np.asarray(array).flat)
    if not np.ndim(array):
        return [array]
    flat = lax.reshape(array, (array.size,))
    return [lax.index_in_dim(flat, position, keepdims=False) for position in range(array.size)]


def join(scalars: Sequence[Any], shape: Sequence[int]) -> Any:
    """The inverse of `split`."""
    if not shape:
        return scalars[0]
    return lax.reshape(lax.concatenate([lax.reshape(scalar, (1,)) for scalar in scalars], 0), shape)


class Value:
    """An array, held whole or as a grid of scalars, and converted only on demand."""

    def __init__(self, whole: Any = None, grid: np.ndarray | None = None) -> None:
        self._whole, self._grid = whole, grid

    @classmethod
    def of_scalars(cls, scalars: Sequence[Any], shape: Sequence[int]) -> "Value":
        return cls(grid=_grid(scalars, shape))

    @property
    def whole(self) -> Any:
        if self._whole is None:
            self._whole = join(list(self.grid.flat), self.grid.shape)
        return self._whole

    @property
    def grid(self) -> np.ndarray:
        if self._grid is None:
            self._grid = _grid(split(self._whole), np.shape(self._whole))
        return self._grid


def _rearrange(eqn: core.JaxprEqn, ids: list[np.ndarray]) -> Any:
    """Applies an operation that only moves elements to arrays of their numbers; None for any other."""
    first, params, shape = ids[0], eqn.params, eqn.outvars[0].aval.shape  # type: ignore[attr-defined]
    match eqn.primitive.name:
        case "squeeze" | "reshape" if params.get("dimensions") is None or eqn.primitive.name == "squeeze":
            return [first]
        case "broadcast_in_dim" if list(params["broadcast_dimensions"]) == sorted(params["broadcast_dimensions"]):
            sizes = dict(zip(params["broadcast_dimensions"], first.shape))
            return [np.broadcast_to(first.reshape([sizes.get(i, 1) for i in range(len(shape))]), shape)]
        case "slice":
            strides = params["strides"] or [1] * first.ndim
            return [first[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]]
        case "transpose":
            return [first.transpose(params["permutation"])]
        case "rev":
            return [np.flip(first, params["dimensions"])]
        case "concatenate":
            return [np.concatenate(ids, params["dimension"])]
        case "stack":
            return [np.stack(ids, params["axis"])]
        case "unstack":
            return list(np.moveaxis(first, params["axis"], 0))
        case "split":
            return np.split(first, np.cumsum(params["sizes"])[:-1], params["axis"])
        case "pad" if first.ndim and all(min(low, high) >= 0 == gap for low, high, gap in params["padding_config"]):
            return [np.pad(first, [edges[:2] for edges in params["padding_config"]], constant_values=ids[1])]
    return None


def _contract(eqn: core.JaxprEqn, left: np.ndarray, right: np.ndarray) -> list[Any]:
    def arrange(grid: np.ndarray, summed: Sequence[int], batch: Sequence[int]) -> np.ndarray:
        kept = [axis for axis in range(grid.ndim) if axis not in (*summed, *batch)]
        sizes = [math.prod(grid.shape[axis] for axis in group) for group in (batch, kept, summed)]
        return grid.transpose([*batch, *kept, *summed]).reshape(sizes)

    (left_summed, right_summed), (left_batch, right_batch) = eqn.params["dimension_numbers"]
    pairs = zip(arrange(left, left_summed, left_batch), arrange(right, right_summed, right_batch))
    return [
        functools.reduce(lax.add, map(lax.mul, row, column))
        for rows, columns in pairs
        for row in rows
        for column in columns
    ]


def _on_scalars(eqn: core.JaxprEqn, inputs: list[Value]) -> list[list[Any]] | None:
    """The elements of each output, or None if the operation has no rule."""
    name = eqn.primitive.name
    avals: list[Any] = [var.aval for var in (*eqn.invars, *eqn.outvars)]
    if not _fits(eqn):
        return None
    if name == "iota":
        return [list(np.indices(avals[0].shape, avals[0].dtype)[eqn.params["dimension"]].flat)]
    if name in _ELEMENTWISE:
        grids = [np.broadcast_to(value.grid, avals[-1].shape).flat for value in inputs]
        return [[bind(eqn, *operands) for operands in zip(*grids)]]
    if name in _REDUCTIONS:
        axes = eqn.params["axes"]
        rows = np.moveaxis(inputs[0].grid, axes, range(-len(axes), 0)).reshape(avals[-1].size, -1)
        return [[functools.reduce(_REDUCTIONS[name], row) for row in rows]]
    if _is_simple_product(name, avals):
        return [_contract(eqn, inputs[0].grid, inputs[1].grid)]
    ends = np.cumsum([aval.size for aval in avals[: len(inputs)]])
    ids = [np.arange(end - aval.size, end).reshape(aval.shape) for end, aval in zip(ends, avals)]
    moved = _rearrange(eqn, ids) if name in _MOVES else None
    if moved is None:
        return None
    elements = [element for value in inputs for element in value.grid.flat]
    return [[elements[number] for number in np.ravel(numbers)] for numbers in moved]


def evaluate(program: core.ClosedJaxpr, inputs: Sequence[Value]) -> list[Value]:
    """Runs a traced program, on scalars wherever it can."""
    jaxpr = program.jaxpr
    known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*map(Value, program.consts), *inputs)))

    def read(var: Any) -> Value:
        return Value(np.asarray(var.val, cast(Any, var.aval).dtype)) if isinstance(var, core.Literal) else known[var]

    for eqn in jaxpr.eqns:
        operands = [read(var) for var in eqn.invars]
        outvars: Any = eqn.outvars
        if CALLS.get(eqn.primitive.name) in eqn.params:
            results = evaluate(eqn.params[CALLS[eqn.primitive.name]], operands)
        elif (scalars := _on_scalars(eqn, operands)) is not None:
            results = [
                Value.of_scalars(part, var.aval.shape) if part else Value(np.zeros(var.aval.shape, var.aval.dtype))
                for part, var in zip(scalars, outvars)
            ]
        else:
            whole = bind(eqn, *(operand.whole for operand in operands))
            results = [Value(array) for array in (whole if eqn.primitive.multiple_results else [whole])]
        known.update(zip(outvars, results))
    return [read(var) for var in jaxpr.outvars]


def call(
    program: core.ClosedJaxpr, shared: Sequence[Any], columns: Sequence[Any], split_inputs: bool, split_outputs: bool
) -> list[Any]:
    """`program(*shared, *columns)`, where each small input or output is split into its elements if asked."""
    remaining = iter(columns)
    inputs = [
        Value.of_scalars([next(remaining) for _ in range(aval.size)], aval.shape)
        if split_inputs and is_small(aval)
        else Value(next(remaining))
        for aval in program.in_avals[len(shared) :]
    ]
    return [
        column
        for value, aval in zip(evaluate(program, [*map(Value, shared), *inputs]), program.out_avals)
        for column in (value.grid.flat if split_outputs and is_small(aval) else [value.whole])
    ]
