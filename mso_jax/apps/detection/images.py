"""Reading images as a viewer shows them."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from mso_jax._core.extras import require

MAX_PIXELS = 120_000_000
_ORIENTATION = 0x0112


@contextlib.contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[Any]:
    pillow = require("PIL.Image", "detect")
    quiet = warnings.catch_warnings(action="ignore", category=pillow.DecompressionBombWarning)
    try:
        # Given a name and not a file, Pillow maps an uncompressed TIFF into memory, and scrambles a turned one.
        with quiet, open(path, "rb") as file, pillow.open(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has {image.width} x {image.height} pixels, over the limit of {MAX_PIXELS:,}")
            yield image
    except (OSError, SyntaxError, ValueError, pillow.DecompressionBombError) as error:
        cause = "its format is unknown" if isinstance(error, pillow.UnidentifiedImageError) else error
        raise ValueError(f"{path} cannot be read as an image: {cause}") from None


def inspect(path: str | os.PathLike[str]) -> tuple[tuple[int, int], int]:
    """The width and height as shown, and the EXIF orientation. It decodes the image, so that a damaged one raises."""
    with _opened(path) as image:
        size, orientation = image.size, image.getexif().get(_ORIENTATION, 1)
        image.draft(None, (1, 1))  # a JPEG decodes much faster at an eighth of its size
        image.load()
        if image.format == "TIFF":  # Pillow turns these as it loads them
            return image.size, orientation
        return size[::-1] if orientation in (5, 6, 7, 8) else size, orientation


def _stretched(levels: np.ndarray) -> np.ndarray:
    """Bytes from levels of any range. The range is one that two neighbours reach, so a hot pixel does not set it."""
    levels = np.where(np.isfinite(levels), levels, np.nan)
    pairs = (levels[1:], levels[:-1]), (levels[:, 1:], levels[:, :-1])
    high = max(np.fmax.reduce(np.minimum(*pair), axis=None, initial=-3e38) for pair in pairs)
    low = min(np.fmin.reduce(np.maximum(*pair), axis=None, initial=0) for pair in pairs)
    return np.nan_to_num(255 * (levels.clip(low, high) - low) / max(high - low, 1e-30)).clip(0).round().astype(np.uint8)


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
    if image.mode.startswith(("I", "F")):  # converting would clip at 255
        image = pillow.fromarray(_stretched(np.asarray(image, np.float32)))
    if image.has_transparency_data:
        image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def pixels(image: Any, size: tuple[int, int], window: np.ndarray | None = None) -> np.ndarray:
    """The image, or a window of it given as corners in [0, 1], stretched to a width and height."""
    box = None if window is None else tuple(window * np.tile(image.size, 2))
    return np.asarray(image.resize(size, require("PIL.Image", "detect").Resampling.BILINEAR, box))
