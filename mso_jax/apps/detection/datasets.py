"""Reading labelled images from COCO JSON and Pascal VOC folders."""

import collections
import dataclasses
import json
import os
import pathlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from mso_jax.apps.detection.boxes import from_corners
from mso_jax.apps.detection.images import shown_size

MAX_OBJECTS = 2000
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")

# An image's file, or None if it is absent, and its boxes' corners in pixels.
Listing = Iterator[tuple[pathlib.Path | None, list[list[float]]]]


class Example(NamedTuple):
    path: pathlib.Path
    size: tuple[int, int]
    boxes: np.ndarray  # (centre x, centre y, width, height), as shares of the image


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Labelled images, which stay on disk. `notes` counts what was left out or changed, by cause."""

    examples: list[Example]
    notes: dict[str, int]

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
    examples = []
    for file, listed in _listing(path, split, notes):
        if file is None:
            notes["absent images skipped"] += 1
        elif len(listed) > MAX_OBJECTS:
            raise ValueError(f"{file} has {len(listed)} boxes, over the limit of {MAX_OBJECTS}")
        elif (example := _example(file, listed, notes)) is not None:
            if max_objects is None or len(example.boxes) <= max_objects:
                examples.append(example)
            else:
                notes[f"images with over {max_objects} objects skipped"] += 1
    dataset = Dataset(examples, dict(+notes))
    if not examples:
        raise ValueError(f"{path} gives no usable image ({dataset})")
    return dataset


def _example(file: pathlib.Path, listed: list[list[float]], notes: collections.Counter[str]) -> Example | None:
    try:
        size = shown_size(file)
    except ValueError:
        notes["unreadable images skipped"] += 1
        return None
    ends = np.reshape(listed, (-1, 4)) / np.tile(size, 2)
    clipped = ends.clip(0, 1)
    solid = np.all(clipped[:, 2:] > clipped[:, :2], axis=1)
    notes["empty boxes dropped"] += int(np.sum(~solid))
    notes["boxes clipped to the frame"] += int(np.sum(solid & np.any(ends != clipped, axis=1)))
    return Example(file, size, from_corners(clipped[solid]))


def _choices(path: pathlib.Path) -> dict[str, pathlib.Path]:
    """The annotation sets at a path, by the name that `split` is matched against."""
    if not path.is_dir():
        if not path.is_file():
            raise FileNotFoundError(f"there is no file or folder at {path}")
        return {path.stem: path}
    if lists := sorted(path.glob("ImageSets/Main/*.txt")):
        return {file.stem: file for file in lists}
    if any(path.glob("*.xml")) or any(path.glob("[Aa]nnotations/*.xml")):
        return {"": path}
    files = sorted([*path.glob("*.json"), *path.glob("*/*.json")])
    files = [file for file in files if file.name.startswith("instances")] or files
    folders = sorted({file.parent for file in path.glob("*/*.xml")})
    return {str(item.relative_to(path).with_suffix("")): item for item in folders or files}


def default_split(path: str | os.PathLike[str], wanted: str) -> str | None:
    """`wanted`, unless the data has a single set of annotations."""
    return wanted if len(_choices(pathlib.Path(path))) > 1 else None


def _listing(path: pathlib.Path, split: str | None, notes: collections.Counter[str]) -> Listing:
    if not (choices := _choices(path)):
        raise ValueError(f"{path} holds neither COCO JSON files nor Pascal VOC XML files")
    word = rf"(?<![a-z]){re.escape(split or '')}(id|idation)?(?![a-z])"
    names = [split] if split in choices else [name for name in choices if split is None or re.search(word, name, re.I)]
    if len(names) != 1:
        problem = "has several splits" if split is None else f"has no single split {split!r}"
        raise ValueError(f"{path} {problem}; it offers: {', '.join(filter(None, choices)) or 'none'}")
    chosen = choices[names[0]]
    if chosen.is_dir():
        return _voc(chosen, None)
    if chosen.suffix == ".txt" and path.is_dir():
        return _voc(path, chosen)
    return _coco(chosen, notes)


def _voc(root: pathlib.Path, names: pathlib.Path | None) -> Listing:
    files = {file.stem: file for file in sorted([*root.glob("*.xml"), *root.glob("[Aa]nnotations/*.xml")])}
    folders = [folder for folder in (root, root / "images", root / "JPEGImages") if folder.is_dir()]
    images = {
        file.stem: file for folder in folders for file in folder.iterdir() if file.suffix.lower() in _IMAGE_SUFFIXES
    }
    lines = files if names is None else map(str.strip, names.read_text("utf-8-sig").splitlines())
    for name in filter(None, lines):
        if name not in files:
            raise ValueError(f"{names} lists {name!r}, which has no XML file in {root / 'Annotations'}")
        try:
            tree = ElementTree.parse(files[name])
            fields = [
                [box.findtext(tag, "") for tag in ("xmin", "ymin", "xmax", "ymax")]
                for box in tree.findall("object/bndbox")
            ]
            boxes = [list(map(float, row)) for row in fields]
        except (ElementTree.ParseError, ValueError) as error:
            raise ValueError(f"{files[name]} is not a valid Pascal VOC file: {error}") from None
        yield images.get(name) or images.get(pathlib.PureWindowsPath(tree.findtext("filename", "")).stem), boxes


def _without_masks(record: dict[str, Any]) -> dict[str, Any]:
    record.pop("segmentation", None)  # most of a COCO file; dropped as it is parsed
    return record


def _coco(file: pathlib.Path, notes: collections.Counter[str]) -> Listing:
    try:
        content = json.loads(file.read_bytes(), object_hook=_without_masks)
        names = {str(image["id"]): image["file_name"].replace("\\", "/") for image in content["images"]}
        boxes = collections.defaultdict(list)
        for annotation in content["annotations"]:
            x, y, width, height = map(float, annotation["bbox"])
            if int(annotation.get("iscrowd") or 0):
                notes["crowd regions dropped"] += 1
            elif str(annotation["image_id"]) not in names:
                notes["boxes of unlisted images dropped"] += 1
            else:
                boxes[str(annotation["image_id"])].append([x, y, x + width, y + height])
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        cause = f"it lacks the key {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{file} is not a valid COCO file: {cause}") from None
    split = file.stem.rpartition("_")[2]
    roots = (file.parent, file.resolve().parent.parent)
    folders = [root / inner for root in roots for inner in (f"images/{split}", split, "images", "data", "")]
    folders = [folder for folder in folders if folder.is_dir()]
    for number, name in names.items():
        yield next((folder / name for folder in folders if (folder / name).is_file()), None), boxes[number]
