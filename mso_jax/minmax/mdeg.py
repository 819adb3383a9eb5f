"""Max-distance extragradient."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from mso_jax._core import trees
from mso_jax._core.trees import Tree
from mso_jax.domains import Domains, Terms
from mso_jax.minmax.explore import MAX_TRIALS, Decision, HalfSpace, Rule, Trial
from mso_jax.minmax.hyperparameters import check_projection, check_step, reusable

_MIN_GAIN = 1e-3  # of a step's length


class Farthest(NamedTuple):
    """The most distant half-space of this exploration, and the anchor that it leads to."""

    distance: jax.Array
    next_anchor: Tree

    @classmethod
    def blank(cls, params: Tree) -> "Farthest":
        return cls(jnp.zeros((), trees.scalar_dtype(params)), optax.tree.zeros_like(params))

    def consider(
        self, cut: HalfSpace, candidate: Tree, step: jax.Array, first: jax.Array
    ) -> tuple[jax.Array, "Farthest"]:
        """Whether `cut` is farther, and the record after seeing it and the anchor that it leads to."""
        farther = first | (cut.distance - self.distance > _MIN_GAIN * step * cut.field_norm)
        farther = trees.once(farther)
        return farther, Farthest(cut.distance, optax.tree.where(farther, candidate, self.next_anchor))


@reusable
def mdeg(
    step_size: optax.ScalarOrSchedule,
    rho: ArrayLike = 0.0,
    relaxation: ArrayLike = 1.0,
    *,
    domain: Domains = None,
    penalty: Terms = None,
) -> optax.GradientTransformationExtraArgs:
    """Max-distance extragradient, which escapes limit cycles but has no general guarantee.

    Explores `w_i = P(w_(i-1) - g F(w_(i-1)))` while the distance from z to w_i's half-space grows by
    more than `1e-3 g |F(w_i)|`, for at most 100 steps. It then projects z onto the last half-space that
    improved, or moves z to that point if z is inside it. The slides of Fan, Li and Chen (ICLR 2024) give
    only the idea; this rule is a reconstruction that reproduces their examples.

    Args:
        step_size: g, a number or a schedule over iterations; about 1/L.
        rho: The weak Minty constant to assume. Keep it at 0 or above `-1 / (2 L)`.
        relaxation: The multiple of the projection to take, in (0, 2).
        domain: The feasible set that P projects onto.
        penalty: A non-smooth term, such as `L1(weight)`. P is then its proximal step.
    """
    check_step("step_size", step_size)
    check_projection(rho, relaxation)

    def decide(trial: Trial, record: Farthest) -> Decision:
        cut = trial.half_space(rho)
        candidate = optax.tree.where(cut.alpha > 0, cut.projection(relaxation), trial.point)
        farther, record = record.consider(cut, candidate, trial.step, trial.phase <= 1)
        return Decision(farther & (trial.phase < MAX_TRIALS), record.next_anchor, record)

    return Rule([step_size], decide, Farthest.blank).method(domain=domain, penalty=penalty)
