"""Min-max solvers and all-optima search on JAX."""

from mso_jax import problems
from mso_jax.domains import Ball, Box, Simplex, Sphere
from mso_jax.minmax.auto_eg import auto_eg
from mso_jax.minmax.bounds import n_step_bound, n_step_sizes
from mso_jax.minmax.extragradient import eg_plus, extragradient
from mso_jax.minmax.gda import gda
from mso_jax.minmax.mdeg import mdeg
from mso_jax.minmax.method import iterate
from mso_jax.minmax.n_step_eg import adaptive_eg_plus, n_step_eg
from mso_jax.minmax.operators import ascend, game_operator, saddle_operator
from mso_jax.minmax.proximal_eg import proximal_eg
from mso_jax.solving.solution import Solution, Status
from mso_jax.solving.solve import solve, solve_batch
