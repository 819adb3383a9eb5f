"""Passing users' functions and arguments through `jit` so that equal ones share one compilation."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jaxlib
import numpy as np
from jax.extend import core

from mso_jax._tree import Tree

# Faults of some releases; see `solving/shield.py`.
FUSES_SUMS_WRONGLY = jaxlib.__version__ == "0.10.2"
LAPACK_CAN_DEADLOCK = jaxlib.__version__.startswith(("0.10.", "0.11.0", "0.11.1"))


def cpu_options(safe_sums: bool) -> dict[str, Any]:
    """Compiler options that only an outermost `jit` may set. `safe_sums` says that no faulty fusion need be off."""
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}  # XLA stops at 256 bits unless asked
    if FUSES_SUMS_WRONGLY and not safe_sums:
        options["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
    return options


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def is_eager() -> bool:
    """Whether we are outside every `jit`, `vmap` and `grad`."""
    with jax.core.eval_context():
        top_level = core.get_opaque_trace_state()
    return core.get_opaque_trace_state() == top_level


def tuned_jit(function: Callable[..., Any], safe_sums: bool = False, **options: Any) -> Callable[..., Any]:
    """`jax.jit`, with `cpu_options` wherever they are allowed."""
    nested = jax.jit(function, **options)
    outermost = jax.jit(function, compiler_options=cpu_options(safe_sums), **options)

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        return (outermost if is_eager() and on_cpu() else nested)(*args)

    return call


class _Constant:
    """A non-array leaf, compared by value if it is hashable and by identity if not."""

    def __init__(self, value: Any) -> None:
        self.value = value
        try:
            hash(value)
            self.key = (type(value), value)
        except TypeError:
            self.key = (type(value), id(value))

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Constant) and self.key == other.key


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float) and not isinstance(leaf, bool)


@jax.tree_util.register_pytree_node_class
class Bundle:
    """Any pytree as a `jit` argument: its numbers and arrays are traced, and all else is compiled in."""

    def __init__(self, tree: Tree) -> None:
        leaves, self._structure = jax.tree.flatten(tree)
        self._arrays = [leaf for leaf in leaves if _is_numeric(leaf)]
        self._constants = tuple(None if _is_numeric(leaf) else _Constant(leaf) for leaf in leaves)

    def open(self) -> Tree:
        arrays = iter(self._arrays)
        return jax.tree.unflatten(self._structure, (next(arrays) if c is None else c.value for c in self._constants))

    def tree_flatten(self) -> tuple[list[Any], Any]:
        return self._arrays, (self._structure, self._constants)

    @classmethod
    def tree_unflatten(cls, static: Any, arrays: Any) -> "Bundle":
        bundle = object.__new__(cls)
        bundle._structure, bundle._constants = static
        bundle._arrays = list(arrays)
        return bundle
