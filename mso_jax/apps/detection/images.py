"""Reading images as a viewer shows them."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from mso_jax._core.extras import require

_ORIENTATION = 0x0112


@contextlib.contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[Any]:
    pillow = require("PIL.Image", "detect")
    try:
        with pillow.open(path) as image:
            yield image
    except (OSError, SyntaxError, pillow.DecompressionBombError) as error:
        raise ValueError(f"{path} cannot be read as an image: {error}") from None


def shown_size(path: str | os.PathLike[str]) -> tuple[int, int]:
    """The width and height after EXIF rotation."""
    with _opened(path) as image:
        return image.size[::-1] if image.getexif().get(_ORIENTATION) in (5, 6, 7, 8) else image.size


def as_rgb(source: Any) -> Any:
    """An upright RGB Pillow image from a path, a Pillow image, or an array of bytes."""
    pillow = require("PIL.Image", "detect")
    if isinstance(source, str | os.PathLike):
        with _opened(source) as image:
            return as_rgb(image)
    if not isinstance(source, pillow.Image):
        if (array := np.asarray(source)).dtype != np.uint8 or array.ndim not in (2, 3):
            raise ValueError(f"image must be a path, a Pillow image or a uint8 array, got {array.dtype}{array.shape}")
        source = pillow.fromarray(array)
    image = require("PIL.ImageOps", "detect").exif_transpose(source)
    if image.mode.startswith(("I", "F")):  # converting would clip at 255, so stretch the range as viewers do
        levels = np.asarray(image, float)
        image = pillow.fromarray((255 * levels / max(levels.max(), 1e-30)).clip(0).round().astype(np.uint8))
    if image.has_transparency_data:
        image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def pixels(image: Any, size: tuple[int, int], window: np.ndarray | None = None) -> np.ndarray:
    """The image, or a window of it given as corners in [0, 1], stretched to a width and height."""
    box = None if window is None else tuple(window * np.tile(image.size, 2))
    return np.asarray(image.resize(size, require("PIL.Image", "detect").Resampling.BILINEAR, box))
