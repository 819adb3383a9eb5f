"""`train_prox` and `train_gol`: which lesson the trainer follows, and its defaults."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Mesh

from mso_jax._core import trees
from mso_jax._core.checks import check_between
from mso_jax.learned.checkpoint import recorded_settings
from mso_jax.learned.family import Family
from mso_jax.learned.lessons import Descend, Match
from mso_jax.learned.losses import GradientLoss, PointLoss, ProximalLoss, typical_slope
from mso_jax.learned.network import NetworkFactory
from mso_jax.learned.operator import ProxOperator
from mso_jax.learned.solved import Solved, cost_of
from mso_jax.learned.storage import PathLike
from mso_jax.learned.tasks import TaskSource, progress_bar
from mso_jax.learned.trainer import Options, Plan, Trainer

_WEIGHT_OVER_SLOPE = 0.015  # one proximal step may then cross the domain many times over, were f linear
_FIRST_WEIGHT_OVER_SLOPE = 30
_DESCENDING: dict[str, Any] = {"batch_points": 8, "learning_rate": 0.02}
_DESCENDING_STEPS = 3200, 10_000  # more for more variables, and the most where an encoder is learned too
_MATCHING: dict[str, Any] = {"batch_points": 4, "learning_rate": 0.04}
_MATCHING_STEPS = 3000, 20_000  # more for more variables
_SEARCHED_AT_ONCE = 128  # tasks
_LIST_SIZES = 16, 48, 128  # solutions of a task; a longer list is slower to fill
_MOST_SEARCHED_VARIABLES = 24  # in more, a task's few starts miss too many solutions
_RARE = 0.1  # of tasks: this many may have a continuum, too many solutions or none
_LEAST_SOLVED, _MOST_SOLVED = 512, 16_384  # tasks
_USES_OF_A_TASK = 64  # on average; fewer would spend more on solving than it gains
_SOLVING_WORK = 8e6  # elementwise operations for each step of training: fewer tasks cost recall on a costly family
_SEARCH_OVERHEAD = 300  # elementwise operations for each evaluation
_SOLVED_LOSS = {"solved": True}  # as a checkpoint records it

Loss = Literal["solved", "proximal"]
MakeLoss = Callable[[Callable[[], float]], PointLoss]
"""Builds a loss, given a function that measures the objective's typical slope."""


def train_prox(
    family: Family,
    key: jax.Array,
    proximal_weight: float | None = None,
    *,
    loss: Loss | None = None,
    steps: int | None = None,
    tasks: Any = None,
    checkpoint: PathLike | None = None,
    progress: bool = True,
    width: int | None = None,
    blocks: int = Options.blocks,
    network: NetworkFactory | None = None,
    batch_tasks: int = Options.batch_tasks,
    batch_points: int | None = None,
    rollout_steps: int = Options.rollout_steps,
    learning_rate: float | None = None,
    stiff_start: bool = True,
    mesh: Mesh | None = None,
) -> ProxOperator:
    """Learns an operator that takes any start towards a solution of any task of the family.

    With the "solved" loss and the family's sampler, it ends by scoring the operator on unseen ones, as `.score`.

    Args:
        family: The problems to learn.
        key: A random key. The same key and options give the same operator.
        proximal_weight: lam, for exactly the operator `argmin_y objective(y, task) + lam |y - x|^2 / 2`. Larger values
            take shorter steps and keep more local minima. None is the family's own, or else follows the scale of
            the objective's gradient.
        loss: "proximal" descends on that sum (Li et al., ICLR 2023). "solved" solves some tasks by search, and learns
            to send each start to the solution nearest to it. None is "solved" where a trial search finds a few
            isolated solutions a task and nothing is hidden from the network, and otherwise "proximal".
        steps: Optimiser steps. None grows with the variables: 3,200 to 10,000, or for "solved" 3,000 to 20,000.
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
        batch_points: Starts for each task. None is 8, or 4 for "solved".
        rollout_steps: The loss is summed along this many steps of the operator's own rollout.
        learning_rate: Muon's peak rate, which falls linearly to zero. None is 0.02, or 0.04 for "solved".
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

    if loss not in (None, "solved", "proximal") or (loss == "solved" and proximal_weight is not None):
        raise ValueError(f'loss must be "proximal", or "solved" with no proximal_weight, got {loss!r}')

    def proximal_loss(slope: Callable[[], float]) -> PointLoss:
        if weight is not None:
            return ProximalLoss(float(weight))
        resumed = recorded_settings(checkpoint).get("loss", {}).get("weight")
        return ProximalLoss(resumed or _WEIGHT_OVER_SLOPE * slope())

    trainer = Trainer(family, key, options)
    loss = loss or _implied_loss(family, weight, checkpoint)
    trial = None if loss == "proximal" else _trial(trainer)
    if trial is None or (loss is None and not _has_few_solutions(trial)):
        return trainer.fit(_descending(trainer, proximal_loss))
    return trainer.fit(_matching(trainer, trial), trial if tasks is None else None)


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
    trainer = Trainer(family, key, Options(**options))
    return trainer.fit(_descending(trainer, make_loss))


def _implied_loss(family: Family, weight: float | None, checkpoint: PathLike | None) -> Loss | None:
    """The loss, where it follows without a trial search."""
    if weight is not None:
        return "proximal"
    if recorded := recorded_settings(checkpoint):
        return "solved" if recorded["loss"] == _SOLVED_LOSS else "proximal"
    if family.is_game:
        return "solved"
    # These mark hidden or very large tasks, or solutions with equivalents that a list leaves out.
    is_special = any(part is not None for part in (family.observe, family.encoder, family.augment, family.embed))
    return "proximal" if is_special or family.space.size > _MOST_SEARCHED_VARIABLES else None


def _descending(trainer: Trainer, make_loss: MakeLoss) -> Plan:
    slope = functools.cache(lambda: typical_slope(trainer.family, trainer.examples, trainer.lesson_key))
    loss: Any = make_loss(slope)
    first_weight = max(loss.weight, _FIRST_WEIGHT_OVER_SLOPE * slope()) if trainer.options.stiff_start else loss.weight
    lesson_for = functools.partial(Descend.on, loss, first_weight, trainer.family)
    settings = {"loss": dataclasses.asdict(loss), "first_weight": first_weight}
    steps = _DESCENDING_STEPS[1] if trainer.family.encoder else 800 * trainer.family.space.size**2
    recipe = trainer.options.recipe(int(np.clip(steps, *_DESCENDING_STEPS)), **_DESCENDING)
    return Plan(lesson_for, trainer.source, recipe, loss.weight, settings)


def _solve(trainer: Trainer, batch: int, size: int) -> Solved:
    task_key, search_key = jax.random.split(jax.random.fold_in(trainer.lesson_key, batch))
    return Solved.of(trainer.family, *trainer.draw(task_key, _SEARCHED_AT_ONCE), search_key, size)


def _trial(trainer: Trainer) -> Solved:
    """Some tasks, solved with the shortest list that holds their isolated solutions."""
    if not trainer.family.is_game:  # an error should name the objective, and not the search's f
        jax.eval_shape(trainer.family.value, trainer.family.space.center, trees.row_like(trainer.examples))
    for size in _LIST_SIZES:
        trial = _solve(trainer, 0, size)
        if np.mean(trial.overflows & ~trial.has_continuum) <= _RARE / 4:
            break
    return trial


def _has_few_solutions(trial: Solved) -> bool:
    return bool(np.mean(trial.overflows | trial.has_continuum | (trial.counts == 0)) <= _RARE)


def _matching(trainer: Trainer, trial: Solved) -> Plan:
    """Solves as many tasks as training can use, or fewer if they are costly. The trial's stay unseen."""
    family, options, size = trainer.family, trainer.options, trial.solutions.shape[1]
    if not trial.counts.any():
        raise ValueError(f"the search found no solution of any of {len(trial.counts)} tasks, so nothing can be learned")
    recipe = options.recipe(int(np.clip(500 * family.space.size**2, *_MATCHING_STEPS)), **_MATCHING)
    work = trial.evals.mean(dtype=float) * (cost_of(family, trainer.examples) + _SEARCH_OVERHEAD)
    wanted = recipe.steps * min(recipe.batch_tasks / _USES_OF_A_TASK, _SOLVING_WORK / work)
    batches = int(np.ceil(np.clip(wanted, _LEAST_SOLVED, _MOST_SOLVED) / _SEARCHED_AT_ONCE))
    numbers = progress_bar(options.progress, range(1, 1 + batches), "solving", unit="batch")
    solved = jax.tree.map(lambda *parts: np.concatenate(parts), *(_solve(trainer, number, size) for number in numbers))
    known = dataclasses.replace(family, observe=lambda row: row["observed"], augment=None)
    source = TaskSource(known, solved.as_data_set(), options.batch_tasks, options.progress)
    return Plan(lambda _: Match(), source, recipe, None, {"loss": _SOLVED_LOSS, "first_weight": None})
