"""Pictures of mirror planes and of detected objects."""

from typing import Any

import numpy as np

from mso_jax._core.extras import require
from mso_jax.plot.canvas import axes_or_new

_MOST_TRIANGLES = 20_000


def mirror_planes(vertices: Any, faces: Any, found: Any, ax: Any = None) -> Any:
    """A shape with the planes and axes that `find_symmetry` gave, on 3-D axes."""
    from mso_jax.apps.symmetry.shape import Shape

    shape, ax = Shape(vertices, faces), axes_or_new(ax, "3d")
    polygons = require("mpl_toolkits.mplot3d.art3d", "plot").Poly3DCollection
    center, reach, turn = (
        shape.point_to_file(np.zeros(3)),
        1.1 * shape.radius,
        shape.radius * shape.to_file(np.eye(3)).T,
    )
    ax.computed_zorder = False
    if shape.is_mesh and len(shape.corners) <= _MOST_TRIANGLES:
        ax.add_collection3d(polygons(center + shape.corners @ turn, facecolors="0.85", shade=True, antialiased=False))
    else:
        ax.scatter(*(center + shape.sample(_MOST_TRIANGLES, np.random.default_rng(0)) @ turn).T, s=1, color="0.4")
    circle = np.linspace(0, 2 * np.pi, 65)
    for number, (normal, offset, _) in enumerate(found.planes):
        rim = np.column_stack([np.cos(circle), np.sin(circle)]) @ np.linalg.svd(normal[None])[2][1:]
        rim = center + (offset - normal @ center) * normal + reach * rim
        ax.add_collection3d(polygons([rim], facecolors=f"C{number}", alpha=min(0.2, 0.5 / len(found.planes))))
        ax.plot(*rim.T, color=f"C{number}", linewidth=1)
    for point, direction in found.axes:
        ax.plot(*(point + np.outer([-reach, reach], direction)).T, color="crimson", linewidth=2, linestyle="--")
    ax.set(
        **{f"{name}lim": (middle - reach, middle + reach) for name, middle in zip("xyz", center)}, box_aspect=(1, 1, 1)
    )
    return ax


def _with_boxes(image: Any, boxes: np.ndarray, labels: list[str], width: int) -> Any:
    from mso_jax.apps.detection.images import as_rgb

    picture = as_rgb(image)
    pen = require("PIL.ImageDraw", "detect").Draw(picture)
    for x, y, across, down in boxes.tolist():
        pen.rectangle((x, y, x + across, y + down), outline="lime", width=width * max(1, picture.width // 640))
    for (x, y), label in zip(boxes[:, :2].tolist(), labels):
        pen.text(
            (x + 4, y + 2), label, "white", font_size=max(10, picture.width // 50), stroke_width=1, stroke_fill="black"
        )
    return picture


def detections(image: Any, found: Any) -> Any:
    """A Pillow image with the boxes and scores that `Detector.predict` gave."""
    return _with_boxes(image, found.boxes, [f"{score:.3f}" for score in found.scores], 2)


def rollout_steps(image: Any, detector: Any, steps: int = 3, starts: int = 64) -> Any:
    """A Pillow image of some starts and where they are after each of the first steps, side by side."""
    from mso_jax.apps.detection.detector import in_pixels
    from mso_jax.apps.detection.images import as_rgb

    small = as_rgb(image)
    path = detector.trajectory(small)[:starts, : steps + 1, :4].swapaxes(0, 1)
    small.thumbnail((480, 480))
    frames = [np.asarray(_with_boxes(small, in_pixels(boxes, small.size), [], 1)) for boxes in path]
    return as_rgb(np.hstack([np.pad(frame, ((0, 0), (2, 2), (0, 0)), constant_values=255) for frame in frames]))
