"""Operations on a tree of domains and penalties, one for each part of a point. None leaves its part free."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from mso_jax._core import trees
from mso_jax._core.trees import Tree
from mso_jax.domains.base import Domain, Penalty, require_bounded, sample_each
from mso_jax.domains.matching import Matcher, filtered_entries
from mso_jax.domains.penalties import restrict

Domains: TypeAlias = Any
"""A `Domain`, None, or a pytree of them that is a prefix of the point."""

Terms: TypeAlias = Any
"""The same, where a part may also be a `Penalty`."""


def _is_part(node: object) -> bool:
    return node is None or isinstance(node, Penalty)


def _is_penalised(part: Penalty | None) -> bool:
    return part is not None and not isinstance(part, Domain)


def parts(terms: Terms, name: str = "domain") -> list[Any]:
    """The factors of a product."""
    found = filtered_entries(terms) or jax.tree.leaves(terms, is_leaf=_is_part)
    for part in found:
        if not _is_part(part):
            kinds = "an L1, GroupL2, Entropy or other Penalty" if name == "penalty" else "a Box, Ball or other Domain"
            raise TypeError(f"{name} must be {kinds}, or a tuple or dict of them; found {part!r}")
    return found


def has_penalty(terms: Terms) -> bool:
    return any(map(_is_penalised, parts(terms)))


def map_parts(function: Callable[..., Any], terms: Terms, *trees: Tree) -> Tree:
    """Maps over the factors of a product and the matching subtrees."""
    return jax.tree.map(function, terms, *trees, is_leaf=_is_part)


def matcher(terms: Terms, name: str = "domain") -> Matcher:
    """A function from a point to these terms, arranged as a prefix of it."""
    parts(terms, name)
    return Matcher(terms, name, None, _is_part)


def combine(domain: Domains, penalty: Terms) -> Terms:
    """One tree of terms. Where both have one for a part, it is the penalty restricted to the domain."""
    if domain is None or penalty is None:
        return penalty if domain is None else domain
    if _is_part(domain) and _is_part(penalty):
        return restrict(penalty, domain)
    if _is_part(domain):
        return map_parts(lambda part: combine(domain, part), penalty)
    if _is_part(penalty):
        return map_parts(lambda part: combine(part, penalty), domain)
    return jax.tree.map(combine, domain, penalty, is_leaf=lambda node: node is not domain)  # one level down


def _map_arrays(function: Callable[..., jax.Array], terms: Terms, *trees: Tree) -> Tree:
    """Maps `function(part, *arrays)` over the leaves. A free part keeps its piece of the last tree."""

    def apply(part: Penalty | None, *subtrees: Tree) -> Tree:
        def leaf(*arrays: jax.Array) -> jax.Array:
            return jnp.asarray(function(part, *arrays), jnp.result_type(arrays[-1], 1.0))

        return subtrees[-1] if part is None else jax.tree.map(leaf, *subtrees)

    return map_parts(apply, terms, *trees)


def project(terms: Terms, point: Tree) -> Tree:
    """A feasible point nearby: the nearest, except that probabilities under `Entropy` are rescaled."""
    return _map_arrays(lambda part, x: part.project(x), terms, point)


def tangent(terms: Terms, point: Tree, field: Tree) -> Tree:
    """The shortest sum of `field`, a subgradient and a normal at `point`. It is zero exactly at solutions."""
    return _map_arrays(lambda part, x, vector: part.tangent(x, vector), terms, point, field)


def _usable(part: Any, step: jax.Array) -> jax.Array:
    return part.usable_step(step) if jnp.ndim(step) else step


def usable_steps(terms: Terms, steps: Tree) -> Tree:
    """Steps for each coordinate, shortened to a common one where a term can take no other."""
    return _map_arrays(lambda part, step: jnp.broadcast_to(_usable(part, step), jnp.shape(step)), terms, steps)


def prox(terms: Terms, point: Tree, step: Tree) -> Tree:
    """The proximal step, so that `z = prox(terms, z - step * F(z), step)` exactly at solutions.

    `step` is a number, or a tree like the point that has been through `usable_steps`.
    """
    steps = jax.tree.map(lambda _: step, point) if jax.tree_util.all_leaves([step]) else step
    return _map_arrays(lambda part, s, x: part.prox(x, _usable(part, s)), terms, trees.cast_like(steps, point), point)


def shrink(terms: Terms, point: Tree, step: jax.Array, subgradient: Tree = None) -> Tree:
    """`prox` on the parts that have a penalty. The others wait for a later `project`, which does as well for them.

    If the step that reached `point` followed F plus a `subgradient`, the proximal step takes over that share.
    """
    if not has_penalty(terms):
        return point
    penalties = map_parts(lambda part: part if _is_penalised(part) else None, terms)
    if subgradient is not None:
        point = _map_arrays(lambda _, n, x: trees.add_scaled(x, step, n), penalties, subgradient, point)
    return prox(penalties, point, step)


def fits(terms: Terms, point: Tree) -> bool:
    """Whether the terms apply to points shaped like `point`."""

    def accepts(part: Penalty | None, subtree: Tree) -> bool:
        return part is None or all(part.accepts(np.shape(leaf)) for leaf in jax.tree.leaves(subtree))

    try:
        return jax.tree.all(map_parts(accepts, terms, point))
    except ValueError:
        return False


def check(terms: Terms, point: Tree, name: str = "domain") -> None:
    """Raises unless the terms apply to points shaped like `point`."""
    parts(terms, name)
    if not fits(terms, point):
        raise ValueError(f"{name} {terms} does not match a point of the form {trees.describe(point)}")


def template(domain: Domains) -> Tree:
    """A zero point shaped like those of a domain that is bounded, as sampling needs."""
    parts(domain)
    return map_parts(lambda part: np.zeros(require_bounded(part).shape, jnp.result_type(float)), domain)


def from_unit(domain: Domains, u: Tree) -> Tree:
    """Maps a tree of uniform numbers, shaped like a point, to a uniform point."""
    return _map_arrays(lambda part, cube: part.from_unit(cube), domain, u)


def sample(domain: Domains, key: jax.Array, n: int | None = None) -> Tree:
    """One uniform point of a domain or product, or `n` of them along a leading axis."""
    return jax.tree.unflatten(jax.tree.structure(domain, is_leaf=_is_part), sample_each(parts(domain), key, n))


def diameter(domain: Domains) -> Any:
    """The largest distance between two points of a domain or product."""
    return sum(np.inf if part is None else part.diameter() ** 2 for part in parts(domain)) ** 0.5
