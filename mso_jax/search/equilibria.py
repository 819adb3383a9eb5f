"""All the solutions of a game or variational inequality."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from mso_jax._core import trees
from mso_jax._core.functions import full_precision
from mso_jax._core.trees import Tree
from mso_jax.domains import Domains
from mso_jax.domains.constraints import Constraints
from mso_jax.minmax.operators import Operator
from mso_jax.search.found import Equilibria
from mso_jax.search.local.lifted import LiftedNewton
from mso_jax.search.local.newton import Newton
from mso_jax.search.searching import Details, Request, bind, bind_constraints, check_dense, search
from mso_jax.search.space import Space


def find_equilibria(
    F: Operator,
    domain: Domains,
    key: jax.Array,
    args: tuple[Any, ...] = (),
    *,
    constraints: Constraints | None = None,
    max_evals: float | None = None,
    size: int | None = None,
    args_axes: Any = None,
    starts: Tree = None,
    explore: bool = True,
    time_limit: float | None = None,
    progress: bool | None = None,
    mesh: Mesh | None = None,
) -> Equilibria:
    """The points of a domain at which `F(z, *args)` is zero or absorbed by the constraints.

    These include the solutions that first-order dynamics avoid, and those that a bound creates, which `at_bound`
    marks; for zeros of F alone, use `find_roots`. Local Nash equilibria come first. The players are z's children:
    the entries of a tuple or dict, or of an array's first axis.

    F is a differentiable operator of at most 1,000 variables; see `game_operator` and `saddle_operator`. Its Jacobian
    counts as one evaluation for each variable. The players share any `constraints`, and their multipliers, which gives
    the variational equilibria. The other arguments are those of `find_minima`.
    """
    request = Request(
        domain, key, args, max_evals, size, args_axes, starts, explore, time_limit, progress, mesh, constraints
    )
    space, function, own_args = bind(request, F, "F")
    check_dense(space)
    if (limits := bind_constraints(request)) is None:
        listing = search(Newton(function, space), own_args, request, _describe)
    else:
        listing = search(LiftedNewton(function, space, constraints=limits), own_args, request, _describe_constrained)
    return Equilibria(**listing.fields(space))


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
    space, (field, rounding), epsilon, span = method.space, method.field(z), trees.epsilon(z), method.space.span(z)
    basis = jnp.eye(space.size, dtype=z.dtype)[own]

    def tangent(x: jax.Array) -> jax.Array:
        return space.tangent(x, method.field(x)[0]) * span

    with full_precision():
        face = jax.vmap(lambda v: space.along_face(z, field, v))(basis)
        hessian = jax.vmap(lambda v: jax.jvp(tangent, (z,), (v * span,))[1])(face) @ face.T
        axes = jnp.linalg.eigh(jnp.nan_to_num(hessian))[1].T @ basis

    def gains(direction: jax.Array) -> jax.Array:
        moved = space.project(z + epsilon**0.25 / 2 * direction * span)
        mean, move = (field + method.field(moved)[0])[own] / 2, (moved - z)[own]  # the trapezoid rule
        noise = (2 * jnp.abs(space.tangent(z, field)) + rounding)[own] * jnp.abs(move) + 4 * epsilon * jnp.abs(
            mean * z[own]
        )
        return trees.dot(mean, move) < -noise.sum()

    return jax.vmap(gains)(jnp.concatenate([axes, -axes])).any()


def _describe(method: Newton, z: jax.Array) -> Details:
    space, players = method.space, _player_positions(method.space)
    gains = [
        jax.vmap(lambda own: _can_gain(method, z, own))(np.stack([own for own in players if len(own) == size]))
        for size in {len(own) for own in players}
    ]
    field, rounding = method.field(z)
    tangent = space.tangent(z, field)
    error = 4 * trees.largest(tangent) + rounding + 64 * trees.epsilon(z) * space.span(z) / method.task.weights
    at_bound = jnp.any(jnp.abs(field - tangent) > error)
    return {"residuals": trees.norm(tangent), "is_nash": ~jnp.concatenate(gains).any(), "at_bound": at_bound}


def _describe_constrained(method: LiftedNewton, z: jax.Array) -> Details:
    multipliers = method.multipliers(z)
    details = _describe(method.held_at(z, multipliers), z) | method.limits.details(z, multipliers)
    return details | {"at_bound": details["at_bound"] | method.limits.are_touched(z)}
