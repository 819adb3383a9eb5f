"""Checks on the arrays that applications take."""

import math
from typing import Any

import numpy as np


def finite_array(value: Any, name: str, ndim: int, most: float = math.inf) -> np.ndarray:
    """A user's non-empty real array, as floats of its own precision. It may have at most `most` entries."""
    # A sparse or broadcast array can be far larger than its memory, so this comes before any copy.
    if (size := math.prod(getattr(value, "shape", ()))) > most:
        raise ValueError(f"{name} has {size:,} entries, over the limit of {most:,}")
    try:
        array = np.asarray(value.toarray() if hasattr(value, "toarray") else value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a concrete array of numbers: {error}") from None
    if array.ndim != ndim or not array.size or array.dtype.kind not in "biuf":
        raise ValueError(
            f"{name} must be a non-empty real array with {ndim} axes, got {array.dtype}{list(array.shape)}"
        )
    if not np.isfinite(array).all():
        raise ValueError(f"{name} holds NaN or infinity")
    return array if array.dtype.kind == "f" else array.astype(float)
