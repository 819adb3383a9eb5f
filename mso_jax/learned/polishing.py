"""From the ends of a rollout to a list of solutions: merge them, then polish one point of each cluster."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mso_jax._core.trees import Tree
from mso_jax.engine.compiling import is_eager, tuned_jit
from mso_jax.learned.family import Family
from mso_jax.search.clusters import cluster_points
from mso_jax.search.entries import Chart
from mso_jax.search.equilibria import find_equilibria
from mso_jax.search.found import Ending, Minima
from mso_jax.search.minima import find_minima
from mso_jax.search.objectives import SumOfSquares
from mso_jax.search.space import Space

_CLUSTERS_PER_ROW = 2  # of a result of fixed size, since some clusters polish to the same solution
_JACOBIANS_PER_ROW, _LEAST_ROWS = 90, 8  # several times what the usual task takes
_PADDED_ROWS = 256  # lists of any length share compilations


def search_of(family: Family) -> Any:
    """The search that solves this family's tasks, as a function of `(key, args, **options)`."""
    search = find_equilibria if family.is_game else functools.partial(find_minima, embed=family.embed)
    return functools.partial(search, family.objective, family.domain)


def merge(family: Family, ends: Tree, size: int | None, radius: float) -> Minima:
    """The clusters alone. They are never complete: a network may have given up a whole basin."""
    clusters = cluster_points(family.domain, ends, family.embed, size, radius)
    return dataclasses.replace(clusters, effort=dataclasses.replace(clusters.effort, ending=Ending.OWN_STARTS))


def polish(family: Family, ends: Tree, task: Tree, key: jax.Array, size: int | None, radius: float) -> Any:
    """The verified solutions near the clusters. Each one's share is that of the ends which lie nearest to it."""
    clusters = cluster_points(family.domain, ends, family.embed, size and _CLUSTERS_PER_ROW * size, radius)
    if is_eager():
        found = search_of(family)(key, (task,), starts=clusters.points, **_options(family, size))
    else:
        one_task = jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], (task, clusters.points))
        found = jax.tree.map(lambda leaf: leaf[0], _polishing_tasks(family, size)(*one_task))
    rows = clusters.points, clusters.shares, found.points
    chart = Chart.of(Space.of(family.domain), family.embed)
    shares: Any
    if size is None:
        shares = np.asarray(_nearest_shares(chart, *jax.tree.map(_padded, rows)))[: len(found)]
    else:
        shares = jnp.where(jnp.isnan(found.shares), jnp.nan, _nearest_shares(chart, *rows))
    return dataclasses.replace(found, shares=shares, effort=dataclasses.replace(found.effort, starts=clusters.starts))


def _options(family: Family, size: int | None) -> dict[str, Any]:
    """Gauss-Newton finishes a fit in a few steps. Unchecked, a few singular tasks cost more than the rest."""
    options: dict[str, Any] = {"explore": False, "size": size}
    if size is not None and isinstance(family.objective, SumOfSquares):
        options["max_evals"] = _JACOBIANS_PER_ROW * max(size, _LEAST_ROWS) * (family.space.size + 1)
    return options


def _polishing_tasks(family: Family, size: int | None) -> Any:
    """A search from each task's own starts. `vmap` adds to its tasks, so that none waits for another's slow runs."""

    @jax.custom_batching.custom_vmap
    def polished(tasks: Tree, starts: Tree) -> Any:
        unused = jax.random.key(0)
        return search_of(family)(unused, (tasks,), args_axes=0, starts=starts, **_options(family, size))

    @polished.def_vmap
    def together(count: int, is_mapped: Tree, *inputs: Tree) -> Any:
        def joined(leaf: jax.Array, mapped: bool) -> jax.Array:
            return jax.lax.collapse(leaf if mapped else jax.lax.broadcast(leaf, (count,)), 0, 2)

        found = polished(*jax.tree.map(joined, list(inputs), list(is_mapped)))
        found = jax.tree.map(lambda leaf: leaf.reshape(count, len(leaf) // count, *leaf.shape[1:]), found)
        return found, jax.tree.map(lambda _: True, found)

    return polished


def _padded(rows: np.ndarray) -> np.ndarray:
    spare = _PADDED_ROWS - len(rows) % _PADDED_ROWS
    return np.concatenate([rows, np.full((spare, *rows.shape[1:]), np.nan, rows.dtype)])


@tuned_jit
def _nearest_shares(chart: Chart, clusters: Tree, shares: jax.Array, solutions: Tree) -> jax.Array:
    def placed(points: Tree) -> jax.Array:
        flat = chart.space.flatten(points)
        coordinates, extent = chart.place(flat, chart.space.spread_over(chart.space.extent, flat))
        return coordinates / extent if chart.embed is None else coordinates

    distances = jnp.linalg.norm(placed(clusters)[:, None] - placed(solutions)[None], axis=-1)
    return jnp.zeros_like(distances[0]).at[jnp.nanargmin(distances, axis=1)].add(jnp.nan_to_num(shares))
