"""The model file: safetensors, with a JSON header in its metadata."""

import contextlib
import glob
import json
import os
import pathlib
import time
import uuid
from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import numpy as np
import safetensors.numpy

from mso_jax._core.trees import Tree

FORMAT_VERSION = 1
_HEADER_KEY = "mso_jax"
_ABANDONED_SECONDS = 600  # a partial file this old was left by a save that was killed

PathLike: TypeAlias = str | os.PathLike[str]


def _name(prefix: str, path: Any) -> str:
    return f"{prefix}/{jax.tree_util.keystr(path, simple=True, separator='/')}"


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def named(prefix: str, tree: Tree) -> dict[str, np.ndarray]:
    """A tree's leaves, by path."""
    plain = jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, tree)
    return {_name(prefix, path): np.asarray(leaf, order="C") for path, leaf in jax.tree.leaves_with_path(plain)}


def restore(prefix: str, like: Tree, tensors: Mapping[str, np.ndarray], source: PathLike) -> Tree:
    """The inverse of `named`, for a tree with the structure and shapes of `like`."""

    def leaf(path: Any, expected: Any) -> jax.Array:
        name = _name(prefix, path)
        if name in tensors and _is_key(expected):
            return jax.random.wrap_key_data(jax.device_put(tensors[name]))
        if name not in tensors or tensors[name].shape != expected.shape:
            raise ValueError(f"{source} was saved for another network: it has no {name} of shape {expected.shape}")
        return jax.device_put(tensors[name].astype(expected.dtype))

    return jax.tree.map_with_path(leaf, like)


def write(path: PathLike, header: Mapping[str, Any], tensors: dict[str, np.ndarray]) -> None:
    """Replaces `path` in one step, so that a reader or a crash sees the old file or the new one.

    Of several processes, only the first writes.
    """
    if jax.process_index():
        return
    target = pathlib.Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    data = safetensors.numpy.save(tensors, {_HEADER_KEY: json.dumps({"format": FORMAT_VERSION, **header})})
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    for left in target.parent.glob(f".{glob.escape(target.name)}.{'?' * 32}.partial"):
        with contextlib.suppress(OSError):
            if time.time() - left.stat().st_mtime > _ABANDONED_SECONDS:
                left.unlink()


def read(path: PathLike) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The header and tensors of a model file."""
    if not pathlib.Path(path).is_file():
        raise FileNotFoundError(f"there is no model file at {path}")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata, tensors = file.metadata() or {}, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, damaged or not a model file ({error})") from None
    if _HEADER_KEY not in metadata:
        raise ValueError(f"{path} is a safetensors file, but not an mso_jax model")
    header = json.loads(metadata[_HEADER_KEY])
    if header["format"] > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {header['format']}, which is newer than this mso_jax reads "
            f"({FORMAT_VERSION}); upgrade mso_jax"
        )
    return header, tensors
