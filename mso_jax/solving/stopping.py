"""When a method's run ends: a cheap sign of a solution, and the signs that going on is useless."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from mso_jax._core import trees
from mso_jax._core.trees import Tree
from mso_jax.solving.problem import code
from mso_jax.solving.solution import RUNNING, TOO_SLOW, Status

_ZERO = 1e-3  # a solution smaller than this share of the start is sought to absolute accuracy
_LOCAL = 0.03  # a secant longer than this share of the point says nothing about the slope there
_QUIET_EVALS = 256  # with no change, before giving up
_ROUNDING_MOVES = 32  # an iterate that moves by fewer rounding errors has not moved
_FAR = 1e8  # times the start
_PROGRESS = 0.1  # the fall in the residual that renews a stage's patience


def relative_accuracy(point: Tree) -> float:
    """The accuracy that `tol=None` aims for: about 1e-6 in float32, and 1e-10 in float64."""
    return max(8 * trees.epsilon(point), 1e-10)


class SecantTest(NamedTuple):
    """Proposes a point whose residual is what a tiny relative change in it would cause, by the latest secant.

    One steep direction can fool it, so `checking.py` has the last word.
    """

    previous_value: Tree
    stride: jax.Array  # the length of the last step
    floor: jax.Array

    @classmethod
    def at(cls, start: Tree) -> "SecantTest":
        size = trees.norm(start)
        return cls(optax.tree.zeros_like(start), jnp.zeros_like(size), _ZERO * size)

    def tolerance(self, point: Tree, value: Tree) -> jax.Array:
        size = jnp.maximum(trees.norm(point), self.floor)
        change = trees.norm(optax.tree.sub(value, self.previous_value))
        # Under constraints, rounding in the part of F that they absorb remains in the residual.
        scale = change * trees.divide(size, self.stride) + trees.norm(value)
        local = (self.stride > 0) & (self.stride <= _LOCAL * size) & jnp.isfinite(scale)
        return jnp.where(local, relative_accuracy(point) * scale, 0)

    def after(self, point: Tree, value: Tree, next_point: Tree) -> "SecantTest":
        return SecantTest(value, trees.norm(optax.tree.sub(next_point, point)), self.floor)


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
        changed = (moved > _ROUNDING_MOVES * grain) | (residual < self.lowest) | (residual > self.highest)
        quiet_since = jnp.where(changed, evals, self.quiet_since)
        away = trees.norm(optax.tree.sub(point, anchor)) > grain / math.sqrt(trees.epsilon(anchor))
        explores = ~changed & (self.explores | away)

        stuck = evals - quiet_since > _QUIET_EVALS + evals // 8
        growing = (moved > 0.01 * size) & (residual >= self.highest) & (evals > _QUIET_EVALS)
        held_by_overflow = stuck & ~(residual < jnp.minimum(1e3 * self.lowest, 1e15))
        fleeing = (self.is_far(size) & (growing | held_by_overflow)) | ~jnp.isfinite(size)
        verdict = jnp.where(explores, code(Status.STALLED), code(Status.PRECISION_LIMIT))
        verdict = jnp.where(fleeing, code(Status.DIVERGED), jnp.where(stuck, verdict, code(RUNNING)))
        lowest, highest = jnp.fmin(self.lowest, residual), jnp.fmax(self.highest, residual)
        return verdict, Watch(anchor, self.start_size, lowest, highest, quiet_since, explores)


class Milestone(NamedTuple):
    """The last real fall in the residual. A stage that waits too long for the next hands its lane on."""

    residual: jax.Array
    evals: jax.Array

    def sample(self, lowest: jax.Array, evals: jax.Array, patience: Any) -> tuple[jax.Array, "Milestone"]:
        reached = optax.tree.where(lowest < _PROGRESS * self.residual, Milestone(lowest, evals), self)
        return jnp.where(evals - reached.evals >= patience, code(TOO_SLOW), code(RUNNING)), reached
