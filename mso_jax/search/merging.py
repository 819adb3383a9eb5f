"""Merging near-duplicate points, without a matrix of all distances."""

import numpy as np
from scipy.spatial import KDTree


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


def nearest_within(points: np.ndarray, known: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """For each point, the position of a known point whose own `reach` covers it, or -1."""
    match = np.full(len(points), -1)
    for radius in np.unique(reach)[::-1]:
        members = np.flatnonzero(reach == radius)
        distance, nearest = KDTree(known[members], balanced_tree=False).query(points, distance_upper_bound=radius)
        covered = np.isfinite(distance)
        match[covered] = members[nearest[covered]]
    return match
