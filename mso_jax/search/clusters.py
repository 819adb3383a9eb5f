"""Merging points for which no objective is at hand, such as the ends of a learned rollout."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from mso_jax._core.trees import Tree
from mso_jax.domains import Domains
from mso_jax.engine.compiling import tuned_jit
from mso_jax.search.entries import SPACING, Chart, Embedding
from mso_jax.search.found import Effort, Ending, Minima
from mso_jax.search.merging import merge
from mso_jax.search.space import Space


def cluster_points(
    domain: Domains, points: Tree, embed: Embedding | None, size: int | None = None, radius: float = SPACING
) -> Minima:
    """One point for each cluster, the largest first. Clusters form around their densest spots.

    `radius` is a share of the domain's size. With `size`, it works under `jit` and `vmap`.
    """
    space = Space.of(domain)
    chart, flat = Chart.of(space, embed), space.wrap(space.flatten(points).astype(space.dtype))
    if size is not None:
        kept, shares, ending = _on_device(chart, flat, size, radius)
    else:
        kept, shares, ending = _on_host(np.asarray(_coordinates(chart, flat), float), np.asarray(flat), radius)
    effort = Effort(len(flat), 0, ending)
    return Minima(
        points=space.unflatten(kept), values=shares * np.nan, isolated=shares > 0, shares=shares, effort=effort
    )


@tuned_jit
def _coordinates(chart: Chart, points: jax.Array) -> jax.Array:
    """In units that give the domain a size of 1."""
    space = chart.space
    if chart.embed is None:
        return jnp.divide(*chart.place(points, space.spread_over(space.extent, points)))
    samples = space.sample(jax.random.key(0), 256)
    return chart.place(points, points)[0] / jnp.ptp(chart.place(samples, samples)[0], axis=0).max()


def _on_host(coordinates: np.ndarray, points: np.ndarray, radius: float) -> tuple[np.ndarray, np.ndarray, Ending]:
    fine = merge(coordinates, radius / 4)[1]
    order = np.argsort(-np.bincount(fine)[fine], kind="stable")
    kept, group = merge(coordinates[order], radius)
    members = np.bincount(group)
    ranking = np.argsort(-members, kind="stable")
    return (
        points[order][kept][ranking],
        members[ranking] / len(points),
        Ending.COMPLETE if members.min() > 1 else Ending.OWN_STARTS,
    )


@functools.partial(tuned_jit, static_argnums=2)
def _on_device(chart: Chart, points: jax.Array, size: int, radius: float) -> tuple[jax.Array, jax.Array, jax.Array]:
    coordinates = _coordinates(chart, points)
    distances = jnp.linalg.norm(coordinates[:, None] - coordinates[None], axis=-1)
    near = distances <= radius
    density = near.sum(axis=1) + jnp.sum(distances <= radius / 4, axis=1)

    def take_densest(free: jax.Array, _: None) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        center = jnp.argmax(jnp.where(free, density, -1))
        return free & ~near[center], (center, jnp.sum(free & near[center]))

    left, (centers, members) = jax.lax.scan(take_densest, jnp.isfinite(points).all(axis=1), length=size)
    order = jnp.argsort(-members, stable=True)
    shares = jnp.where(members > 0, members.astype(points.dtype) / len(points), jnp.nan)[order]
    ending = jnp.where(
        left.any(), Ending.FULL.value, jnp.where(jnp.any(members == 1), Ending.OWN_STARTS.value, Ending.COMPLETE.value)
    )
    return jnp.where((shares > 0)[:, None], points[centers[order]], jnp.nan), shares, ending
