"""Polishing candidate planes and testing them, against the exact surface."""

from typing import Any

import numpy as np

from mso_jax.apps.symmetry.clouds import Patches
from mso_jax.apps.symmetry.shape import Shape, spread_directions
from mso_jax.search.merging import merge

DEFAULT_SHARE = 0.998
"""Of the reflected surface, which must land within the tolerance."""

_SAMPLES = 300, 3000, 9000, 24_000
_SURE_TO_PASS, _SURE_TO_FAIL = 2.4, 3  # standard deviations of the count of misses
_SCAN_ANGLES, _FAN_ANGLES = 360, 60
_TRIAL_ANGLES = np.pi * (np.arange(7) * 0.618 % 1)  # in step with no regular polygon
_CLEARLY = 11  # standard deviations between the best and worst angle; round scans show up to 7

# The points, steps and reach of each stage of a polish. A cloud needs more points, to average out its noise.
_MESH_STAGES = (96, 5, 0.1), (768, 8, 0.03)
_CLOUD_STAGES = (384, 6, 0.1), (2000, 8, 0.03), (12_000, 6, 0.01)


def reflect_columns(points: Any, planes: Any) -> list[Any]:
    """(n, 3) points in each of (..., 4) planes, as three arrays of coordinates."""
    height = sum(points[:, axis] * planes[..., axis, None] for axis in range(3)) - planes[..., 3:]
    return [points[:, axis] - 2 * height * planes[..., axis, None] for axis in range(3)]


def reflect(points: np.ndarray, planes: np.ndarray) -> np.ndarray:
    return np.stack(reflect_columns(points, planes), axis=-1)


def unsigned(planes: Any) -> Any:
    """Coordinates in which (n, d) and (-n, -d) coincide, and distance is the angle for close planes."""
    return (planes[..., :, None] * planes[..., None, :]).reshape(*planes.shape[:-1], 16) / 2**0.5


def distinct(planes: np.ndarray, angle: float, known: np.ndarray | None = None) -> np.ndarray:
    """The planes, in order, that are over `angle` from earlier and from known ones."""
    known = planes[:0] if known is None else known
    kept = merge(unsigned(np.vstack([known, planes])), angle)[0]
    return planes[kept[kept >= len(known)] - len(known)]


def planes_through(point: np.ndarray, axis: np.ndarray, angles: np.ndarray) -> np.ndarray:
    across = np.linalg.svd(axis[None])[2][1:]
    normals = np.column_stack([np.cos(angles), np.sin(angles)]) @ across
    return np.column_stack([normals, normals @ point])


def common_line(planes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A point and the direction of the line that planes come nearest to sharing."""
    direction = np.linalg.svd(planes[:, :3])[2][2]
    return np.linalg.lstsq(np.vstack([planes[:, :3], direction]), np.append(planes[:, 3], 0))[0], direction


def _dips(scores: np.ndarray) -> np.ndarray:
    return (scores <= np.roll(scores, 1)) & (scores < np.roll(scores, -1))


class Judge:
    """Holds one shape's sample points and the test of a plane, in the shape's own coordinates."""

    def __init__(self, shape: Shape, tolerance: float, share: float = DEFAULT_SHARE) -> None:
        self.shape, self.tolerance, self.outside = shape, tolerance, 1 - share
        self._points = shape.sample(_SAMPLES[-1], np.random.default_rng(1))
        self._patches = None if shape.is_mesh else Patches(self._points)

    def _distances(self, points: np.ndarray, reach: float) -> np.ndarray:
        """Distances that are exact where it matters: among the largest, and near the tolerance."""
        distances = self.shape.nearest(points, reach)[0]
        for neighbours, share in ((16, 0.25), (128, 0.01)) if self.shape.is_mesh else ():
            worst = np.argsort(-np.nan_to_num(distances, posinf=0))[: int(share * len(points)) + 8]
            worst = worst[distances[worst] > 1e-4 * self.tolerance]
            distances[worst] = self.shape.nearest(points[worst], reach, neighbours)[0]
        return distances

    def _allowed_misses(self, count: int) -> float:
        """How many of `count` points may miss. A sample leaves room for chance, and a whole cloud needs none."""
        expected = self.outside * count
        if not self.shape.is_mesh and count == len(self.shape.corners):
            return expected
        sure = expected - _SURE_TO_PASS * expected**0.5
        return max(sure, 0) if count == len(self._points) else sure if expected else -1

    def error(self, plane: np.ndarray) -> float:
        """The distance that the share of the reflected surface stays within, or infinity if the plane fails.

        It samples until the verdict is clear. Doubt after the last sample counts as failure.
        """
        distances = np.zeros(0)
        for count in _SAMPLES:
            if len(more := self._points[len(distances) : count]):
                distances = np.append(distances, self._distances(reflect(more, plane), self.tolerance))
            misses, expected = np.sum(distances > self.tolerance), self.outside * len(distances)
            if misses <= self._allowed_misses(len(distances)):
                return float(np.quantile(distances, 1 - self.outside, method="inverted_cdf"))
            if misses > expected + _SURE_TO_FAIL * expected**0.5 + 2:
                break
        return np.inf

    def shortfall(self, plane: np.ndarray, reach: float, count: int = _SAMPLES[2]) -> tuple[float, float]:
        """The tolerance at which a plane would pass, infinite past `reach`, and the share at which it would."""
        distances = np.sort(self._distances(reflect(self._points[:count], plane), reach))[::-1]
        misses = np.sum(distances > self.tolerance)
        with_room = (_SURE_TO_PASS / 2 + (_SURE_TO_PASS**2 / 4 + misses) ** 0.5) ** 2  # inverts `_allowed_misses`
        return float(distances[int(max(self._allowed_misses(len(distances)), 0))]), float(
            1 - with_room / len(distances)
        )

    def polish(self, planes: np.ndarray, telling: np.ndarray | None = None, keep_all: bool = False) -> np.ndarray:
        """The planes that are still plausible after Gauss-Newton steps on the distances, best first."""
        extra = self._points[:0] if telling is None else telling
        for count, steps, reach in _MESH_STAGES if self.shape.is_mesh else _CLOUD_STAGES:
            points = np.vstack([self._points[:count], extra])
            planes, distances = self._fit(planes, points, steps, reach + 3 * self.tolerance)
            plausible = keep_all | (np.mean(distances > 2 * self.tolerance, axis=1) < 0.1 + self.outside)
            ranking = np.argsort(distances[plausible].clip(max=1).mean(axis=1))
            planes = distinct(planes[plausible][ranking], self.resolution)
        return planes

    @property
    def resolution(self) -> float:
        """The angle within which two planes count as one."""
        return max(np.radians(1), self.tolerance)

    def _offsets(self, points: np.ndarray, reach: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """As `Patches.offsets`. From a mesh, a point's one offset is its distance."""
        if self._patches is not None:
            return self._patches.offsets(points, reach)
        distances, away = self.shape.nearest(points, reach, 3)
        return distances, np.nan_to_num(distances, posinf=0)[..., None], away[..., None, :]

    def _weights(self, distances: np.ndarray) -> np.ndarray:
        """Huber's, so that a small asymmetric part does not tilt a plane, and none for the share that may miss."""
        kept = distances <= np.quantile(distances, 1 - self.outside, axis=1, keepdims=True, method="higher")
        return (kept | (distances < self.tolerance / 2)) / np.maximum(distances / self.tolerance, 1)

    def _fit(self, planes: np.ndarray, points: np.ndarray, steps: int, reach: float) -> tuple[np.ndarray, np.ndarray]:
        planes, distances = planes.copy(), np.zeros((len(planes), len(points)))
        active = np.arange(len(planes))
        for _ in range(steps):
            if not len(active):
                break
            distances[active], offsets, away = self._offsets(reflect(points, planes[active]), reach)
            normal, offset = planes[active, None, None, :3], planes[active, None, None, 3:]
            height = (points[:, None] * normal).sum(-1, keepdims=True) - offset
            along = (away * normal).sum(-1, keepdims=True)
            turn = -2 * (along * points[:, None] + height * away)
            jacobian = np.concatenate([turn - (turn * normal).sum(-1, keepdims=True) * normal, 2 * along], axis=-1)
            weighted = (jacobian * self._weights(distances[active])[..., None, None]).reshape(len(active), -1, 4).mT
            system = weighted @ jacobian.reshape(len(active), -1, 4) + 1e-5 * len(points) * np.eye(4)
            move = np.linalg.solve(system, weighted @ offsets.reshape(len(active), -1, 1))[..., 0]
            planes[active] -= move
            planes /= np.linalg.norm(planes[:, :3], axis=1, keepdims=True)
            active = active[np.abs(move).max(axis=1) > 0.01 * self.tolerance]
        return planes, distances

    def sphere(self) -> np.ndarray | None:
        """The centre, if every plane through one point passes. A hole moves the centroid, so a sphere is fitted."""
        fit = np.linalg.lstsq(
            np.column_stack([2 * self._points, np.ones(len(self._points))]), np.sum(self._points**2, 1)
        )
        center, normals = fit[0][:3], spread_directions(24)
        planes = np.column_stack([normals, normals @ center])
        return center if all(np.isfinite(self.error(plane)) for plane in planes) else None

    def centered(self, point: np.ndarray, axis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A rough axis, moved to where planes through it fit best. Sampling and holes shift the principal axes."""
        if self.shape.is_mesh and self.outside <= 1 - DEFAULT_SHARE:
            return point, axis
        planes = planes_through(point, axis, _TRIAL_ANGLES)
        return common_line(self._fit(planes, self._points[:3000], 12, 0.2)[0])

    def outstanding(self, point: np.ndarray, axis: np.ndarray) -> np.ndarray:
        """For a cloud that passes at most angles round an axis, the planes that fit clearly better than the rest.

        Noise and holes need a loose test, which by itself cannot tell a screw's hexagon from a circle.
        """
        trial = planes_through(point, axis, _TRIAL_ANGLES)
        if self._patches is None or np.mean([np.isfinite(self.error(plane)) for plane in trial]) < 0.5:
            return np.zeros((0, 4))
        angles = np.arange(_FAN_ANGLES) * np.pi / _FAN_ANGLES
        misfits = np.zeros((_FAN_ANGLES, len(self._points)))
        for row, plane in zip(misfits, planes_through(point, axis, angles)):
            distances, offsets, _ = self._patches.offsets(reflect(self._points, plane), 1.5 * self.tolerance)
            row[:] = np.where(np.isfinite(distances), offsets[:, 0] ** 2, np.nan)  # NaN where it lands in a hole
        # Each point is measured against its own mean, so that it does not matter which ones a hole takes.
        landed = np.isfinite(misfits)
        misfits = np.nan_to_num(misfits - np.nansum(misfits, axis=0) / np.maximum(landed.sum(axis=0), 1))
        scores, noise = misfits.sum(axis=1), np.sqrt(np.mean(np.sum(misfits**2, axis=1)))
        scores = (np.roll(scores, 1) + 2 * scores + np.roll(scores, -1)) / 4
        if np.ptp(scores) <= _CLEARLY * noise:
            return np.zeros((0, 4))
        return self.polish(planes_through(point, axis, angles[_dips(scores) & (scores < 0.4 * scores.min())]))

    def around(self, point: np.ndarray, axis: np.ndarray) -> np.ndarray | None:
        """Polished candidates among the planes through an axis, or None if every one of them passes.

        A nearly round shape differs from round in few places, so the scan looks only at those points.
        """
        trial = planes_through(point, axis, _TRIAL_ANGLES)
        points, reach = self._points[:2000], 4 * self.tolerance
        misfit = self.shape.nearest(reflect(points, trial), reach)[0].clip(max=reach)
        # Sampling by misfit, and not taking the top, keeps every asymmetric feature in view.
        odds = misfit.max(axis=0) ** 4 + 1e-30
        count = min(48 if self.shape.is_mesh else 256, len(points))
        telling = points[np.random.default_rng(2).choice(len(points), count, replace=False, p=odds / odds.sum())]
        planes = planes_through(point, axis, np.arange(_SCAN_ANGLES) * np.pi / _SCAN_ANGLES)
        distances = self.shape.nearest(reflect(telling, planes), reach)[0].clip(max=reach)
        scores = np.sqrt(np.mean(distances**2, axis=1))
        worst = distinct(planes[np.argsort(-scores)], np.radians(5))[:5]
        if all(np.isfinite(self.error(plane)) for plane in np.vstack([worst, trial[:3]])):
            return None
        dips = _dips(scores) & (scores < max(2 * self.tolerance, 1.2 * scores.min()))
        return self.polish(planes[dips][np.argsort(scores[dips])], telling)
