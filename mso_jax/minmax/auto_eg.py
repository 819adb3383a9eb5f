"""Extragradient with nothing to tune: MDEG with measured constants, and guarded Anderson leaps."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from optax.tree import where

from mso_jax import domains
from mso_jax._core import trees
from mso_jax._core.trees import Tree
from mso_jax.domains import Domains
from mso_jax.minmax.explore import MAX_TRIALS, HalfSpace, Request
from mso_jax.minmax.hyperparameters import reusable
from mso_jax.minmax.mdeg import Farthest
from mso_jax.minmax.method import MethodState, method
from mso_jax.minmax.secants import Secants

# `phase` is 0 at the start only, and counts an exploration's trial points from 1. Two codes lie above.
_NEW_ANCHOR, _LEAP = MAX_TRIALS + 1, MAX_TRIALS + 2

_DEFAULT_MEMORY = 10
_PROBE = 1e-3  # the first step's length, over |z|
_STEP, _TOO_LONG = 0.7, 1.05  # over the local Lipschitz constant
_LEAPS_IN_A_ROW = 4


class Visit(NamedTuple):
    """An evaluation. `tangent` is the part of `value` that the constraints do not absorb."""

    point: Tree
    value: Tree
    tangent: Tree


class Trust(NamedTuple):
    """Decides on leaps. Each kept one lowers a bar on the residual, so they cannot cycle."""

    bar: jax.Array
    promise: jax.Array  # the residual that the model predicted for the pending leap
    misses: jax.Array  # leaps since the last kept one

    def keeps(self, residual: jax.Array) -> jax.Array:
        # A leap includes one step along F, which in a rotation raises the residual a little.
        return residual <= jnp.maximum(2 * self.promise, 0.9 * self.bar)

    def after(self, residual: jax.Array, anchored: jax.Array, leapt: jax.Array, count: jax.Array) -> "Trust":
        as_promised = leapt & (residual <= 2 * self.promise)
        bar = jnp.where(as_promised, self.promise, jnp.where(leapt, jnp.inf, self.bar))
        bar = jnp.where(anchored, jnp.minimum(bar, residual), self.bar)
        # Passing close to a saddle sets a bar that nothing meets for long, so forget it ever more rarely.
        bar = jnp.where((count >= 32) & (count & (count - 1) == 0), residual, bar)
        return Trust(bar, self.promise, jnp.where(leapt, jnp.where(anchored, 0, self.misses + 1), self.misses))


class Memory(NamedTuple):
    evals: jax.Array
    step: jax.Array
    slide: jax.Array  # the last leap's step along a face, in steps; 0 if it was an ordinary leap
    trust: Trust
    last: Visit
    request: Request
    record: Farthest
    secants: Secants


def _init(params: Tree, pairs: int) -> MethodState:
    def zero(dtype: jax.typing.DTypeLike | None = None) -> jax.Array:
        return jnp.zeros((), dtype or trees.scalar_dtype(params))

    memory = Memory(
        zero(jnp.int32),
        zero(),
        zero(),
        Trust(zero() + jnp.inf, zero(), zero(jnp.int32)),
        optax.tree.zeros_like(Visit(params, params, params)),
        Request.blank(params),
        Farthest.blank(params),
        Secants.blank(params, max(1, min(pairs, trees.size(params)))),
    )
    return MethodState(zero(jnp.int32), optax.tree.zeros_like(params), memory)


def _measured_step(step: jax.Array, reach: jax.Array, after_probe: jax.Array) -> jax.Array:
    """The next step from `reach`, the local 1/L. It at most doubles unless it is far too short."""
    catch_up = jnp.where(after_probe, jnp.minimum(reach, step / _PROBE), jnp.minimum(0.1 * reach, 10 * step))
    return jnp.minimum(_STEP * reach, jnp.maximum(2 * step, catch_up))


def _move(
    value: Tree, state: MethodState, params: Tree, domain: Domains, constrained: bool
) -> tuple[Tree, MethodState]:
    if not jax.tree.leaves(params):
        return value, state
    phase, old = state.phase, state.memory
    first, arrived, leapt = phase == 0, phase == _NEW_ANCHOR, phase == _LEAP
    exploring = ~first & (phase < _NEW_ANCHOR)
    value = trees.cast_like(value, params)
    finite = jnp.isfinite(trees.norm(value))

    # The secant from the previous evaluation. A non-finite evaluation repeats that one and adds nothing.
    last = old.last._replace(tangent=old.last.value) if domain is None else old.last
    here = where(finite | first, Visit(params, value, domains.tangent(domain, params, value)), last)
    secant = where(first, optax.tree.zeros_like(here), optax.tree.sub(here, last))
    length, change = trees.norm(secant.point), trees.norm(secant.value)
    residual, size, reach = trees.norm(here.tangent), trees.norm(here.point), length / change
    kept = leapt & finite & old.trust.keeps(residual)
    anchored = first | (arrived & finite) | kept
    anchor = where(anchored, params, state.anchor)

    measured = _measured_step(old.step, reach, old.evals == 1)
    step = jnp.where(exploring, measured, jnp.where(kept, jnp.minimum(old.step, measured), old.step))
    lost_in_rounding = old.step * residual < 4 * trees.epsilon(params) * size
    step = jnp.where(length > 0, step, jnp.where(lost_in_rounding & (residual > 0), 2 * old.step, old.step))
    step = jnp.where(finite | leapt, step, old.step / 4)
    step = jnp.where(old.step > 0, step, trees.divide(_PROBE * jnp.where(size > 0, size, 1), residual))

    # MDEG, with the secant's rho. Near alpha = 0 projecting would stall, so go to the trial point there.
    rho = jnp.minimum(0, trees.divide(trees.divide(trees.dot(secant.value, secant.point), change), change))
    tracks_normal = constrained and domain is None  # with a domain, the tangent keeps the anchor on its face
    field = old.request.add_normal(value, params) if tracks_normal else here.tangent
    cut = HalfSpace.through(params, field, anchor, rho)
    candidate = where(cut.alpha > 0.1 * old.step, cut.projection(), params)
    farther, record = old.record.consider(cut, candidate, old.step, phase == 1)
    sound = exploring & finite & ~(old.step > _TOO_LONG * reach)
    explore = anchored | (sound & farther & (phase < MAX_TRIALS))
    ahead = trees.add_scaled(params, -step, value)
    retreat = where((phase == 1) | arrived, anchor, old.record.next_anchor)
    record = record._replace(next_anchor=where(anchored, ahead, where(sound, record.next_anchor, retreat)))

    # After a miss, leaps wait for an exploration to end, so that they do not spoil MDEG's own progress.
    count = optax.safe_increment(old.evals)
    trust = old.trust.after(residual, anchored, leapt, count)
    secants = old.secants.push(secant.point, secant.tangent)
    best, predicted, safe = secants.extrapolate(here.point, here.tangent, step)
    trust = trust._replace(promise=trees.norm(predicted))
    worthwhile = (trust.promise < (1 - 1e-5) * trust.bar) & (kept | (sound & ((trust.misses == 0) | ~explore)))
    leap = safe & (worthwhile | (leapt & finite & (trust.misses % _LEAPS_IN_A_ROW > 0)))
    if domain is None:
        # A step along F saves an evaluation, but when progress is slow it costs the secants their momentum.
        stride, slide = jnp.where(trust.promise < 0.95 * trust.bar, step, 0), old.slide
    else:
        # On a face that holds no solution the residual levels off, so slide along it, doubling, to its edge.
        level = (trust.promise > 0.999 * trust.bar) & (trust.promise < 1.01 * trust.bar)
        sliding = level & ((kept & (old.slide > 0)) | ((kept | sound) & (count % 16 == 0)))
        slide = jnp.where(sliding, jnp.maximum(2 * old.slide, 2), 0)
        stride, leap = step * jnp.maximum(slide, 1), leap | sliding
    leap, explore = trees.once(leap), trees.once(explore)

    target = where(leap, trees.add_scaled(best, -stride, predicted), where(explore, ahead, record.next_anchor))
    phase = jnp.where(leap, _LEAP, jnp.where(explore, jnp.where(anchored, 1, phase + 1), _NEW_ANCHOR))
    # Parts that go unused pass through unchanged, which takes them out of a compiled loop.
    request = Request(target, step) if tracks_normal else old.request
    last = here._replace(tangent=old.last.tangent) if domain is None else here
    memory = Memory(count, step, slide, trust, last, request, record, secants)
    return optax.tree.sub(domains.project(domain, target), params), MethodState(phase, anchor, memory)


@reusable
def auto_eg(*, memory: int | None = None, domain: Domains = None) -> optax.GradientTransformationExtraArgs:
    """Extragradient that needs no step size, no L and no rho. The default of `solve`.

    It explores as `mdeg` does, with the step and rho measured from secants of F, and leaps to the zero of a
    linear model of its last few secants (Anderson acceleration) whenever that pays. It never leaps towards
    a zero at which the model has a real negative eigenvalue, so it avoids the maxima and saddles of a plain
    minimisation. It has no general guarantee, and needs an exact F: for noisy gradients use `extragradient`.

    Args:
        memory: How many secants to keep; None is 10. The state is `2 * memory + 6` copies of the parameters.
        domain: The feasible set.
    """
    if memory is not None and not (isinstance(memory, int) and memory >= 2):
        raise ValueError(f"memory must be a Python integer of at least 2, got {memory!r}")
    return method(lambda params: _init(params, memory or _DEFAULT_MEMORY), _move, domain)
