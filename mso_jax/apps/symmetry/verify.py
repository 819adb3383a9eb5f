"""Polishing candidate planes and testing them, against the exact surface."""

from typing import Any

import numpy as np

from mso_jax.apps.symmetry.shape import Shape
from mso_jax.search.merging import merge

OUTSIDE = 0.002
"""The share of the surface that may miss the tolerance."""

_SCAN_ANGLES = 360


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


class Judge:
    """Holds one shape's sample points and tolerance, both in the shape's own coordinates."""

    def __init__(self, shape: Shape, tolerance: float) -> None:
        self.shape, self.tolerance = shape, tolerance
        self._points = shape.sample(24_000, np.random.default_rng(1))

    def _distances(self, points: np.ndarray) -> np.ndarray:
        """Distances that are exact where it matters: among the largest, and near the tolerance."""
        distances = self.shape.nearest(points, self.tolerance)[0]
        for neighbours, share in ((16, 0.25), (128, 0.01)) if self.shape.is_mesh else ():
            worst = np.argsort(-np.nan_to_num(distances, posinf=0))[: int(share * len(points)) + 8]
            worst = worst[distances[worst] > 1e-4 * self.tolerance]
            distances[worst] = self.shape.nearest(points[worst], self.tolerance, neighbours)[0]
        return distances

    def error(self, plane: np.ndarray) -> float:
        """The distance that 99.8% of the reflected surface stays within, or infinity if the plane fails.

        It samples until the verdict is clear. On a mesh, doubt after the last sample counts as failure.
        """
        distances = np.zeros(0)
        for count in (300, 3000, 9000, 24_000):
            if len(more := self._points[len(distances) : count]):
                distances = np.append(distances, self._distances(reflect(more, plane)))
            misses, allowed = np.sum(distances > self.tolerance), OUTSIDE * len(distances)
            whole = len(distances) < count
            if misses <= allowed - (0 if whole else 2.4 * allowed**0.5):
                return float(np.quantile(distances, 1 - OUTSIDE, method="inverted_cdf"))
            if whole or misses > allowed + 3 * allowed**0.5 + 2:
                break
        return np.inf

    def polish(self, planes: np.ndarray, telling: np.ndarray | None = None) -> np.ndarray:
        """The planes that are still plausible after Gauss-Newton steps on the distances, best first."""
        extra = self._points[:0] if telling is None else telling
        for count, steps, reach in ((96, 5, 0.1), (768, 8, 0.03)):
            points = np.vstack([self._points[: count if self.shape.is_mesh else 4 * count], extra])
            planes, distances = self._fit(
                planes, points, steps * (1 if self.shape.is_mesh else 3), reach + 3 * self.tolerance
            )
            plausible = np.mean(distances > 2 * self.tolerance, axis=1) < 0.1
            ranking = np.argsort(distances[plausible].clip(max=1).mean(axis=1))
            planes = distinct(planes[plausible][ranking], self.resolution)
        return planes

    @property
    def resolution(self) -> float:
        """The angle within which two planes count as one."""
        return max(np.radians(1), self.tolerance)

    def _fit(self, planes: np.ndarray, points: np.ndarray, steps: int, reach: float) -> tuple[np.ndarray, np.ndarray]:
        planes, distances = planes.copy(), np.zeros((len(planes), len(points)))
        active = np.arange(len(planes))
        for _ in range(steps):
            if not len(active):
                break
            normal, offset = planes[active, None, :3], planes[active, None, 3:]
            distances[active], away = self.shape.nearest(reflect(points, planes[active]), reach, 3)
            height, along = (points * normal).sum(2, keepdims=True) - offset, (away * normal).sum(2, keepdims=True)
            turn = -2 * (along * points + height * away)
            jacobian = np.concatenate([turn - (turn * normal).sum(2, keepdims=True) * normal, 2 * along], axis=2)
            # Huber weights keep a small asymmetric part from tilting the plane.
            weighted = (jacobian / np.maximum(distances[active] / self.tolerance, 1)[..., None]).swapaxes(1, 2)
            system = weighted @ jacobian + 1e-5 * len(points) * np.eye(4)
            move = np.linalg.solve(system, weighted @ np.nan_to_num(distances[active], posinf=0)[..., None])[..., 0]
            planes[active] -= move
            planes /= np.linalg.norm(planes[:, :3], axis=1, keepdims=True)
            active = active[np.abs(move).max(axis=1) > 0.01 * self.tolerance]
        return planes, distances

    def around(self, point: np.ndarray, axis: np.ndarray) -> np.ndarray | None:
        """Polished candidates among the planes through an axis, or None if every one of them passes.

        A nearly round shape differs from round in few places, so the scan looks only at those points.
        """
        trial = planes_through(point, axis, np.pi * (np.arange(7) * 0.618 % 1))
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
        dips = (scores <= np.roll(scores, 1)) & (scores < np.roll(scores, -1))
        dips &= scores < max(2 * self.tolerance, 1.2 * scores.min())
        return self.polish(planes[dips][np.argsort(scores[dips])], telling)
