"""Finding and reading label files: COCO JSON and Pascal VOC XML."""

import collections
import json
import os
import pathlib
import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple
from xml.etree import ElementTree

Rules = Literal["coco", "voc"]

_MAX_BYTES = {"coco": 1024**3, "voc": 16 * 1024**2}
_XML, _JSON = "*.[xX][mM][lL]", "*.[jJ][sS][oO][nN]"
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")


class Label(NamedTuple):
    corners: list[float]  # in pixels from 0
    difficult: bool = False
    crowd: bool = False


class Entry(NamedTuple):
    """What a label file says of one image."""

    path: pathlib.Path  # if the image is absent, the likeliest place that was tried
    declared_size: tuple[float, float]  # zeros if it gives none
    labels: list[Label]
    number: float = 0  # COCO's id


def _choices(path: pathlib.Path) -> dict[str, pathlib.Path]:
    """The annotation sets at a path, by the name that `split` is matched against."""
    if not path.is_dir():
        if not path.is_file():
            raise FileNotFoundError(f"there is no file or folder at {path}")
        return {path.stem: path}
    if lists := sorted(path.glob("ImageSets/Main/*.txt")):
        return {file.stem: file for file in lists}
    if any(path.glob(_XML)) or any(path.glob(f"[Aa]nnotations/{_XML}")):
        return {"": path}
    files = sorted([*path.glob(_JSON), *path.glob(f"*/{_JSON}")])
    files = [file for file in files if file.name.startswith("instances")] or files
    folders = sorted({file.parent for file in path.glob(f"*/{_XML}")})
    return {str(item.relative_to(path).with_suffix("")): item for item in folders or files}


def default_split(path: str | os.PathLike[str], wanted: str) -> str | None:
    """`wanted`, unless the data has a single set of annotations."""
    return wanted if len(_choices(pathlib.Path(path))) > 1 else None


def listing(path: pathlib.Path, split: str | None, notes: collections.Counter[str]) -> tuple[Rules, Iterator[Entry]]:
    if not (choices := _choices(path)):
        raise ValueError(f"{path} holds neither COCO JSON files nor Pascal VOC XML files")
    word = rf"(?<![a-z]){re.escape(split or '')}(id|idation)?(?![a-z])"
    names = [split] if split in choices else [name for name in choices if split is None or re.search(word, name, re.I)]
    if len(names) != 1:
        problem = "has several splits" if split is None else f"has no single split {split!r}"
        raise ValueError(f"{path} {problem}; it offers: {', '.join(filter(None, choices)) or 'none'}")
    chosen = choices[names[0]]
    if chosen.is_dir():
        return "voc", _voc(chosen, None)
    if chosen.suffix == ".txt" and path.is_dir():
        return "voc", _voc(path, chosen)
    return "coco", _coco(chosen, notes)


def _content(file: pathlib.Path, rules: Rules) -> bytes:
    if file.stat().st_size > _MAX_BYTES[rules]:
        raise ValueError(f"it is over the limit of {_MAX_BYTES[rules] >> 20} MiB")
    return file.read_bytes()


def _is_set(flag: object) -> bool:
    return str(flag).strip().lower() in ("1", "1.0", "true", "yes")


def _voc_label(item: ElementTree.Element) -> Label:
    left, top, right, bottom = (float(item.findtext(f"bndbox/{tag}", "")) for tag in ("xmin", "ymin", "xmax", "ymax"))
    # Corners name the first and last pixel, from 1. Equal ones are a stray click, and stay empty.
    return Label([left - (left < right), top - (top < bottom), right, bottom], _is_set(item.findtext("difficult")))


def _size(width: Any, height: Any) -> tuple[float, float]:
    try:
        return float(width), float(height)
    except (TypeError, ValueError):  # tools leave it out, empty or "Unspecified"
        return 0, 0


def _voc(root: pathlib.Path, names: pathlib.Path | None) -> Iterator[Entry]:
    files = {file.stem: file for file in sorted([*root.glob(_XML), *root.glob(f"[Aa]nnotations/{_XML}")])}
    folders = [folder for folder in (root, root / "images", root / "JPEGImages") if folder.is_dir()]
    images = {
        file.stem: file for folder in folders for file in folder.iterdir() if file.suffix.lower() in _IMAGE_SUFFIXES
    }
    lines = files if names is None else map(str.strip, names.read_text("utf-8-sig").splitlines())
    for name in filter(None, lines):
        if name not in files:
            raise ValueError(f"{names} lists {name!r}, which has no XML file in {root / 'Annotations'}")
        try:
            tree = ElementTree.fromstring(_content(files[name], "voc"))
            labels = [_voc_label(item) for item in tree.findall("object[bndbox]")]
        except (ElementTree.ParseError, ValueError, LookupError) as error:
            raise ValueError(f"{files[name]} is not a valid Pascal VOC file: {error}") from None
        named = pathlib.PureWindowsPath(tree.findtext("filename", "").strip()).stem
        image = images.get(name) or images.get(named) or folders[-1] / f"{name}.jpg"
        yield Entry(image, _size(tree.findtext("size/width"), tree.findtext("size/height")), labels)


def _without_masks(record: dict[str, Any]) -> dict[str, Any]:
    record.pop("segmentation", None)  # most of a COCO file; dropped as it is parsed
    return record


def _image_folders(file: pathlib.Path) -> list[pathlib.Path]:
    """Where the images of a COCO file may be, the likeliest first. Any word of its name may be the split."""
    words = [file.stem, *reversed(re.split(r"[-_. ]+", file.stem))]
    inner = [
        *(place for word in words if word for place in (f"images/{word}", word, f"{word}/images")),
        "images",
        "data",
        "",
    ]
    folders = (root / place for root in (file.parent, file.resolve().parent.parent) for place in inner)
    return [folder for folder in folders if folder.is_dir()]


def _coco(file: pathlib.Path, notes: collections.Counter[str]) -> Iterator[Entry]:
    try:
        content = json.loads(_content(file, "coco"), object_hook=_without_masks)
        entries = {
            str(image["id"]): Entry(
                pathlib.Path(image["file_name"].replace("\\", "/")),
                _size(image.get("width"), image.get("height")),
                [],
                image["id"] if isinstance(image["id"], int | float) else 0,
            )
            for image in content["images"]
        }
        for annotation in content["annotations"]:
            x, y, width, height = map(float, annotation["bbox"])
            if entry := entries.get(str(annotation["image_id"])):
                entry.labels.append(Label([x, y, x + width, y + height], crowd=_is_set(annotation.get("iscrowd"))))
            else:
                notes["boxes of unlisted images dropped"] += 1
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        cause = f"it lacks the key {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{file} is not a valid COCO file: {cause}") from None
    folders = _image_folders(file)
    endings = collections.Counter(ending for entry in entries.values() for ending in _endings(entry.path))
    for entry in entries.values():
        # Folders in a name may be stale. They are left off only while the rest belongs to no other image.
        names = [entry.path, *(ending for ending in _endings(entry.path) if endings[ending] == 1)]
        tried = (folder / name for name in names for folder in folders)
        yield entry._replace(path=next(filter(os.path.isfile, tried), folders[0] / entry.path))


def _endings(name: pathlib.Path) -> list[pathlib.Path]:
    return [pathlib.Path(*name.parts[first:]) for first in range(len(name.parts))]
