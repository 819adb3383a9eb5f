"""Stopping and resuming a training run."""

import dataclasses
import math
import pathlib
import time
from typing import Any

import jax
import numpy as np

from mso_jax.learned import storage
from mso_jax.learned.operator import ProxOperator, from_file
from mso_jax.learned.solved import Score
from mso_jax.learned.storage import PathLike
from mso_jax.learned.update import Progress


def recorded_settings(path: PathLike | None) -> dict[str, Any]:
    """The settings of the run that wrote a checkpoint; empty if there is none."""
    return storage.read(path)[0].get("training", {}) if path is not None and pathlib.Path(path).exists() else {}


class Checkpoint:
    """A model file that also holds the optimiser's state and the settings of its run."""

    def __init__(self, path: PathLike | None, settings: dict[str, Any], untrained: ProxOperator) -> None:
        self._path, self._settings, self._untrained = path, settings, untrained
        self._saved_at = -np.inf

    def operator(self, state: Progress) -> ProxOperator:
        return dataclasses.replace(self._untrained, weights=state.model.weights, losses=state.losses[: int(state.step)])

    def record(self, score: Score | None) -> None:
        self._untrained = dataclasses.replace(self._untrained, score=score)

    def resume(self, fresh: Progress) -> Progress:
        if self._path is None or not pathlib.Path(self._path).exists():
            return fresh
        header, tensors = storage.read(self._path)
        prox = jax.device_get(from_file(self._path, header, tensors, fresh.model.family, fresh.model.factory))
        if "training" not in header:
            raise ValueError(f"checkpoint {self._path} is a finished model, which training would overwrite")
        saved = {**header["training"], **prox.architecture._asdict()}
        for name, value in {**self._settings, **fresh.model.architecture._asdict()}.items():
            if not _same(saved[name], value):
                raise ValueError(
                    f"checkpoint {self._path} comes from another run ({'key' if name == 'seed' else name} differs: "
                    f"{saved[name]}, not {value}); pass the same settings to resume, or choose another file"
                )
        leaves, structure = jax.tree.flatten(fresh.opt_state)
        opt_state = jax.tree.unflatten(structure, storage.restore("optimizer", leaves, tensors, self._path))
        losses = np.pad(prox.losses, (0, len(fresh.losses) - len(prox.losses)))
        step, skipped = np.int32(len(prox.losses)), np.float32(header["skipped"])
        return jax.device_get(Progress(prox.model, opt_state, losses, step, skipped, fresh.failed))

    def save(self, state: Progress, if_older_than: float = 0) -> None:
        if self._path is None or not state.step or time.monotonic() - self._saved_at < if_older_than:
            return
        prox = self.operator(state)
        header = {**prox.header(), "training": self._settings, "skipped": float(state.skipped)}
        optimizer = storage.named("optimizer", jax.tree.leaves(state.opt_state))
        storage.write(self._path, header, {**prox.tensors(), **optimizer})
        self._saved_at = time.monotonic()


def _same(saved: Any, value: Any) -> bool:
    """Equal, up to the rounding by which a measured weight differs between machines."""
    if isinstance(value, dict):
        return saved.keys() == value.keys() and all(_same(saved[name], value[name]) for name in value)
    return math.isclose(saved, value, rel_tol=1e-4) if isinstance(value, float) else bool(saved == value)
