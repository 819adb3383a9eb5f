"""`Constraints` as a search sees them: one flat vector, and what its slopes say of a point."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from optax.tree import where

from mso_jax._core import trees
from mso_jax._core.functions import BoundFunction, full_precision
from mso_jax._core.linear import solve_dense
from mso_jax.domains.constraints import Multipliers, excess
from mso_jax.search.space import Space

_FITTING_PASSES = 20  # for the multipliers; a few do, unless more constraints are active than there are variables
_MOST_PLAY = 0.01  # of the span
_LEAST_PRESSURE = 400  # roundings of the slope: rounding alone can give a smaller multiplier
_ACTIVE_MARGIN = 8  # times the slack: a constraint this near its limit may have a multiplier


class Linearised(NamedTuple):
    """Each field has a row for each constraint."""

    values: jax.Array
    normals: jax.Array
    sizes: jax.Array  # the change over one span
    rounding: jax.Array  # what one rounding of the point does

    @property
    def slack(self) -> jax.Array:
        """The violation that counts as none. It allows for rounding in terms that cancel."""
        return self.rounding / trees.epsilon(self.rounding) ** 0.25


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Limits:
    """The constraints of one task, on flat points. Equalities come first."""

    function: BoundFunction  # a point to `Multipliers` of values
    space: Space
    args: Any = None

    @property
    def _form(self) -> Multipliers:
        return jax.tree.unflatten(self.function.trace.output, self.function.trace.program.out_avals)

    @property
    def count(self) -> int:
        return trees.size(self._form)

    @property
    def floor(self) -> np.ndarray:
        """The least that each multiplier can be."""
        return np.repeat([-np.inf, 0], [trees.size(kind) for kind in self._form]).astype(self.space.dtype)

    def values(self, x: jax.Array) -> jax.Array:
        leaves = jax.tree.leaves(self.function(self.space.unflatten(x), self.args))
        return jnp.concatenate([jnp.ravel(leaf) for leaf in leaves]).astype(x.dtype)

    def excess(self, values: jax.Array) -> jax.Array:
        """The part of each value that breaks its constraint."""
        return jnp.maximum(values, self.floor)

    def linearised(self, x: jax.Array) -> Linearised:
        normals, values = jax.jacrev(lambda x: (self.values(x),) * 2, has_aux=True)(x)
        normals, span = jnp.where(jnp.isfinite(normals), normals, 0), self.space.span(x)
        terms = jnp.sum(jnp.abs(normals) * self.space.term_sizes(x)[None], axis=1)
        sizes = jnp.linalg.norm(normals * span[None], axis=1)
        return Linearised(values, normals, sizes, trees.epsilon(x) * terms)

    def are_met(self, at: Linearised) -> jax.Array:
        return jnp.all(jnp.abs(self.excess(at.values)) <= at.slack)

    def active(self, at: Linearised) -> jax.Array:
        return (at.values >= -_ACTIVE_MARGIN * at.slack) | np.isinf(self.floor)

    def bind(self, pressures: jax.Array) -> jax.Array:
        """Which are equalities or are pressed on, given multipliers in units that make them about 1."""
        return (pressures > _LEAST_PRESSURE * trees.epsilon(pressures)) | np.isinf(self.floor)

    def are_touched(self, x: jax.Array) -> jax.Array:
        """Whether an inequality is active."""
        return jnp.any(self.active(self.linearised(x)) & (self.floor == 0))

    def multipliers(self, x: jax.Array, at: Linearised, field: jax.Array, passes: int = _FITTING_PASSES) -> jax.Array:
        """Those of the active constraints that leave the least of `field`, by damped Newton steps."""
        space, span, active = self.space, self.space.span(x), self.active(at)
        normals = jnp.where(active[:, None], trees.divide(at.normals, at.sizes[:, None]), 0)
        unit = trees.largest(field * span)

        def total(weights: jax.Array) -> jax.Array:
            return trees.divide(field, unit) + weights @ normals

        def left(weights: jax.Array) -> jax.Array:
            return space.tangent(x, total(weights)) * span

        def improve(_: Any, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            weights, damping = carry
            slopes = (normals * span[None]) @ left(weights)
            free = (weights > self.floor) | (slopes < 0)
            rows = jax.vmap(lambda normal: space.along_face(x, total(weights), normal) * span)(normals) * free[:, None]
            step = solve_dense(rows @ rows.T + damping * jnp.eye(len(rows), dtype=x.dtype), slopes * free)
            trial = jnp.maximum(weights - step, self.floor)
            better = trees.norm(left(trial)) < trees.norm(left(weights))
            return where(better, (trial, jnp.maximum(damping / 30, 8 * trees.epsilon(x))), (weights, 10 * damping))

        with full_precision():
            first = jnp.zeros_like(at.values), jnp.full((), 0.01, x.dtype)
            weights = jax.lax.fori_loop(0, passes, improve, first)[0]
        return trees.divide(weights * unit, at.sizes)

    def play(self, x: jax.Array, at: Linearised) -> jax.Array:
        """How far each coordinate can move within the slack of the active constraints."""
        span, weights = self.space.span(x), jnp.where(self.active(at), trees.divide(1, at.sizes), 0)
        inverse = jnp.linalg.pinv(at.normals * weights[:, None] * span[None], rtol=trees.epsilon(x) ** 0.5)
        return jnp.minimum(jnp.sum(jnp.abs(inverse) * (weights * at.slack)[None], axis=1), _MOST_PLAY) * span

    def penalty(self, x: jax.Array, multipliers: jax.Array, stiffness: jax.Array) -> jax.Array:
        """What the augmented Lagrangian adds to f. It is at most 0 on feasible points, and 0 at a solution."""
        values = jnp.maximum(self.values(x), self.floor - trees.divide(multipliers, stiffness))
        return jnp.sum(values * (multipliers + stiffness / 2 * values))

    def details(self, x: jax.Array, multipliers: jax.Array | None) -> dict[str, Any]:
        """The attributes that a constrained result has."""
        values = self.function(self.space.unflatten(x), self.args)
        if multipliers is not None:
            leaves, structure = jax.tree.flatten(values)
            pieces = jnp.split(multipliers, np.cumsum([leaf.size for leaf in leaves])[:-1])
            multipliers = jax.tree.unflatten(structure, map(jnp.reshape, pieces, map(np.shape, leaves)))
        return {"multipliers": multipliers, "violation": trees.largest(excess(values))}
