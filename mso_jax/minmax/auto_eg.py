"""Extragradient with nothing to tune: MDEG with measured constants, and guarded Anderson leaps.

phase            params is        next
0                the start        trial 1
1 to MAX_TRIALS  that trial       a leap, the next trial or a new anchor
_NEW_ANCHOR      the new anchor   trial 1
_LEAP            a model's zero   another leap; trial 1 if this one is kept, or else a new anchor
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from optax.tree import where

from mso_jax import domains
from mso_jax._core import trees
from mso_jax._core.trees import Tree
from mso_jax.domains import Domains, Terms
from mso_jax.minmax.explore import MAX_TRIALS, HalfSpace, Request, step_along
from mso_jax.minmax.hyperparameters import reusable
from mso_jax.minmax.mdeg import Farthest
from mso_jax.minmax.method import MethodState, method
from mso_jax.minmax.secants import Secants

_NEW_ANCHOR, _LEAP = MAX_TRIALS + 1, MAX_TRIALS + 2

_DEFAULT_MEMORY = 10
_PROBE = 1e-3  # the first step's length, over |z|
_STEP, _TOO_LONG = 0.7, 1.05  # over the local Lipschitz constant
_LEAST_PROJECTION = 0.1  # of a step; a shorter one would stall, so the trial point becomes the anchor
_LEAPS_IN_A_ROW = 4
_OVERSHOOT = 2  # over its prediction: a leap includes a step along F, which in a rotation raises the residual
_GOOD_LEAP, _SLOW_LEAP, _HOPELESS_LEAP = 0.9, 0.95, 1 - 1e-5  # residuals, over the one to beat
_LEVEL = (0.999, 1.01)  # likewise: between these the residual has levelled off
_SLIDE_EVERY, _FIRST_RESET = 16, 32  # evaluations


class Visit(NamedTuple):
    """An evaluation. `tangent` is the part of `value` that the constraints do not absorb."""

    point: Tree
    value: Tree
    tangent: Tree


class Leaps(NamedTuple):
    slide: jax.Array  # the last leap's length along a face, in steps; 0 if it was an ordinary leap
    to_beat: jax.Array  # a residual that each kept leap lowers, so that leaps cannot cycle
    predicted: jax.Array  # the model's residual at the pending leap
    misses: jax.Array  # leaps since the last kept one


class Memory(NamedTuple):
    evals: jax.Array
    step: jax.Array
    leaps: Leaps
    last: Visit
    request: Request
    record: Farthest
    secants: Secants


class Observation(NamedTuple):
    """What one evaluation shows."""

    here: Visit
    secant: Visit  # the change since the previous evaluation
    finite: jax.Array
    residual: jax.Array
    distance: jax.Array  # |dz|
    change: jax.Array  # |dF|
    exploring: jax.Array  # whether this is a trial point
    leapt: jax.Array  # whether it is a leap
    kept: jax.Array  # whether it is a leap that paid
    anchored: jax.Array  # whether it becomes the anchor
    sound: jax.Array  # whether it is a trial point that a short enough step reached


def _init(params: Tree, pairs: int) -> MethodState:
    def zero(dtype: jax.typing.DTypeLike | None = None) -> jax.Array:
        return jnp.zeros((), dtype or trees.scalar_dtype(params))

    leaps = Leaps(zero(), zero() + jnp.inf, zero(), zero(jnp.int32))
    last = optax.tree.zeros_like(Visit(params, params, params))
    secants = Secants.blank(params, max(1, min(pairs, trees.size(params))))
    memory = Memory(zero(jnp.int32), zero(), leaps, last, Request.blank(params), Farthest.blank(params), secants)
    return MethodState(zero(jnp.int32), optax.tree.zeros_like(params), memory)


def _observe(phase: jax.Array, old: Memory, params: Tree, value: Tree, terms: Terms) -> Observation:
    """A non-finite evaluation repeats the previous one, and so adds nothing to the model."""
    first, leapt, exploring = phase == 0, phase == _LEAP, (phase > 0) & (phase < _NEW_ANCHOR)
    finite = jnp.isfinite(trees.norm(value))
    last = old.last._replace(tangent=old.last.value) if terms is None else old.last
    here = where(finite | first, Visit(params, value, domains.tangent(terms, params, value)), last)
    secant = where(first, optax.tree.zeros_like(here), optax.tree.sub(here, last))
    residual, distance, change = trees.norm(here.tangent), trees.norm(secant.point), trees.norm(secant.value)
    kept = leapt & finite & (residual <= jnp.maximum(_OVERSHOOT * old.leaps.predicted, _GOOD_LEAP * old.leaps.to_beat))
    anchored = first | ((phase == _NEW_ANCHOR) & finite) | kept
    sound = exploring & finite & ~(old.step > _TOO_LONG * (distance / change))
    return Observation(here, secant, finite, residual, distance, change, exploring, leapt, kept, anchored, sound)


def _next_step(old: Memory, seen: Observation) -> jax.Array:
    """A share of the local 1/L. It at most doubles, unless it is the probe or far too short."""
    reach, size = seen.distance / seen.change, trees.norm(seen.here.point)
    after_probe, catch_up = jnp.minimum(reach, old.step / _PROBE), jnp.minimum(0.1 * reach, 10 * old.step)
    measured = jnp.minimum(_STEP * reach, jnp.maximum(2 * old.step, jnp.where(old.evals == 1, after_probe, catch_up)))
    step = jnp.where(seen.exploring, measured, jnp.where(seen.kept, jnp.minimum(old.step, measured), old.step))
    lost_in_rounding = (old.step * seen.residual < 4 * trees.epsilon(seen.here.point) * size) & (seen.residual > 0)
    step = jnp.where(seen.distance > 0, step, jnp.where(lost_in_rounding, 2 * old.step, old.step))
    step = jnp.where(seen.finite | seen.leapt, step, old.step / 4)
    return jnp.where(old.step > 0, step, trees.divide(_PROBE * jnp.where(size > 0, size, 1), seen.residual))


def _explore(
    state: MethodState, seen: Observation, field: Tree, ahead: Tree, terms: Terms
) -> tuple[jax.Array, Farthest]:
    """MDEG with the secant's rho: whether to try `ahead`, and the next anchor should the exploration end."""
    phase, old, point = state.phase, state.memory, seen.here.point
    slope = trees.divide(trees.dot(seen.secant.value, seen.secant.point), seen.change)
    rho = jnp.minimum(0, trees.divide(slope, seen.change))
    cut = HalfSpace.through(point, seen.here.value, field, state.anchor, rho, terms)
    candidate = where(cut.alpha > _LEAST_PROJECTION * old.step, cut.projection(), point)
    farther, record = old.record.consider(cut, candidate, old.step, phase == 1)
    retreat = where((phase == 1) | (phase == _NEW_ANCHOR), state.anchor, old.record.next_anchor)
    next_anchor = where(seen.anchored, ahead, where(seen.sound, record.next_anchor, retreat))
    return seen.anchored | (seen.sound & farther & (phase < MAX_TRIALS)), record._replace(next_anchor=next_anchor)


def _score_leap(old: Leaps, seen: Observation, evals: jax.Array) -> Leaps:
    as_predicted = seen.residual <= _OVERSHOOT * old.predicted
    to_beat = jnp.where(seen.leapt, jnp.where(as_predicted, old.predicted, jnp.inf), old.to_beat)
    to_beat = jnp.where(seen.anchored, jnp.minimum(to_beat, seen.residual), old.to_beat)
    # Passing close to a saddle sets a residual that nothing beats for long, so forget it at each power of two.
    to_beat = jnp.where((evals >= _FIRST_RESET) & (evals & (evals - 1) == 0), seen.residual, to_beat)
    return old._replace(to_beat=to_beat, misses=jnp.where(seen.kept, 0, old.misses + seen.leapt.astype(jnp.int32)))


def _plan_leap(new: Memory, seen: Observation, explore: jax.Array, terms: Terms) -> tuple[jax.Array, Tree, Leaps]:
    """Whether to leap, and where to. After a miss it waits for the exploration to end, so as not to spoil it."""
    best, field, safe = new.secants.extrapolate(seen.here.point, seen.here.tangent, new.step)
    (slide, to_beat, _, misses), predicted = new.leaps, trees.norm(field)
    worthwhile = (predicted < _HOPELESS_LEAP * to_beat) & (seen.kept | (seen.sound & ((misses == 0) | ~explore)))
    leap = safe & (worthwhile | (seen.leapt & seen.finite & (misses % _LEAPS_IN_A_ROW > 0)))
    if terms is None:
        # A step along F saves an evaluation, but when progress is slow it costs the secants their momentum.
        stride = jnp.where(predicted < _SLOW_LEAP * to_beat, new.step, 0)
    else:
        # On a face that holds no solution the residual levels off, so slide along it, doubling, to its edge.
        level = (predicted > _LEVEL[0] * to_beat) & (predicted < _LEVEL[1] * to_beat)
        sliding = level & ((seen.kept & (slide > 0)) | ((seen.kept | seen.sound) & (new.evals % _SLIDE_EVERY == 0)))
        slide = jnp.where(sliding, jnp.maximum(2 * slide, 2), 0)
        stride, leap = new.step * jnp.maximum(slide, 1), leap | sliding
    subgradient = optax.tree.sub(seen.here.tangent, seen.here.value) if domains.has_penalty(terms) else None
    landing = domains.shrink(terms, trees.add_scaled(best, -stride, field), stride, subgradient)
    return leap, landing, Leaps(slide, to_beat, predicted, misses)


def _move(value: Tree, state: MethodState, params: Tree, terms: Terms, constrained: bool) -> tuple[Tree, MethodState]:
    if not jax.tree.leaves(params):
        return value, state
    old, value = state.memory, trees.cast_like(value, params)
    seen = _observe(state.phase, old, params, value, terms)
    state = state._replace(anchor=where(seen.anchored, params, state.anchor))
    evals, step = optax.safe_increment(old.evals), _next_step(old, seen)

    tracks_normal = constrained and terms is None  # with a domain, the tangent keeps the anchor on its face
    field = old.request.add_normal(value, params) if tracks_normal else seen.here.tangent
    ahead = step_along(terms, params, step, value, value)
    explore, record = _explore(state, seen, field, ahead, terms)

    # Parts that go unused pass through unchanged, which takes them out of a compiled loop.
    last = seen.here._replace(tangent=old.last.tangent) if terms is None else seen.here
    secants = old.secants.push(seen.secant.point, seen.secant.tangent)
    new = Memory(evals, step, _score_leap(old.leaps, seen, evals), last, old.request, record, secants)
    leap, landing, leaps = _plan_leap(new, seen, explore, terms)

    leap, explore = trees.once(leap), trees.once(explore)
    target = where(leap, landing, where(explore, ahead, record.next_anchor))
    phase = jnp.where(leap, _LEAP, jnp.where(explore, jnp.where(seen.anchored, 1, state.phase + 1), _NEW_ANCHOR))
    new = new._replace(leaps=leaps, request=Request(target, step) if tracks_normal else old.request)
    return optax.tree.sub(domains.project(terms, target), params), MethodState(phase, state.anchor, new)


@reusable
def auto_eg(
    *, memory: int | None = None, domain: Domains = None, penalty: Terms = None
) -> optax.GradientTransformationExtraArgs:
    """Extragradient that needs no step size, no L and no rho.

    It explores as `mdeg` does, with the step and rho measured from secants of F, and leaps to the zero of a
    linear model of its last few secants (Anderson acceleration) whenever that pays. It never leaps towards
    a zero at which the model has a real negative eigenvalue, so it avoids the maxima and saddles of a plain
    minimisation. It has no general guarantee, and needs an exact F: for noisy gradients use `extra_adam`.

    Args:
        memory: How many secants to keep; None is 10. The state is `2 * memory + 6` copies of the parameters.
        domain: The feasible set.
        penalty: A non-smooth term, such as `L1(weight)`.
    """
    if memory is not None and not (isinstance(memory, int) and memory >= 2):
        raise ValueError(f"memory must be a Python integer of at least 2, got {memory!r}")
    return method(lambda params: _init(params, memory or _DEFAULT_MEMORY), _move, domain, penalty)
