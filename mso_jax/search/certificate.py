"""What each player of a game could gain by a best response."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mso_jax import domains
from mso_jax._core import trees
from mso_jax._core.checks import scalar_valued
from mso_jax._core.functions import BoundFunction
from mso_jax._core.trees import Tree
from mso_jax.domains import Box, Domains
from mso_jax.engine.compiling import tuned_jit
from mso_jax.minmax.method import declared_domain
from mso_jax.minmax.operators import packed_like, players_of
from mso_jax.search.minima import find_minima

# Of the steps along the gradient, over |x| + 1. The longest reaches the corner at which a linear loss is least.
_RAY = np.append(0, np.geomspace(1e-3, 1e6, 10))


@dataclasses.dataclass(frozen=True)
class BestResponses:
    """What `best_responses` returns.

    Attributes:
        gains: How far each player can lower its own loss while the others stay. All are 0 at a Nash equilibrium.
        responses: The strategies that attain those gains, arranged as z is.
        complete: For each player, whether the search ran to its end. If not, the true gain may be larger.
    """

    gains: np.ndarray
    responses: Tree
    complete: np.ndarray

    @property
    def exploitability(self) -> float:
        """The sum of the gains. In a zero-sum game of two it is the duality gap."""
        return float(self.gains.sum())


def best_responses(
    losses: Sequence[Callable[..., Any]],
    z: Tree,
    domain: Domains,
    key: jax.Array,
    args: tuple[Any, ...] = (),
    *,
    max_evals: float | None = None,
) -> BestResponses:
    """Certifies a solution of a game: searches each player's whole domain for a better reply to the others.

    A solve only rules out small moves. That suffices if each loss is convex in its player's own variables.

    Args:
        losses: As for `game_operator`: player i minimises `losses[i](z_1, ..., z_n, *args)` over `z_i`.
        z: A feasible point, with an entry for each player.
        domain: The players' feasible sets, as for `solve`.
        key: A random key.
        args: Further arguments of the losses.
        max_evals: The budget of each player's search, as for `find_minima`.
    """
    if callable(losses) or not len(losses):
        raise ValueError("losses must be a list with one function for each player")
    z = jax.tree.map(lambda leaf: leaf.astype(float), trees.as_floats(z, "z"))  # as searches have it
    players, own_sets = players_of(z, len(losses)), _each_players_set(domain, z)
    found = []
    for number, (loss, own_set, own_key) in enumerate(zip(losses, own_sets, jax.random.split(key, len(losses)))):
        own_loss = functools.partial(_own_loss, scalar_valued(loss, f"losses[{number}]"), number)
        found.append(_respond(own_loss, players[number], own_set, own_key, (players, *args), max_evals))
    gains, responses, complete = zip(*found)
    return BestResponses(np.array(gains), packed_like(z, responses), np.array(complete))


def _own_loss(loss: Callable[..., Any], number: int, own: Tree, players: list[Tree], *args: Any) -> Any:
    return loss(*players[:number], own, *players[number + 1 :], *args)


def _each_players_set(domain: Domains, z: Tree) -> list[Domains]:
    """A search takes its shapes from its domain, so every array gets a set of exactly its shape."""

    def exact(part: Any, leaf: jax.Array) -> Any:
        part = Box(-np.inf, np.inf) if part is None else part
        return type(part)(part.lower + np.zeros(leaf.shape), part.upper) if isinstance(part, Box) else part

    terms = declared_domain(None, z, domain)
    sets = domains.map_parts(lambda part, subtree: jax.tree.map(functools.partial(exact, part), subtree), terms, z)
    for leaf, nearest in zip(jax.tree.leaves(z), jax.tree.leaves(domains.project(sets, z))):
        if not np.allclose(leaf, nearest, rtol=0, atol=trees.epsilon(leaf) ** 0.5 * np.abs(leaf).max()):
            raise ValueError("z must be finite and lie in the domain")
    if isinstance(z, tuple | list):
        return list(sets)
    if not isinstance(sets, Box):
        raise ValueError(f"z must be a tuple with an entry for each player, to go with domain {domain}")
    return [type(sets)(lower, upper) for lower, upper in zip(*sets.bounds())]


@tuned_jit
def _along_gradient(loss: BoundFunction, own_set: Domains, x: Tree) -> tuple[jax.Array, Tree]:
    gradient = jax.grad(loss)(x)
    unit = trees.divide(trees.norm(x) + 1, trees.norm(gradient))

    def moved(length: jax.Array) -> Tree:
        point = domains.project(own_set, trees.add_scaled(x, -length * unit, gradient))
        return jax.tree.map(lambda new, old: jnp.where(length > 0, new, old), point, x)

    points = jax.vmap(moved)(jnp.asarray(_RAY, unit.dtype))
    return jax.vmap(loss)(points), points


def _respond(
    loss: Callable[..., Any], x: Tree, own_set: Domains, key: jax.Array, args: tuple[Any, ...], max_evals: float | None
) -> tuple[float, Tree, bool]:
    """The gain, the response and `complete`. Steps along the gradient show a gain even where there is no minimum."""
    values, points = jax.device_get(_along_gradient(BoundFunction.of(loss, args, "losses", x), own_set, x))
    if not np.isfinite(values[0]):
        raise ValueError("losses must be finite at z")
    minima = find_minima(loss, own_set, key, args, starts=points, max_evals=max_evals)
    values, points = jax.tree.map(lambda *both: np.concatenate(both), (values, points), (minima.values, minima.points))
    best = np.nanargmin(values)
    return values[0] - values[best], jax.tree.map(lambda column: column[best], points), bool(minima.complete)
