"""A trained detector: from an image to boxes."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import qmc

from mso_jax.apps.detection import images
from mso_jax.apps.detection.boxes import corners, from_logarithmic, overlaps
from mso_jax.apps.detection.family import FIXED_PLACES, Settings, detection_family
from mso_jax.learned import storage
from mso_jax.learned.operator import ProxOperator, from_file
from mso_jax.learned.storage import PathLike

STARTS = 1024
ROLLOUT_STEPS = {"prox": 3, "gol": 20, "fn": 1}
CONFIDENT = 0.6
_SAME_BOX, _SAME_OBJECT = 0.7, 0.4  # intersection over union
_LEAST_STARTS, _ENOUGH_STARTS = 2, 12


class Detections(NamedTuple):
    """The boxes in one image, the highest score first.

    Attributes:
        boxes: Rows `(x, y, width, height)`, in the pixels of the image as it is shown.
        scores: The share of starts that reach each box.
    """

    boxes: np.ndarray
    scores: np.ndarray


def in_pixels(boxes: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    ends = corners(boxes.astype(float)).clip(0, 1) * np.tile(size, 2)
    return np.concatenate([ends[..., :2], ends[..., 2:] - ends[..., :2]], axis=-1)


def cluster(ends: np.ndarray, confident: float = CONFIDENT) -> tuple[np.ndarray, np.ndarray]:
    """The boxes at which confident starts have gathered, and their shares of all starts."""
    boxes = ends[ends[:, 4] > confident, :4]
    together, free = overlaps(boxes, boxes), np.ones(len(boxes), bool)
    found, counts = [], []
    for seed in np.argsort(-np.sum(together**4, axis=1), kind="stable"):
        if free[seed]:
            core = free & (together[seed] > _SAME_BOX)
            members = free & (together[seed] > _SAME_OBJECT)
            free &= ~members
            # An object draws starts in proportion to its area, so a large box with few is a stray.
            if core.sum() >= np.clip(boxes[seed, 2:].prod() * len(ends) / 3, _LEAST_STARTS, _ENOUGH_STARTS):
                found.append(boxes[core].mean(axis=0))
                counts.append(members.sum())
    order = np.argsort(np.negative(counts), kind="stable")
    return np.reshape(found, (-1, 4))[order], np.array(counts)[order] / len(ends)


@dataclasses.dataclass(frozen=True)
class Detector:
    """From `train_detector` or `load_detector`. It holds its backbone, so it needs no download."""

    prox: ProxOperator

    @functools.cached_property
    def settings(self) -> Settings:
        return _settings(self.prox.family.settings)

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        space = self.prox.family.space
        return (space.center + space.extent * (qmc.Sobol(5, rng=0).random(STARTS) - 0.5)).astype("f4")

    def trajectory(self, image: Any) -> np.ndarray:
        """Every start at every step: `(centre x, centre y, width, height, confidence)` as shares of the image."""
        pixels, steps = (
            images.pixels(images.as_rgb(image), self.settings.image_size),
            ROLLOUT_STEPS[self.settings.method],
        )
        if self.settings.method == "fn":
            path = np.asarray(self.prox.trajectory(FIXED_PLACES[None], {"image": pixels}, steps))
            return np.pad(path[0].swapaxes(0, 1), ((0, 0), (0, 0), (0, 1)), constant_values=1)
        # Half the starts run on the mirror image, which averages out some of the network's errors.
        views = zip(np.split(self._starts, 2), (pixels, pixels[:, ::-1]))
        path = np.concatenate([self.prox.trajectory(starts, {"image": view}, steps) for starts, view in views])
        path[STARTS // 2 :, :, 0] = 1 - path[STARTS // 2 :, :, 0]
        return np.concatenate([from_logarithmic(path), path[..., 4:]], axis=-1)

    def relative_boxes(self, image: Any) -> tuple[np.ndarray, np.ndarray]:
        """The boxes as `(centre x, centre y, width, height)` in shares of the image, and their scores."""
        ends = self.trajectory(image)[:, -1]
        return (ends[:, :4], np.full(len(ends), 1 / len(ends))) if self.settings.method == "fn" else cluster(ends)

    def predict(self, image: Any) -> Detections:
        """The objects in an image: a path, a Pillow image, or a uint8 array."""
        image = images.as_rgb(image)
        boxes, scores = self.relative_boxes(image)
        return Detections(in_pixels(boxes, image.size), scores)

    def save(self, path: PathLike) -> None:
        self.prox.save(path)


def _settings(recorded: Any) -> Settings:
    fields: Any = {name: tuple(value) if isinstance(value, list) else value for name, value in recorded.items()}
    return Settings(**fields)


def load_detector(path: PathLike) -> Detector:
    """Opens a saved detector, finished or not."""
    header, tensors = storage.read(path)
    if header["family"] != "detection":
        raise ValueError(f"{path} was trained for another family: {header['family']!r}, not 'detection'")
    return Detector(from_file(path, header, tensors, detection_family(_settings(header["settings"]))))
