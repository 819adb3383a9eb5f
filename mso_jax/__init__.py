"""Min-max solvers and all-optima search on JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from mso_jax import problems
from mso_jax.domains import L1, Ball, Box, Domain, Entropy, GroupL2, Penalty, Periodic, Simplex, Sphere
from mso_jax.domains.constraints import Constraints, Multipliers
from mso_jax.learned.family import Family
from mso_jax.minmax.auto_eg import auto_eg
from mso_jax.minmax.bounds import n_step_bound, n_step_sizes
from mso_jax.minmax.explore import Decision, Rule
from mso_jax.minmax.extra_adam import extra_adam
from mso_jax.minmax.extragradient import eg_plus, extragradient
from mso_jax.minmax.gda import gda
from mso_jax.minmax.mdeg import mdeg
from mso_jax.minmax.method import iterate
from mso_jax.minmax.n_step_eg import adaptive_eg_plus, n_step_eg
from mso_jax.minmax.operators import ascend, game_operator, saddle_operator
from mso_jax.minmax.proximal_eg import proximal_eg
from mso_jax.search.found import Equilibria, Minima, Roots
from mso_jax.solving.diagnosis import Diagnosis, diagnose
from mso_jax.solving.solution import Solution, Status
from mso_jax.solving.solve import solve, solve_batch

if TYPE_CHECKING:
    from mso_jax.learned.operator import ProxOperator, load_prox
    from mso_jax.learned.trainer import TrainingError
    from mso_jax.learned.training import train_gol, train_prox
    from mso_jax.search.certificate import best_responses
    from mso_jax.search.equilibria import find_equilibria
    from mso_jax.search.minima import find_minima
    from mso_jax.search.objectives import black_box, least_squares
    from mso_jax.search.particles import particle_descent
    from mso_jax.search.roots import find_roots
    from mso_jax.search.witness import witness_metrics

# These load Flax or SciPy, which take longer to import than the rest of the package.
_ON_FIRST_USE = {
    "ProxOperator": "learned.operator",
    "load_prox": "learned.operator",
    "TrainingError": "learned.trainer",
    "train_gol": "learned.training",
    "train_prox": "learned.training",
    "best_responses": "search.certificate",
    "find_equilibria": "search.equilibria",
    "find_minima": "search.minima",
    "particle_descent": "search.particles",
    "witness_metrics": "search.witness",
    "find_roots": "search.roots",
    "least_squares": "search.objectives",
    "black_box": "search.objectives",
}

__all__ = [
    "L1",
    "Ball",
    "Box",
    "Constraints",
    "Decision",
    "Diagnosis",
    "Domain",
    "Entropy",
    "Equilibria",
    "Family",
    "GroupL2",
    "Minima",
    "Multipliers",
    "Penalty",
    "Periodic",
    "ProxOperator",
    "Roots",
    "Rule",
    "Simplex",
    "Solution",
    "Sphere",
    "Status",
    "TrainingError",
    "adaptive_eg_plus",
    "ascend",
    "auto_eg",
    "best_responses",
    "black_box",
    "diagnose",
    "eg_plus",
    "extra_adam",
    "extragradient",
    "find_equilibria",
    "find_minima",
    "find_roots",
    "game_operator",
    "gda",
    "iterate",
    "least_squares",
    "load_prox",
    "mdeg",
    "n_step_bound",
    "n_step_eg",
    "n_step_sizes",
    "particle_descent",
    "problems",
    "proximal_eg",
    "saddle_operator",
    "solve",
    "solve_batch",
    "train_gol",
    "train_prox",
    "witness_metrics",
]


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_ON_FIRST_USE[name]}"), name)


def __dir__() -> list[str]:
    return __all__
