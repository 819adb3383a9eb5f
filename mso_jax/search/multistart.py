"""Rounds of starts, until new solutions stop appearing or the budget is spent."""

import warnings
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Mesh
from scipy.stats import qmc

from mso_jax.engine.compiling import tuned_jit
from mso_jax.search.catalogue import Catalogue, Embedding, Entries
from mso_jax.search.driver import Budget, Report, drive
from mso_jax.search.found import Effort
from mso_jax.search.local.base import LocalMethod, Outcome, Runner, in_batches
from mso_jax.search.merging import merge, nearest_within
from mso_jax.search.space import Space, host_generator

DEFAULT_MAX_EVALS = 5_000_000
_MAX_SOBOL = 32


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


class _Survey:
    def __init__(self, runner: Runner, random: np.random.Generator, embed: Embedding | None) -> None:
        self.catalogue, self._runner, self._random = Catalogue(runner, random, embed), runner, random
        self._draw = _cube_sampler(runner.space.size, random)

    def round_size(self) -> int:
        count = self._runner.affordable(self._runner.batch)[0]
        return count if count > self._runner.batch // 32 or not self._runner.budget.starts else 0

    def propose(self, count: int) -> np.ndarray:
        space = self._runner.space
        bred = _offspring(self.catalogue, space, self._random, count)[: count // 2]
        with warnings.catch_warnings(action="ignore"):  # Sobol prefers powers of two
            cube = self._draw(count - len(bred)).astype(space.extent.dtype)
        return np.concatenate([bred, in_batches(lambda rows: _from_unit(space, rows), self._runner.batch, cube)])

    def run(self, starts: np.ndarray) -> Outcome:
        return self._runner.run(starts)

    def absorb(self, starts: np.ndarray, ends: Outcome) -> Report:
        return Report(self.catalogue.add(ends), len(self.catalogue.known.values))


def search(
    method: LocalMethod, key: jax.Array, max_evals: float, embed: Embedding | None, mesh: Mesh | None
) -> tuple[Entries, Effort]:
    runner = Runner(method, Budget(max_evals), mesh)
    survey = _Survey(runner, host_generator(key), embed)
    effort = drive(survey, runner.budget, method.least_rounds * runner.batch)
    return survey.catalogue.listed(), effort
