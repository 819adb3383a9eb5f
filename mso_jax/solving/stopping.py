"""When a solve stops: the default tolerance, and the signs that going on is useless."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from mso_jax._core import trees
from mso_jax._core.trees import Tree
from mso_jax.solving.solution import Status

RUNNING = -1

_ZERO = 1e-3  # a solution smaller than this share of the start is found to absolute accuracy
_LOCAL = 0.03  # a secant longer than this share of the point says nothing about the slope there
_PATIENCE = 256  # evaluations with no change before giving up
_FAR = 1e8  # times the start


def code(status: int) -> np.int32:
    return np.int32(status)


def relative_accuracy(point: Tree) -> float:
    """The accuracy that `tol=None` asks for: about 1e-6 in float32, and 1e-10 in float64."""
    return max(8 * trees.epsilon(point), 1e-10)


class Gauge(NamedTuple):
    """The default tolerance: the change in F across a tiny relative change in z, measured locally.

    It is independent of the units of F and z, and of how far away the start is.
    """

    previous_value: Tree
    stride: jax.Array  # the length of the last step
    floor: jax.Array
    tolerance: jax.Array  # from the latest local secant

    @classmethod
    def at(cls, start: Tree) -> "Gauge":
        size = trees.norm(start)
        zero = jnp.zeros_like(size)
        return cls(optax.tree.zeros_like(start), zero, _ZERO * size, zero)

    def measure(self, point: Tree, value: Tree) -> tuple[jax.Array, "Gauge"]:
        """The tolerance at this point, and the gauge after seeing it."""
        size = jnp.maximum(trees.norm(point), self.floor)
        change = trees.norm(optax.tree.sub(value, self.previous_value))
        # Under constraints, rounding in the part of F that they absorb remains in the residual.
        scale = change * trees.divide(size, self.stride) + trees.norm(value)
        local = (self.stride > 0) & (self.stride <= _LOCAL * size) & jnp.isfinite(scale)
        tolerance = jnp.where(local, relative_accuracy(point) * scale, self.tolerance)
        return jnp.where(local, tolerance, 0), self._replace(previous_value=value, tolerance=tolerance)


class Watch(NamedTuple):
    """Samples of a lane's progress, taken every few steps."""

    reference: Tree  # the iterate at the previous sample
    start_size: jax.Array
    lowest: jax.Array
    highest: jax.Array
    quiet_since: jax.Array  # the evaluation at which anything last changed
    explores: jax.Array  # whether trial points have left the iterate since then

    @classmethod
    def at(cls, start: Tree) -> "Watch":
        size = trees.norm(start)
        return cls(start, size, jnp.full_like(size, jnp.inf), jnp.zeros_like(size), jnp.int32(0), jnp.array(False))

    def is_far(self, size: jax.Array) -> jax.Array:
        return ~(size < _FAR * jnp.maximum(self.start_size, 1))

    def sample(self, anchor: Tree, point: Tree, residual: jax.Array, evals: jax.Array) -> tuple[jax.Array, "Watch"]:
        """The reason to give up, or RUNNING, and the record after this sample."""
        size = trees.norm(anchor)
        # Near z = 0 the rounding in F comes from its terms, which the start's size stands in for.
        grain = trees.epsilon(anchor) * jnp.maximum(size, jnp.minimum(self.start_size, 1))
        moved = trees.norm(optax.tree.sub(anchor, self.reference))
        changed = (moved > 32 * grain) | (residual < self.lowest) | (residual > self.highest)
        quiet_since = jnp.where(changed, evals, self.quiet_since)
        away = trees.norm(optax.tree.sub(point, anchor)) > grain / math.sqrt(trees.epsilon(anchor))
        explores = ~changed & (self.explores | away)

        stuck = evals - quiet_since > _PATIENCE + evals // 8
        fleeing = self.is_far(size) & (moved > 0.01 * size) & (residual >= self.highest) & (evals > _PATIENCE)
        fleeing |= (
            stuck & self.is_far(size) & ~(residual < jnp.minimum(1e3 * self.lowest, 1e15))
        )  # held back only by overflow
        verdict = jnp.where(explores, code(Status.STALLED), code(Status.PRECISION_LIMIT))
        verdict = jnp.where(fleeing | ~jnp.isfinite(size), code(Status.DIVERGED), jnp.where(stuck, verdict, RUNNING))
        lowest, highest = jnp.fmin(self.lowest, residual), jnp.fmax(self.highest, residual)
        return verdict, Watch(anchor, self.start_size, lowest, highest, quiet_since, explores)
