"""Rounds of starts, until new solutions stop appearing or the budget is spent."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from scipy.stats import qmc

from mso_jax._core.checks import check_between
from mso_jax.engine.compiling import tuned_jit
from mso_jax.search.catalogue import Catalogue, Embedding, Entries
from mso_jax.search.local import LocalMethod, Runner, in_batches
from mso_jax.search.merging import merge, nearest_within
from mso_jax.search.space import Space, host_generator

DEFAULT_MAX_EVALS = 5_000_000
_MAX_SOBOL = 32


class Patience:
    """Ends a search once it has gone as long without news as it took to get its last."""

    def __init__(self, least: int) -> None:
        self.starts, self._last_news, self._least = 0, 0, least

    def record(self, starts: int, news: bool) -> None:
        self.starts += starts
        self._last_news = self.starts if news else self._last_news

    @property
    def over(self) -> bool:
        return self.starts - self._last_news >= max(self._last_news, self._least)


@tuned_jit
def _from_unit(space: Space, cube: jax.Array) -> jax.Array:
    return jax.vmap(space.from_unit)(cube)


def _cube_sampler(size: int, random: np.random.Generator) -> Callable[[int], np.ndarray]:
    """In many dimensions, Sobol points are no better spread than random ones, and slow to set up."""
    return qmc.Sobol(size, rng=random).random if size <= _MAX_SOBOL else lambda count: random.random((count, size))


def _offspring(catalogue: Catalogue, space: Space, random: np.random.Generator, count: int) -> np.ndarray:
    """Starts bred from known solutions, the best ones most often.

    Solutions often share coordinates, repeat at regular offsets or lie close together, so these starts
    reach basins that are too small for uniform ones.
    """
    known = catalogue.listed()
    known = known.take(known.isolated)
    if not len(known.values):
        return known.points
    ranks = ((len(known.values) + 1) ** random.random((3, count))).astype(int) - 1
    ranks = np.where(random.random(count) < 0.7, ranks, random.integers(len(known.values), size=ranks.shape))
    first, second, third = known.points[ranks]
    crossed = np.where(random.random(first.shape) < 0.5, first, second)
    jittered = first + space.extent * 10 ** random.uniform(-3, -0.7, (count, 1)) * random.normal(size=first.shape)
    kind = random.choice(3, (count, 1), p=[0.6, 0.2, 0.2])
    children = np.choose(kind, [crossed, first + second - third, jittered]).astype(space.extent.dtype)
    children = children[np.all(np.abs(children - space.center) <= 0.55 * space.extent, axis=1)]
    coordinates = catalogue.coordinates(children)
    new = nearest_within(coordinates, known.coordinates, known.reach) < 0
    return children[new][merge(coordinates[new], catalogue.radius)[0]]


def search(
    method: LocalMethod, key: jax.Array, max_evals: float, embed: Embedding | None, mesh: Mesh | None
) -> tuple[Entries, dict[str, Any]]:
    """The solutions, and the fields of `Found` that do not depend on their kind."""
    check_between("max_evals", max_evals, low=0)
    random, runner, space = host_generator(key), Runner(method, max_evals, mesh), method.space
    catalogue, patience = Catalogue(runner, random, embed), Patience(method.least_rounds * runner.batch)
    draw = _cube_sampler(space.size, random)
    while not patience.over and (count := runner.affordable(runner.batch)[0]) > (
        runner.batch // 32 if patience.starts else 0
    ):
        bred = _offspring(catalogue, space, random, count)[: count // 2]
        with warnings.catch_warnings(action="ignore"):  # Sobol prefers powers of two
            cube = draw(count - len(bred)).astype(space.extent.dtype)
        spread = in_batches(lambda rows: _from_unit(space, rows), runner.batch, cube)
        patience.record(count, catalogue.add(runner.run(np.concatenate([bred, spread]))))
    if not patience.starts:
        raise ValueError(f"max_evals = {max_evals} is too small for a single start")
    return summarise(catalogue, runner, patience.starts, patience.over)


def summarise(catalogue: Catalogue, runner: Runner, starts: int, complete: bool) -> tuple[Entries, dict[str, Any]]:
    found = catalogue.listed()
    common = {"points": runner.space.unflatten(found.points), "isolated": found.isolated, "shares": found.hits / starts}
    return found, {**common, "starts": starts, "evals": runner.evals, "complete": complete}
