"""ResNet-18 and ResNet-50 in Flax, on timm's pretrained weights."""

import os
import pathlib
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import nnx

from mso_jax._core.extras import require
from mso_jax.learned.network import Statistic

# The blocks in each stage, and how many times wider than its inside a block's output is.
LAYOUTS = {"resnet18": ((2, 2, 2, 2), 1), "resnet50": ((3, 4, 6, 3), 4)}
_MEAN, _SPREAD = np.array([0.485, 0.456, 0.406], "f4"), np.array([0.229, 0.224, 0.225], "f4")
_GENTLE = 2**-7  # weights are stored over this, so the trainer's steps on them are as much smaller

Weights = Mapping[str, np.ndarray]


def pretrained(name: str, folder: str | os.PathLike[str] | None = None) -> Weights:
    """timm's weights, from `model.safetensors` in a folder or from the Hugging Face hub."""
    repository = f"timm/{name}.a1_in1k"
    if folder is None:
        hub = require("huggingface_hub", "detect")
        try:
            folder = hub.hf_hub_download(repository, "model.safetensors")
        except Exception as error:  # the hub's errors depend on its HTTP client
            raise OSError(
                f"cannot get the pretrained weights {repository} ({type(error).__name__}). Connect to the internet, "
                "or download its model.safetensors and name the folder with --weights (weights= in Python)."
            ) from None
    file = pathlib.Path(folder) / "model.safetensors" if os.path.isdir(folder) else folder
    try:
        return safetensors.numpy.load_file(file)
    except (OSError, safetensors.SafetensorError) as error:
        raise OSError(f"cannot read the weights of {repository} from {file}: {error}") from None


class _Conv(nnx.Module):
    """A convolution with its batch normalisation folded in."""

    def __init__(
        self, weights: Weights | None, names: tuple[str, str], shape: tuple[int, int, int], stride: int, trainable: bool
    ) -> None:
        size, inputs, outputs = shape
        kernel, bias = np.zeros((size, size, inputs, outputs), "f4"), np.zeros(outputs, "f4")
        if weights is not None:
            if np.shape(weights.get(f"{names[0]}.weight", ())) != (outputs, inputs, size, size):
                raise ValueError(
                    f"the weights are for another network: {names[0]}.weight is absent or has another shape"
                )
            gain, shift, mean, variance = (
                weights[f"{names[1]}.{part}"] for part in ("weight", "bias", "running_mean", "running_var")
            )
            gain = gain / np.sqrt(variance + 1e-5)
            kernel, bias = weights[f"{names[0]}.weight"].transpose(2, 3, 1, 0) * gain, shift - mean * gain
        self.stride, self.unit, variable = stride, _GENTLE if trainable else 1.0, nnx.Param if trainable else Statistic
        self.kernel, self.bias = (variable(jnp.asarray(value / self.unit, jnp.float32)) for value in (kernel, bias))

    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = self.kernel[...]
        padding, layout = [(len(kernel) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
        result = jax.lax.conv_general_dilated(
            x, kernel, (self.stride,) * 2, padding, None, None, layout, precision="highest"
        )
        return self.unit * (result + self.bias[...])


class _Block(nnx.Module):
    def __init__(
        self, weights: Weights | None, name: str, widths: tuple[int, int, int], stride: int, trainable: bool
    ) -> None:
        inputs, inner, outputs = widths
        layers = [((3, inputs, inner), stride), ((3, inner, outputs), 1)]
        if outputs != inner:
            layers = [((1, inputs, inner), 1), ((3, inner, inner), stride), ((1, inner, outputs), 1)]
        self.layers = nnx.List(
            _Conv(weights, (f"{name}.conv{i}", f"{name}.bn{i}"), *layer, trainable) for i, layer in enumerate(layers, 1)
        )
        names = f"{name}.downsample.0", f"{name}.downsample.1"
        self.shortcut = _Conv(weights, names, (1, inputs, outputs), stride, trainable) if inputs != outputs else None

    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = x
        for layer in self.layers[:-1]:
            hidden = nnx.relu(layer(hidden))
        return nnx.relu(self.layers[-1](hidden) + (x if self.shortcut is None else self.shortcut(x)))


class ResNet(nnx.Module):
    """The first `stages` of a ResNet. With no weights it is all zeros, to be filled from a saved model."""

    def __init__(self, name: str, weights: Weights | None, stages: int = 4, trainable: bool = False) -> None:
        depths, expansion = LAYOUTS[name]
        self.widths = tuple(64 * 2**stage * expansion for stage in range(stages))
        self.stem = _Conv(weights, ("conv1", "bn1"), (7, 3, 64), 2, trainable)
        self.stages = nnx.List[nnx.List[_Block]]()
        inputs = 64
        for stage, (depth, outputs) in enumerate(zip(depths, self.widths)):
            self.stages.append(nnx.List())
            for number in range(depth):
                widths, stride = (inputs, outputs // expansion, outputs), 2 if stage and not number else 1
                self.stages[-1].append(_Block(weights, f"layer{stage + 1}.{number}", widths, stride, trainable))
                inputs = outputs

    def __call__(self, image: jax.Array) -> list[jax.Array]:
        """Each stage's output, at strides 4, 8, 16 and 32, for (height, width, 3) bytes."""
        x = nnx.relu(self.stem((image.astype(jnp.float32)[None] / 255 - _MEAN) / _SPREAD))
        x, outputs = nnx.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1))), []
        for stage in self.stages:
            for block in stage:
                x = block(x)
            outputs.append(x[0])
        return outputs
