"""Detection on generated files. Only the tests on real data download pretrained weights."""

import json

import jax
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image, ImageDraw, ImageOps

from mso_jax import cli
from mso_jax.apps.detection import evaluate, load_detector, read_dataset, resnet, train_detector
from tests.apps.test_detection_files import write_coco
from tests.helpers import assert_portable

QUICK = {"resolution": 96, "width": 64, "batch_points": 32, "progress": False}


def scene(random, count, size=(128, 96)):
    """Bright squares on a dark ground, and their boxes."""
    image, boxes = Image.new("RGB", size, (20, 20, 20)), []
    for column in random.permutation(3)[:count].tolist():
        side = int(random.integers(22, 34))
        x, y = column * 43 + int(random.integers(0, 41 - side)), int(random.integers(0, size[1] - side))
        ImageDraw.Draw(image).rectangle((x, y, x + side - 1, y + side - 1), (230, 230, 230))
        boxes.append([x, y, side, side])
    return image, boxes


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A COCO folder, and a backbone with seeded weights in timm's layout."""
    folder, random = tmp_path_factory.mktemp("squares"), np.random.default_rng(0)
    for split, count in (("train", 40), ("val", 12)):
        (folder / f"{split}2017").mkdir()
        listed = {}
        for number in range(count):
            image, listed[f"{number}.png"] = scene(random, number % 4)
            image.save(folder / f"{split}2017" / f"{number}.png")
        write_coco(folder / f"instances_{split}2017.json", listed)
    layers, inputs = {("conv1", "bn1"): (64, 3, 7, 7)}, 64
    for stage, width in enumerate((64, 128, 256, 512), 1):
        layers[f"layer{stage}.0.downsample.0", f"layer{stage}.0.downsample.1"] = (width, inputs, 1, 1)
        for block, conv in np.ndindex(2, 2):
            layers[f"layer{stage}.{block}.conv{conv + 1}", f"layer{stage}.{block}.bn{conv + 1}"] = (width, inputs, 3, 3)
            inputs = width
    tensors = {}
    for (conv, norm), shape in layers.items():
        tensors[f"{conv}.weight"] = random.standard_normal(shape, "f4") / np.float32(np.prod(shape[1:]) ** 0.5)
        for part, value in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1)):
            tensors[f"{norm}.{part}"] = np.full(shape[0], value, "f4")
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def detector(folder):
    return train_detector(read_dataset(folder, "train"), jax.random.key(0), weights=folder, steps=700, **QUICK)


@pytest.mark.optimised
def test_learns_and_leaves_empty_images_empty(detector, folder):
    assert evaluate(detector, read_dataset(folder, "val"), progress=False).f1 > 0.9
    assert detector.predict(folder / "val2017" / "0.png").boxes.shape == (0, 4)
    assert 0 < detector.predict(folder / "val2017" / "3.png").scores.sum() <= 1


def test_prediction_lowers_for_accelerators(detector):
    image = np.zeros((*detector.settings.image_size[::-1], 3), np.uint8)
    assert_portable(lambda prox: prox.rollout(np.zeros((4, 5)), {"image": image}), detector.prox)


@pytest.mark.optimised
def test_boxes_are_in_the_pixels_as_shown(detector, tmp_path):
    image, boxes = scene(np.random.default_rng(5), 2)
    exif = Image.Exif()
    exif[0x0112] = 6
    image.rotate(90, expand=True).save(tmp_path / "turned.jpg", exif=exif, quality=98)
    assert ImageOps.exif_transpose(Image.open(tmp_path / "turned.jpg")).size == image.size
    for mode, name in [("L", "grey.png"), ("RGBA", "alpha.png"), ("CMYK", "print.tif"), ("P", "palette.png")]:
        image.convert(mode, dither=Image.Dither.NONE, palette=Image.Palette.ADAPTIVE).save(tmp_path / name)
    Image.fromarray(np.asarray(image.convert("L"), np.uint16) * 257).save(tmp_path / "deep.png")
    image.resize((384, 192)).save(tmp_path / "large.png")
    for path in tmp_path.iterdir():
        found = detector.predict(path).boxes / (np.tile([3, 2], 2) if path.stem == "large" else 1)
        np.testing.assert_allclose(sorted(found.tolist()), sorted(boxes), atol=4, err_msg=path.name)
    write_coco(tmp_path / "labels.json", {"turned.jpg": boxes})
    assert read_dataset(tmp_path / "labels.json").examples[0].size == image.size


@pytest.mark.optimised
def test_commands(detector, folder, tmp_path, capsys):
    detector.save(model := str(tmp_path / "model"))
    (broken := tmp_path / "broken.jpg").write_bytes(b"no image")
    image = str(folder / "val2017" / "3.png")
    assert cli.main(["detect", "predict", model, str(broken), image, "--json", "--draw", str(tmp_path / "out")]) == 1
    out, err = capsys.readouterr()
    assert len(err.splitlines()) == 1 and "broken.jpg cannot be read" in err
    np.testing.assert_allclose([record["bbox"] for record in json.loads(out)], detector.predict(image).boxes, atol=0.01)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["3.boxes.png", "3.steps.png"]
    assert cli.main(["detect", "evaluate", model, str(folder)]) == 0
    assert capsys.readouterr().out.split()[::2] == ["precision", "recall", "F1", "AP", "WD", "WP"]


@pytest.mark.parametrize(
    "options", [["--features", "global", "--method", "gol"], ["--method", "fn"], ["--train-backbone"]]
)
@pytest.mark.slow
def test_other_designs_train(options, folder, tmp_path):
    small = ["--weights", str(folder), "--resolution", "32", "--steps", "3", "--split", "val"]
    assert cli.main(["detect", "train", str(folder), "--out", str(tmp_path / "model"), *small, *options]) == 0
    loaded = load_detector(tmp_path / "model")
    assert np.isfinite(loaded.prox.losses).all() and np.isfinite(loaded.trajectory(folder / "val2017" / "1.png")).all()
    stem, original = loaded.prox.network().encoder.backbone.stem, resnet.pretrained("resnet18", folder)["conv1.weight"]
    change = np.abs(stem.unit * stem.kernel[...] - original.transpose(2, 3, 1, 0)).max()
    assert change < 0.01 and (change > 1e-5) == ("--train-backbone" in options)


def test_no_weights_is_a_clear_error(monkeypatch, tmp_path):
    def offline(*_):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    with pytest.raises(OSError, match="--weights"):
        resnet.pretrained("resnet18")
    with pytest.raises(OSError, match="cannot read the weights"):
        resnet.pretrained("resnet18", tmp_path)


@pytest.mark.slow
def test_the_coco_recipe_runs_on_real_data(data, tmp_path, capsys):
    model, coco = str(tmp_path / "model"), str(data / "coco")
    recipe = ["--backbone", "resnet50", "--max-objects", "10", "--resolution", "64", "--steps", "5"]
    assert cli.main(["detect", "train", coco, "--out", model, *recipe]) == 0
    assert cli.main(["detect", "evaluate", model, coco]) == 0
    assert "absent images skipped: 54" in capsys.readouterr().err
