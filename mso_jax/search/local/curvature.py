"""Quasi-Newton estimates of the inverse Hessian."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from mso_jax._core import trees

MAX_DENSE = 48
_PAIRS = 8


class Dense(NamedTuple):
    """BFGS. Unlike its limited-memory form, it also converges on kinks."""

    inverse: jax.Array

    def apply(self, vector: jax.Array) -> jax.Array:
        return jnp.sum(self.inverse * vector, axis=1)

    def update(self, move: jax.Array, change: jax.Array) -> "Dense":
        image, weighted = self.apply(change), move / trees.dot(move, change)
        gain = 1 + trees.dot(change, image) / trees.dot(move, change)
        cross = weighted[:, None] * image
        return Dense(self.inverse + gain * weighted[:, None] * move - (cross + cross.T))


class Limited(NamedTuple):
    """L-BFGS, with the newest pair first."""

    scale: jax.Array
    moves: jax.Array
    changes: jax.Array
    weights: jax.Array  # 1 / <move, change>

    def apply(self, vector: jax.Array) -> jax.Array:
        def remove(v: jax.Array, pair: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
            move, change, weight = pair
            share = weight * trees.dot(move, v)
            return v - share * change, share

        def restore(v: jax.Array, pair: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
            move, change, weight, share = pair
            return v + (share - weight * trees.dot(change, v)) * move, None

        vector, shares = jax.lax.scan(remove, vector, self[1:])
        return jax.lax.scan(restore, self.scale * vector, (*self[1:], shares), reverse=True)[0]

    def update(self, move: jax.Array, change: jax.Array) -> "Limited":
        curvature = trees.dot(move, change)
        newest = move, change, trees.divide(1, curvature)
        stacks = (jnp.concatenate([new[None], old[:-1]]) for new, old in zip(newest, self[1:]))
        return Limited(curvature / trees.dot(change, change), *stacks)


Curvature = Dense | Limited


def identity(size: int, scale: jax.Array) -> Curvature:
    if size <= MAX_DENSE:
        return Dense(scale * jnp.eye(size, dtype=scale.dtype))
    pairs = jnp.zeros((_PAIRS, size), scale.dtype)
    return Limited(scale, pairs, pairs, jnp.zeros(_PAIRS, scale.dtype))
