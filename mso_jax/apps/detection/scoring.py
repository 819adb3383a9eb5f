"""Scoring detections against true boxes."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from mso_jax.apps.detection.boxes import overlaps
from mso_jax.apps.detection.datasets import Dataset
from mso_jax.apps.detection.detector import Detector
from mso_jax.search.witness import witness_distances


class Scores(NamedTuple):
    """Boxes match one to one at an intersection over union above 0.5. WP is at a distance of 0.1."""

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


def _matches(boxes: np.ndarray, truth: np.ndarray) -> list[bool]:
    """Whether each box, in order of score, takes a true box that is still free."""
    free, hits = np.ones(len(truth), bool), []
    for row in overlaps(boxes, truth):
        hits.append(bool(np.any(row[free] > 0.5)))
        if hits[-1]:
            free[np.argmax(row * free)] = False
    return hits


def score(results: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> Scores:
    """The scores over images, from each one's ranked boxes, their scores and its true boxes."""
    witnesses, objects = np.random.default_rng(0).random((1024, 4)), 0
    hits, ranks, agreement = [], [], []
    for boxes, scores, truth in results:
        hits += _matches(boxes, truth)
        ranks += scores.tolist()
        objects += len(truth)
        distances = witness_distances(boxes, truth, witnesses, diameter=2.0)
        agreement.append((distances.mean(), np.mean(distances < 0.1)))
    found = np.cumsum(np.array(hits, int)[np.argsort(np.negative(ranks), kind="stable")])
    # AP is the area under the best precision at each recall or beyond.
    envelope = np.maximum.accumulate((found / np.arange(1, len(found) + 1))[::-1])[::-1]
    ap = np.sum(np.diff(found, prepend=0) * envelope) / max(objects, 1)
    right = sum(hits)
    f1 = 2 * right / max(len(hits) + objects, 1)
    return Scores(
        right / max(len(hits), 1), right / max(objects, 1), f1, float(ap), *np.mean(agreement, axis=0).tolist()
    )


def evaluate(detector: Detector, dataset: Dataset, progress: bool = True) -> Scores:
    """Precision, recall, F1, AP, WD and WP on labelled images."""
    examples = tqdm(dataset.examples, "evaluating", unit="image", disable=not progress)
    return score((*detector.relative_boxes(example.path), example.boxes) for example in examples)
