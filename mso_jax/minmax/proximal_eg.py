"""Proximal extragradient."""

from typing import Any

import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from mso_jax.domains import Domains, Terms
from mso_jax.minmax.explore import Decision, Rule, Trial
from mso_jax.minmax.hyperparameters import check_projection, check_step, reusable

# The inner loop needs about log(1/(1 - gL)) / (1 - gL) trials; this covers gL up to 0.999.
_MAX_TRIALS = 10_000


@reusable
def proximal_eg(
    step_size: optax.ScalarOrSchedule,
    rho: ArrayLike,
    relaxation: ArrayLike = 1.0,
    *,
    domain: Domains = None,
    penalty: Terms = None,
) -> optax.GradientTransformationExtraArgs:
    """Proximal extragradient, guaranteed for every `rho > -1/L`.

    Iterates `w_i = P(z - g F(w_(i-1)))` towards the proximal point of z until `alpha >= (g + rho) / 2`,
    then projects z onto that point's half-space. Converges for `-rho < g < 1/L`.

    Args:
        step_size: g, a number or a schedule over iterations; `(1/L - rho) / 2` is a good choice for rho < 0.
        rho: A lower bound on the weak Minty constant.
        relaxation: The multiple of the projection to take, in (0, 2).
        domain: The feasible set that P projects onto.
        penalty: A non-smooth term, such as `L1(weight)`. P is then its proximal step.
    """
    check_step("step_size", step_size)
    check_projection(rho, relaxation)
    if isinstance(step_size, float | int) and isinstance(rho, float | int) and step_size <= -rho:
        raise ValueError(f"step_size must exceed -rho = {-rho:g} (and stay below 1/L), got {step_size:g}")

    def decide(trial: Trial, notes: Any) -> Decision:
        cut = trial.half_space(rho)
        enough = cut.alpha >= (trial.step + jnp.asarray(rho, trial.step.dtype)) / 2
        explore = ~enough & (cut.field_norm > 0) & (trial.phase < _MAX_TRIALS)
        return Decision(explore, cut.projection(relaxation))

    return Rule([step_size], decide, from_anchor=True).method(domain=domain, penalty=penalty)
