"""Scoring detections against true boxes."""

import contextlib
import io
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from mso_jax._core.extras import require
from mso_jax.apps.detection.boxes import corners, from_corners, overlaps
from mso_jax.apps.detection.datasets import Dataset
from mso_jax.apps.detection.detector import Detector, in_pixels
from mso_jax.apps.detection.formats import Rules
from mso_jax.learned.tasks import progress_bar
from mso_jax.search.witness import witness_distances

_MATCH = 0.5  # intersection over union
_COCO_MOST = 100  # detections of an image that count towards COCO's AP


class Scores(NamedTuple):
    """Boxes match one to one at an intersection over union of 0.5. WP is at a distance of 0.1."""

    precision: float
    recall: float
    f1: float
    ap: float
    wd: float
    wp: float

    def __str__(self) -> str:
        return "  ".join(
            f"{name} {value:.3f}" for name, value in zip(("precision", "recall", "F1", "AP", "WD", "WP"), self)
        )


class Result(NamedTuple):
    """One image's ranked detections, and its labels as in `Example`."""

    boxes: np.ndarray
    scores: np.ndarray
    truth: np.ndarray
    difficult: tuple[int, ...] = ()
    crowds: np.ndarray = np.zeros((0, 4))
    size: tuple[int, int] = (1, 1)


def _by_voc_rules(results: list[Result], objects: int) -> tuple[list[bool], float]:
    """Whether each detection that counts is right, and AP. A detection can take only the box that it overlaps most."""
    hits, ranks = [], []
    for result in results:
        truth, taken = np.vstack([result.truth, result.crowds]), set()
        for row, rank in zip(overlaps(result.boxes, truth), result.scores):
            best = int(row.argmax()) if row.max(initial=0) >= _MATCH - 1e-9 else None
            if best is None or (best < len(result.truth) and best not in result.difficult):
                hits.append(best is not None and best not in taken)
                ranks.append(rank)
                taken.add(best)
    found = np.cumsum(np.array(hits, int)[np.argsort(np.negative(ranks), kind="stable")])
    # AP is the area under the best precision at each recall or beyond.
    envelope = np.maximum.accumulate((found / np.arange(1, len(found) + 1))[::-1])[::-1]
    return hits, float(np.sum(np.diff(found, prepend=0) * envelope) / max(objects, 1))


def _as_coco(images: int, records: list[dict[str, Any]]) -> Any:
    coco = require("pycocotools.coco", "detect").COCO()
    coco.dataset = {
        "images": [{"id": image} for image in range(images)],
        "categories": [{"id": 1}],
        "annotations": [{"id": number, "category_id": 1, **record} for number, record in enumerate(records, 1)],
    }
    coco.createIndex()
    return coco


def _by_coco_rules(results: list[Result], objects: int) -> tuple[list[bool], float]:
    """The same from pycocotools. It ignores a true box whose area is out of range, which serves for `difficult`."""
    truths, detections = [], []
    for image, result in enumerate(results):
        for number, box in enumerate(in_pixels(np.vstack([result.truth, result.crowds]), result.size).tolist()):
            area, crowd = -1 if number in result.difficult else 1, number >= len(result.truth)
            truths.append({"image_id": image, "bbox": box, "area": area, "iscrowd": crowd})
        for box, rank in zip(in_pixels(result.boxes, result.size).tolist(), result.scores.tolist()):
            detections.append({"image_id": image, "bbox": box, "area": 1, "score": rank})
    with contextlib.redirect_stdout(io.StringIO()):
        sets = _as_coco(len(results), truths), _as_coco(len(results), detections)
        scorer = require("pycocotools.cocoeval", "detect").COCOeval(*sets, "bbox")
        scorer.params.iouThrs, scorer.params.areaRng = np.array([_MATCH]), [[0, 1]]
        scorer.params.maxDets = [_COCO_MOST, max(len(detections), _COCO_MOST + 1)]
        scorer.evaluate()
        scorer.accumulate()
    hits = [
        bool(match) for each in scorer.evalImgs if each for match in each["dtMatches"][~each["dtIgnore"].astype(bool)]
    ]
    return hits, float(scorer.eval["precision"][..., 0].mean()) if objects else 0.0


def score(results: Iterable[tuple[Any, ...]], rules: Rules = "voc") -> Scores:
    """The scores over images, from the fields of each one's `Result`."""
    if rules not in ("coco", "voc"):
        raise ValueError(f"rules must be 'coco' or 'voc', got {rules!r}")
    listed, witnesses = [Result(*result) for result in results], np.random.default_rng(0).random((1024, 4))
    objects = sum(len(result.truth) - len(result.difficult) for result in listed)
    hits, ap = (_by_coco_rules if rules == "coco" else _by_voc_rules)(listed, objects)
    distances = np.array([witness_distances(result.boxes, result.truth, witnesses, diameter=2.0) for result in listed])
    right = sum(hits)
    precision, recall, f1 = right / max(len(hits), 1), right / max(objects, 1), 2 * right / max(len(hits) + objects, 1)
    return Scores(precision, recall, f1, ap, float(distances.mean()), float(np.mean(distances < 0.1)))


def evaluate(detector: Detector, dataset: Dataset, progress: bool = True, *, rules: Rules | None = None) -> Scores:
    """Precision, recall, F1, AP, WD and WP on labelled images, by the rules of their format or the given ones."""

    def results() -> Iterable[Result]:
        ordered = sorted(dataset.examples, key=lambda example: example.number)
        for example in progress_bar(progress, ordered, "evaluating", unit="image"):
            boxes, scores = detector.relative_boxes(example.path)
            framed = from_corners(corners(boxes.astype(float)).clip(0, 1))  # as `predict` gives them
            yield Result(framed, scores, example.boxes, example.difficult, example.crowds, example.size)

    return score(results(), rules or dataset.rules)
