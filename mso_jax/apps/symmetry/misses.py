"""The best rejected plane, and the looser tests that accept it."""

import decimal

import numpy as np

from mso_jax.apps.symmetry.verify import Judge

LOOSEST_TOLERANCE, LEAST_SHARE = 0.5, 0.5
_NARROW_TOLERANCE, _NARROW_SHARE = 2, 0.05  # a miss is narrow within this factor, or this difference
_RANKING_POINTS = 768
_MARGIN, _TRIES = 1.1, 4


def best_of(judge: Judge, rejected: np.ndarray) -> np.ndarray:
    """The plane that lands the most."""
    return rejected[np.argmax([judge.shortfall(plane, judge.tolerance, _RANKING_POINTS)[1] for plane in rejected])]


def is_narrow(judge: Judge, plane: np.ndarray) -> bool:
    distance, share = judge.shortfall(plane, reach := _NARROW_TOLERANCE * judge.tolerance)
    return distance <= reach or 1 - share <= judge.outside + _NARROW_SHARE


def _rounded_up(value: float) -> float:
    """With a margin, to two digits."""
    return float(decimal.Context(2, decimal.ROUND_UP).create_decimal(_MARGIN * value))


def _refitted(judge: Judge, plane: np.ndarray) -> tuple[np.ndarray, bool]:
    """Another test polishes a plane differently, so a value is given only after it has been tried."""
    (plane,) = judge.polish(plane[None], keep_all=True)
    return plane, bool(np.isfinite(judge.error(plane)))


def accepting_tolerance(judge: Judge, plane: np.ndarray) -> float | None:
    shape = judge.shape
    for _ in range(_TRIES):
        tolerance = _rounded_up(max(judge.shortfall(plane, reach=2)[0], judge.tolerance) / shape.size)
        if tolerance >= LOOSEST_TOLERANCE:
            break
        plane, passes = _refitted(judge := Judge(shape, tolerance * shape.size, 1 - judge.outside), plane)
        if passes:
            return tolerance
    return None


def accepting_share(judge: Judge, plane: np.ndarray) -> float | None:
    for _ in range(_TRIES):
        share = round(1 - _rounded_up(max(1 - judge.shortfall(plane, judge.tolerance)[1], judge.outside)), 6)
        if share < LEAST_SHARE:
            break
        plane, passes = _refitted(judge := Judge(judge.shape, judge.tolerance, share), plane)
        if passes:
            return share
    return None
