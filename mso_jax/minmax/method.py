"""What every method shares: the optax calling convention, its domain, and access to its anchor."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from mso_jax import domains
from mso_jax._core.trees import Tree
from mso_jax.domains import Domains

_declared_domains: contextvars.ContextVar[list[Domains]] = contextvars.ContextVar("declared_domains")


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
    """Passed to `update` as `driver=` by a solve, which promises to project onto `domain` and nothing else."""

    domain: Domains


Move = Callable[[Tree, Any, Tree, Domains, bool], tuple[Tree, Any]]
"""`(F(params), state, params, domain, constrained) -> (updates, state)`.

`constrained` is False only when nobody will project, the caller included.
"""


def method(init: Callable[[Tree], Any], move: Move, domain: Domains) -> optax.GradientTransformationExtraArgs:
    """Wraps a method's two functions as an optax transformation."""
    domains.parts(domain)

    def init_fn(params: Tree) -> Any:
        if domain is not None:
            _declared_domains.get([]).append(domain)
            if jax.tree.leaves(params):
                domains.check(domain, params)
        return init(params)

    def update_fn(
        updates: Tree, state: Any, params: Tree = None, *, driver: Driver | None = None, **unknown: Any
    ) -> tuple[Tree, Any]:
        if params is None:
            raise ValueError("params must be passed to update: it is the point at which F was evaluated")
        feasible = domain if driver is None else driver.domain
        return move(updates, state, params, feasible, driver is None or feasible is not None)

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)


def declared_domain(tx: optax.GradientTransformation, params: Tree) -> Domains:
    """The `domain=` of the method inside any chain or wrapper, or None.

    `init` reports it, which keeps it out of the state that users checkpoint.
    """
    found: list[Domains] = []
    token = _declared_domains.set(found)
    try:
        jax.eval_shape(lambda point: tx.init(point), params)
    finally:
        _declared_domains.reset(token)
    if len({id(domain) for domain in found}) > 1:
        raise ValueError("method holds several domains; give their product to solve as domain= instead")
    return found[0] if found else None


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
        if len(anchors) != len(leaves):
            raise ValueError(f"params has {len(leaves)} leaves, but opt_state was made for {len(anchors)}")
        leaves = [
            leaf if isinstance(anchor, optax.MaskedNode) else jnp.where(_on_trial(state), anchor, leaf)
            for anchor, leaf in zip(anchors, leaves)
        ]
    return jax.tree.unflatten(structure, leaves)
