"""Reading labels and images, and scoring, with no trained network."""

import json
import types

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mso_jax.apps.detection import evaluate, read_dataset
from mso_jax.apps.detection.detector import in_pixels
from mso_jax.apps.detection.images import as_rgb
from mso_jax.apps.detection.scoring import score


def write_coco(file, listed, size=None, **extra):
    declared = dict(zip(("width", "height"), size or ()))
    images = [{"id": number, "file_name": name, **declared} for number, name in enumerate(listed)]
    boxes = [{"image_id": number, "bbox": box, **extra} for number, name in enumerate(listed) for box in listed[name]]
    file.write_text(json.dumps({"images": images, "annotations": boxes}), "utf-8-sig")


def stub_detector(found, size):
    """Gives the pixel boxes and scores listed for each file's name."""

    def relative_boxes(path):
        boxes, scores = map(np.array, found[path.name])
        boxes = boxes.reshape(-1, 4)
        return np.hstack([boxes[:, :2] + boxes[:, 2:] / 2, boxes[:, 2:]]) / np.tile(size, 2), scores

    return types.SimpleNamespace(relative_boxes=relative_boxes)


def bright_box(image):
    left, top, right, bottom = image.convert("L").point(lambda level: 255 * (level > 128)).getbbox()
    return [left, top, right - left, bottom - top]


def test_coco_quirks(tmp_path):
    for name in ("a.png", "b.png"):
        Image.new("RGB", (100, 50)).save(tmp_path / name)
    listed = {"a.png": [[10, 10, 20, 0], [90, 40, 30, 30], [1, 2, 3, 4]], "b.png": [], "absent.png": [[1, 1, 2, 2]]}
    write_coco(tmp_path / "labels.json", listed)
    dataset = read_dataset(tmp_path)
    assert dataset.notes == {"empty boxes dropped": 1, "boxes clipped to the frame": 1, "absent images skipped": 1}
    np.testing.assert_allclose(in_pixels(dataset.examples[0].boxes, (100, 50)), [[90, 40, 10, 10], [1, 2, 3, 4]])
    assert dataset.examples[1].boxes.shape == (0, 4) and len(read_dataset(tmp_path, max_objects=1).examples) == 1
    write_coco(tmp_path / "labels.json", listed, iscrowd=1)
    assert read_dataset(tmp_path).notes["crowd regions dropped"] == 4
    (tmp_path / "labels.json").write_text('{"images": []}')
    with pytest.raises(ValueError, match="lacks the key 'annotations'"):
        read_dataset(tmp_path)


def test_voc_quirks(tmp_path):
    for name in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (tmp_path / name).mkdir(parents=True)
    box = "<bndbox><xmin>45.7</xmin><ymin> 1 </ymin><xmax>60</xmax><ymax>20.5</ymax></bndbox>"
    for name, split in (("my cell.1", "train"), ("b", "trainval")):
        Image.new("L", (100, 50)).save(tmp_path / "JPEGImages" / f"{name}.JPG")
        (tmp_path / "Annotations" / f"{name}.xml").write_text(
            f"<annotation><object><part>{box}</part>{box}</object></annotation>"
        )
        (tmp_path / "ImageSets/Main" / f"{split}.txt").write_text(f"{name}\r\n\r\n", "utf-8-sig")
    (example,) = read_dataset(tmp_path, "train").examples
    np.testing.assert_allclose(in_pixels(example.boxes, example.size), [[44.7, 0, 15.3, 20.5]])
    with pytest.raises(ValueError, match="it offers: train, trainval"):
        read_dataset(tmp_path, "val")
    (tmp_path / "Annotations" / "b.xml").write_text("<annotation>")
    with pytest.raises(ValueError, match=r"b\.xml is not a valid"):
        read_dataset(tmp_path, "trainval")


def test_scores_of_a_worked_example():
    truth = np.array([[0.2, 0.2, 0.2, 0.2], [0.7, 0.7, 0.2, 0.2], [0.2, 0.8, 0.1, 0.1]])
    scores = score([(truth[[0, 0, 1]], np.array([0.5, 0.3, 0.2]), truth)])  # the second is a duplicate
    assert scores[:4] == pytest.approx((2 / 3, 2 / 3, 2 / 3, (1 + 2 / 3) / 3))
    assert score([(truth, np.ones(3), truth), (truth[:0], np.ones(0), truth[:0])]) == (1, 1, 1, 1, 0, 1)


@pytest.mark.parametrize("shrink", [1, 2])
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("orientation", [1, 5, 6, 7, 8])
def test_labels_follow_the_size_that_they_declare(orientation, suffix, shrink, tmp_path):
    stored, exif = np.zeros((64, 96), np.uint8), Image.Exif()
    stored[8:24, 16:48], exif[0x0112] = 255, orientation
    Image.fromarray(stored).save(path := tmp_path / f"a.{suffix}", exif=exif)
    shown = {1: stored, 5: stored.T, 6: stored.T[:, ::-1], 7: stored.T[::-1, ::-1], 8: stored.T[::-1]}[orientation]
    truth = bright_box(Image.fromarray(shown))
    assert bright_box(as_rgb(path)) == truth
    for frame in (stored, shown):
        box = [side / shrink for side in bright_box(Image.fromarray(frame))]
        write_coco(tmp_path / "labels.json", {path.name: [box]}, [side // shrink for side in frame.shape[::-1]])
        dataset = read_dataset(tmp_path)
        np.testing.assert_allclose(in_pixels(dataset.examples[0].boxes, dataset.examples[0].size), [truth])
        assert sum(dataset.notes.values()) == (shrink > 1) + (frame is not shown)


def test_labels_for_another_shape_and_damaged_images_are_skipped(tmp_path):
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 96), dtype=np.uint8))
    for name in ("whole.jpg", "cut.jpg", "cut.png"):
        noise.save(tmp_path / name)
    for path in tmp_path.glob("cut.*"):
        path.write_bytes(path.read_bytes()[:2000])
    noise.resize((64, 96)).save(tmp_path / "tall.png")
    write_coco(tmp_path / "labels.json", {path.name: [[1, 1, 9, 9]] for path in tmp_path.iterdir()}, (96, 64))
    dataset = read_dataset(tmp_path)
    assert [example.path.name for example in dataset.examples] == ["whole.jpg"]
    assert dataset.notes["unreadable images skipped"] == 2 and sum(dataset.notes.values()) == 3


@pytest.mark.parametrize(
    ("dtype", "top", "odd"), [("f4", 1.0, np.nan), ("f4", 0.01, np.inf), ("f4", 9.0, -3e38), ("u2", 4000, 65535)]
)
def test_one_odd_pixel_does_not_dim_a_deep_image(dtype, top, odd, tmp_path):
    ramp = np.tile(np.linspace(0, 1, 40), (30, 1))
    levels = (top * ramp).astype(dtype)
    levels[0, 3] = odd
    Image.fromarray(levels).save(tmp_path / "deep.tif")
    np.testing.assert_allclose(np.asarray(as_rgb(tmp_path / "deep.tif"))[1:, :, 0], 255 * ramp[1:], atol=1)


@pytest.mark.parametrize("listed", ["a.png", "C:\\old\\export\\a.png", "/gone/train/a.png", "stale/a.png"])
@pytest.mark.parametrize("labels", ["train_coco.json", "coco-train.json", "annotations/instances_train.json"])
def test_images_are_found_beside_their_labels(labels, listed, tmp_path):
    for folder in ("train", "val", "annotations"):
        (tmp_path / folder).mkdir()
        Image.new("L", (20, 10)).save(tmp_path / folder / ("b.png" if folder == "annotations" else "a.png"))
    write_coco(tmp_path / labels, {listed: [[1, 1, 2, 2]]})
    assert read_dataset(tmp_path, "train").examples[0].path == tmp_path / "train" / "a.png"


def test_one_image_never_stands_in_for_two(tmp_path):
    Image.new("L", (20, 10)).save(tmp_path / "a.png")
    write_coco(tmp_path / "labels.json", {"monday/a.png": [], "tuesday/a.png": []})
    with pytest.raises(ValueError, match=r"it tried .*monday.a\.png"):
        read_dataset(tmp_path)


def test_oversized_files_are_refused(tmp_path):
    (tmp_path / "wide.pgm").write_bytes(b"P5 12000 12000 255\n")
    with pytest.raises(ValueError, match="over the limit"):
        as_rgb(tmp_path / "wide.pgm")
    with (tmp_path / "labels.json").open("wb") as file:
        file.truncate(2**31)
    with pytest.raises(ValueError, match="over the limit"):
        read_dataset(tmp_path)


@pytest.mark.parametrize("rules", ["voc", "coco"])
def test_difficult_objects_are_neither_asked_for_nor_false(rules, tmp_path):
    Image.new("L", (100, 50)).save(tmp_path / "a.png")
    item = "<object><difficult>{}</difficult><bndbox><xmin>{}</xmin><ymin>1</ymin><xmax>{}</xmax><ymax>2</ymax></bndbox></object>"  # noqa: E501
    items = item.format(0, 1, 2) + item.format(1, 11, 20) + item.format(1, 31, 40)
    (tmp_path / "a.xml").write_text(f"<annotation>{items}</annotation>")
    detector = stub_detector({"a.png": ([[10, 0, 10, 2], [0, 0, 2, 2], [70, 9, 9, 9]], [0.9, 0.8, 0.7])}, (100, 50))
    assert evaluate(detector, read_dataset(tmp_path), False, rules=rules)[:4] == pytest.approx((0.5, 1, 2 / 3, 1))


@pytest.mark.parametrize("seed", range(3))
def test_ap_equals_that_of_pycocotools(seed, tmp_path):
    """With crowds, equal scores, ids out of order, and over 100 detections in an image."""
    random, images, labels, found = np.random.default_rng(seed), [], [], {}
    for image, count in zip(random.permutation(8).tolist(), [0, 1, 3, 5, 9, 14, 20, 70]):
        Image.new("L", (200, 150)).save(tmp_path / f"{image}.png")
        images.append({"id": image, "file_name": f"{image}.png", "width": 200, "height": 150})
        boxes = np.hstack([random.uniform(10, 90, (count, 2)), random.uniform(12, 40, (count, 2))])
        for box, crowd in zip(boxes.tolist(), (random.random(count) < 0.1).tolist()):
            labels.append({"id": len(labels) + 1, "image_id": image, "category_id": 1, "bbox": box, "iscrowd": crowd})
            labels[-1]["area"] = box[2] * box[3]
        guesses = np.vstack([boxes, boxes, [[20, 20, 10, 10]]]) + random.uniform(-5, 5, (2 * count + 1, 4))
        found[f"{image}.png"] = guesses, np.sort(random.integers(1, 6, len(guesses)) / 8)[::-1]
    content = {"info": {}, "images": images, "annotations": labels, "categories": [{"id": 1}]}
    (tmp_path / "labels.json").write_text(json.dumps(content))
    truth = COCO(tmp_path / "labels.json")
    results = [
        {"image_id": int(name[0]), "category_id": 1, "bbox": box.tolist(), "score": rank}
        for name in found
        for box, rank in zip(*found[name])
    ]
    reference = COCOeval(truth, truth.loadRes(results), "bbox")
    reference.evaluate(), reference.accumulate(), reference.summarize()
    ap = evaluate(stub_detector(found, (200, 150)), read_dataset(tmp_path), False).ap
    assert 0.2 < ap < 0.9 and ap == pytest.approx(reference.stats[1], abs=1e-9)
