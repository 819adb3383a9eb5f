"""The derivative-free local method: an evolution strategy that learns the shape of its steps (MA-ES).

Beyer and Sendhoff's simplification of CMA-ES (2017) adapts a square root of the covariance, so it needs no
factorisation. It only ranks values, so kinks, jumps, ripples and NaN do not mislead it. Runs race each other and
populations change from round to round, so this method steps in NumPy and only the objective is compiled.
"""

from typing import NamedTuple

import numpy as np

from mso_jax.search.local.sweep import Evaluate

MAX_VARIABLES = 200
_FLAT_GENERATIONS = 6


class Runs(NamedTuple):
    """Each field has a row for each run. Lengths are in the run's `unit`, its first step."""

    unit: np.ndarray
    mean: np.ndarray
    step: np.ndarray
    shape: np.ndarray  # samples are `mean + unit * step * (shape @ normal)`
    path: np.ndarray  # the fading sum of the normals that were selected
    best_point: np.ndarray
    best_value: np.ndarray
    spread: np.ndarray  # of the values in a generation, smoothed
    idle: np.ndarray  # generations since the best value fell
    flat: np.ndarray  # generations in a row whose values were all equal

    @classmethod
    def at(cls, points: np.ndarray, unit: np.ndarray) -> "Runs":
        count, size = points.shape
        shape, ones, mean = np.tile(np.eye(size), (count, 1, 1)), np.ones(count), points.astype(float)
        return cls(
            unit.astype(float), mean, ones, shape, 0 * mean, points, np.inf * ones, np.inf * ones, 0 * ones, 0 * ones
        )

    def take(self, which: np.ndarray) -> "Runs":
        return Runs(*(column[which] for column in self))

    @property
    def deviation(self) -> np.ndarray:
        """Of the samples, in each coordinate."""
        return self.unit * self.step[:, None] * np.linalg.norm(self.shape, axis=2)

    def at_rest(self, population: int) -> np.ndarray:
        """Whether it sits on a plateau, or has long stopped improving."""
        return (self.flat >= _FLAT_GENERATIONS) | (self.idle > 30 + 60 * self.mean.shape[1] / population)


def default_population(size: int) -> int:
    return 4 + int(3 * np.log(size)) + 2


def generation(
    runs: Runs,
    evaluate: Evaluate,
    population: int,
    random: np.random.Generator,
) -> Runs:
    """The runs after one more generation."""
    count, size = runs.mean.shape
    normals = random.standard_normal((count, population, size))
    moves, length = normals @ runs.shape.transpose(0, 2, 1), (runs.unit * runs.step[:, None])[:, None]
    samples = runs.mean[:, None] + length * moves
    points, values = evaluate(samples)
    values = values.astype(float)

    ranked = np.sort(values, axis=1)
    with np.errstate(invalid="ignore"):
        spread = np.nan_to_num(ranked[:, population // 2] - ranked[:, 0], nan=np.inf, posinf=np.inf)
    # A sample outside the domain has the value of its projection, so a penalty keeps the mean from drifting off.
    outside = np.mean(
        np.where(np.abs(samples - points) > 4 * np.spacing(np.abs(points)), (samples - points) / length, 0) ** 2, axis=2
    )
    penalty = np.where(np.isfinite(spread), spread, 0)[:, None] * outside
    chosen = np.lexsort([outside, values + penalty])[:, : population // 2, None]
    after = _recombine(runs, np.take_along_axis(normals, chosen, 1), np.take_along_axis(moves, chosen, 1))

    improved, lost = ranked[:, 0] < runs.best_value, np.isinf(ranked[:, 0])
    best_point = np.where(improved[:, None], points[np.arange(count), values.argmin(axis=1)], runs.best_point)
    return after._replace(
        mean=np.where(lost[:, None], best_point, after.mean),  # with no finite sample, draw in around the best point
        step=np.where(lost, runs.step / 2, after.step),
        best_point=best_point,
        best_value=np.minimum(ranked[:, 0], runs.best_value),
        spread=np.where(np.isfinite(runs.spread), 0.7 * runs.spread + 0.3 * spread, spread),
        idle=np.where(improved, 0, runs.idle + 1),
        flat=np.where(spread <= 4 * np.spacing(np.abs(ranked[:, 0]).astype(points.dtype)), runs.flat + 1, 0),
    )


def _recombine(runs: Runs, normals: np.ndarray, moves: np.ndarray) -> Runs:
    """Moves each mean, and adapts its shape and step, from the better half of the samples. The rates are Hansen's."""
    _, parents, size = normals.shape
    weights = np.log(parents + 0.5) - np.log(np.arange(1, parents + 1))
    weights /= weights.sum()
    mass = 1 / np.sum(weights**2)
    fading = (mass + 2) / (size + mass + 5)
    by_path = 2 / ((size + 1.3) ** 2 + mass)
    by_samples = min(1 - by_path, 2 * (mass - 1.75 + 1 / mass) / ((size + 2) ** 2 + mass))
    damping = 1 + fading + 2 * max(0, ((mass - 1) / (size + 1)) ** 0.5 - 1)

    path = (1 - fading) * runs.path + (mass * fading * (2 - fading)) ** 0.5 * (weights @ normals)
    shape = (1 - (by_path + by_samples) / 2) * runs.shape + by_path / 2 * (runs.shape @ path[:, :, None]) * path[
        :, None
    ]
    shape += by_samples / 2 * (moves * weights[:, None]).transpose(0, 2, 1) @ normals
    usual_length = size**0.5 * (1 - 1 / (4 * size) + 1 / (21 * size**2))
    growth = np.exp(np.minimum(fading / damping * (np.linalg.norm(path, axis=1) / usual_length - 1), 1))
    mean = runs.mean + runs.unit * runs.step[:, None] * (weights @ moves)
    return runs._replace(mean=mean, step=runs.step * growth, shape=shape, path=path)
