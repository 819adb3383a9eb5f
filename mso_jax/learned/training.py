"""`train_prox` and `train_gol`: which lesson the trainer follows, and its defaults."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh

from mso_jax._core.checks import check_between
from mso_jax.learned.family import Family
from mso_jax.learned.lessons import Descend
from mso_jax.learned.losses import GradientLoss, PointLoss, ProximalLoss, typical_slope
from mso_jax.learned.network import NetworkFactory
from mso_jax.learned.operator import ProxOperator
from mso_jax.learned.storage import PathLike
from mso_jax.learned.trainer import Options, Trainer

_WEIGHT_OVER_SLOPE = 0.03  # one proximal step may then cross the domain many times over, were f linear
_FIRST_WEIGHT_OVER_SLOPE = 30

MakeLoss = Callable[[Callable[[], float]], PointLoss]
"""Builds a loss, given a function that measures the objective's typical slope."""


def train_prox(
    family: Family,
    key: jax.Array,
    proximal_weight: float | None = None,
    *,
    steps: int = Options.steps,
    tasks: Any = None,
    checkpoint: PathLike | None = None,
    progress: bool = True,
    width: int | None = None,
    blocks: int = Options.blocks,
    network: NetworkFactory | None = None,
    batch_tasks: int = Options.batch_tasks,
    batch_points: int = Options.batch_points,
    rollout_steps: int = Options.rollout_steps,
    learning_rate: float = Options.learning_rate,
    stiff_start: bool = True,
    mesh: Mesh | None = None,
) -> ProxOperator:
    """Learns `x, task -> argmin_y objective(y, task) + lam |y - x|^2 / 2` (Li et al., ICLR 2023).

    Args:
        family: The problems to learn.
        key: A random key. The same key and options give the same operator.
        proximal_weight: lam. Larger values take shorter steps and keep more local minima. None is the
            family's own, or else follows the scale of the objective's gradient.
        steps: Optimiser steps.
        tasks: A data set to use in place of the family's sampler: an array, tuple or dict stacked along a
            leading axis, or a list or any other object with `len` and indexing, read 1 GiB at a time.
        checkpoint: A file to save to every ten seconds and on interruption. If it exists, training resumes
            from it, with the result that an unbroken run gives. `load_prox` opens it.
        progress: Whether to show a progress bar on a terminal or in a notebook.
        width: Of the built-in network. None is 64, or more for over 16 variables.
        blocks: Its residual blocks.
        network: Replaces it. `network(point_size, task_size, step_size, rngs)` builds a Flax NNX module that
            maps one standardised point and task, both vectors, to a step.
        batch_tasks: Tasks in a step.
        batch_points: Starts for each task.
        rollout_steps: The loss is summed along this many steps of the operator's own rollout.
        learning_rate: Muon's peak rate, which falls linearly to zero.
        stiff_start: Whether to keep basins apart: training begins with a large proximal weight, and brings
            back starts that stray into another basin.
        mesh: Devices to split each batch over; their number must divide `batch_tasks`.

    Raises:
        TrainingError: If a step has no finite loss or gradient. It holds the last good operator.
    """
    given = locals()
    options = Options(**{field.name: given[field.name] for field in dataclasses.fields(Options)})
    weight = family.proximal_weight if proximal_weight is None else proximal_weight
    if weight is not None:
        check_between("proximal_weight", weight, low=0)

    def proximal_loss(slope: Callable[[], float]) -> PointLoss:
        return ProximalLoss(_WEIGHT_OVER_SLOPE * slope() if weight is None else float(weight))

    return _descend(Trainer(family, key, options), proximal_loss)


def train_gol(
    family: Family, key: jax.Array, step_size: float, descent_steps: int = 10, **options: Any
) -> ProxOperator:
    """The GOL baseline: the same network, regressed on the result of a few projected gradient steps.

    Args:
        family: The problems to learn.
        key: A random key.
        step_size: Of each gradient step.
        descent_steps: How many gradient steps one application of the network imitates.
        **options: The keywords of `train_prox`, from `steps` on.
    """
    check_between("step_size", step_size, low=0)
    return train(family, key, lambda _: GradientLoss(float(step_size), descent_steps), **options)


def train(family: Family, key: jax.Array, make_loss: MakeLoss, **options: Any) -> ProxOperator:
    """Trains on any point loss, with the keywords of `train_prox`."""
    return _descend(Trainer(family, key, Options(**options)), make_loss)


def _descend(trainer: Trainer, make_loss: MakeLoss) -> ProxOperator:
    slope = functools.cache(lambda: typical_slope(trainer.family, trainer.examples, trainer.lesson_key))
    loss: Any = make_loss(slope)
    first_weight = max(loss.weight, _FIRST_WEIGHT_OVER_SLOPE * slope()) if trainer.options.stiff_start else loss.weight
    lesson_for = functools.partial(Descend.on, loss, first_weight, trainer.family)
    settings = {"loss": dataclasses.asdict(loss), "first_weight": first_weight}
    return trainer.fit(lesson_for, trainer.source, settings, loss.weight)
