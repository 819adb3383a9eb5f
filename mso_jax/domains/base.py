"""What every feasible set offers."""

from __future__ import annotations

import abc
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp


class Domain(abc.ABC):
    """A set of arrays. Its numeric fields are pytree leaves, so changing them does not recompile."""

    shape: tuple[int, ...]
    convex: ClassVar[bool] = True
    _fields: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    def _flatten(self) -> tuple[list[Any], tuple[int, ...]]:
        return [getattr(self, name) for name in self._fields], self.shape

    @classmethod
    def _unflatten(cls, shape: tuple[int, ...], leaves: Any) -> Self:
        domain = object.__new__(cls)
        vars(domain).update(zip(cls._fields, leaves), shape=shape)
        return domain

    def __repr__(self) -> str:
        fields = "".join(f", {name}={getattr(self, name)}" for name in self._fields)
        return f"{type(self).__name__}(shape={self.shape}{fields})"

    def _like(self, x: jax.Array) -> list[jax.Array]:
        return [jnp.asarray(getattr(self, name), jnp.result_type(x)) for name in self._fields]

    def accepts(self, shape: tuple[int, ...]) -> bool:
        """Whether arrays of this shape can lie in the set."""
        return shape == self.shape

    def sample(self, key: jax.Array, n: int | None = None) -> jax.Array:
        """One uniform point, or `n` of them along a leading axis."""
        from mso_jax.domains.products import sample

        return sample(self, key, n)

    @abc.abstractmethod
    def project(self, x: jax.Array) -> jax.Array:
        """The nearest point of the set."""

    @abc.abstractmethod
    def tangent(self, x: jax.Array, field: jax.Array) -> jax.Array:
        """The shortest `field + n` over the normals `n` at `x`; zero exactly at solutions."""

    @abc.abstractmethod
    def from_unit(self, u: jax.Array) -> jax.Array:
        """Maps a uniform point of the unit cube to a uniform point of the set."""

    @abc.abstractmethod
    def bounds(self) -> tuple[Any, Any]:
        """The corners of the smallest box around the set."""

    @abc.abstractmethod
    def diameter(self) -> Any:
        """The largest distance between two points of the set."""
