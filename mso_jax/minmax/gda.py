"""Gradient descent-ascent."""

import jax.numpy as jnp
import optax

from mso_jax import domains
from mso_jax._core import trees
from mso_jax._core.trees import Tree
from mso_jax.domains import Domains, Terms
from mso_jax.minmax.hyperparameters import check_step, reusable, value_at
from mso_jax.minmax.method import method


@reusable
def gda(
    step_size: optax.ScalarOrSchedule, *, domain: Domains = None, penalty: Terms = None
) -> optax.GradientTransformationExtraArgs:
    """Gradient descent-ascent: `z <- P(z - g F(z))`.

    Converges for strongly monotone F and a small enough step. It spirals outwards on `min max xy`.

    Args:
        step_size: g, a number or a schedule.
        domain: The feasible set that P projects onto.
        penalty: A non-smooth term, such as `L1(weight)`. P is then its proximal step.
    """
    check_step("step_size", step_size)

    def init(params: Tree) -> optax.ScaleByScheduleState:
        return optax.ScaleByScheduleState(jnp.zeros((), jnp.int32))

    def move(
        value: Tree, state: optax.ScaleByScheduleState, params: Tree, terms: Terms, constrained: bool
    ) -> tuple[Tree, optax.ScaleByScheduleState]:
        step = value_at(step_size, state.count, trees.scalar_dtype(params))
        target = domains.prox(terms, trees.add_scaled(params, -step, value), step)
        return optax.tree.sub(target, params), optax.ScaleByScheduleState(optax.safe_increment(state.count))

    return method(init, move, domain, penalty)
