"""Reading labelled images from COCO JSON and Pascal VOC folders."""

import collections
import dataclasses
import os
import pathlib
from typing import NamedTuple

import numpy as np

from mso_jax.apps.detection import formats, images
from mso_jax.apps.detection.boxes import from_corners

MAX_OBJECTS = 2000

# For each EXIF orientation that swaps the axes, whether x and y are then reversed.
_REVERSED = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}


class Example(NamedTuple):
    """One image. Boxes are rows `(centre x, centre y, width, height)`, as shares of the image as it is shown."""

    path: pathlib.Path
    size: tuple[int, int]
    boxes: np.ndarray
    difficult: tuple[int, ...] = ()  # the boxes that a score neither asks for nor counts as false
    crowds: np.ndarray = np.zeros((0, 4))  # regions in which a score ignores detections
    number: float = 0  # COCO's id, by which its rules order equal scores


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Labelled images, which stay on disk. `notes` counts what was left out or changed, by cause.

    `rules` names the format, whose way of scoring `evaluate` follows.
    """

    examples: list[Example]
    notes: dict[str, int]
    rules: formats.Rules = "voc"

    def __str__(self) -> str:
        totals = f"{len(self.examples)} images, {sum(len(example.boxes) for example in self.examples)} boxes"
        return "; ".join([totals, *(f"{cause}: {count}" for cause, count in self.notes.items())])


def read_dataset(path: str | os.PathLike[str], split: str | None = None, max_objects: int | None = None) -> Dataset:
    """Reads a COCO JSON file, a folder that holds such files, or a Pascal VOC folder. Classes are ignored.

    Args:
        path: The file or folder.
        split: Picks `ImageSets/Main/<split>.txt`, the subfolder of that name, or the JSON file with that word
            in its name. None takes everything, if there is only one choice.
        max_objects: Leaves out the images with more boxes than this.
    """
    path, notes = pathlib.Path(path), collections.Counter[str]()
    rules, entries = formats.listing(path, split, notes)
    examples, hint = [], ""
    for entry in entries:
        if len(entry.labels) > MAX_OBJECTS:
            raise ValueError(f"{entry.path} has {len(entry.labels)} boxes, over the limit of {MAX_OBJECTS}")
        notes["crowd regions dropped"] += sum(label.crowd for label in entry.labels)
        if not os.path.isfile(entry.path):
            notes["absent images skipped"] += 1
            hint = hint or f"; it tried {entry.path}"
        elif (example := _example(entry, notes)) is not None:
            if max_objects is None or len(example.boxes) <= max_objects:
                examples.append(example)
            else:
                notes[f"images with over {max_objects} objects skipped"] += 1
    dataset = Dataset(examples, dict(+notes), rules)
    if not examples:
        raise ValueError(f"{path} gives no usable image ({dataset}){hint}")
    return dataset


def _example(entry: formats.Entry, notes: collections.Counter[str]) -> Example | None:
    try:
        size, orientation = images.inspect(entry.path)
    except ValueError:
        notes["unreadable images skipped"] += 1
        return None
    if (ends := _as_shown(entry, size, orientation, notes)) is None:
        notes["images of another shape than their labels declare skipped"] += 1
        return None
    clipped = ends.clip(0, 1)
    solid = np.all(clipped[:, 2:] > clipped[:, :2], axis=1)
    crowd = np.array([label.crowd for label in entry.labels], bool)
    kept = solid & ~crowd
    difficult = np.flatnonzero(np.array([label.difficult for label in entry.labels], bool)[kept]).tolist()
    notes["empty boxes dropped"] += int(np.sum(~solid & ~crowd))
    notes["boxes clipped to the frame"] += int(np.sum(kept & np.any(np.abs(ends - clipped) > 1e-9, axis=1)))
    notes["boxes marked difficult"] += len(difficult)
    boxes = from_corners(clipped)
    return Example(entry.path, size, boxes[kept], tuple(difficult), boxes[solid & crowd], entry.number)


def _same_shape(first: tuple[float, float], second: tuple[float, float]) -> bool:
    """Whether two sizes are in one proportion, but for rounding the smaller to whole pixels."""
    return abs(first[0] * second[1] - first[1] * second[0]) <= max(sum(first), sum(second))


def _as_shown(
    entry: formats.Entry, size: tuple[int, int], orientation: int, notes: collections.Counter[str]
) -> np.ndarray | None:
    """The labels' corners as shares of the shown image, or None if the size that they declare does not fit it."""
    declared = entry.declared_size if min(entry.declared_size) > 0 else size
    ends = np.reshape([label.corners for label in entry.labels], (-1, 2, 2)) / declared
    # The labels were made before the turn if their frame lies and the image stands, or the reverse.
    if turned := orientation in _REVERSED and (declared[0] - declared[1]) * (size[0] - size[1]) < 0:
        declared, ends = declared[::-1], ends[..., ::-1]
        ends = np.where(_REVERSED[orientation], 1 - ends[:, ::-1], ends)
    if not _same_shape(declared, size):
        return None
    notes["images whose labels were turned to their EXIF orientation"] += turned
    notes["images whose labels were scaled to their size"] += declared != size
    return ends.reshape(-1, 4)
