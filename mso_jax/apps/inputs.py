"""Checks on the arrays that applications take."""

from typing import Any

import numpy as np


def finite_array(value: Any, name: str, ndim: int) -> np.ndarray:
    """A user's non-empty real array, as floats of its own precision."""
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
