"""A second derivative-free method: a global search along one coordinate at a time.

It crosses barriers that stop a descent, at a cost in proportion to the number of variables, wherever they interact
weakly.
"""

from collections.abc import Callable

import numpy as np

from mso_jax.search.space import Space

_ACROSS, _NEAR = 14, 8  # samples over the whole span, and at smaller distances
_DIPS, _HALVINGS = 2, 3  # the lowest samples are refined, because they compete with a polished value
EVALS_PER_AXIS = _ACROSS + _NEAR + 2 * _DIPS * _HALVINGS

Evaluate = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Projects points onto the domain, and gives them with their values, which are infinite where f is undefined."""


def sweep(
    space: Space, points: np.ndarray, values: np.ndarray, evaluate: Evaluate, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Gives each coordinate of each point, in turn, the best value found for it."""
    (lower, upper), rows = space.corners(), np.arange(len(points))[:, None]
    for axis in random.permutation(space.size).tolist():
        here, span = points[:, axis, None], space.span(points)[:, axis, None]
        first = np.clip(here - span / 2, lower[axis], upper[axis] - span)
        across = first + span * (np.arange(_ACROSS) + random.random((len(points), _ACROSS))) / _ACROSS
        near = here + span * (-1) ** np.arange(_NEAR) * 10 ** random.uniform(-2.5, -0.7, (len(points), _NEAR))
        trials, reached = _along(points, axis, np.hstack([across, near]), evaluate)

        dips = np.argsort(reached, axis=1)[:, :_DIPS]
        trials, reached = trials[rows, dips], reached[rows, dips]
        step = np.minimum(span / _ACROSS, np.abs(trials[:, :, axis] - here))
        for _ in range(_HALVINGS):
            step = step / 3
            for side in (step, -step):
                trials, reached = _lower_of(trials, reached, *_along(points, axis, trials[:, :, axis] + side, evaluate))
        best = rows[:, 0], reached.argmin(axis=1)
        points, values = _lower_of(points, values, trials[best], reached[best])
    return points, values


def _along(points: np.ndarray, axis: int, places: np.ndarray, evaluate: Evaluate) -> tuple[np.ndarray, np.ndarray]:
    trials = np.repeat(points[:, None], places.shape[1], axis=1)
    trials[:, :, axis] = places
    return evaluate(trials)


def _lower_of(
    points: np.ndarray, values: np.ndarray, others: np.ndarray, theirs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    return np.where((theirs < values)[..., None], others, points), np.minimum(values, theirs)
