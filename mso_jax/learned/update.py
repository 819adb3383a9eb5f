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
from mso_jax._core.trees import Tree
from mso_jax.engine.compiling import tuned_jit
from mso_jax.engine.rows import on_devices
from mso_jax.learned import tasks
from mso_jax.learned.losses import PointLoss
from mso_jax.learned.operator import ProxOperator

_NEARER = 0.7  # in squared distance
_PULL_LIMIT = 0.05  # of weight x half the domain's side


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Every setting that training's result depends on, besides the family, the key and the network."""

    loss: PointLoss
    steps: int
    batch_tasks: int
    batch_points: int
    rollout_steps: int
    learning_rate: float
    first_weight: float

    def extra_weight(self, step: jax.Array) -> jax.Array:
        """An added proximal weight that fades over the first third of training.

        Short steps follow the gradient flow, so each start learns its own basin. With long steps from the
        outset, the network sends whole basins to a neighbouring minimum and never gets them back.
        """
        remaining = jnp.maximum(1 - 3 * step / self.steps, 0)
        return jnp.float32(self.loss.weight * ((self.first_weight / self.loss.weight) ** remaining - 1))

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
    prox: ProxOperator  # its `losses` has room for every step
    opt_state: Any
    step: Any
    skipped: Any  # points at which the loss or its gradient was not finite
    failed: jax.Array

    def operator(self) -> ProxOperator:
        return dataclasses.replace(self.prox, losses=self.prox.losses[: int(self.step)])


def trainable(weights: Any) -> list[jax.Array]:
    return jax.tree.leaves(nnx.filter_state(weights, nnx.Param))


def _with_trainable(prox: ProxOperator, params: list[jax.Array]) -> ProxOperator:
    old, fixed = nnx.split_state(prox.weights, nnx.Param, ...)
    return dataclasses.replace(
        prox, weights=nnx.merge_state(jax.tree.unflatten(jax.tree.structure(old), params), fixed)
    )


def _better_outputs(weight: float, x: jax.Array, output: jax.Array, loss: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Which starts have a lower proximal loss at another start's output that is also nearer, and those outputs.

    A gradient never leads out of a wrong basin, so without this the borders between basins drift until one is gone.
    """
    squares = jnp.sum((x[:, None] - output) ** 2, axis=-1)
    own = jnp.diag(squares)
    nearer = (squares < _NEARER * own[:, None]) & jnp.isfinite(loss)
    losses = jnp.where(nearer, loss + weight / 2 * (squares - own), jnp.inf)
    return losses.min(axis=1) < loss, output[losses.argmin(axis=1)]


def _task_terms(
    recipe: Recipe, extra: jax.Array, prox: ProxOperator, task: Tree, x: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A stand-in with the wanted gradient, and the loss at each step and point of one task's rollout."""
    family, network = prox.family, prox.network()
    code = network.encode(family.observed(task))
    side = float(family.space.extent.mean())
    limit = _PULL_LIMIT * (recipe.loss.weight + extra) * side / 2
    loss_and_pull = jax.vmap(jax.value_and_grad(functools.partial(recipe.loss, family)), (0, 0, None))
    stand_in, losses = jnp.float32(0), []
    for number in range(recipe.rollout_steps):
        output = network(family, x, code)
        fixed = jax.lax.stop_gradient(output)
        loss, pull = loss_and_pull(fixed, x, task)
        pull += extra * (fixed - x)
        if number == 0 and recipe.first_weight > recipe.loss.weight and family.observe is None:
            strayed, rival = _better_outputs(recipe.loss.weight, x, fixed, loss)
            pull = jnp.where(strayed[:, None], (recipe.loss.weight + extra) * (fixed - rival), pull)
        # Each point has its own minimiser, so capping its pull moves no optimum, and it keeps the steep
        # parts of the objective from drowning out the rest.
        strength = jnp.hypot(limit, jnp.linalg.norm(pull, axis=-1, keepdims=True))
        finite = jnp.isfinite(loss) & jnp.isfinite(strength[:, 0])
        if family.observe is not None:  # the best guess at a hidden part depends on the pulls' sizes
            strength = jnp.full_like(strength, recipe.loss.weight * side)
        stand_in += jnp.sum(jnp.where(finite[:, None], pull / strength, 0) * output) / side
        losses.append(jnp.where(finite, loss, jnp.nan))
        x = jax.lax.stop_gradient(jax.vmap(family.space.project)(output))
    return stand_in / len(x), jnp.stack(losses)


def _gradient(
    recipe: Recipe, mesh: Mesh | None, extra: jax.Array, prox: ProxOperator, batch: Tree, starts: jax.Array
) -> Any:
    """The gradient, the sum of the finite losses and their number."""

    def local(shared: tuple[jax.Array, ProxOperator], rows: tuple[Tree, jax.Array]) -> Any:
        (extra, prox), (batch, starts) = shared, rows

        def total(params: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
            terms = functools.partial(_task_terms, recipe, extra, _with_trainable(prox, params))
            stand_ins, losses = jax.vmap(terms)(batch, starts)
            return stand_ins.sum() / recipe.batch_tasks, losses

        gradient, losses = jax.grad(total, has_aux=True)(trainable(prox.weights))
        sums = gradient, jnp.nansum(losses, dtype=jnp.float32), jnp.sum(~jnp.isnan(losses), dtype=jnp.float32)
        return sums if mesh is None else jax.lax.psum(sums, mesh.axis_names)

    inputs = (extra, prox), (batch, starts)
    return local(*inputs) if mesh is None else on_devices(local, mesh, *inputs, PartitionSpec())


@functools.partial(tuned_jit, static_argnums=(0, 1))
def train_until(
    recipe: Recipe, mesh: Mesh | None, progress: Progress, pool: Tree, key: jax.Array, stop: Any
) -> Progress:
    """Trains up to step `stop`, or to the last good state before a step that fails."""
    family, optimizer = progress.prox.family, recipe.optimizer()
    points = recipe.batch_tasks * recipe.batch_points * recipe.rollout_steps

    def step(old: Progress) -> Progress:
        # Keys follow from the step's number, so chunks and restarts do not change the result.
        task_key, start_key = jax.random.split(jax.random.fold_in(key, old.step))
        batch = tasks.draw(family, pool, task_key, recipe.batch_tasks)
        starts = family.space.sample(start_key, recipe.batch_tasks, recipe.batch_points)
        gradient, loss_sum, finite = _gradient(recipe, mesh, recipe.extra_weight(old.step), old.prox, batch, starts)
        params = trainable(old.prox.weights)
        updates, opt_state = optimizer.update(gradient, old.opt_state, params)
        good = (finite > 0) & jnp.isfinite(trees.norm(gradient))
        new = optax.apply_updates(params, updates), trees.cast_like(opt_state, old.opt_state)
        params, opt_state = optax.tree.where(good, new, (params, old.opt_state))
        losses = old.prox.losses.at[old.step].set(loss_sum / finite)
        prox = dataclasses.replace(_with_trainable(old.prox, params), losses=losses)
        return Progress(prox, opt_state, old.step + good.astype(jnp.int32), old.skipped + points - finite, ~good)

    return jax.lax.while_loop(lambda now: (now.step < stop) & ~now.failed, step, progress)
