"""Extragradient and EG+: one trial point, then a fixed step from the anchor."""

from typing import Any

import optax

from mso_jax.domains import Domains, Terms
from mso_jax.minmax.explore import Decision, Rule, Trial
from mso_jax.minmax.hyperparameters import check_step, reusable, value_at


@reusable
def eg_plus(
    step_size: optax.ScalarOrSchedule,
    update_size: optax.ScalarOrSchedule,
    *,
    domain: Domains = None,
    penalty: Terms = None,
) -> optax.GradientTransformationExtraArgs:
    """EG+: `w = P(z - g F(z))`, then `z <- P(z - a F(w))`, usually with a < g.

    Converges for `g < 1/L` and `a < 2 (rho + g / (1 + g L))`. Two updates make one iteration.

    Args:
        step_size: g, a number or a schedule over iterations.
        update_size: a, a number or a schedule over iterations.
        domain: The feasible set that P projects onto.
        penalty: A non-smooth term, such as `L1(weight)`. P is then its proximal step.
    """
    check_step("step_size", step_size)
    check_step("update_size", update_size)

    def decide(trial: Trial, notes: Any) -> Decision:
        length = value_at(update_size, trial.iteration, trial.step.dtype)
        return Decision(trial.phase < 1, trial.step_from_anchor(length))

    return Rule([step_size], decide, uses_normal=False, from_anchor=True).method(domain=domain, penalty=penalty)


def extragradient(
    step_size: optax.ScalarOrSchedule, *, domain: Domains = None, penalty: Terms = None
) -> optax.GradientTransformationExtraArgs:
    """Korpelevich's extragradient: `w = P(z - g F(z))`, then `z <- P(z - g F(w))`.

    Converges for `rho >= 0` and `g < 1/L`. Two updates make one iteration. Put it last in a chain.

    Args:
        step_size: g, a number or a schedule over iterations.
        domain: The feasible set that P projects onto.
        penalty: A non-smooth term, such as `L1(weight)`. P is then its proximal step.

    Examples:
        >>> import jax.numpy as jnp
        >>> tx, z = extragradient(0.5), jnp.array([1.0, 1.0])
        >>> state = tx.init(z)
        >>> for _ in range(2):
        ...     updates, state = tx.update(jnp.array([z[1], -z[0]]), state, z)
        ...     z = optax.apply_updates(z, updates)
        >>> z.tolist()
        [0.25, 1.25]
    """
    return eg_plus(step_size, step_size, domain=domain, penalty=penalty)
