"""A family of optimisation problems."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax

from mso_jax._core.checks import scalar_valued
from mso_jax._core.trees import Tree
from mso_jax.domains import Domains
from mso_jax.search.space import Space


@dataclasses.dataclass(frozen=True, eq=False)
class Family:
    """The problems `min objective(x, task)` over `domain`, for a distribution of tasks.

    Attributes:
        objective: `(x, task)` to a scalar, differentiable in x almost everywhere.
        domain: A bounded domain. Starts are uniform in it, and every step is projected onto it.
        sample_task: A key to one task, any pytree of arrays. None if `train_prox` is given a data set.
        name: Recorded in a saved model, which then loads only for a family of that name.
        settings: Any JSON values that define the family. They are recorded and checked like `name`.
        observe: The part of a task that the network sees, and all that `rollout` then takes.
        embed: x to a vector on which equivalent solutions coincide; distances for merging are taken there.
        proximal_weight: The default for `train_prox`.
        augment: `(task, key)` to a random variant of a task, applied during training.
        encoder: `nnx.Rngs` to a Flax module that runs once for each task. It maps the observed task to
            `(summary, context)`: a vector for the network, and anything that `probe` needs. By default
            the summary is the observed task, flattened and standardised, and the context is that task.
        probe: `(context, x)` to `(features, frame)`: a vector for the network, and None or a matrix of
            shape (size of x, k) whose columns the network mixes to make its step.
        is_game: Whether `objective` is the operator F of a game; see `of_game`.
    """

    objective: Callable[[Tree, Tree], Any]
    domain: Domains
    sample_task: Callable[[jax.Array], Tree] | None = None
    _: dataclasses.KW_ONLY
    name: str | None = None
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    observe: Callable[[Tree], Tree] | None = None
    embed: Callable[[Tree], jax.Array] | None = None
    proximal_weight: float | None = None
    augment: Callable[[Tree, jax.Array], Tree] | None = None
    encoder: Callable[[Any], Any] | None = None
    probe: Callable[[Tree, Tree], tuple[jax.Array, jax.Array | None]] | None = None
    is_game: bool = False

    @classmethod
    def of_game(
        cls,
        F: Callable[[Tree, Tree], Tree],
        domain: Domains,
        sample_task: Callable[[jax.Array], Tree] | None = None,
        *,
        name: str | None = None,
    ) -> "Family":
        """The games with operator `F(z, task)`. Its trained operator has `find_equilibria`, unstable ones included.

        `dataclasses.replace` sets any other attribute.
        """
        if not callable(F):
            raise TypeError(f"F must be a function of (z, task), got {type(F).__name__}")
        return cls(F, domain, sample_task, name=name, is_game=True)

    def __post_init__(self) -> None:
        if not callable(self.objective):
            raise TypeError(f"objective must be a function of (x, task), got {type(self.objective).__name__}")
        if self.sample_task is not None and not callable(self.sample_task):
            raise TypeError("sample_task must be a function of a key; give a data set to train_prox as tasks=")
        Space.of(self.domain)

    @functools.cached_property
    def space(self) -> Space:
        """The domain as flat float32 vectors, which is what the network works on."""
        space = Space.of(self.domain)
        return dataclasses.replace(space, center=space.center.astype("f4"), extent=space.extent.astype("f4"))

    def observed(self, task: Tree) -> Tree:
        return task if self.observe is None else self.observe(task)

    def task_form(self) -> Tree:
        """The structure, shapes and dtypes of a sampled task."""
        return jax.eval_shape(lambda: self.sample_task(jax.random.key(0)))  # type: ignore[misc]

    def value(self, flat: jax.Array, task: Tree) -> jax.Array:
        """The objective at a flat point."""
        if self.is_game:
            raise ValueError("a family of games has no objective to descend; train it with train_prox's defaults")
        return scalar_valued(self.objective, "objective")(self.space.unflatten(flat), task)
