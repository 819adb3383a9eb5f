"""Detector designs on BCCD, and the backbone against PyTorch."""

import functools

import jax
import numpy as np

from benchmarks.timing import data_folder, duration, row, table, timed
from mso_jax.apps.detection import evaluate, read_dataset, resnet, train_detector

# Steps that give each design about the time of the default one.
DESIGNS = {
    "regional": {},
    "global": {"features": "global", "steps": 8000},
    "GOL, regional": {"method": "gol"},
    "FN": {"method": "fn", "steps": 18_000},
}


def designs(names=tuple(DESIGNS)):
    if (folder := data_folder("bccd")) is None:
        return
    train, val = read_dataset(folder, "train"), read_dataset(folder, "val")
    table("BCCD val", "design", "precision", "recall", "F1", "AP", "WD", "WP", "training", "an image")
    for name in names:
        seconds, detector = timed(
            functools.partial(train_detector, train, jax.random.key(0), progress=False, **DESIGNS[name])
        )
        scores = evaluate(detector, val, progress=False)
        each = np.median([timed(functools.partial(detector.predict, example.path))[0] for example in val.examples[:20]])
        row(name, *(f"{score:.3f}" for score in scores), duration(seconds), duration(each))


def torch_stages(weights, image):
    """The stages' outputs in float64, with the architecture read off the weights' names."""
    import torch
    from torch.nn import functional

    tensors = {name: torch.tensor(value).double() for name, value in weights.items()}

    def layer(x, conv, norm, stride):
        kernel = tensors[f"{conv}.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        return functional.batch_norm(
            x, *(tensors[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        )

    x = torch.tensor((image / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).permute(2, 0, 1)[None]
    x = functional.max_pool2d(layer(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for stage in range(1, 5):
        for block in sorted({name[:8] for name in tensors if name.startswith(f"layer{stage}")}):
            stride, hidden = 2 if stage > 1 and block.endswith("0") else 1, x
            count = 3 if f"{block}.conv3.weight" in tensors else 2
            for number in range(1, count + 1):
                hidden = layer(
                    hidden, f"{block}.conv{number}", f"{block}.bn{number}", stride if number == count - 1 else 1
                )
                hidden = hidden.relu() if number < count else hidden
            if f"{block}.downsample.0.weight" in tensors:
                x = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
            x = (x + hidden).relu()
        yield x[0].permute(1, 2, 0).numpy()


def backbone():
    table("The backbone against PyTorch, 320x240", "network", "largest difference", "largest feature")
    image = np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
    for name in resnet.LAYOUTS:
        weights = resnet.pretrained(name)
        pairs = list(zip(resnet.ResNet(name, weights)(image), torch_stages(weights, image)))
        row(
            name,
            f"{max(np.abs(np.asarray(a) - b).max() for a, b in pairs):.1e}",
            f"{max(b.max() for _, b in pairs):.0f}",
        )
