"""All the solutions of a game or variational inequality."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from mso_jax._core import trees
from mso_jax._core.functions import BoundFunction, full_precision
from mso_jax.domains import Domains
from mso_jax.engine.compiling import tuned_jit
from mso_jax.engine.cpu.lapack import with_inline_lapack
from mso_jax.minmax.operators import Operator
from mso_jax.search.found import Equilibria
from mso_jax.search.local.base import in_batches
from mso_jax.search.local.newton import Newton
from mso_jax.search.multistart import DEFAULT_MAX_EVALS, search
from mso_jax.search.space import Space

MAX_VARIABLES = 1000


def find_equilibria(
    F: Operator,
    domain: Domains,
    key: jax.Array,
    args: tuple[Any, ...] = (),
    *,
    max_evals: float = DEFAULT_MAX_EVALS,
    mesh: Mesh | None = None,
) -> Equilibria:
    """The points of a bounded domain at which `F(z, *args)` is zero or absorbed by the constraints.

    These include the solutions that first-order dynamics avoid, and those that the boundary creates. Local
    Nash equilibria come first. The players are z's children: the entries of a tuple or dict, or of an
    array's first axis. It stops as `find_minima` does, and is likewise called outside `jit`.

    Args:
        F: A differentiable operator; see `game_operator` and `saddle_operator`.
        domain: The players' feasible sets, with at most 1,000 variables in all.
        key: A random key.
        args: Further arguments of F.
        max_evals: The budget; a Jacobian counts as one evaluation for each variable.
        mesh: Devices to split each round of starts over.
    """
    space = Space.of(domain)
    if space.size > MAX_VARIABLES:
        raise ValueError(f"domain has {space.size} variables, over the limit of {MAX_VARIABLES}; use solve_batch")
    method = Newton(BoundFunction.of(F, args, "F", space.example), space, None)
    method = dataclasses.replace(method, step_size=_balanced_step(method, key))
    found, effort = search(method, key, max_evals, None, mesh)
    residuals, is_nash = in_batches(lambda rows: _assess(method, rows), 16, np.vstack([found.points, space.center]))
    order = np.lexsort((*np.round(found.coordinates, 4).T[::-1], ~is_nash[:-1]))
    found = found.take(order)
    return Equilibria(
        points=space.unflatten(found.points),
        isolated=found.isolated,
        shares=found.hits / effort.starts,
        effort=effort,
        residuals=residuals[order],
        is_nash=is_nash[order],
    )


@tuned_jit
def _balanced_step(method: Newton, key: jax.Array) -> jax.Array:
    """For each part of the domain, a step that takes a typical F about across it."""
    space = method.space
    fields = jax.vmap(method.field)(space.sample(key, 64))

    def step(samples: jax.Array, extent: jax.Array) -> jax.Array:
        sizes = jnp.abs(samples / extent).reshape(len(samples), -1).max(axis=1)
        typical = jnp.nanmedian(jnp.where(jnp.isfinite(sizes) & (sizes > 0), sizes, jnp.nan))
        return jnp.full_like(extent, jnp.where(typical > 0, 0.5 / typical, 1))

    return space.flatten(jax.tree.map(step, space.unflatten(fields), space.unflatten(space.extent)))


def _player_positions(space: Space) -> list[np.ndarray]:
    positions = space.unflatten(np.arange(space.size))
    if isinstance(positions, np.ndarray):
        return [np.ravel(row) for row in np.atleast_1d(positions)]
    children = jax.tree.leaves(positions, is_leaf=lambda node: node is not positions)
    return [np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(child)]) for child in children]


def _can_gain(method: Newton, z: jax.Array, own: jax.Array) -> jax.Array:
    """Whether the player at positions `own` lowers its loss by a small move.

    It tries the axes of its own Hessian both ways, which also catches a flat maximum or an inflection.
    """
    space, field, epsilon = method.space, method.field(z), trees.epsilon(z)
    basis = jnp.eye(space.size, dtype=z.dtype)[own]

    def tangent(x: jax.Array) -> jax.Array:
        return space.tangent(x, method.field(x)) * space.extent

    with full_precision():
        face = jax.vmap(lambda v: space.along_face(z, field, v))(basis)
        hessian = jax.vmap(lambda v: jax.jvp(tangent, (z,), (v * space.extent,))[1])(face) @ face.T
        axes = jnp.linalg.eigh(jnp.nan_to_num(hessian))[1].T @ basis

    def gains(direction: jax.Array) -> jax.Array:
        moved = space.project(z + epsilon**0.25 / 2 * direction * space.extent)
        mean, move = (field + method.field(moved))[own] / 2, (moved - z)[own]  # the trapezoid rule
        noise = 2 * jnp.abs(space.tangent(z, field)[own] * move) + 4 * epsilon * jnp.abs(mean * z[own])
        return trees.dot(mean, move) < -noise.sum()

    return jax.vmap(gains)(jnp.concatenate([axes, -axes])).any()


@tuned_jit
def _assess(method: Newton, points: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The residual at each point, and whether it is a local Nash equilibrium."""
    players = _player_positions(method.space)

    def assess(z: jax.Array) -> tuple[jax.Array, jax.Array]:
        gains = [
            jax.vmap(lambda own: _can_gain(method, z, own))(np.stack([own for own in players if len(own) == size]))
            for size in {len(own) for own in players}
        ]
        return trees.norm(method.space.tangent(z, method.field(z))), ~jnp.concatenate(gains).any()

    return with_inline_lapack(jax.vmap(assess))(points)
