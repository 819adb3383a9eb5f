"""Users' functions as values: traced afresh at each call, so never stale, and equal if they compute the same."""

import contextlib
import dataclasses
import functools
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from mso_jax._core import programs, trees, widening
from mso_jax._core.checks import check_like_point
from mso_jax._core.fingerprints import Key, fingerprint
from mso_jax._core.trees import Tree

OwnArgs = dict[int, Any]
"""The leaves of `args` that differ between rows, by position."""

# The compiler simplifies arithmetic with these, so they stay in the program. Other numbers become its inputs.
_STRUCTURAL_NUMBERS = (0, 1, -1, 2, 0.5, -0.5, np.inf, -np.inf)
_KEPT_TRACES = 64


def full_precision() -> contextlib.AbstractContextManager[Any]:
    """Accelerators round matrix products to TF32 or bfloat16 unless the user has chosen otherwise."""
    return jax.default_matmul_precision(jax.config.jax_default_matmul_precision or "highest")  # type: ignore[attr-defined]


@dataclasses.dataclass(frozen=True)
class _Trace:
    """A program from `(*constants, *point, *own_args)` to the leaves of a tree."""

    key: Key
    output: Any  # the tree's structure
    program: core.ClosedJaxpr = dataclasses.field(compare=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BoundFunction:
    """A user's function and its arguments as they were when it was made, for points of one form.

    It is a pytree. Two that differ only in their numbers share every compilation.
    """

    constants: list[Any]
    trace: _Trace = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, function: Any, args: Any, name: str, like: Tree) -> "BoundFunction":
        """`function(point, *args)`, for points with the shapes and dtypes of `like`."""
        return cls.of_rows(function, args, name, like, None, 0)[0]

    @classmethod
    def of_rows(
        cls, function: Any, args: Any, name: str, like: Tree, axes: Any, count: int
    ) -> tuple["BoundFunction", OwnArgs]:
        """As `of`, and the arguments that `axes` marks as differing between `count` rows, with rows leading."""
        if not callable(function):
            raise TypeError(f"{name} must be a function, got {type(function).__name__}")
        if not isinstance(args, tuple | list):
            raise TypeError(f"args must be a tuple, such as args=(value,), got {type(args).__name__}")
        args = trees.lists_as_arrays(tuple(args))
        own, (leaves, structure) = _batched_leaves(args, axes, count), jax.tree.flatten((function, args))
        first_arg = len(jax.tree.leaves(function))
        shared = {at: leaf for at, leaf in enumerate(leaves) if _is_numeric(leaf) and at - first_arg not in own}

        def call(shared: dict[int, Any], point: Tree, own: OwnArgs) -> Any:
            given = shared | {first_arg + at: leaf for at, leaf in own.items()}
            function, args = jax.tree.unflatten(structure, (given.get(at, leaf) for at, leaf in enumerate(leaves)))
            return function(point, *args)

        inputs = jax.tree.map(trees.form_of, (shared, like, trees.row_like(own)))
        with full_precision(), programs.without_mesh():
            traced, output = jax.make_jaxpr(call, return_shape=True)(*inputs)
        jaxpr, numbers = _with_numbers_as_inputs(traced.jaxpr)
        constants = list(map(_kept, (*numbers, *traced.consts, *shared.values()), jaxpr.invars))
        return cls(constants, _Trace(fingerprint(jaxpr), jax.tree.structure(output), core.ClosedJaxpr(jaxpr, ()))), own

    @property
    def cost(self) -> float:
        """Of one call, in elementwise operations on single numbers."""
        return programs.cost(self.trace.program.jaxpr)

    @property
    def can_widen(self) -> bool:
        """Whether `widened` has the precision of float64. Code outside JAX keeps its own."""
        return widening.can_widen(self.trace.program.jaxpr)

    def widened(self) -> "BoundFunction":
        """The same function in float64 arithmetic. Call it and its result with `jax.enable_x64()`."""
        return BoundFunction(list(map(widening.widen, self.constants)), _widened(self.trace))

    def derivative(self, like: Tree) -> "BoundFunction | None":
        """The Jacobian-vector product, on `(point, vector)`. None if JAX cannot take it."""
        trace = _derivative(self.trace, len(self.constants), len(jax.tree.leaves(like)))
        return None if trace is None else BoundFunction(self.constants, trace)

    def __call__(self, point: Tree, own_args: OwnArgs | None = None) -> Any:
        inputs = [*self.constants, *jax.tree.leaves((point, own_args))]
        for var, given in zip(self.trace.program.jaxpr.invars, inputs, strict=True):
            assert np.shape(given) == cast(Any, var.aval).shape, "a bound function takes only the form it was made for"
        return jax.tree.unflatten(self.trace.output, core.jaxpr_as_fun(self.trace.program)(*inputs))

    def field(self, point: Tree, own_args: OwnArgs | None = None) -> Tree:
        """The function's value, checked to be a vector like `point`."""
        return check_like_point(self(point, own_args), point)


@functools.lru_cache(maxsize=_KEPT_TRACES)
def _widened(trace: _Trace) -> _Trace:
    with programs.without_mesh():
        return _Trace(Key((trace.key, "widened")), trace.output, widening.widened(trace.program))


@functools.lru_cache(maxsize=_KEPT_TRACES)
def _derivative(trace: _Trace, constants: int, leaves: int) -> _Trace | None:
    def product(before: list[Any], point: list[Any], vector: list[Any], after: list[Any]) -> Any:
        def function(*point: Any) -> Any:
            return [
                x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(float) for x in call(*before, *point, *after)
            ]

        return jax.jvp(function, point, vector)[1]

    call, avals, end = core.jaxpr_as_fun(trace.program), trace.program.in_avals, constants + leaves
    try:
        with full_precision(), programs.without_mesh():
            program = jax.make_jaxpr(product)(
                avals[:constants], avals[constants:end], avals[constants:end], avals[end:]
            )
    except (TypeError, ValueError, NotImplementedError):
        return None
    # A custom backward rule is traced without complaint, and refused only when it runs.
    if any(eqn.primitive.name == "custom_lin" for eqn in programs.equations(program.jaxpr)):
        return None
    return _Trace(Key((trace.key, "derivative")), trace.output, program)


def _kept(value: Any, var: Any) -> Any:
    """A copy in the traced dtype. While JAX holds its own conversion of an array, it ignores changes to it."""
    return value if isinstance(value, jax.Array | jax.Ref) else np.array(value, var.aval.dtype)


def _is_numeric(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OUSMm"
    return isinstance(leaf, jax.Array | int | float) and not isinstance(leaf, bool)


def _with_numbers_as_inputs(jaxpr: core.Jaxpr) -> tuple[core.Jaxpr, list[Any]]:
    """A program whose inputs are this one's literal numbers, constants and inputs; and those numbers."""
    variables: dict[Any, core.Var] = {}
    numbers = []

    def atom(var: Any, is_exponent: bool = False) -> Any:
        if not isinstance(var, core.Literal) or var.aval.shape or not jnp.issubdtype(var.aval.dtype, jnp.floating):  # type: ignore[attr-defined]
            return var
        number = var.aval.dtype.type(var.val)  # type: ignore[attr-defined]
        if number in _STRUCTURAL_NUMBERS or (is_exponent and float(number).is_integer()):
            return core.Literal(number, var.aval)
        identity = (var.aval, number.tobytes())
        if identity not in variables:
            variables[identity] = core.Var(var.aval)
            numbers.append(var.val)
        return variables[identity]

    eqns: list[core.JaxprEqn] = []
    for eqn in jaxpr.eqns:
        inputs = [atom(var, at == 1 and eqn.primitive.name == "pow") for at, var in enumerate(eqn.invars)]
        divides_by_number = eqn.primitive.name == "div" and type(inputs[1]) is not type(eqn.invars[1])
        eqns += _as_product(eqn, *inputs) if divides_by_number else [eqn.replace(invars=inputs)]
    outvars = list(map(atom, jaxpr.outvars))
    invars = [*variables.values(), *jaxpr.constvars, *jaxpr.invars]
    return jaxpr.replace(constvars=[], invars=invars, eqns=eqns, outvars=outvars), numbers


def _as_product(quotient: core.JaxprEqn, top: Any, bottom: Any) -> list[core.JaxprEqn]:
    """`top * (1 / bottom)`. The compiler does this for a literal, but not once that has become an input."""
    one, inverse = core.Literal(bottom.aval.dtype.type(1), bottom.aval), core.Var(bottom.aval)
    product = quotient.replace(primitive=jax.lax.mul_p, params=_product_params(), invars=[top, inverse])
    return [quotient.replace(invars=[one, bottom], outvars=[inverse]), product]


@functools.cache
def _product_params() -> dict[str, Any]:
    return jax.make_jaxpr(jax.lax.mul)(1.0, 1.0).eqns[0].params


def _batched_leaves(args: tuple[Any, ...], axes: Any, count: int) -> OwnArgs:
    if axes is None:
        return {}
    leaves, structure = jax.tree.flatten(args)
    try:
        axes = tuple(axes) if isinstance(axes, list) else axes
        axis_of_leaf = cast(Any, structure).flatten_up_to(jax.tree.broadcast(axes, args, is_leaf=lambda x: x is None))
    except ValueError as error:
        raise ValueError(f"args_axes must be None, an integer, or a tuple that matches args: {error}") from None
    own = {}
    for position, (leaf, axis) in enumerate(zip(leaves, axis_of_leaf)):
        if axis is not None:
            if not -np.ndim(leaf) <= axis < np.ndim(leaf) or np.shape(leaf)[axis] != count:
                raise ValueError(
                    f"args_axes batches axis {axis} of an argument of shape {np.shape(leaf)}, "
                    f"but that axis must have length {count}"
                )
            own[position] = jnp.moveaxis(leaf, axis, 0) if axis else jnp.asarray(trees.snapshot(leaf))
    return own
