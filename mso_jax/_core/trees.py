"""Pytree arithmetic that keeps every leaf's dtype, which `optax.tree` does not."""

import functools
import math
import numbers
import operator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

Tree: TypeAlias = Any

_MANY_LEAVES, _SMALL_LEAF, _LONG_LEAF = 16, 1024, 16_384
_FLOATS = (np.dtype("float32"), np.dtype("float64"))


def scalar_dtype(tree: Tree) -> np.dtype:
    """The dtype of sums over the tree: its widest, and at least float32."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(jnp.float32, *jax.tree.leaves(tree))


def epsilon(tree: Tree) -> float:
    """The machine epsilon of the least precise leaf."""
    return max((float(jnp.finfo(jnp.result_type(x)).eps) for x in jax.tree.leaves(tree)), default=0.0)


def size(tree: Tree) -> int:
    return sum(math.prod(np.shape(leaf)) for leaf in jax.tree.leaves(tree))


def form_of(leaf: Any) -> jax.ShapeDtypeStruct:
    """An array's shape and dtype, without its values or its place on devices."""
    aval = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def snapshot(leaf: Any) -> Any:
    """A NumPy array is copied: while JAX holds its conversion of one, it ignores changes to the original."""
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def row_like(rows: Tree) -> Tree:
    """The shapes and dtypes of one row along the leading axis."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), rows)


def total(terms: Tree) -> jax.Array:
    """The sum of a tree's leaves."""
    leaves = jax.tree.leaves(terms)
    return functools.reduce(operator.add, leaves) if leaves else jnp.zeros((), jnp.float32)


def _packed(tree: Tree) -> list[jax.Array]:
    """The leaves, with the small ones joined if they are many. A reduction costs XLA far more than a copy."""
    leaves = jax.tree.leaves(tree)
    small = [jnp.ravel(leaf) for leaf in leaves if np.size(leaf) <= _SMALL_LEAF] if len(leaves) > _MANY_LEAVES else []
    if len(small) <= _MANY_LEAVES:
        return leaves
    return [jnp.concatenate(small), *(leaf for leaf in leaves if np.size(leaf) > _SMALL_LEAF)]


def dot(a: Tree, b: Tree) -> jax.Array:
    dtype = scalar_dtype(a)

    def leaf(x: jax.Array, y: jax.Array) -> jax.Array:
        # Of the two ways to write each case, these are the ones that XLA's CPU backend runs fast.
        if x is y or np.size(x) <= _LONG_LEAF:
            return jnp.sum(jnp.asarray(x, dtype) * jnp.asarray(y, dtype))
        return jnp.vdot(jnp.asarray(x, dtype), jnp.asarray(y, dtype), precision="highest")

    left = _packed(a)
    return total(list(map(leaf, left, left if a is b else _packed(b))))


def norm(tree: Tree) -> jax.Array:
    return jnp.sqrt(dot(tree, tree))


def largest(tree: Tree) -> jax.Array:
    """The largest magnitude in the tree."""
    peaks = [jnp.max(jnp.abs(leaf), initial=0) for leaf in _packed(tree)]
    return functools.reduce(jnp.maximum, peaks, jnp.zeros((), scalar_dtype(tree)))


def cast_like(tree: Tree, like: Tree) -> Tree:
    return jax.tree.map(lambda x, y: jnp.asarray(x, jnp.result_type(y)), tree, like)


def add_scaled(a: Tree, factor: ArrayLike, b: Tree) -> Tree:
    """`a + factor * b`, in the dtypes of `a`."""

    def leaf(x: jax.Array, y: jax.Array) -> jax.Array:
        dtype = jnp.result_type(x)
        return x + jnp.asarray(factor, dtype) * jnp.asarray(y, dtype)

    return jax.tree.map(leaf, a, b)


def divide(top: ArrayLike, bottom: ArrayLike) -> jax.Array:
    """`top / bottom`, and 0 where `bottom` is 0."""
    return jnp.divide(top, jnp.where(jnp.equal(bottom, 0), jnp.inf, bottom))


def once(flag: jax.Array) -> jax.Array:
    """The same flag, computed once. XLA repeats cheap operations for each use, but keeps a quotient."""
    return 1 / jnp.where(flag, np.float32(1), np.float32(-1)) > 0


def is_number_list(value: object) -> bool:
    """Whether `value` is a (nested) list of plain numbers, which users mean as one array."""
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(x, numbers.Number) for x in jax.tree.leaves(value))


def lists_as_arrays(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: np.asarray(x) if isinstance(x, list) else x, tree, is_leaf=is_number_list)


def as_floats(tree: Tree, name: str) -> Tree:
    """A user's point as a tree of strongly typed float arrays."""

    def leaf(value: Any) -> jax.Array:
        if isinstance(value, jax.Array) and value.dtype in _FLOATS and not value.weak_type:
            return value  # converting costs more than a small solve
        try:
            array = jnp.asarray(value if isinstance(value, jax.Array) else np.array(value))
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must be a pytree of real arrays: {error}") from None
        if jnp.issubdtype(array.dtype, jnp.complexfloating):
            raise TypeError(f"{name} must be real; pass real and imaginary parts as separate entries")
        return jnp.asarray(array, array.dtype if jnp.issubdtype(array.dtype, jnp.floating) else float)

    converted = jax.tree.map(leaf, tree, is_leaf=is_number_list)
    if not jax.tree.leaves(converted):
        raise ValueError(f"{name} holds no arrays")
    return converted


def describe(tree: Tree) -> str:
    """A tree's structure and shapes, for error messages."""
    return str(jax.tree.map(lambda x: f"array{list(np.shape(x))}", tree)).replace("'", "")
