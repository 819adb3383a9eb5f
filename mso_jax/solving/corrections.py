"""The Newton correction at a point, in units that the point and F's slopes give each coordinate."""

import enum
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from mso_jax._core import linear, trees
from mso_jax.solving.precise import Flat, scattered

_PROBES = 2  # that estimate the rows of a Jacobian too large to form


class Solver(enum.Enum):
    """How the linear system is solved. The value is the number of Krylov vectors."""

    LU = 0
    SVD = -1  # also where solutions are not isolated
    SHORT_KRYLOV = 16
    LONG_KRYLOV = 40

    @property
    def is_dense(self) -> bool:
        return self.value <= 0

    def products(self, size: int) -> int:
        """With the Jacobian, for one correction."""
        return size if self.is_dense else self.value + 4 * _PROBES + 3


class Slope(NamedTuple):
    """F's Jacobian J."""

    times: Callable[[jax.Array], jax.Array]
    row_sizes: Callable[[jax.Array], jax.Array]  # about |J| v
    column_peaks: Callable[[jax.Array], jax.Array]  # about the largest |J_ij| w_i over i
    matrix: jax.Array | None

    @classmethod
    def dense(cls, matrix: jax.Array) -> "Slope":
        return cls(
            lambda v: jnp.sum(matrix * v[None], axis=1),
            lambda v: jnp.sum(jnp.abs(matrix) * v[None], axis=1),
            lambda w: jnp.max(jnp.abs(matrix) * w[:, None], axis=0),
            matrix,
        )

    @classmethod
    def probed(cls, times: Callable[[jax.Array], jax.Array]) -> "Slope":
        """Columns are judged by rows, which is right for gradients and games."""

        def row_sizes(v: jax.Array) -> jax.Array:
            return jnp.abs(jax.lax.map(times, scattered(v.size, _PROBES, v.dtype) * v[None])).max(axis=0)

        return cls(times, row_sizes, row_sizes, None)


class Correction(NamedTuple):
    unit: jax.Array
    terms: jax.Array
    residual: jax.Array  # what the constraints leave of F, over its terms
    leftover: jax.Array  # the largest part of that which no move removes
    move: jax.Array  # to be subtracted, in units
    doubt: jax.Array  # how much rounding in F can change that
    isolated: jax.Array  # whether the Jacobian is known to have full rank
    next_point: jax.Array  # with its zeros exact


def noise(flat: Flat) -> float:
    """The share of a row's terms below which a slope or a leftover is taken for zero.

    It is some hundred rounding errors. Float32 has no room for so many above what the doubt rules out.
    """
    return min(500 * flat.epsilon, 1e-6)


def units(slope: Slope, value: jax.Array, size: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each coordinate's unit, and the size of the terms in each row of F.

    The unit is the coordinate's size, or the size at which it would first matter in some row, if that is more.
    """
    first_terms = slope.row_sizes(size) + jnp.abs(value)
    unit = jnp.maximum(size, trees.divide(1, slope.column_peaks(trees.divide(1, first_terms))))
    unit = jnp.where((unit > 0) & jnp.isfinite(unit), unit, 1)
    return unit, slope.row_sizes(unit) + jnp.abs(value)


def correction(flat: Flat, z: jax.Array, value: jax.Array, slope: Slope, size: jax.Array, solver: Solver) -> Correction:
    """Newton's step on `z - prox(z - steps F(z))`, whose zeros are the solutions."""
    unit, terms = units(slope, value, size)
    own_steps = steps = flat.usable(unit / jnp.where(terms > 0, terms, 1))
    if solver is Solver.SHORT_KRYLOV:  # first-order steps of one length got here, so those suit a few Krylov steps
        steps = jnp.full_like(z, trees.norm(unit) / trees.norm(terms))
    arrival, prox_slope = jax.linearize(lambda h: flat.prox(h, steps), displaced := z - steps * value)
    residual = (steps * value + (displaced - arrival)) / unit  # `z - arrival` would round a small F away

    def change(move: jax.Array, change_in_f: jax.Array) -> jax.Array:
        return move - prox_slope(unit * move - steps * change_in_f) / unit

    if slope.matrix is None:
        # In this metric a monotone F stays monotone, which restarted GMRES needs.
        metric = unit / jnp.sqrt(steps)

        def apply(vector: jax.Array) -> jax.Array:
            return metric * change(vector / metric, slope.times(unit * vector / metric))

        move = linear.krylov_cycle(apply, metric * residual, solver.value) / metric
        doubt, isolated = jnp.zeros_like(z), jnp.array(False)
    else:
        system = jax.vmap(change, 1, 1)(jnp.eye(z.size, dtype=z.dtype), slope.matrix * unit[None])
        targets = jnp.stack([residual, flat.epsilon * scattered(z.size, 1, z.dtype)[0]], axis=1)
        move, doubt = _by_factors(system, targets, solver, noise(flat)).T
        isolated = trees.largest(jnp.sum(system * doubt[None], axis=1) - targets[:, 1]) < 0.01 * flat.epsilon
    change_in_f = slope.times(unit * move)
    leftover = residual - change(move, change_in_f)
    next_point = flat.prox(z - unit * (move - leftover) - steps * (value - change_in_f), steps)
    residual, leftover = residual * (own_steps / steps), leftover * (own_steps / steps)
    return Correction(unit, terms, residual, trees.largest(leftover), move, jnp.abs(doubt), isolated, next_point)


def _by_factors(system: jax.Array, targets: jax.Array, solver: Solver, cutoff: float) -> jax.Array:
    if solver is Solver.LU:
        return jax.vmap(linear.solver(system), 1, 1)(targets)
    return jnp.matmul(jnp.linalg.pinv(jnp.nan_to_num(system), rtol=cutoff), targets, precision="highest")
