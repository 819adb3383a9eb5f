"""The compiled part of training: a chunk of optimiser steps."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import Mesh, PartitionSpec

from mso_jax._core import trees
from mso_jax._core.functions import BoundFunction
from mso_jax._core.trees import Tree
from mso_jax.engine.compiling import tuned_jit
from mso_jax.engine.rows import on_devices
from mso_jax.learned import tasks
from mso_jax.learned.lessons import Lesson
from mso_jax.learned.network import Model


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The sizes of a step, and the optimiser's settings."""

    steps: int
    batch_tasks: int
    batch_points: int
    rollout_steps: int
    learning_rate: float

    @property
    def points(self) -> int:
        """How many losses a step sums."""
        return self.batch_tasks * self.batch_points * self.rollout_steps

    def optimizer(self) -> optax.GradientTransformation:
        warmup = min(100, self.steps // 10 + 1)

        def rate(step: Any) -> jax.Array:
            return jnp.float32(self.learning_rate * jnp.minimum((step + 1) / warmup, 1 - step / self.steps))

        def muon_axes(params: Tree) -> Tree:
            def axes(weight: jax.Array) -> Any:
                inputs = tuple(range(weight.ndim - 1))
                is_matrix = weight.ndim >= 2 and min(weight.shape[-1], weight.size // max(weight.shape[-1], 1)) > 8
                return optax.contrib.MuonDimensionNumbers(inputs, weight.ndim - 1) if is_matrix else None

            return jax.tree.map(axes, params)

        muon = optax.contrib.muon(
            rate, muon_weight_dimension_numbers=muon_axes, adam_learning_rate=lambda step: 0.3 * rate(step)
        )
        return optax.chain(optax.clip_by_global_norm(1.0), muon)


class Progress(NamedTuple):
    model: Model
    opt_state: Any
    losses: Any  # has room for every step
    step: Any
    skipped: Any  # points at which the loss or its gradient was not finite
    failed: jax.Array


class Course(NamedTuple):
    """The user's functions, as they were when training began."""

    draw: BoundFunction
    lesson: Lesson


def trainable(weights: Any) -> list[jax.Array]:
    return jax.tree.leaves(nnx.filter_state(weights, nnx.Param))


def _with_trainable(model: Model, params: list[jax.Array]) -> Model:
    old, fixed = nnx.split_state(model.weights, nnx.Param, ...)
    weights = nnx.merge_state(jax.tree.unflatten(jax.tree.structure(old), params), fixed)
    return dataclasses.replace(model, weights=weights)


def _task_terms(
    recipe: Recipe, lesson: Lesson, done: jax.Array, model: Model, task: Tree, observed: Tree, x: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A stand-in with the wanted gradient, and the loss at each step and point of one task's rollout."""
    family, network = model.family, model.network()
    code = network.encode(observed)
    stand_in, losses = jnp.float32(0), []
    for number in range(recipe.rollout_steps):
        output = network(family, x, code)
        fixed = jax.lax.stop_gradient(output)
        loss, pull = lesson.teach(family.space, x, fixed, task, number == 0, done)
        finite = jnp.isfinite(loss) & jnp.isfinite(pull).all(axis=-1)
        stand_in += jnp.sum(jnp.where(finite[:, None], pull, 0) * output)
        losses.append(jnp.where(finite, loss, jnp.nan))
        x = jax.vmap(family.space.project)(fixed)
    return stand_in / len(x), jnp.stack(losses)


def _gradient(recipe: Recipe, mesh: Mesh | None, shared: tuple[Lesson, jax.Array, Model], rows: Tree) -> Any:
    """The gradient, the sum of the finite losses and their number."""

    def local(shared: tuple[Lesson, jax.Array, Model], rows: Tree) -> Any:
        lesson, done, model = shared

        def total(params: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
            terms = functools.partial(_task_terms, recipe, lesson, done, _with_trainable(model, params))
            stand_ins, losses = jax.vmap(terms)(*rows)
            return stand_ins.sum() / recipe.batch_tasks, losses

        gradient, losses = jax.grad(total, has_aux=True)(trainable(model.weights))
        sums = gradient, jnp.nansum(losses, dtype=jnp.float32), jnp.sum(~jnp.isnan(losses), dtype=jnp.float32)
        return sums if mesh is None else jax.lax.psum(sums, mesh.axis_names)

    return local(shared, rows) if mesh is None else on_devices(local, mesh, shared, rows, PartitionSpec())


@functools.partial(tuned_jit, static_argnums=(0, 1), heavy=True)
def train_until(
    recipe: Recipe, mesh: Mesh | None, progress: Progress, course: Course, pool: Tree, key: jax.Array, stop: Any
) -> Progress:
    """Trains up to step `stop`, or to the last good state before a step that fails."""
    space, optimizer = progress.model.family.space, recipe.optimizer()

    def step(old: Progress) -> Progress:
        # Keys follow from the step's number, so chunks and restarts do not change the result.
        task_key, start_key = jax.random.split(jax.random.fold_in(key, old.step))
        batch, observed = tasks.draw(course.draw, pool, task_key, recipe.batch_tasks)
        starts = course.lesson.starts(space, start_key, batch, (recipe.batch_tasks, recipe.batch_points))
        shared = course.lesson, old.step.astype(jnp.float32) / recipe.steps, old.model
        gradient, loss_sum, finite = _gradient(recipe, mesh, shared, (batch, observed, starts))
        params = trainable(old.model.weights)
        updates, opt_state = optimizer.update(gradient, old.opt_state, params)
        good = (finite > 0) & jnp.isfinite(trees.norm(gradient))
        new = optax.apply_updates(params, updates), trees.cast_like(opt_state, old.opt_state)
        params, opt_state = optax.tree.where(good, new, (params, old.opt_state))
        losses, skipped = old.losses.at[old.step].set(loss_sum / finite), old.skipped + recipe.points - finite
        model = _with_trainable(old.model, params)
        return Progress(model, opt_state, losses, old.step + good.astype(jnp.int32), skipped, ~good)

    return jax.lax.while_loop(lambda now: (now.step < stop) & ~now.failed, step, progress)
