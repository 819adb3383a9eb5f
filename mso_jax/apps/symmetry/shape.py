"""A mesh or point cloud in its principal frame, with samples of its surface and distances to it."""

import functools
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from mso_jax._core.extras import require
from mso_jax.apps.inputs import finite_array
from mso_jax.apps.symmetry.clouds import LEAST_SCAN, is_stray

MAX_ELEMENTS = 10_000_000
_MARKERS = 60_000
_MARKER_SPACING = 0.01


def spread_directions(count: int) -> np.ndarray:
    """Evenly spread unit vectors on one half of the sphere, in a Fibonacci spiral."""
    height, angle = (np.arange(count) + 0.5) / count, np.arange(count) * np.pi * (3 - 5**0.5)
    return np.column_stack([np.sqrt(1 - height**2) * np.cos(angle), np.sqrt(1 - height**2) * np.sin(angle), height])


def _area_vectors(corners: np.ndarray) -> np.ndarray:
    return np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0]) / 2


def check_count(vertices: int, faces: int = 0) -> None:
    if (count := max(faces, vertices // 3) if faces else vertices) > MAX_ELEMENTS:
        raise ValueError(f"the shape has {count:,} triangles or points, over the limit of {MAX_ELEMENTS:,}")


def _corners(vertices: Any, faces: Any) -> np.ndarray:
    """Triangles of shape (n, 3, 3), or distinct points of shape (n, 1, 3)."""
    check_count(len(vertices), 0 if faces is None else len(faces))
    points = finite_array(vertices, "vertices", 2).astype(float)
    if points.shape[1] != 3:
        raise ValueError(f"vertices must have shape (n, 3), got {points.shape}")
    if faces is None or not len(faces):
        return np.unique(points, axis=0)[:, None]
    faces = np.asarray(faces)
    if faces.shape[1:] != (3,) or faces.dtype.kind not in "iu" or faces.min() < 0 or faces.max() >= len(points):
        raise ValueError(f"faces must have shape (n, 3) and hold vertex numbers below {len(points)}")
    return points[faces]


class Shape:
    """Its own coordinates have the surface's centroid at 0, the principal axes as axes, and radius 1.

    A plane is a row `(n_x, n_y, n_z, d)`, meaning `n . p = d`. A cloud's stray points are left out, and
    `strays` counts them.
    """

    def __init__(self, vertices: Any, faces: Any = None) -> None:
        corners = _corners(vertices, faces)
        self.is_mesh = corners.shape[1] == 3
        self.strays = 0
        if not self.is_mesh:
            strays = is_stray(corners[:, 0])
            corners, self.strays = corners[~strays], int(strays.sum())
        origin = corners[0, 0].copy()
        corners -= origin  # far from the origin, areas and moments would lose their digits
        weights = np.linalg.norm(_area_vectors(corners), axis=1) if self.is_mesh else np.ones(len(corners))
        if not weights.any():
            raise ValueError("every triangle has zero area")
        solid = weights > 1e-12 * weights.max()
        corners, self._weights = corners[solid], weights[solid] / weights[solid].sum()
        middle = self._weights @ corners.mean(axis=1)
        corners -= middle
        # A triangle's second moment is that of its corners and of their sum, over 12.
        ends = [corners.sum(axis=1), *corners.swapaxes(0, 1)]
        moments, self._axes = np.linalg.eigh(
            sum((end.T * self._weights) @ end for end in ends) / (12 if self.is_mesh else 2)
        )
        if not moments[1] > 1e-14 * moments[2]:
            raise ValueError("the shape is a point or a line, which has no surface")
        self._center, self.radius = origin + middle, float(np.sqrt(np.einsum("ijk,ijk->ij", corners, corners).max()))
        self.corners, self.moments = corners @ (self._axes / self.radius), moments / self.radius**2

    def to_file(self, direction: np.ndarray) -> np.ndarray:
        return self._axes @ direction

    def point_to_file(self, point: np.ndarray) -> np.ndarray:
        return self._center + self.radius * self.to_file(point)

    @functools.cached_property
    def size(self) -> float:
        """The diagonal of the oriented bounding box, which a few hundred extreme points determine."""
        points, directions = self.corners.reshape(-1, 3), spread_directions(100) / np.sqrt(self.moments + 1e-6)
        extremes = []
        for block in np.array_split(points, len(points) // 50_000 + 1):
            heights = directions @ block.T
            extremes.append(block[np.append(heights.argmax(axis=1), heights.argmin(axis=1))])
        points = np.concatenate(extremes)
        heights = directions @ points.T
        hull = np.unique(points[np.append(heights.argmax(axis=1), heights.argmin(axis=1))], axis=0)
        return float(np.linalg.norm(require("trimesh", "symmetry").bounds.oriented_bounds(hull)[1]))

    def sample(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Points uniform over the surface, in random order. A smaller cloud gives each of its points once."""
        if not self.is_mesh:
            return self.corners[random.choice(len(self.corners), min(count, len(self.corners)), replace=False), 0]
        return random.permutation(self._scatter(self._weights, count, random)[0])

    def _scatter(self, weights: np.ndarray, count: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        shares = np.cumsum(weights)
        faces = np.searchsorted(shares, (np.arange(count) + random.random()) / count * shares[-1]).clip(
            max=len(shares) - 1
        )
        # A two-dimensional golden sequence spreads each triangle's points evenly; folding maps it onto the triangle.
        steps = (np.arange(count)[:, None] * [0.7548776662466927, 0.5698402909980532] + random.random(2)) % 1
        steps = np.where(steps.sum(axis=1, keepdims=True) > 1, 1 - steps, steps)
        a, b, c = self.corners[faces].swapaxes(0, 1)
        return a + steps[:, :1] * (b - a) + steps[:, 1:] * (c - a), faces

    @functools.cached_property
    def _markers(self) -> tuple[KDTree, np.ndarray]:
        """A tree of points that cover every triangle, slivers included, and the triangle of each."""
        points, faces = self.corners.mean(axis=1), np.arange(len(self.corners))
        if self.is_mesh:
            longest = np.linalg.norm(self.corners - np.roll(self.corners, 1, axis=1), axis=2).max(axis=1)
            weights = np.linalg.norm(_area_vectors(self.corners), axis=1) + _MARKER_SPACING / 2 * longest
            more, owners = self._scatter(weights, _MARKERS, np.random.default_rng(0))
            points, faces = np.vstack([points, more]), np.append(faces, owners)
        return KDTree(points, leafsize=24, balanced_tree=False, compact_nodes=False), faces

    def nearest(self, points: np.ndarray, reach: float, neighbours: int = 2) -> tuple[np.ndarray, np.ndarray]:
        """The distance from (..., 3) points to the surface, and the unit direction in which it grows.

        On a mesh it is the exact distance to the triangles of the nearest markers, so it never falls short of
        the truth, and reaches it as `neighbours` grows. Past `reach` it may be infinite.
        """
        tree, faces = self._markers
        flat, ranks = points.reshape(-1, 3), range(1, neighbours + 1 if self.is_mesh else 2)
        gaps, markers = tree.query(flat, ranks, distance_upper_bound=reach + 5 * _MARKER_SPACING * self.is_mesh)
        found = np.isfinite(gaps)
        owners = faces[np.where(found, markers, 0)]
        found[:, 1:] &= owners[:, 1:] != owners[:, :-1]
        rows, corners = np.nonzero(found)[0], self.corners[owners[found]]
        offsets = np.zeros((*found.shape, 3))
        if self.is_mesh and len(rows):
            # trimesh's thresholds are absolute, and would misjudge the small triangles of a fine mesh.
            local = (corners - flat[rows, None]) * 1e4
            offsets[found] = (
                require("trimesh", "symmetry").triangles.closest_point(local, np.zeros((len(rows), 3))) / -1e4
            )
        else:
            offsets[found] = flat[rows] - corners[:, 0]
        distances = np.where(
            found, np.nan_to_num(np.sqrt(np.einsum("ijk,ijk->ij", offsets, offsets)), nan=np.inf), np.inf
        )
        best = np.arange(len(flat)), distances.argmin(axis=1)
        distance, direction = distances[best], np.nan_to_num(offsets[best])
        if self.is_mesh:
            touching = distance < 1e-9
            direction[touching] = _area_vectors(self.corners[owners[best][touching]])
        direction /= np.maximum(np.linalg.norm(direction, axis=1, keepdims=True), 1e-300)
        return distance.reshape(points.shape[:-1]), direction.reshape(points.shape)

    def spacing_tolerance(self, outside: float) -> float:
        """How far a fresh sample of a cloud's surface can be from its points, but for a tenth of `outside`."""
        gaps = self._markers[0].query(self.sample(20_000, np.random.default_rng(0)), [2])[0]
        rarest = 0.002  # rarer gaps are too few to measure, and take a margin instead
        margin = 1.4 if outside / 10 < rarest else 1.1
        reach = margin * np.quantile(gaps, 1 - max(outside / 10, rarest))
        # A small cloud has kept its strays, which must not set the tolerance.
        return float(reach if len(gaps) >= LEAST_SCAN else min(reach, 4 * np.median(gaps)))
