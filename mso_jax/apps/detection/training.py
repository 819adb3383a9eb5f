"""Training a detector."""

import hashlib
import os
from collections.abc import Sequence
from typing import Any, Literal

import jax
import numpy as np
from flax import nnx

from mso_jax.apps.detection import images
from mso_jax.apps.detection.boxes import corners, from_corners
from mso_jax.apps.detection.datasets import Dataset
from mso_jax.apps.detection.detector import Detector
from mso_jax.apps.detection.family import (
    FixedHeadLoss,
    NearestToStartLoss,
    Settings,
    Task,
    backbone_features,
    backbone_for,
    detection_family,
)
from mso_jax.apps.detection.resnet import LAYOUTS, Weights, pretrained
from mso_jax.engine.compiling import tuned_jit
from mso_jax.learned.training import train, train_gol

_VIEWS = 1600  # a small data set is enlarged to about this many by flips and crops
_DEFAULTS = {"steps": 4000, "width": 128, "blocks": 2, "batch_tasks": 8, "batch_points": 96, "rollout_steps": 2}


class Views(Sequence[Task]):
    """Each image in a few fixed flips and crops, read and put through a frozen backbone on demand."""

    def __init__(self, dataset: Dataset, settings: Settings, weights: Weights) -> None:
        self._examples, self._size = dataset.examples, settings.image_size
        self._each = int(np.clip(round(_VIEWS / len(self._examples)), 2, 8))
        self._slots = max(len(example.boxes) for example in self._examples)
        graph, self._weights = nnx.split(backbone_for(settings, weights))

        def features(state: Any, image: jax.Array) -> list[jax.Array]:
            return [x.astype("f2") for x in backbone_features(nnx.merge(graph, state), image)]

        self._features = None if settings.train_backbone else tuned_jit(features, heavy=True)

    def __len__(self) -> int:
        return len(self._examples) * self._each

    def __getitem__(self, position: Any) -> Any:
        view, number = divmod(position, len(self._examples))
        example, random = self._examples[number], np.random.default_rng(position)
        side = random.uniform(0.8, 1, 2) if view >= 2 else np.ones(2)
        start = random.random(2) * (1 - side)
        image = images.pixels(images.as_rgb(example.path), self._size, np.append(start, start + side))
        whole = (corners(example.boxes) - np.tile(start, 2)) / np.tile(side, 2)
        boxes = from_corners(whole.clip(0, 1))
        boxes = boxes[boxes[:, 2:].prod(axis=1) > 0.4 * from_corners(whole)[:, 2:].prod(axis=1)]
        for coordinate in np.flatnonzero([view & 1, view & 2]).tolist():
            image, boxes[:, coordinate] = np.flip(image, 1 - coordinate), 1 - boxes[:, coordinate]
        seen = {"image": image} if self._features is None else {"features": self._features(self._weights, image)}
        return {**seen, "boxes": np.pad(boxes, ((0, self._slots - len(boxes)), (0, 0))).astype("f4")}


def _measure(dataset: Dataset, resolution: int) -> dict[str, Any]:
    """The settings that follow from the data: the shape that images are stretched to, and the range of boxes."""
    boxes = np.concatenate([example.boxes for example in dataset.examples])
    if not len(boxes):
        raise ValueError("the data set has no boxes to learn from")
    aspect = np.median([example.size[0] / example.size[1] for example in dataset.examples])
    sides = resolution * np.minimum([aspect, 1 / aspect], 1)
    shapes = np.log(boxes[:, 2:]) @ [[0.5, 0.5], [0.5, -0.5]]
    return {
        "image_size": tuple(max(32, 16 * round(side / 16)) for side in sides.tolist()),
        "smallest": tuple((np.quantile(shapes, 0.002, axis=0) - 0.1).round(3).tolist()),
        "largest": tuple((np.quantile(shapes, 0.998, axis=0) + 0.1).round(3).tolist()),
        "data_digest": hashlib.sha256(boxes.tobytes()).hexdigest()[:12],
    }


def train_detector(
    dataset: Dataset,
    key: jax.Array,
    *,
    backbone: Literal["resnet18", "resnet50"] = "resnet18",
    weights: str | os.PathLike[str] | None = None,
    features: Literal["regional", "global"] = "regional",
    method: Literal["prox", "gol", "fn"] = "prox",
    train_backbone: bool = False,
    resolution: int = 320,
    **options: Any,
) -> Detector:
    """Trains a class-agnostic detector.

    Args:
        dataset: From `read_dataset`.
        key: A random key.
        backbone: Which pretrained network sees the image.
        weights: A folder with its `model.safetensors`. None takes it from the Hugging Face hub.
        features: Features sampled around the current box, or the paper's one vector for the image.
        method: The learned proximal operator, or the GOL or FN baseline. FN always uses the global vector.
        train_backbone: Whether to train the backbone too, which needs an accelerator to be practical.
        resolution: The longer side, in pixels, that images are resized to.
        **options: Those of `train_prox`, such as `steps` and `checkpoint`.
    """
    allowed = {"backbone": tuple(LAYOUTS), "features": ("regional", "global"), "method": ("prox", "gol", "fn")}
    for (name, choices), value in zip(allowed.items(), (backbone, features, method)):
        if value not in choices:
            raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}")
    if not 32 <= resolution <= 2048:
        raise ValueError(f"resolution must be between 32 and 2048, got {resolution}")
    features = "global" if method == "fn" else features
    settings = Settings(backbone, features, method, train_backbone, **_measure(dataset, resolution))
    tensors = pretrained(backbone, weights)
    family, options = detection_family(settings, tensors), {"tasks": Views(dataset, settings, tensors), **options}
    if method == "fn":
        single = {"batch_tasks": 64, "batch_points": 1, "rollout_steps": 1}
        return Detector(train(family, key, lambda _: FixedHeadLoss(), **{**_DEFAULTS, **single, **options}))
    if method == "gol":
        return Detector(train_gol(family, key, 0.01, **{**_DEFAULTS, **options}))
    return Detector(train(family, key, lambda _: NearestToStartLoss(), **{**_DEFAULTS, **options}))
