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
from mso_jax.domains import Domains, Terms
from mso_jax.minmax.hyperparameters import check_step, value_at
from mso_jax.minmax.method import MethodState, method

MAX_TRIALS = 100
"""An open-ended exploration stops after this many trial points."""


def step_along(terms: Terms, origin: Tree, length: jax.Array, field: Tree, value: Tree) -> Tree:
    """A step along `field`, which is F's `value` plus a normal or subgradient.

    A part with a penalty takes a proximal step along F instead, so that its zeros are exact.
    """
    subgradient = optax.tree.sub(field, value) if field is not value and domains.has_penalty(terms) else None
    return domains.shrink(terms, trees.add_scaled(origin, -length, field), length, subgradient)


class HalfSpace(NamedTuple):
    """`{u : <field, u - point> <= -rho |field|^2}`, seen from the anchor."""

    anchor: Tree
    value: Tree
    field: Tree
    field_norm: jax.Array
    alpha: jax.Array
    terms: Terms

    @classmethod
    def through(cls, point: Tree, value: Tree, field: Tree, anchor: Tree, rho: ArrayLike, terms: Terms) -> "HalfSpace":
        squared = trees.dot(field, field)
        along = trees.dot(field, optax.tree.sub(anchor, point))
        alpha = jnp.asarray(rho, squared.dtype) + trees.divide(along, squared)
        return cls(anchor, value, field, jnp.sqrt(squared), alpha, terms)

    @property
    def distance(self) -> jax.Array:
        """From the anchor to the half-space; negative inside it."""
        return self.alpha * self.field_norm

    def projection(self, relaxation: ArrayLike = 1.0) -> Tree:
        """The anchor, moved this multiple of the way to the half-space."""
        length = jnp.asarray(relaxation, self.alpha.dtype) * jnp.maximum(self.alpha, 0)
        return step_along(self.terms, self.anchor, length, self.field, self.value)


class Trial(NamedTuple):
    """What a rule sees of one evaluation. At phase 0 the point is the anchor itself."""

    phase: jax.Array
    iteration: jax.Array
    anchor: Tree
    point: Tree
    value: Tree  # F(point)
    field: Tree  # F(point) plus the normal or subgradient that was added on the way to it
    step: jax.Array
    caution: jax.Array  # the factor by which steps are shortened after a non-finite F
    terms: Terms

    def half_space(self, rho: ArrayLike) -> HalfSpace:
        """The half-space that holds the solution, if rho is a weak Minty constant."""
        return HalfSpace.through(self.point, self.value, self.field, self.anchor, rho, self.terms)

    def step_from_anchor(self, length: ArrayLike, direction: Tree = None) -> Tree:
        """`anchor - length * direction`, with the penalty's proximal step. The default direction is `value`."""
        along = self.value if direction is None else direction
        return step_along(self.terms, self.anchor, self.caution * jnp.asarray(length, self.step.dtype), along, along)


class Decision(NamedTuple):
    """What a `Rule` makes of a trial: go on exploring, or else move to `next_anchor`. `notes` is its own state."""

    explore: jax.Array
    next_anchor: Tree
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


def next_caution(caution: jax.Array, retreat: jax.Array, finished: jax.Array) -> jax.Array:
    """Recovering more slowly than it shrinks, the step settles where F stays finite."""
    return jnp.where(retreat, caution / 2, jnp.where(finished, jnp.minimum(1.25 * caution, 1), caution))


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

    def method(self, *, domain: Domains = None, penalty: Terms = None) -> optax.GradientTransformationExtraArgs:
        """The transformation that follows this rule, with one evaluation of F per update."""
        if not isinstance(self.step_sizes, Sequence) or not self.step_sizes:
            raise ValueError(f"step_sizes must be a sequence of at least one step size, got {self.step_sizes!r}")
        for step in self.step_sizes:
            check_step("step_sizes", step)
        return method(self._init, self._move, domain, penalty)

    def _init(self, params: Tree) -> MethodState:
        zero, one = jnp.zeros((), jnp.int32), jnp.ones((), trees.scalar_dtype(params))
        memory = Exploration(zero, one, Request.blank(params) if self.uses_normal else None, self.notes(params))
        return MethodState(jnp.zeros_like(zero), optax.tree.zeros_like(params), memory)

    def _move(
        self, value: Tree, state: MethodState, params: Tree, terms: Terms, constrained: bool
    ) -> tuple[Tree, MethodState]:
        iteration, caution, request, notes = state.memory
        value = trees.cast_like(value, params)
        at_anchor = state.phase == 0
        anchor = optax.tree.where(at_anchor, params, state.anchor)
        tracks_normal = constrained and self.uses_normal
        field = request.add_normal(value, params) if tracks_normal else value

        lengths = [value_at(length, iteration, caution.dtype) for length in self.step_sizes]
        step = caution * jax.lax.select_n(jnp.minimum(state.phase, len(lengths) - 1), *lengths)
        decision = self.decide(Trial(state.phase, iteration, anchor, params, value, field, step, caution, terms), notes)
        retreat = trees.once(~at_anchor & ~jnp.isfinite(trees.dot(field, field)))
        explore = trees.once(at_anchor | (decision.explore & ~retreat))
        finished = ~explore & ~retreat

        asked = trees.add_scaled(anchor if self.from_anchor else params, -step, value)
        otherwise = optax.tree.where(retreat, anchor, decision.next_anchor)
        target = optax.tree.where(explore, domains.shrink(terms, asked, step), otherwise)
        updates = optax.tree.sub(domains.project(terms, target), params)

        caution = next_caution(caution, retreat, finished)
        request = Request(asked, step) if tracks_normal else request
        memory = Exploration(iteration + finished.astype(jnp.int32), caution, request, decision.notes)
        return updates, MethodState(jnp.where(explore, state.phase + 1, 0), anchor, memory)
