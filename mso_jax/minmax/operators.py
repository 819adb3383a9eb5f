"""From objectives to the vector field whose zeros solve the game."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax

from mso_jax._core import trees
from mso_jax._core.checks import scalar_valued
from mso_jax._core.trees import Tree
from mso_jax.domains.matching import Matcher, filtered_entries, is_filter
from mso_jax.minmax.hyperparameters import reusable

Operator: TypeAlias = Callable[..., Tree]


def players_of(z: Tree, count: int) -> list[Tree]:
    sized = isinstance(z, tuple | list) or getattr(z, "ndim", 0) > 0
    if not sized or len(z) != count:
        raise ValueError(f"z must be a tuple with one entry for each of {count} players, got {trees.describe(z)}")
    return list(z)


def packed_like(z: Tree, fields: Sequence[Tree]) -> Tree:
    if isinstance(z, tuple | list):
        return jax.tree.unflatten(jax.tree.structure(z), jax.tree.leaves(fields))
    return jnp.stack(fields)


@reusable
def saddle_operator(f: Callable[..., Any]) -> Operator:
    """The operator `F((x, y), *args) = (grad_x f, -grad_y f)` of `min_x max_y f(x, y, *args)`.

    x and y are any pytrees. An array of length 2 also serves as the pair, and gives an array back.

    Examples:
        >>> F = saddle_operator(lambda x, y: x * y)
        >>> [float(part) for part in F((1.0, 2.0))]
        [2.0, -1.0]
    """
    gradient = jax.grad(scalar_valued(f, "f"), argnums=(0, 1))

    def operator(z: Tree, *args: Any) -> Tree:
        descent, ascent = gradient(*players_of(z, 2), *args)
        return packed_like(z, (descent, jax.tree.map(jnp.negative, ascent)))

    return operator


def game_operator(losses: Sequence[Callable[..., Any]]) -> Operator:
    """The operator of a game in which player i minimises `losses[i](z_1, ..., z_n, *args)` over `z_i`.

    Examples:
        >>> F = game_operator([lambda x, y: x * y, lambda x, y: (y - x) ** 2])
        >>> [float(part) for part in F((1.0, 2.0))]
        [2.0, 2.0]
    """
    if callable(losses) or not len(losses):
        raise ValueError("losses must be a list with one function for each player")
    return _game_operator(*losses)


@reusable
def _game_operator(*losses: Callable[..., Any]) -> Operator:
    gradients = [jax.grad(scalar_valued(loss, f"losses[{i}]"), argnums=i) for i, loss in enumerate(losses)]

    def operator(z: Tree, *args: Any) -> Tree:
        players = players_of(z, len(gradients))
        return packed_like(z, [gradient(*players, *args) for gradient in gradients])

    return operator


def ascend(mask: Any) -> optax.GradientTransformation:
    """Flips the gradient's sign on the maximiser's leaves, which turns a loss gradient into F.

    Args:
        mask: True on the maximiser. A tree like the parameters, or a prefix of one, for which plain dicts
            stand in for any container; a function from the parameters to such a tree; or an NNX filter.

    Examples:
        >>> tx = ascend({"x": False, "y": True})
        >>> flipped, _ = tx.update({"x": 1.0, "y": 2.0}, tx.init(None))
        >>> float(flipped["x"]), float(flipped["y"])
        (1.0, -2.0)
    """
    # A tree of modules is callable too, so look at the leaves.
    is_function = callable(mask) and all(map(callable, jax.tree.leaves(mask))) and not is_filter(mask)
    match = Matcher({tuple(mask) if isinstance(mask, list) else mask: True} if is_filter(mask) else mask, "mask", False)

    def flip(flag: Any, subtree: Tree) -> Tree:
        return jax.tree.map(lambda leaf: jnp.where(flag, -leaf, leaf), subtree)

    def init(params: Tree) -> optax.EmptyState:
        if filtered_entries(match.spec):
            match(params)  # only now do the variables show their types
        return optax.EmptyState()

    def update(updates: Tree, state: Any, params: Tree = None, **unknown: Any) -> tuple[Tree, Any]:
        arrange = Matcher(mask(updates if params is None else params), "mask", False) if is_function else match
        return jax.tree.map(flip, arrange(updates), updates), state

    return optax.GradientTransformationExtraArgs(init, update)
