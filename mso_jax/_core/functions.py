"""Passing users' functions and arguments through `jit` so that equal ones share one compilation."""

import contextlib
import dataclasses
from typing import Any

import jax
import numpy as np

from mso_jax._core import trees
from mso_jax._core.trees import Tree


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


def full_precision() -> contextlib.AbstractContextManager[Any]:
    """Accelerators round matrix products to TF32 or bfloat16 unless the user has chosen otherwise."""
    return jax.default_matmul_precision(jax.config.jax_default_matmul_precision or "highest")  # type: ignore[attr-defined]


def as_arguments(args: Any) -> tuple[Any, ...]:
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, such as args=(value,), got {type(args).__name__}")
    return tuple(args)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BoundFunction:
    """A user's function with its shared arguments."""

    function: Bundle
    args: Bundle

    @classmethod
    def of(cls, function: Any, args: Any, name: str, like: Tree) -> "BoundFunction":
        if not callable(function):
            raise TypeError(f"{name} must be a function, got {type(function).__name__}")
        return cls(Bundle(function), Bundle(as_arguments(args)))

    def __call__(self, point: Tree, own_args: dict[int, Any] | None = None) -> Any:
        leaves, structure = jax.tree.flatten(self.args.open())
        merged = [(own_args or {}).get(position, leaf) for position, leaf in enumerate(leaves)]
        with full_precision():
            return self.function.open()(point, *jax.tree.unflatten(structure, merged))

    def field(self, point: Tree, own_args: dict[int, Any] | None = None) -> Tree:
        """The function's value, checked to be a vector like `point`."""
        value = self(point, own_args)
        if trees.describe(value) != trees.describe(point):
            raise ValueError(
                f"F must return the structure and shapes of z: z is {trees.describe(point)}, "
                f"but F(z) is {trees.describe(value)}"
            )
        return trees.cast_like(value, point)
