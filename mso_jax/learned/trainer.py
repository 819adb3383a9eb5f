"""The one trainer: its options, and the loop around the compiled steps, with progress and checkpoints."""

import dataclasses
import functools
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from mso_jax._core import trees
from mso_jax._core.checks import check_between
from mso_jax._core.trees import Tree
from mso_jax.engine.compiling import tuned_jit
from mso_jax.learned.checkpoint import Checkpoint, recorded_settings
from mso_jax.learned.family import Family
from mso_jax.learned.lessons import Lesson
from mso_jax.learned.network import Model, NetworkFactory, Standardise, architecture_for, build
from mso_jax.learned.operator import ProxOperator
from mso_jax.learned.signature import Signature
from mso_jax.learned.solved import Score, Solved
from mso_jax.learned.storage import PathLike
from mso_jax.learned.tasks import TaskSource, draw, drawing, progress_bar
from mso_jax.learned.update import Course, Progress, Recipe, train_until, trainable
from mso_jax.search.space import host_generator

_EXAMPLES = 1024  # tasks on which the default encoder and the default weight are measured
_CHUNK_SECONDS = 0.5
_CHECKPOINT_SECONDS = 10.0


class TrainingError(FloatingPointError):
    """Training met a non-finite loss. `prox` is the operator as it was before that step."""

    def __init__(self, message: str, prox: ProxOperator) -> None:
        super().__init__(message)
        self.prox = prox


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords that every way of training takes. `train_prox` describes them."""

    steps: int | None = None
    tasks: Any = None
    checkpoint: PathLike | None = None
    progress: bool = True
    width: int | None = None
    blocks: int = 4
    network: NetworkFactory | None = None
    batch_tasks: int = 64
    batch_points: int | None = None
    rollout_steps: int = 4
    learning_rate: float | None = None
    stiff_start: bool = False
    mesh: Mesh | None = None

    def __post_init__(self) -> None:
        for name in ("steps", "width", "blocks", "batch_tasks", "batch_points", "rollout_steps"):
            count = getattr(self, name)
            if not (isinstance(count, int) and count >= 1) and (count, getattr(Options, name)) != (None, None):
                raise ValueError(f"{name} must be a positive integer, got {count!r}")
        if self.learning_rate is not None:
            check_between("learning_rate", self.learning_rate, low=0)
        if self.network is not None and (not callable(self.network) or isinstance(self.network, nnx.Module)):
            raise TypeError("network must be a class or function that builds a Flax module from three sizes and rngs")
        if self.mesh is not None and self.batch_tasks % self.mesh.size:
            devices = self.mesh.size
            raise ValueError(f"batch_tasks must be a multiple of the mesh's {devices} devices, got {self.batch_tasks}")

    def recipe(self, steps: int, batch_points: int, learning_rate: float) -> Recipe:
        """The arguments are a way of training's own defaults. A resumed run keeps its number of steps."""
        steps = self.steps or recorded_settings(self.checkpoint).get("steps", steps)
        batch = self.batch_tasks, self.batch_points or batch_points
        return Recipe(steps, *batch, self.rollout_steps, self.learning_rate or learning_rate)


class Plan(NamedTuple):
    """A way of training."""

    lesson_for: Callable[[Tree], Lesson]  # from the form of a task
    source: TaskSource
    recipe: Recipe
    weight: float | None
    settings: dict[str, Any]  # that a checkpoint must share to be resumed


_draw_batch = tuned_jit(draw, static_argnums=3)


class Trainer:
    """A family, its tasks and the options, ready to be trained by any lesson."""

    def __init__(self, family: Family, key: jax.Array, options: Options) -> None:
        self.family, self.options = family, options
        self._seed = int(host_generator(key).integers(2**62))
        example_key, self.lesson_key, self._network_key, self._train_key = jax.random.split(key, 4)
        self.source = TaskSource(family, options.tasks, options.batch_tasks, options.progress)
        self.examples, self._observed = self.draw(example_key, options.batch_tasks if family.encoder else _EXAMPLES)
        if not jax.tree.leaves(self.examples):
            raise ValueError("a task must hold at least one array; for a single problem, return a constant")
        width = options.width or min(256, 64 * -(-family.space.size // 16))
        sizes = (width, options.blocks) if options.network is None else (0, 0)
        self._architecture = architecture_for(family, trees.row_like(self._observed), *sizes)

    def draw(self, key: jax.Array, count: int) -> tuple[Tree, Tree]:
        """Tasks, and their observed parts."""
        pool = self.source.pool_at(0)
        return _draw_batch(drawing(self.family, pool, key), pool, key, count)

    def fit(self, plan: Plan, unseen: Solved | None = None) -> ProxOperator:
        """Trains by the plan, and scores the operator on any unseen tasks."""
        family, options, recipe = self.family, self.options, plan.recipe
        signature = Signature.of(family, self.examples)
        untrained = ProxOperator(family, self._architecture, plan.weight, None, None, options.network, signature)
        run = Checkpoint(
            options.checkpoint, {"seed": self._seed, **plan.settings, **dataclasses.asdict(recipe)}, untrained
        )
        state = run.resume(jax.device_get(_start(untrained.model, recipe, self._network_key, self._observed)))
        try:
            for state in self._chunks(recipe, state, plan.source, plan.lesson_for):  # noqa: B020
                run.save(state, if_older_than=_CHECKPOINT_SECONDS)
            if unseen is not None and not state.failed:
                run.record(Score.of(state.model, unseen, self._network_key))
        finally:
            run.save(state)
        return _conclude(recipe, state, jax.device_put(run.operator(state)))

    def _chunks(
        self, recipe: Recipe, state: Progress, source: TaskSource, lesson_for: Callable[[Tree], Lesson]
    ) -> Iterator[Progress]:
        """The state after each chunk of steps. Chunks are short enough for the bar to move and Ctrl-C to work."""
        done, length, mesh, key = int(state.step), 1, self.options.mesh, self._train_key
        courses: dict[Any, Course] = {}  # the pieces of a data set may differ in dtype
        with progress_bar(self.options.progress, total=recipe.steps, initial=done, desc="training", unit="step") as bar:
            while done < recipe.steps and not state.failed:
                pool = source.pool_at(done)
                dtypes = tuple(leaf.dtype for leaf in jax.tree.leaves(pool))
                if dtypes not in courses:
                    one = drawing(source.family, pool, key)
                    courses[dtypes] = Course(one, lesson_for(jax.eval_shape(type(one).__call__, one, (pool, key))[0]))
                stop = min(done + length, recipe.steps, (done // source.steps_per_pool + 1) * source.steps_per_pool)
                began = time.perf_counter()
                state = jax.device_get(train_until(recipe, mesh, state, courses[dtypes], pool, key, np.int32(stop)))
                length = max(1, min(4 * length, int((stop - done) * _CHUNK_SECONDS / (time.perf_counter() - began))))
                if jax.process_count() > 1 and mesh is not None:  # clocks differ, but all must run the same chunks
                    length = int(multihost_utils.broadcast_one_to_all(length))
                bar.set_postfix(loss=f"{state.losses[done:stop].mean():.4g}", refresh=False)
                bar.update(int(state.step) - done)
                done, pool = int(state.step), None
                yield state


@functools.partial(tuned_jit, static_argnums=1)
def _start(blank: Model, recipe: Recipe, key: jax.Array, observed: Tree) -> Progress:
    network = build(blank.family, blank.architecture, blank.factory, nnx.Rngs(key))
    if isinstance(network.encoder, Standardise):
        network.encoder.fit(observed)
    model = dataclasses.replace(blank, weights=nnx.state(network))
    opt_state, losses = recipe.optimizer().init(trainable(model.weights)), jnp.zeros(recipe.steps, jnp.float32)
    return Progress(model, opt_state, losses, jnp.int32(0), jnp.float32(0), jnp.array(False))


def _conclude(recipe: Recipe, state: Progress, prox: ProxOperator) -> ProxOperator:
    if state.failed:
        raise TrainingError(
            f"the loss or its gradient is not finite at step {int(state.step)}; check the objective and the tasks "
            "for NaN or infinity. The last good operator is this error's .prox, and in the checkpoint if there is one.",
            prox,
        )
    if state.skipped:
        share = state.skipped / (recipe.steps * recipe.points)
        message = (
            f"the loss or its gradient was not finite at {100 * share:.2g}% of the training points, which were skipped"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    return prox
