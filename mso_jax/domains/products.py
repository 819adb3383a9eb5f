"""Operations on a tree of domains, which is their product. None leaves its part free."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from mso_jax._core import trees
from mso_jax._core.trees import Tree
from mso_jax.domains.base import Domain

Domains: TypeAlias = Any
"""A `Domain`, None, or a pytree of them that is a prefix of the point."""


def _is_part(node: object) -> bool:
    return node is None or isinstance(node, Domain)


def parts(domain: Domains) -> list[Domain | None]:
    """The factors of a product."""
    found = jax.tree.leaves(domain, is_leaf=_is_part)
    for part in found:
        if not _is_part(part):
            raise TypeError(f"domain must be a Box, Ball, Simplex, Sphere, or a tuple or dict of them; found {part!r}")
    return found


def map_parts(function: Callable[..., Any], domain: Domains, *trees: Tree) -> Tree:
    """Maps over the factors of a product and the matching subtrees."""
    return jax.tree.map(function, domain, *trees, is_leaf=_is_part)


def _map_arrays(method: str, domain: Domains, *trees: Tree) -> Tree:
    def apply(part: Domain | None, *subtrees: Tree) -> Tree:
        return subtrees[-1] if part is None else jax.tree.map(getattr(part, method), *subtrees)

    return map_parts(apply, domain, *trees)


def project(domain: Domains, point: Tree) -> Tree:
    """The nearest feasible point."""
    return _map_arrays("project", domain, point)


def tangent(domain: Domains, point: Tree, field: Tree) -> Tree:
    """The part of `field` that the constraints do not absorb at `point`."""
    return _map_arrays("tangent", domain, point, field)


def check(domain: Domains, point: Tree) -> None:
    """Raises unless points shaped like `point` can lie in `domain`."""

    def fits(part: Domain | None, subtree: Tree) -> bool:
        return part is None or all(part.accepts(np.shape(leaf)) for leaf in jax.tree.leaves(subtree))

    parts(domain)
    try:
        matches = jax.tree.all(map_parts(fits, domain, point))
    except ValueError:
        matches = False
    if not matches:
        raise ValueError(f"domain {domain} does not match a point of the form {trees.describe(point)}")


def template(domain: Domains) -> Tree:
    """A zero point shaped like those of a domain that is bounded, as sampling needs."""
    for part in parts(domain):
        extent = np.inf if part is None else part.diameter()
        if not isinstance(extent, jax.core.Tracer) and not np.isfinite(extent):
            raise ValueError(f"domain must be bounded to draw points from it, got {part}")
    return map_parts(lambda part: np.zeros(part.shape, jnp.result_type(float)), domain)


def from_unit(domain: Domains, u: Tree) -> Tree:
    """Maps a tree of uniform numbers, shaped like a point, to a uniform point."""
    return _map_arrays("from_unit", domain, u)


def sample(domain: Domains, key: jax.Array, n: int | None = None) -> Tree:
    """One uniform point of a domain or product, or `n` of them along a leading axis."""
    leaves, structure = jax.tree.flatten(template(domain))

    def draw(key: jax.Array) -> Tree:
        cube = [jax.random.uniform(k, x.shape) for k, x in zip(jax.random.split(key, len(leaves)), leaves)]
        return from_unit(domain, jax.tree.unflatten(structure, cube))

    return draw(key) if n is None else jax.vmap(draw)(jax.random.split(key, n))


def diameter(domain: Domains) -> Any:
    """The largest distance between two points of a domain or product."""
    return sum(np.inf if part is None else part.diameter() ** 2 for part in parts(domain)) ** 0.5
