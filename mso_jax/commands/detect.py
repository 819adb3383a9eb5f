"""`mso detect`."""

import json as json_format
import pathlib
import sys
from typing import Any, Literal

import jax

from mso_jax import plot
from mso_jax.commands.common import Data, Files, Model, for_each
from mso_jax.commands.pictures import save_picture


def _read(data: pathlib.Path, split: str | None, usual: str, max_objects: int | None) -> Any:
    from mso_jax.apps.detection import read_dataset
    from mso_jax.apps.detection.formats import default_split

    dataset = read_dataset(data, split or default_split(data, usual), max_objects)
    print(f"{data}: {dataset}", file=sys.stderr)
    return dataset


def train(
    data: Data,
    /,
    out: pathlib.Path,
    split: str | None = None,
    steps: int = 4000,
    backbone: Literal["resnet18", "resnet50"] = "resnet18",
    weights: pathlib.Path | None = None,
    features: Literal["regional", "global"] = "regional",
    method: Literal["prox", "gol", "fn"] = "prox",
    train_backbone: bool = False,
    resolution: int = 320,
    max_objects: int | None = None,
    seed: int = 0,
) -> None:
    """Train a class-agnostic detector. After an interruption, run the same command again to resume.

    Args:
        data: A COCO JSON file, a folder of them, or a Pascal VOC folder.
        out: The model file.
        split: The split to train on; by default train, if there are several.
        steps: Training steps.
        backbone: The pretrained network that sees the image.
        weights: A folder with the backbone's model.safetensors, in place of the Hugging Face hub.
        features: Sampled around the current box, or one vector for the whole image.
        method: The learned proximal operator, or the GOL or FN baseline.
        train_backbone: Train the backbone too; practical only on an accelerator.
        resolution: The longer side, in pixels, that images are resized to.
        max_objects: Leave out the images with more boxes than this.
        seed: The random seed.
    """
    from mso_jax.apps.detection import train_detector

    dataset = _read(data, split, "train", max_objects)
    network: Any = {
        "backbone": backbone,
        "weights": weights,
        "train_backbone": train_backbone,
        "resolution": resolution,
    }
    train_detector(
        dataset, jax.random.key(seed), features=features, method=method, steps=steps, checkpoint=out, **network
    )
    print(f"Wrote {out}")


def predict(model: Model, images: Files, /, json: bool = False, draw: pathlib.Path | None = None) -> int:
    """Print the boxes in each image as x, y, width and height in pixels, with the share of starts that reach each.

    Args:
        model: A file from detect train.
        images: Image files.
        json: Print one JSON list for all the images.
        draw: A folder for NAME.boxes.png, and NAME.steps.png with the first steps of the rollout.
    """
    from mso_jax.apps.detection import load_detector

    detector, records = load_detector(model), []

    def work(file: pathlib.Path) -> None:
        found = detector.predict(file)
        for box, score in zip(found.boxes.round(2).tolist(), found.scores.tolist()):
            records.append({"file": str(file), "bbox": box, "score": score})
            if not json:
                print(file, *(f"{number:.1f}" for number in box), f"{score:.4f}", sep="\t")
        if draw is not None:
            draw.mkdir(parents=True, exist_ok=True)
            save_picture(plot.detections(file, found), file, draw, "boxes")
            save_picture(plot.rollout_steps(file, detector), file, draw, "steps")

    status = for_each(images, work)
    if json:
        print(json_format.dumps(records))
    return status


def evaluate(
    model: Model,
    data: Data,
    /,
    split: str | None = None,
    max_objects: int | None = None,
    rules: Literal["coco", "voc"] | None = None,
) -> None:
    """Print precision, recall, F1 and AP at IoU 0.5, and the witness metrics WD and WP.

    Args:
        model: A file from detect train.
        data: A COCO JSON file, a folder of them, or a Pascal VOC folder.
        split: The split to score; by default val, if there are several.
        max_objects: Leave out the images with more boxes than this.
        rules: Whose way of scoring to follow; by default that of the data's format.
    """
    from mso_jax.apps import detection

    print(detection.evaluate(detection.load_detector(model), _read(data, split, "val", max_objects), rules=rules))
