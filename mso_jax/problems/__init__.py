"""Published test problems and families, with their constants."""

from mso_jax.problems.arms import arm
from mso_jax.problems.conics import conic
from mso_jax.problems.games import Problem, forsaken, global_forsaken, polar, quadratic, wells

__all__ = ["Problem", "arm", "conic", "forsaken", "global_forsaken", "polar", "quadratic", "wells"]
