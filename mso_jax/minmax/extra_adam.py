"""Extragradient with Adam's step for each coordinate."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from optax.tree import where

from mso_jax import domains
from mso_jax._core import trees
from mso_jax._core.checks import check_between
from mso_jax._core.trees import Tree
from mso_jax.domains import Domains, Terms
from mso_jax.minmax.explore import next_caution
from mso_jax.minmax.hyperparameters import check_step, reusable, value_at
from mso_jax.minmax.method import MethodState, method


class Memory(NamedTuple):
    iteration: jax.Array
    caution: jax.Array
    evals: jax.Array  # the finite ones
    mean: Tree  # of F, corrected for its start at zero
    mean_square: Tree


def _widened(tree: Tree) -> Tree:
    """Slow averages need at least float32."""
    return jax.tree.map(lambda x: jnp.asarray(x, "f8" if jnp.result_type(x) == jnp.float64 else "f4"), tree)


def _init(params: Tree) -> MethodState:
    zeros, one = optax.tree.zeros_like, jnp.ones((), trees.scalar_dtype(params))
    memory = Memory(jnp.int32(0), one, jnp.int32(0), zeros(_widened(params)), zeros(_widened(params)))
    return MethodState(jnp.int32(0), zeros(params), memory)


def _average(old: Tree, new: Tree, decay: ArrayLike, count: jax.Array) -> Tree:
    decay = jnp.asarray(decay, trees.scalar_dtype(old))
    share = (1 - decay) / (1 - decay ** count.astype(decay.dtype))
    return trees.add_scaled(old, share, optax.tree.sub(new, old))


@reusable
def extra_adam(
    learning_rate: optax.ScalarOrSchedule,
    domain: Domains = None,
    *,
    penalty: Terms = None,
    b1: ArrayLike = 0.0,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
) -> optax.GradientTransformationExtraArgs:
    """ExtraAdam (Gidel et al., ICLR 2019): `w = P(z - s m)`, then `z <- P(z - s m)` with the moments from w.

    m is Adam's mean of F, and `s = learning_rate / (sqrt(mean of F^2) + eps)` a step for each coordinate. P
    projects in the metric of those steps, so the fixed points are the solutions on every domain. A non-finite
    F is left out of the moments, and sends the method back to its last anchor with a shorter step. Two updates
    make one iteration. Put it last in a chain.

    Args:
        learning_rate: A number or a schedule over iterations.
        domain: The feasible set that P projects onto.
        penalty: A non-smooth term, such as `L1(weight)`. P is then its proximal step.
        b1: The decay of the mean. Momentum undoes the look-ahead: at 0.5 or more, `min max xy` is not solved.
        b2: The decay of the mean square.
        eps: Keeps the step finite.
    """
    check_step("learning_rate", learning_rate)
    for name, decay in {"b1": b1, "b2": b2}.items():
        check_between(name, decay, -1, 1)
    check_between("eps", eps, low=0)

    def move(value: Tree, state: MethodState, params: Tree, terms: Terms, constrained: bool) -> tuple[Tree, Any]:
        old, value, at_anchor = state.memory, trees.cast_like(value, state.memory.mean), state.phase == 0
        finite = jnp.isfinite(trees.dot(value, value))
        anchor = where(at_anchor & (finite | (old.evals == 0)), params, state.anchor)

        evals = optax.safe_increment(old.evals)
        mean = _average(old.mean, value, b1, evals)
        mean_square = _average(old.mean_square, jax.tree.map(jnp.square, value), b2, evals)
        rate = old.caution * value_at(learning_rate, old.iteration, old.caution.dtype)
        steps = jax.tree.map(lambda x: rate.astype(x.dtype) / (jnp.sqrt(x) + jnp.asarray(eps, x.dtype)), mean_square)
        steps = domains.usable_steps(terms, steps)
        asked = jax.tree.map(lambda z, step, m: z - step * m, _widened(anchor), steps, mean)
        target = where(finite, trees.cast_like(domains.prox(terms, asked, steps), params), anchor)

        finished = finite & ~at_anchor
        moments = where(finite, (evals, mean, mean_square), (old.evals, old.mean, old.mean_square))
        new = Memory(old.iteration + finished.astype(jnp.int32), next_caution(old.caution, ~finite, finished), *moments)
        return optax.tree.sub(target, params), MethodState((finite & at_anchor).astype(jnp.int32), anchor, new)

    return method(_init, move, domain, penalty)
