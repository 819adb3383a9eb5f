"""Witness metrics: how far two sets of solutions are from each other (Li et al., ICLR 2023)."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from scipy.spatial import KDTree

from mso_jax import domains
from mso_jax._core.trees import Tree
from mso_jax.domains import Domains
from mso_jax.search.space import Space


class WitnessMetrics(NamedTuple):
    divergence: float  # WD; 0 for equal sets
    precision: float  # WP; 1 for equal sets


def witness_distances(first: np.ndarray, second: np.ndarray, witnesses: np.ndarray, diameter: float) -> np.ndarray:
    """D for each witness, on arrays of shape (count, size)."""
    if not len(first) or not len(second):
        return np.full(len(witnesses), 0.0 if len(first) == len(second) else diameter)
    trees = KDTree(first), KDTree(second)
    gaps = [other.query(own.data[own.query(witnesses)[1]])[0] for own, other in (trees, trees[::-1])]
    return (gaps[0] + gaps[1]) / 2


def witness_metrics(
    first: Tree,
    second: Tree,
    domain: Domains,
    key: jax.Array,
    *,
    objective: Callable[[Tree], jax.Array] | None = None,
    threshold: float = np.inf,
    delta: float = 0.1,
    witnesses: int = 1024,
    embed: Callable[[Tree], jax.Array] | None = None,
) -> WitnessMetrics:
    """Compares two solution sets of one task, however densely each is sampled.

    For a uniform witness, let a and b be the nearest points of the two sets, and
    `D = (dist(a, second) + dist(b, first)) / 2`. WD is the mean of D, and WP the share with `D < delta`.
    D is 0 if both sets are empty, and the domain's diameter if one is.

    Args:
        first: Points along a leading axis. Those outside the domain are left out.
        second: The other set.
        domain: Where the witnesses are drawn.
        key: A random key.
        objective: With `threshold`, leaves out the points at which it is not below that.
        threshold: See `objective`.
        delta: The distance that WP counts as agreement.
        witnesses: How many to draw.
        embed: Maps a point to the vector on which distances are measured; see `Family`.
    """
    space = Space.of(domain)

    def coordinates(flat: jax.Array) -> np.ndarray:
        return np.asarray(flat if embed is None else jax.vmap(lambda x: embed(x).ravel())(space.unflatten(flat)))

    def accepted(points: Tree, name: str) -> np.ndarray:
        flat = space.flatten_batch(points, name)
        keep = np.all(np.abs(jax.vmap(space.project)(flat) - flat) <= 1e-6 * space.extent, axis=1)
        if objective is not None:
            keep = keep & np.asarray(jax.vmap(objective)(space.unflatten(flat)) < threshold)
        return coordinates(flat)[np.asarray(keep)]

    sets = accepted(first, "first"), accepted(second, "second")
    distances = witness_distances(*sets, coordinates(space.sample(key, witnesses)), float(domains.diameter(domain)))
    return WitnessMetrics(float(distances.mean()), float((distances < delta).mean()))
