"""Merging near-duplicate points, without a matrix of all distances."""

import numpy as np
from scipy.spatial import KDTree

_FEW_NUMBERS = 2**18


def distinct_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first position of each distinct row, in order, and for every row the number of its kind."""
    rows = np.ascontiguousarray(rows)
    _, first, kind = np.unique(rows.view(f"V{rows.shape[1] * rows.itemsize}")[:, 0], True, True)
    order = np.argsort(first)
    return first[order], np.argsort(order)[kind]


def merge(points: np.ndarray, radius: float) -> tuple[np.ndarray, np.ndarray]:
    """Goes through (n, d) points in order, and keeps each one that no kept point is within `radius` of.

    Returns:
        The kept points' positions, and for every point the number of the kept one that absorbed it.
    """
    if not len(points):
        return np.zeros(0, int), np.zeros(0, int)
    # Most duplicates agree to many digits, so a fine grid removes them before the tree is built.
    first, cell = distinct_rows(np.round(points * (4 * points.shape[1] ** 0.5 / radius)).astype(np.int64))
    tree = KDTree(points[first])
    crowded = np.isfinite(tree.query(tree.data, k=[2], distance_upper_bound=radius)[0][:, 0])
    owner = np.where(crowded, -1, np.arange(len(first)))
    for position in np.flatnonzero(crowded):
        if owner[position] < 0:
            near = np.array(tree.query_ball_point(tree.data[position], radius))
            owner[near[owner[near] < 0]] = position
    kept, group = np.unique(owner, return_inverse=True)
    return first[kept], group[cell]


@np.errstate(over="ignore", invalid="ignore")  # with no bounds, a run can end near the largest float
def pairs_within(centers: np.ndarray, reach: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions (i, j) of every center and point with `|centers[i] - points[j]| <= reach[i]` in each coordinate.

    Boxes differ too much in size for a tree. Instead, sorting along one oblique line leaves few pairs to compare.
    """
    if not len(centers) or not len(points):
        return np.zeros(0, int), np.zeros(0, int)
    line = np.sqrt(np.arange(2, centers.shape[1] + 2) * np.pi) % 1 + 0.5
    line /= reach.mean(axis=0, dtype=float) + np.finfo(np.float32).tiny
    heights, middle, margin = points @ line, centers @ line, reach @ line
    order = np.argsort(heights)
    first = np.searchsorted(heights[order], middle - 1.001 * margin, "left")
    last = np.searchsorted(heights[order], middle + 1.001 * margin, "right")
    center = np.repeat(np.arange(len(centers)), last - first)
    point = order[np.arange(len(center)) - np.repeat(np.cumsum(last - first) - last, last - first)]
    for axis in range(centers.shape[1]):  # one at a time, as the pairs may be many
        near = np.abs(centers[center, axis] - points[point, axis]) <= reach[center, axis]
        center, point = center[near], point[near]
        if len(center) * centers.shape[1] < _FEW_NUMBERS:
            break
    near = np.all(np.abs(centers[center] - points[point]) <= reach[center], axis=1)
    return center[near], point[near]
