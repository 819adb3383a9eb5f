"""All the local minima of a function."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from mso_jax._core.functions import BoundFunction
from mso_jax._core.trees import Tree
from mso_jax.domains import Domains
from mso_jax.search.catalogue import SPACING, Catalogue, Embedding, Entries, coordinates_for
from mso_jax.search.driver import Budget
from mso_jax.search.found import Effort, Ending, Minima
from mso_jax.search.local.base import Runner
from mso_jax.search.local.descent import Descent
from mso_jax.search.merging import merge
from mso_jax.search.multistart import DEFAULT_MAX_EVALS, search
from mso_jax.search.space import Space, host_generator

Objective = Callable[..., Any]


def find_minima(
    f: Objective,
    domain: Domains,
    key: jax.Array,
    args: tuple[Any, ...] = (),
    *,
    max_evals: float = DEFAULT_MAX_EVALS,
    embed: Embedding | None = None,
    mesh: Mesh | None = None,
) -> Minima:
    """The local minima of `f(x, *args)` in a bounded domain, boundary minima included, best first.

    Adds starts until new minima stop appearing or the budget is spent; `complete` says which. Each minimum
    is polished to the precision of JAX's default float and verified, so no maximum or saddle is listed. A
    continuum comes back as spread points with `isolated` False. Call it outside `jit`: the number of
    results is not known in advance.

    Args:
        f: A scalar function, differentiable almost everywhere. It may be NaN on part of the domain.
        domain: Where to search. Its structure and shapes are those of x.
        key: A random key.
        args: Further arguments of f. New values of numbers and arrays in it do not recompile.
        max_evals: The budget; a gradient or a Hessian-vector product counts as one more evaluation.
        embed: Maps x to a vector on which equivalent minima coincide, so that one of each is listed.
        mesh: Devices to split each round of starts over.

    >>> import jax.numpy as jnp
    >>> from mso_jax import Box
    >>> found = find_minima(jnp.sin, Box(10, 30), jax.random.key(0))
    >>> sorted(round(float(x), 3) for x in found.points)
    [10.996, 17.279, 23.562, 29.845]
    """
    space = Space.of(domain)
    descent = Descent(BoundFunction.of(f, args, "f", space.example), space)
    return _as_minima(space, *search(descent, key, max_evals, embed, mesh))


def _as_minima(space: Space, found: Entries, effort: Effort) -> Minima:
    points, shares = space.unflatten(found.points), found.hits / effort.starts
    return Minima(points=points, values=found.values, isolated=found.isolated, shares=shares, effort=effort)


def polish_minima(
    f: Objective, domain: Domains, points: Tree, key: jax.Array, args: tuple[Any, ...], embed: Embedding | None
) -> Minima:
    """The distinct minima that descent reaches from the given points."""
    space = Space.of(domain)
    runner = Runner(Descent(BoundFunction.of(f, args, "f", space.example), space), Budget())
    catalogue = Catalogue(runner, host_generator(key), embed)
    starts = np.asarray(runner.space.flatten(points))
    catalogue.add(runner.run(starts, stride=SPACING / 4))
    known = catalogue.listed()
    ending = Ending.COMPLETE if np.all(known.hits[known.isolated] > 1) else Ending.BUDGET
    return _as_minima(space, known, Effort(len(starts), runner.budget.evals, ending))


def cluster_points(domain: Domains, points: Tree, embed: Embedding | None) -> Minima:
    """One point for each cluster, the largest first, for when the objective is not at hand."""
    space = Space.of(domain)
    flat = np.asarray(space.flatten(points))
    coordinates = coordinates_for(space, embed)(flat)
    # Clusters form around their densest spots.
    fine = merge(coordinates, SPACING / 4)[1]
    order = np.argsort(-np.bincount(fine)[fine], kind="stable")
    kept, group = merge(coordinates[order], SPACING)
    shares = np.bincount(group) / len(flat)
    ranking = np.argsort(-shares, kind="stable")
    return Minima(
        points=space.unflatten(flat[order][kept][ranking]),
        values=np.full(len(kept), np.nan),
        isolated=np.ones(len(kept), bool),
        shares=shares[ranking],
        effort=Effort(len(flat), 0, Ending.COMPLETE if np.bincount(group).min() > 1 else Ending.BUDGET),
    )
