"""Getting Matplotlib axes."""

from typing import Any

from mso_jax._core.extras import require


def figure(rows: int, columns: int, size: float = 4.0, projection: str | None = None) -> tuple[Any, Any]:
    """A figure that needs no display, and its grid of axes."""
    canvas = require("matplotlib.figure", "plot").Figure(figsize=(size * columns, size * rows), layout="constrained")
    return canvas, canvas.subplots(rows, columns, squeeze=False, subplot_kw={"projection": projection})


def axes_or_new(ax: Any, projection: str | None = None) -> Any:
    if ax is not None:
        return ax
    return require("matplotlib.pyplot", "plot").subplots(layout="constrained", subplot_kw={"projection": projection})[1]
