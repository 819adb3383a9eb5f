"""What every method shares: the optax calling convention, its domain and penalty, and access to its anchor."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from mso_jax import domains
from mso_jax._core import trees
from mso_jax._core.trees import Tree
from mso_jax.domains import Domains, Terms


class MethodState(NamedTuple):
    """The state of an extragradient method.

    Attributes:
        phase: 0 when `params` is the anchor, and positive while it is a trial point.
        anchor: The iterate that the trials set out from; meaningful while `phase` is positive.
        memory: Whatever else the method keeps.
    """

    phase: jax.Array
    anchor: Tree
    memory: Any


class Driver(NamedTuple):
    """Passed to `update` as `driver=` by a solve, which promises to project onto `domain` and nothing else.

    It holds the terms of the whole point, penalties included, and they replace the method's own.
    """

    domain: Terms


Move = Callable[[Tree, Any, Tree, Terms, bool], tuple[Tree, Any]]
"""`(F(params), state, params, terms, constrained) -> (updates, state)`.

`constrained` is False only when nobody will project, the caller included.
"""


class _Declaration(NamedTuple):
    """The part of a point that one method moves, and the terms that it was given for that part."""

    params: Tree
    domain: Domains
    penalty: Terms


_declarations: contextvars.ContextVar[list[_Declaration]] = contextvars.ContextVar("declarations")


class _Init:
    """A method's `init`. It also reports the method's terms, which keeps them out of the state that users save."""

    def __init__(self, init: Callable[[Tree], Any], domain: Domains, penalty: Terms) -> None:
        self._init = init
        self._domain, self._penalty = domains.matcher(domain), domains.matcher(penalty, "penalty")

    def declare(self, params: Tree) -> _Declaration:
        return _Declaration(params, self._domain(params), self._penalty(params))

    def __call__(self, params: Tree) -> Any:
        declared = self.declare(params)
        _declarations.get([]).append(declared)
        if jax.tree.leaves(params):
            _checked_terms(*declared)
        return self._init(params)


def _checked_terms(params: Tree, domain: Domains, penalty: Terms) -> Terms:
    domains.check(domain, params)
    domains.check(penalty, params, "penalty")
    return domains.combine(domain, penalty)


def _own_share(terms: Terms, params: Tree) -> Terms:
    """What a solve's terms say of `params`, which a wrapper may have masked or flattened."""
    is_flattened = jax.tree_util.all_leaves([params]) and not domains.fits(terms, params)
    if is_flattened and domains.has_penalty(terms):
        raise ValueError(f"penalty {terms} does not apply to the flattened point that the method sees")
    share = None if is_flattened else domains.matcher(terms)(params)  # the solve still projects
    return share if any(part is not None for part in domains.parts(share)) else None


def method(
    init: Callable[[Tree], Any], move: Move, domain: Domains, penalty: Terms
) -> optax.GradientTransformationExtraArgs:
    """Wraps a method's two functions as an optax transformation."""
    init_fn = _Init(init, domain, penalty)

    def update_fn(
        updates: Tree, state: Any, params: Tree = None, *, driver: Driver | None = None, **unknown: Any
    ) -> tuple[Tree, Any]:
        if params is None:
            raise ValueError("params must be passed to update: it is the point at which F was evaluated")
        if driver is None:
            return move(updates, state, params, domains.combine(*init_fn.declare(params)[1:]), True)
        return move(updates, state, params, _own_share(driver.domain, params), driver.domain is not None)

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)


def _declared(tx: optax.GradientTransformation, params: Tree) -> list[_Declaration]:
    if isinstance(tx.init, _Init):  # needs no trace
        return [tx.init.declare(params)]
    found: list[_Declaration] = []
    token = _declarations.set(found)
    try:
        jax.eval_shape(lambda point: tx.init(point), params)
    finally:
        _declarations.reset(token)
    return found


def _by_leaf(terms: Terms, params: Tree) -> dict[Any, Any]:
    """The term of each leaf that has one, by the leaf's path."""
    spread = domains.map_parts(lambda part, subtree: jax.tree.map(lambda _: part, subtree), terms, params)
    return dict(jax.tree.leaves_with_path(spread, is_leaf=lambda node: isinstance(node, domains.Penalty)))


def _paths(params: Tree) -> list[Any]:
    return [path for path, _ in jax.tree.leaves_with_path(params)]


def _joined(pieces: list[tuple[Tree, Terms]], params: Tree, name: str) -> Terms:
    """One tree for the whole point, from the terms that each method has for its own piece of it."""
    pieces = [piece for piece in pieces if piece[1] is not None]
    joined: dict[Any, Any] = {}
    for piece, terms in pieces:
        if len(pieces) == 1 and trees.describe(piece) == trees.describe(params):
            return terms
        if not set(_paths(piece)) <= set(_paths(params)) or jax.tree_util.all_leaves([params]):  # it was flattened
            is_uniform = getattr(terms, "separable", False) and not any(map(np.ndim, jax.tree.leaves(terms)))
            if not (is_uniform and len(pieces) == 1 and trees.size(piece) == trees.size(params)):
                raise ValueError(f"method has a {name} for a rearranged point; give it to solve as {name}= instead")
            return terms
        for path, part in _by_leaf(terms, piece).items():
            if joined.setdefault(path, part) is not part:
                raise ValueError(f"method has more than one {name} for a part; give one to solve as {name}= instead")
    return jax.tree.map_with_path(lambda path, _: joined.get(path), params) if joined else None


def declared_domain(
    tx: optax.GradientTransformation | None, params: Tree, domain: Domains = None, penalty: Terms = None
) -> Terms:
    """The checked terms of a solve, as a prefix of the whole point `params`, which may be only shapes.

    `domain` and `penalty` each override what the methods inside `tx` declare, in any chain or wrapper.
    """
    found = [] if tx is None else _declared(tx, params)
    if domain is None:
        domain = _joined([(own.params, own.domain) for own in found], params, "domain")
    if penalty is None:
        penalty = _joined([(own.params, own.penalty) for own in found], params, "penalty")
    domain, penalty = domains.matcher(domain)(params), domains.matcher(penalty, "penalty")(params)
    if tx is not None and penalty is not None and sum(trees.size(own.params) for own in found) < trees.size(params):
        moved = {path for own in found for path in _paths(own.params)}
        if not _by_leaf(penalty, params).keys() <= moved:
            raise ValueError("penalty needs a method with a proximal step, such as extragradient or extra_adam")
    return _checked_terms(params, domain, penalty)


def _method_states(opt_state: Any) -> list[MethodState]:
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, MethodState))
    return [node for node in nodes if isinstance(node, MethodState)]


def _on_trial(state: MethodState) -> jax.Array:
    (phase,) = jax.tree.leaves(state.phase)  # NNX wraps arrays in variables
    return phase > 0


def on_trial(opt_state: Any) -> jax.Array:
    """Whether `params` is a trial point, from which the method can retreat."""
    return functools.reduce(jnp.logical_or, map(_on_trial, _method_states(opt_state)), jnp.array(False))


def iterate(opt_state: Any, params: Tree) -> Tree:
    """The current anchor: the point to report, evaluate or save, where `params` may be a trial point.

    Works inside any chain or wrapper, and on the state of an `nnx.Optimizer`. For a transformation
    with no trial points it returns `params`.

    Examples:
        >>> from mso_jax import extragradient
        >>> tx, params = extragradient(0.5), jnp.array(1.0)
        >>> updates, state = tx.update(params, tx.init(params), params)
        >>> trial = optax.apply_updates(params, updates)
        >>> float(trial), float(iterate(state, trial))
        (0.5, 1.0)
    """
    leaves, structure = jax.tree.flatten(params)
    for state in _method_states(opt_state):
        # `optax.masked` and `optax.partition` leave a marker for each leaf that is another method's.
        anchors = jax.tree.leaves(state.anchor, is_leaf=lambda node: isinstance(node, optax.MaskedNode))
        is_flat = [getattr(anchor, "shape", None) for anchor in anchors] == [(trees.size(leaves),)]
        if is_flat and np.shape(leaves[0]) != anchors[0].shape:  # as under `optax.flatten`
            flat, unravel = ravel_pytree(leaves)
            anchors = unravel(anchors[0].astype(flat.dtype))
        shapes = [np.shape(leaf if isinstance(x, optax.MaskedNode) else x) for x, leaf in zip(anchors, leaves)]
        if len(anchors) != len(leaves) or shapes != [np.shape(leaf) for leaf in leaves]:
            made_for = trees.describe(state.anchor)
            raise ValueError(f"params is {trees.describe(params)}, but opt_state was made for {made_for}")
        leaves = [
            leaf if isinstance(anchor, optax.MaskedNode) else jnp.where(_on_trial(state), anchor, leaf)
            for anchor, leaf in zip(anchors, leaves)
        ]
    return jax.tree.unflatten(structure, leaves)
