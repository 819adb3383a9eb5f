"""Explore, then project: the state machine behind every fixed-step extragradient method.

From the anchor z a method visits trial points w. Under the weak Minty condition each one gives a
half-space that holds the solution, and the anchor is projected onto one of them. A method is a `Rule`
that says when to stop exploring and where to go then.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from mso_jax import domains
from mso_jax._core import trees
from mso_jax._core.trees import Tree
from mso_jax.domains import Domains
from mso_jax.minmax.hyperparameters import value_at
from mso_jax.minmax.method import MethodState, method

MAX_TRIALS = 100
"""An open-ended exploration stops after this many trial points."""


class HalfSpace(NamedTuple):
    """`{u : <field, u - point> <= -rho |field|^2}`, seen from the anchor."""

    anchor: Tree
    field: Tree
    field_norm: jax.Array
    alpha: jax.Array

    @classmethod
    def through(cls, point: Tree, field: Tree, anchor: Tree, rho: ArrayLike) -> "HalfSpace":
        squared = trees.dot(field, field)
        along = trees.dot(field, optax.tree.sub(anchor, point))
        alpha = jnp.asarray(rho, squared.dtype) + trees.divide(along, squared)
        return cls(anchor, field, jnp.sqrt(squared), alpha)

    @property
    def distance(self) -> jax.Array:
        """From the anchor to the half-space; negative inside it."""
        return self.alpha * self.field_norm

    def projection(self, relaxation: ArrayLike = 1.0) -> Tree:
        length = jnp.asarray(relaxation, self.alpha.dtype) * jnp.maximum(self.alpha, 0)
        return trees.add_scaled(self.anchor, -length, self.field)


class Trial(NamedTuple):
    """What a rule sees of one evaluation. At phase 0 the point is the anchor itself."""

    phase: jax.Array
    iteration: jax.Array
    anchor: Tree
    point: Tree
    value: Tree  # F(point)
    field: Tree  # F(point) plus the normal that a projection added on the way to it
    step: jax.Array
    caution: jax.Array  # the factor by which steps are shortened after a non-finite F

    def half_space(self, rho: ArrayLike) -> HalfSpace:
        return HalfSpace.through(self.point, self.field, self.anchor, rho)


class Decision(NamedTuple):
    explore: jax.Array
    next_anchor: Tree  # used when `explore` is False
    notes: Any = ()


class Request(NamedTuple):
    """The last step before any projection, from which the next update recovers the normal."""

    point: Tree
    step: jax.Array

    @classmethod
    def blank(cls, params: Tree) -> "Request":
        return cls(optax.tree.zeros_like(params), jnp.zeros((), trees.scalar_dtype(params)))

    def add_normal(self, value: Tree, arrived: Tree) -> Tree:
        return trees.add_scaled(value, trees.divide(1, self.step), optax.tree.sub(self.point, arrived))


class Exploration(NamedTuple):
    iteration: jax.Array
    caution: jax.Array
    request: Request | None
    notes: Any


@dataclasses.dataclass(frozen=True)
class Rule:
    """An extragradient method, as the way in which it explores. `method` makes it an optax transformation.

    Attributes:
        step_sizes: The lengths of the first, second, ... step of an exploration; the last repeats. Each is a
            number or a schedule over iterations.
        decide: `(trial, notes)` to a `Decision`. It is called at the anchor too, where only its notes count.
        notes: The rule's own initial state, from the parameters.
        uses_normal: Whether `decide` reads `trial.field` or a half-space. That costs a copy of the parameters.
        from_anchor: Whether every trial is a step from the anchor, or from the trial before it.
    """

    step_sizes: Sequence[optax.ScalarOrSchedule]
    decide: Callable[[Trial, Any], Decision]
    notes: Callable[[Tree], Any] = lambda params: ()
    uses_normal: bool = True
    from_anchor: bool = False

    def method(self, *, domain: Domains = None) -> optax.GradientTransformationExtraArgs:
        """The transformation that follows this rule, with one evaluation of F per update."""
        return method(self._init, self._move, domain)

    def _init(self, params: Tree) -> MethodState:
        zero, one = jnp.zeros((), jnp.int32), jnp.ones((), trees.scalar_dtype(params))
        memory = Exploration(zero, one, Request.blank(params) if self.uses_normal else None, self.notes(params))
        return MethodState(jnp.zeros_like(zero), optax.tree.zeros_like(params), memory)

    def _move(
        self, value: Tree, state: MethodState, params: Tree, domain: Domains, constrained: bool
    ) -> tuple[Tree, MethodState]:
        iteration, caution, request, notes = state.memory
        value = trees.cast_like(value, params)
        at_anchor = state.phase == 0
        anchor = optax.tree.where(at_anchor, params, state.anchor)
        tracks_normal = constrained and self.uses_normal
        field = request.add_normal(value, params) if tracks_normal else value

        lengths = [value_at(length, iteration, caution.dtype) for length in self.step_sizes]
        step = caution * jax.lax.select_n(jnp.minimum(state.phase, len(lengths) - 1), *lengths)
        decision = self.decide(Trial(state.phase, iteration, anchor, params, value, field, step, caution), notes)
        retreat = trees.once(~at_anchor & ~jnp.isfinite(trees.dot(field, field)))
        explore = trees.once(at_anchor | (decision.explore & ~retreat))
        finished = ~explore & ~retreat

        ahead = trees.add_scaled(anchor if self.from_anchor else params, -step, value)
        target = optax.tree.where(explore, ahead, optax.tree.where(retreat, anchor, decision.next_anchor))
        updates = optax.tree.sub(domains.project(domain, target), params)

        # Recovering more slowly than it shrinks, the step settles where F stays finite.
        caution = jnp.where(retreat, caution / 2, jnp.where(finished, jnp.minimum(1.25 * caution, 1), caution))
        request = Request(target, step) if tracks_normal else request
        memory = Exploration(iteration + finished.astype(jnp.int32), caution, request, decision.notes)
        return updates, MethodState(jnp.where(explore, state.phase + 1, 0), anchor, memory)
