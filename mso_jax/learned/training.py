"""Training an operator: defaults, progress and checkpoints."""

import dataclasses
import functools
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from tqdm.auto import tqdm

from mso_jax._core.checks import check_between
from mso_jax._core.trees import Tree
from mso_jax.engine.compiling import tuned_jit
from mso_jax.learned import tasks as task_sources
from mso_jax.learned.checkpoint import Checkpoint
from mso_jax.learned.family import Family
from mso_jax.learned.losses import GradientLoss, PointLoss, ProximalLoss, typical_slope
from mso_jax.learned.network import Architecture, ProxNetwork, Standardise, architecture_for
from mso_jax.learned.operator import ProxOperator
from mso_jax.learned.storage import PathLike
from mso_jax.learned.update import Progress, Recipe, train_until, trainable
from mso_jax.search.space import host_generator

_WEIGHT_OVER_SLOPE = 0.03  # one proximal step may then cross the domain many times over, were f linear
_FIRST_WEIGHT_OVER_SLOPE = 30
_CHUNK_SECONDS = 0.5
_CHECKPOINT_SECONDS = 10.0


class TrainingError(FloatingPointError):
    """Training met a non-finite loss. `prox` is the operator as it was before that step."""

    def __init__(self, message: str, prox: ProxOperator) -> None:
        super().__init__(message)
        self.prox = prox


def train_prox(family: Family, key: jax.Array, proximal_weight: float | None = None, **options: Any) -> ProxOperator:
    """Learns `x, task -> argmin_y objective(y, task) + lam |y - x|^2 / 2` (Li et al., ICLR 2023).

    Args:
        family: The problems to learn.
        key: A random key. The same key and options give the same operator.
        proximal_weight: lam. Larger values take shorter steps and keep more local minima. None is the
            family's own, or else follows the scale of the objective's gradient.
        **options: Those of `train`.

    Raises:
        TrainingError: If a step has no finite loss or gradient. It holds the last good operator.
    """
    weight = family.proximal_weight if proximal_weight is None else proximal_weight
    if weight is not None:
        check_between("proximal_weight", weight, low=0)

    def loss(slope: Callable[[], float]) -> PointLoss:
        return ProximalLoss(_WEIGHT_OVER_SLOPE * slope() if weight is None else float(weight))

    return train(family, key, loss, **{"stiff_start": True, **options})


def train_gol(
    family: Family, key: jax.Array, step_size: float, descent_steps: int = 10, **options: Any
) -> ProxOperator:
    """The GOL baseline: the same network, regressed on the result of a few projected gradient steps.

    Args:
        family: The problems to learn.
        key: A random key.
        step_size: Of each gradient step.
        descent_steps: How many gradient steps one application of the network imitates.
        **options: Those of `train`.
    """
    check_between("step_size", step_size, low=0)
    return train(family, key, lambda _: GradientLoss(float(step_size), descent_steps), **options)


def train(
    family: Family,
    key: jax.Array,
    make_loss: Callable[[Callable[[], float]], PointLoss],
    *,
    steps: int = 10_000,
    tasks: Any = None,
    checkpoint: PathLike | None = None,
    progress: bool = True,
    width: int | None = None,
    blocks: int = 4,
    batch_tasks: int = 64,
    batch_points: int = 8,
    rollout_steps: int = 4,
    learning_rate: float = 0.02,
    stiff_start: bool = False,
    mesh: Mesh | None = None,
) -> ProxOperator:
    """The trainer behind `train_prox` and `train_gol`.

    Args:
        family: The problems to learn.
        key: A random key.
        make_loss: Builds the loss, given a function that measures the objective's typical slope.
        steps: Optimiser steps.
        tasks: A data set to use in place of the family's sampler: an array, tuple or dict stacked along a
            leading axis, or a list or any other object with `len` and indexing, read 1 GiB at a time.
        checkpoint: A file to save to every ten seconds and on interruption. If it exists, training resumes
            from it, with the result that an unbroken run gives. `load_prox` opens it.
        progress: Whether to show a progress bar.
        width: Of the network. None is 64, or more for over 16 variables.
        blocks: Residual blocks.
        batch_tasks: Tasks in a step.
        batch_points: Starts for each task.
        rollout_steps: The loss is summed along this many steps of the operator's own rollout.
        learning_rate: Muon's peak rate, which falls linearly to zero.
        stiff_start: Whether to keep basins apart, as `train_prox` does: it begins with a large proximal weight,
            and brings back starts that stray into another basin.
        mesh: Devices to split each batch over; their number must divide `batch_tasks`.
    """
    width = min(256, 64 * -(-family.space.size // 16)) if width is None else width
    counts = {"steps": steps, "width": width, "blocks": blocks, "batch_tasks": batch_tasks}
    for name, count in {**counts, "batch_points": batch_points, "rollout_steps": rollout_steps}.items():
        if not isinstance(count, int) or count < 1:
            raise ValueError(f"{name} must be a positive integer, got {count!r}")
    check_between("learning_rate", learning_rate, low=0)
    if mesh is not None and batch_tasks % mesh.size:
        raise ValueError(f"batch_tasks must be a multiple of the mesh's {mesh.size} devices, got {batch_tasks}")

    seed = int(host_generator(key).integers(2**62))
    example_key, slope_key, network_key, train_key = jax.random.split(key, 4)
    source = task_sources.TaskSource(family, tasks, batch_tasks, progress)
    draw = tuned_jit(task_sources.draw, static_argnums=(0, 3))
    examples = draw(family, source.pool_at(0), example_key, batch_tasks if family.encoder else 1024)
    if not jax.tree.leaves(examples):
        raise ValueError("a task must hold at least one array; for a single problem, return a constant")
    slope = functools.cache(lambda: typical_slope(family, examples, slope_key))
    loss = make_loss(slope)
    first_weight = max(loss.weight, _FIRST_WEIGHT_OVER_SLOPE * slope()) if stiff_start else loss.weight
    recipe = Recipe(loss, steps, batch_tasks, batch_points, rollout_steps, learning_rate, first_weight)
    state = _start(family, recipe, examples, width, blocks, network_key)

    run = Checkpoint(checkpoint, {"seed": seed, **dataclasses.asdict(recipe)})
    state = run.resume(state)
    try:
        for state in _chunks(recipe, mesh, state, source, train_key, progress):  # noqa: B020
            run.save(state, if_older_than=_CHECKPOINT_SECONDS)
    finally:
        run.save(state)
    return _conclude(recipe, state)


def _start(family: Family, recipe: Recipe, examples: Tree, width: int, blocks: int, key: jax.Array) -> Progress:
    one = jax.eval_shape(lambda batch: family.observed(jax.tree.map(lambda x: x[0], batch)), examples)
    return jax.device_get(_build(family, recipe, architecture_for(family, one, width, blocks), key, examples))


@functools.partial(tuned_jit, static_argnums=(0, 1, 2))
def _build(family: Family, recipe: Recipe, architecture: Architecture, key: jax.Array, examples: Tree) -> Progress:
    network = ProxNetwork(family, architecture, nnx.Rngs(key))
    if isinstance(network.encoder, Standardise):
        network.encoder.fit(jax.vmap(family.observed)(examples))
    weights = nnx.state(network)
    prox = ProxOperator(family, architecture, recipe.loss.weight, weights, jnp.zeros(recipe.steps, jnp.float32))
    return Progress(prox, recipe.optimizer().init(trainable(weights)), jnp.int32(0), jnp.float32(0), jnp.array(False))


def _chunks(
    recipe: Recipe, mesh: Mesh | None, state: Progress, source: task_sources.TaskSource, key: jax.Array, show: bool
) -> Iterator[Progress]:
    """The state after each chunk of steps. Chunks are short enough for the bar to move and Ctrl-C to work."""
    done, length = int(state.step), 1
    with tqdm(total=recipe.steps, initial=done, desc="training", unit="step", disable=not show) as bar:
        while done < recipe.steps and not state.failed:
            pool = source.pool_at(done)
            stop = min(done + length, recipe.steps, (done // source.steps_per_pool + 1) * source.steps_per_pool)
            began = time.perf_counter()
            state = jax.device_get(train_until(recipe, mesh, state, pool, key, np.int32(stop)))
            length = max(1, min(4 * length, int((stop - done) * _CHUNK_SECONDS / (time.perf_counter() - began))))
            if jax.process_count() > 1 and mesh is not None:  # clocks differ, but all must run the same chunks
                length = int(multihost_utils.broadcast_one_to_all(length))
            bar.set_postfix(loss=f"{state.prox.losses[done:stop].mean():.4g}", refresh=False)
            bar.update(int(state.step) - done)
            done, pool = int(state.step), None
            yield state


def _conclude(recipe: Recipe, state: Progress) -> ProxOperator:
    prox = jax.device_put(state.operator())
    if state.failed:
        raise TrainingError(
            f"the loss or its gradient is not finite at step {int(state.step)}; check the objective and the tasks "
            "for NaN or infinity. The last good operator is this error's .prox, and in the checkpoint if there is one.",
            prox,
        )
    if state.skipped:
        share = state.skipped / (recipe.steps * recipe.batch_tasks * recipe.batch_points * recipe.rollout_steps)
        message = (
            f"the loss or its gradient was not finite at {100 * share:.2g}% of the training points, which were skipped"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    return prox
