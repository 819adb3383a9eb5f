"""Checks on users' arguments. Each error names the argument."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mso_jax._core import trees
from mso_jax._core.trees import Tree


def check_between(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> None:
    """Raises unless `value` is a scalar inside the open interval, as far as it is known yet."""
    if isinstance(value, jax.core.Tracer):
        return
    number = np.asarray(value)
    if number.ndim or number.dtype.kind in "OUSc" or not low < number < high:
        raise ValueError(f"{name} must be a number in ({low:g}, {high:g}), got {value!r}")


def scalar_valued(f: Callable[..., Any], name: str) -> Callable[..., jax.Array]:
    """`f`, raising an error that names it if it returns anything but a scalar."""

    def checked(*args: Any) -> jax.Array:
        value = f(*args)
        if not jax.tree_util.all_leaves([value]) or jnp.ndim(value) != 0:
            raise ValueError(f"{name} must return a scalar, got {trees.describe(value)}")
        return jnp.asarray(value, jnp.result_type(value, 1.0))

    return checked


def check_like_point(value: Tree, point: Tree) -> Tree:
    """F's value, if it is a vector like `point`, in that point's dtypes."""
    if trees.describe(value) != trees.describe(point):
        raise ValueError(
            f"F must return the structure and shapes of z: z is {trees.describe(point)}, "
            f"but F(z) is {trees.describe(value)}"
        )
    return trees.cast_like(value, point)
