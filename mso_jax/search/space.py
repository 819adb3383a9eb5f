"""A bounded domain as a set of flat vectors."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mso_jax import domains
from mso_jax._core import trees
from mso_jax._core.trees import Tree
from mso_jax.domains import Domains


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["domain", "center", "extent"], meta_fields=["structure", "shapes"]
)
@dataclasses.dataclass(frozen=True)
class Space:
    """Searches and networks work on flat vectors, and hand user code its own tree.

    Attributes:
        center: The middle of the box around the domain.
        extent: That box's side lengths, the unit of every distance and tolerance.
    """

    domain: Domains
    center: Any
    extent: Any
    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, domain: Domains) -> "Space":
        leaves, structure = jax.tree.flatten(domains.template(domain))
        corners = [part.bounds() for part in domains.parts(domain) if part is not None]
        lower, upper = (np.concatenate([np.ravel(side) for side in sides]) for sides in zip(*corners))
        center, extent = (lower + upper) / 2, np.where(upper > lower, upper - lower, 1)
        dtype = leaves[0].dtype
        return cls(domain, center.astype(dtype), extent.astype(dtype), structure, tuple(x.shape for x in leaves))

    @property
    def size(self) -> int:
        return self.extent.size

    @property
    def example(self) -> Tree:
        """A point with the structure, shapes and dtype of all others."""
        return self.unflatten(self.center)

    def unflatten(self, flat: Any) -> Tree:
        """The user's tree from the last axis of `flat`."""
        ends = np.cumsum([math.prod(shape) for shape in self.shapes]).tolist()
        pieces = (flat[..., start:end] for start, end in zip([0, *ends], ends))
        return self.structure.unflatten(x.reshape(flat.shape[:-1] + shape) for x, shape in zip(pieces, self.shapes))

    def flatten(self, tree: Tree) -> jax.Array:
        """The inverse of `unflatten`."""
        leaves = [jnp.asarray(leaf) for leaf in self.structure.flatten_up_to(tree)]
        rows = [x.reshape(*x.shape[: x.ndim - len(shape)], math.prod(shape)) for x, shape in zip(leaves, self.shapes)]
        return jnp.concatenate(rows, axis=-1)

    def flatten_batch(self, points: Tree, name: str) -> jax.Array:
        """A user's points, checked to have one leading axis, as an (n, size) array."""
        points = trees.as_floats(points, name)
        leaves, structure = jax.tree.flatten(points)
        expected = [(*leaves[0].shape[:1], *shape) for shape in self.shapes]
        if structure != self.structure or not leaves[0].ndim or [x.shape for x in leaves] != expected:
            one = trees.describe(self.unflatten(self.center))
            raise ValueError(f"{name} must be points like {one} along a leading axis, got {trees.describe(points)}")
        return self.flatten(points)

    def project(self, x: jax.Array) -> jax.Array:
        return self.flatten(domains.project(self.domain, self.unflatten(x)))

    def tangent(self, x: jax.Array, field: jax.Array) -> jax.Array:
        return self.flatten(domains.tangent(self.domain, self.unflatten(x), self.unflatten(field)))

    def along_face(self, x: jax.Array, field: jax.Array, vector: jax.Array) -> jax.Array:
        """`vector`, less its parts across the constraints that `field` presses x against."""
        return jax.jvp(lambda f: self.tangent(x, f), (field,), (vector,))[1]

    def from_unit(self, u: jax.Array) -> jax.Array:
        return self.flatten(domains.from_unit(self.domain, self.unflatten(u)))

    def sample(self, key: jax.Array, *batch: int) -> jax.Array:
        """Uniform points, of shape `(*batch, size)`."""
        cube = jax.random.uniform(key, (math.prod(batch), self.size), self.extent.dtype)
        return jax.vmap(self.from_unit)(cube).reshape(*batch, self.size)

    def resolution(self, x: Any) -> Any:
        """The smallest change worth making to each coordinate of x."""
        return trees.epsilon(self.extent) * (abs(x) + 0.01 * self.extent)


def host_generator(key: jax.Array) -> np.random.Generator:
    """A NumPy generator that `key` determines."""
    try:
        return np.random.default_rng(np.asarray(jax.random.key_data(key)).ravel())
    except TypeError:
        raise TypeError(f"key must be a concrete JAX random key, such as jax.random.key(0), got {key!r}") from None
