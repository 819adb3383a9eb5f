"""What a point cloud needs and a mesh does not: telling strays from the surface, and the surface's direction."""

import numpy as np
from scipy.spatial import KDTree

_NEIGHBOURS = 8
LEAST_SCAN = 200  # fewer are a list of positions and not a scan, so each one counts
_MOST_STRAYS = 0.1
_FAR = 3  # times the spacing that 90% of the points are within
_APART = 1.6  # times the spacing of a point's own neighbours
_PATCH = 20  # points


def is_stray(points: np.ndarray) -> np.ndarray:
    """Flags the points that lie much further from their neighbours than others do."""
    strays = np.zeros(len(points), bool)
    if len(points) >= LEAST_SCAN:
        tree = KDTree(points, balanced_tree=False)
        spacing = tree.query(points, [_NEIGHBOURS + 1], workers=-1)[0][:, 0]
        sparse = spacing > (usual := np.quantile(spacing, 1 - _MOST_STRAYS))
        around = np.median(spacing[tree.query(points[sparse], range(2, _NEIGHBOURS + 2))[1]], axis=1)
        strays[sparse] = spacing[sparse] > np.minimum(_FAR * usual, _APART * around)
    return strays


class Patches:
    """A small patch of surface fitted at each point, which averages out noise and the gaps between points."""

    def __init__(self, points: np.ndarray) -> None:
        self._tree = KDTree(points)
        # In a short list of positions, each stands for itself.
        near = points[self._tree.query(points, range(1, _PATCH + 1) if len(points) >= LEAST_SCAN else [1])[1]]
        self._centers = near.mean(axis=1)
        near -= self._centers[:, None]
        spreads, axes = np.linalg.eigh(near.swapaxes(1, 2) @ near)
        spreads += 0.03 * spreads[:, 2:] + 1e-18
        # An offset counts fully across a patch, and little along it.
        self._rulers = (axes * (spreads[:, :1] / spreads)[:, None]).swapaxes(1, 2)

    def offsets(self, points: np.ndarray, reach: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For (..., 3) points: the distance to the cloud, three offsets from the nearest patch, and their gradients."""
        distances, nearest = self._tree.query(points, distance_upper_bound=reach)
        nearest = nearest.clip(max=len(self._centers) - 1)
        rulers = self._rulers[nearest]
        return distances, np.einsum("...ij,...j->...i", rulers, points - self._centers[nearest]), rulers
