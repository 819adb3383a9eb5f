"""The point-cloud encoder."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

_WIDTH = 32


class PointEncoder(nnx.Module):
    """Pools a small network over the surface points, and appends the principal moments and their gaps."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.first = nnx.Linear(6, _WIDTH, rngs=rngs)
        self.second = nnx.Linear(_WIDTH, _WIDTH, rngs=rngs)

    def __call__(self, task: dict[str, Any]) -> tuple[jax.Array, dict[str, Any]]:
        points, moments = task["points"], task["moments"] / task["moments"][2]
        hidden = self.second(nnx.relu(self.first(jnp.concatenate([2 * points, 4 * points**2], axis=1))))
        gaps = jnp.log(jnp.maximum(jnp.diff(moments), 0) + 1e-3) / 3 + 1
        return jnp.concatenate([nnx.relu(hidden).mean(axis=0), 2 * moments[:2], gaps]), task
