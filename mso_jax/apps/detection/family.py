"""Detection as a `Family`. A task is an image with its true boxes.

A point is `(centre x, centre y, log size, log aspect, confidence)`. In logarithms, uniform starts serve small
objects as well as large ones.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from mso_jax.apps.detection.boxes import from_logarithmic, overlaps
from mso_jax.apps.detection.resnet import ResNet, Weights
from mso_jax.domains import Box
from mso_jax.learned.family import Family
from mso_jax.learned.losses import ProximalLoss

_CHANNELS, _GRID, _CONTEXT = 32, 5, 1.5  # the grid spans this many box sides
_DROPPED = 0.1  # of the backbone's channels, in training
FIXED_PLACES = np.array([[(i + 0.5) / 5, (j + 0.5) / 4, 0.2, 0.25] for i in range(5) for j in range(4)], "f4")

Task = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Settings:
    """What defines a detector's family. A model file records it."""

    backbone: str
    features: str  # "regional" or "global"
    method: str  # "prox", "gol" or "fn"
    train_backbone: bool
    image_size: tuple[int, int]
    smallest: tuple[float, float]  # of a box's log size and log aspect
    largest: tuple[float, float]
    data_digest: str


def backbone_for(settings: Settings, weights: Weights | None) -> ResNet:
    return ResNet(settings.backbone, weights, 3 if settings.features == "regional" else 4, settings.train_backbone)


def backbone_features(backbone: ResNet, image: jax.Array) -> list[jax.Array]:
    """The maps at strides 8 and 16, or for a whole network the paper's one pooled vector."""
    maps = backbone(image)
    return maps[1:] if len(maps) == 3 else [maps[-1].mean(axis=(0, 1))]


class ImageEncoder(nnx.Module):
    """Takes `{"image"}`, or `{"features"}` that a frozen backbone gave earlier."""

    def __init__(self, settings: Settings, weights: Weights | None, rngs: nnx.Rngs) -> None:
        self.backbone = backbone_for(settings, weights)
        widths = self.backbone.widths[1:] if settings.features == "regional" else ()
        self.reducers = nnx.List(nnx.Linear(width, _CHANNELS, rngs=rngs) for width in widths)

    def __call__(self, seen: Task) -> tuple[jax.Array, jax.Array | None]:
        features = seen["features"] if "features" in seen else backbone_features(self.backbone, seen["image"])
        features = [x.astype(jnp.float32) for x in features]
        if not self.reducers:
            return features[0] / (features[0].std() + 1e-6), None
        fine, coarse = (
            reduce(x) * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)
            for reduce, x in zip(self.reducers, features)
        )
        # No summary: a vector that identifies the image would let the network memorise a small data set.
        return jnp.zeros(1, jnp.float32), fine + coarse.repeat(2, axis=0).repeat(2, axis=1)


def _regional_probe(features: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The map on a grid over the box and its surroundings. Steps are in proportion to the box's size."""
    (height, width, _), box = features.shape, from_logarithmic(x)
    ticks = _CONTEXT * np.linspace(-0.5, 0.5, _GRID, dtype="f4")

    def neighbours(center: jax.Array, side: jax.Array, cells: int) -> tuple[jax.Array, jax.Array]:
        position = (center + side * ticks) * cells - 0.5
        cell = jnp.floor(position).astype(jnp.int32)[None] + np.array([[0], [1]], "i4")
        return cell.clip(0, cells - 1), jnp.where((cell >= 0) & (cell < cells), 1 - jnp.abs(position - cell), 0)

    (columns, across), (rows, down) = neighbours(x[0], box[2], width), neighbours(x[1], box[3], height)
    flat = features.reshape(height * width, -1)
    sampled = sum(
        (down[i][:, None] * across[j])[..., None]
        * flat.at[rows[i][:, None] * width + columns[j]].get(mode="promise_in_bounds")
        for i in (0, 1)
        for j in (0, 1)
    )
    reach = jnp.append(0.2 * box[2:], np.array([0.2, 0.1, 0.2], "f4"))
    return jnp.concatenate([jnp.ravel(sampled), x[2:4] + np.array([2, 0], "f4")]), jnp.diag(reach)


def _gaps(x: jax.Array, task: Task) -> jax.Array:
    """The L1 distance from a point's box to each true box, in units of that box; infinite for the padding."""
    box, real = from_logarithmic(x), task["boxes"][:, 2] > 0
    centers, sides = task["boxes"][:, :2], jnp.where(real[:, None], task["boxes"][:, 2:], 1)
    gaps = jnp.sum(jnp.abs(box[:2] - centers) / sides + 0.5 * jnp.abs(jnp.log(box[2:] / sides)), axis=1)
    return jnp.where(real, gaps, jnp.inf)


def nearest_box(x: jax.Array, task: Task) -> jax.Array:
    """The distance to the nearest true box, plus the error of the confidence that x's box is a match.

    The distance levels off, so that a start settles on what it can see and is not drawn towards the average of
    distant objects. The confidence lets a start end at nothing.
    """
    gap = _gaps(x, task)[jnp.argmin(_gaps(task.get("start", x), task))]
    overlap = jax.lax.stop_gradient(overlaps(from_logarithmic(x)[None], task["boxes"]).max())
    doubt = x[4] - jax.nn.sigmoid(20 * (overlap - 0.5))
    return jnp.log1p(jnp.where(jnp.isfinite(gap), gap, 0) / 0.5) + doubt**2


@dataclasses.dataclass(frozen=True)
class NearestToStartLoss(ProximalLoss):
    """The proximal loss, on the true box nearest to the start, where the exact proximal step leads.

    Choosing by the network's output lets it settle on the commonest kind of object and never learn the others.
    """

    weight: float = 0.2

    def __call__(self, family: Family, output: jax.Array, start: jax.Array, task: Task) -> jax.Array:
        return super().__call__(family, output, start, {**task, "start": start})


def two_sided(boxes: jax.Array, task: Task) -> jax.Array:
    """FN's loss: from each predicted box to the nearest true one, and back."""
    gaps = jnp.where(task["boxes"][:, 2] > 0, jnp.abs(boxes[:, None] - task["boxes"]).sum(axis=2), jnp.inf)
    sides = gaps.min(axis=0), gaps.min(axis=1)
    return jnp.stack(
        [jnp.where(jnp.isfinite(side), side, 0).sum() / jnp.maximum(jnp.isfinite(side).sum(), 1) for side in sides]
    ).sum()


@dataclasses.dataclass(frozen=True)
class FixedHeadLoss:
    """Trains the network's step alone, as the offsets of a fixed set of boxes from their places."""

    weight: float = 1.0

    def __call__(self, family: Family, output: jax.Array, start: jax.Array, task: Task) -> jax.Array:
        return family.value(output - start + FIXED_PLACES.ravel(), task)


def _drop_channels(task: Task, key: jax.Array) -> Task:
    if "features" not in task:
        return task
    keys = jax.random.split(key, len(task["features"]))
    masks = (jax.random.bernoulli(k, 1 - _DROPPED, x.shape[-1:]) for k, x in zip(keys, task["features"]))
    return {**task, "features": [jnp.where(mask, x, 0) for mask, x in zip(masks, task["features"])]}


def detection_family(settings: Settings, weights: Weights | None = None) -> Family:
    """The family for these settings. Training needs the backbone's `weights`; loading a model does not."""
    lower, upper, fixed = [0, 0, *settings.smallest], [1, 1, *settings.largest], settings.method == "fn"
    return Family(
        two_sided if fixed else nearest_box,
        Box(np.zeros_like(FIXED_PLACES), 1) if fixed else Box([*lower, 0], [*upper, 1]),
        name="detection",
        settings=dataclasses.asdict(settings),
        observe=lambda task: {name: value for name, value in task.items() if name != "boxes"},
        augment=_drop_channels,
        encoder=functools.partial(ImageEncoder, settings, weights),
        probe=_regional_probe if settings.features == "regional" else None,
    )
