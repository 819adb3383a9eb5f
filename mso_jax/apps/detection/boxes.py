"""Boxes as rows `(centre x, centre y, width, height)`, in NumPy or JAX."""

from typing import Any


def corners(boxes: Any) -> Any:
    xp = boxes.__array_namespace__()
    return xp.concat([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], axis=-1)


def from_corners(ends: Any) -> Any:
    xp = ends.__array_namespace__()
    return xp.concat([(ends[..., :2] + ends[..., 2:]) / 2, ends[..., 2:] - ends[..., :2]], axis=-1)


def from_logarithmic(points: Any) -> Any:
    """Boxes from rows that begin `(centre x, centre y, log size, log aspect)`."""
    xp, size, aspect = points.__array_namespace__(), points[..., 2:3], points[..., 3:4]
    return xp.concat([points[..., :2], xp.exp(size + aspect), xp.exp(size - aspect)], axis=-1)


def overlaps(first: Any, second: Any) -> Any:
    """The intersection over union of each of (n, 4) boxes with each of (m, 4)."""
    xp, a, b = first.__array_namespace__(), corners(first)[:, None], corners(second)
    width, height = (xp.minimum(a[..., i + 2], b[:, i + 2]) - xp.maximum(a[..., i], b[:, i]) for i in (0, 1))
    shared = xp.maximum(width, 0) * xp.maximum(height, 0)
    return shared / ((first[:, 2] * first[:, 3])[:, None] + second[:, 2] * second[:, 3] - shared + 1e-12)
