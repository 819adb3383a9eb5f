"""What every penalty and every feasible set offers. A set is the penalty that is 0 on it and infinite outside."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from mso_jax._core import trees

_PROBE = 0.1  # of |x|: the step that stands in for an infinitesimal one. A shorter step is lost in rounding.


def _holds_numbers(value: Any) -> bool:
    return any(isinstance(leaf, float | np.floating | np.ndarray | jax.Array) for leaf in jax.tree.leaves(value))


def as_numbers(value: Any, name: str) -> Any:
    """A constructor's argument. Concrete values are copied at full precision, and cast to each point's dtype on use."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        return jnp.asarray(value, float)
    array = np.array(value, np.float64)
    if np.isnan(array).any():
        raise ValueError(f"{name} must not be NaN")
    return array


def broadcasts(small: tuple[int, ...], large: tuple[int, ...]) -> bool:
    return len(small) <= len(large) and all(mine in (1, theirs) for mine, theirs in zip(small[::-1], large[::-1]))


class Penalty(abc.ABC):
    """A convex function g of one array, which need not be smooth. A subclass defines `prox`.

    Attributes that hold floats or arrays are traced, so new values do not recompile and gradients reach
    them. All other attributes are compiled in.

    Attributes:
        separable: Whether g is a sum over coordinates. Then `prox` must also take an array of steps,
            and the penalty can share its part with a `Box`.
    """

    separable: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    def _traced_names(self) -> tuple[str, ...]:
        # JAX also rebuilds objects around placeholders, so a rebuilt one remembers which attributes they replace.
        return getattr(self, "_fields", None) or tuple(name for name, x in vars(self).items() if _holds_numbers(x))

    def _flatten(self) -> tuple[list[Any], Any]:
        names = self._traced_names()
        fixed, layout = jax.tree.flatten({k: x for k, x in vars(self).items() if k not in (*names, "_fields")})
        return [getattr(self, name) for name in names], (names, layout, tuple(fixed))

    @classmethod
    def _unflatten(cls, static: Any, traced: Any) -> Self:
        names, layout, fixed = static
        rebuilt = object.__new__(cls)
        vars(rebuilt).update(zip(names, traced), **layout.unflatten(fixed), _fields=names)
        return rebuilt

    def __repr__(self) -> str:
        shown = (f"{name}={value}" for name, value in sorted(vars(self).items()) if not name.startswith("_"))
        return f"{type(self).__name__}({', '.join(shown)})"

    def _like(self, x: jax.Array) -> list[jax.Array]:
        """The traced attributes, in the dtype and shape of x."""
        values = (jnp.asarray(getattr(self, name), jnp.result_type(x)) for name in self._traced_names())
        return [jnp.broadcast_to(value, jnp.shape(x)) for value in values]

    def accepts(self, shape: tuple[int, ...]) -> bool:
        """Whether it applies to arrays of this shape."""
        return True

    @abc.abstractmethod
    def prox(self, x: jax.Array, step: jax.Array) -> jax.Array:
        """The y that minimises `g(y) + sum((y - x)**2 / (2 * step))`."""

    def usable_step(self, step: jax.Array) -> jax.Array:
        """The longest steps that `prox` can take, given a limit for each coordinate."""
        return step if self.separable else jnp.min(step)

    def project(self, x: jax.Array) -> jax.Array:
        """A nearby point at which g is finite: x itself, if it is one."""
        return x

    def tangent(self, x: jax.Array, field: jax.Array) -> jax.Array:
        """The shortest `field + n` over the subgradients n at x; zero exactly at solutions.

        The default measures it by a short proximal step, which has the same zeros.
        """
        at, along = jax.lax.stop_gradient((x, field))
        size = jnp.where(jnp.any(at != 0), jnp.max(jnp.abs(at)), 1)
        speed = jnp.maximum(jnp.max(jnp.abs(along)), trees.epsilon(x) ** 2)
        step = self._short_enough(at, along, _PROBE * size / speed, size)
        displaced = x - step * field
        return field + (displaced - self.prox(displaced, step)) / step

    def _short_enough(self, x: jax.Array, field: jax.Array, step: jax.Array, size: jax.Array) -> jax.Array:
        """A penalty moves x even where the field is weak, so shorten the step until x hardly moves."""
        fixed, allowed = jax.lax.stop_gradient(self), trees.epsilon(x) ** 0.5 * size

        def measured(step: jax.Array) -> tuple[jax.Array, jax.Array]:
            return step, jnp.max(jnp.abs(fixed.prox(x - step * field, step) - x)).astype(step.dtype)

        return jax.lax.while_loop(
            lambda trial: (trial[1] > 2 * allowed) & (trial[0] > 0),
            lambda trial: measured(trial[0] * allowed / trial[1]),
            measured(step),
        )[0]


class Domain(Penalty):
    """A set of arrays of one shape. A subclass sets `shape` and defines `project`; searches also need `bounds`.

    Attributes that hold floats or arrays are traced, as those of a `Penalty` are.
    """

    shape: tuple[int, ...] = ()
    convex: ClassVar[bool] = True

    def accepts(self, shape: tuple[int, ...]) -> bool:
        """Whether arrays of this shape can lie in the set."""
        return shape == self.shape

    @abc.abstractmethod
    def project(self, x: jax.Array) -> jax.Array:
        """The nearest point of the set."""

    def prox(self, x: jax.Array, step: jax.Array) -> jax.Array:
        """The nearest point of the set, with each coordinate's squared distance divided by its step."""
        return self.project(x)

    def _short_enough(self, x: jax.Array, field: jax.Array, step: jax.Array, size: jax.Array) -> jax.Array:
        return step  # a projection never moves x farther than the field does

    def bounds(self) -> tuple[Any, Any]:
        """The corners of the smallest box around the set."""
        return np.full(self.shape, -np.inf), np.full(self.shape, np.inf)

    def bounds_like(self, x: jax.Array) -> list[jax.Array]:
        """`bounds`, in the dtype and shape of x."""
        return [jnp.broadcast_to(jnp.asarray(corner, x.dtype), x.shape) for corner in self.bounds()]

    def diameter(self) -> Any:
        """The largest distance between two points of the set, or a bound on it."""
        lower, upper = self.bounds()
        return ((upper - lower + np.zeros(self.shape)) ** 2).sum() ** 0.5

    def from_unit(self, u: jax.Array) -> jax.Array:
        """Maps a uniform point of the unit cube to the set. The default projects a uniform point of `bounds`."""
        lower, upper = self.bounds_like(u)
        return self.project(lower + u * (upper - lower))

    def sample(self, key: jax.Array, n: int | None = None) -> jax.Array:
        """One uniform point, or `n` of them along a leading axis."""
        return sample_each([self], key, n)[0]


def require_bounded(part: Penalty | None) -> Domain:
    extent = part.diameter() if isinstance(part, Domain) else np.inf
    if not isinstance(part, Domain) or not (isinstance(extent, jax.core.Tracer) or np.isfinite(extent)):
        raise ValueError(f"domain must be bounded to draw points from it, got {part}")
    return part


def sample_each(parts: Sequence[Penalty | None], key: jax.Array, n: int | None) -> list[jax.Array]:
    """An independent uniform point of each set, or `n` of them along a leading axis."""
    sets = [require_bounded(part) for part in parts]

    def draw(key: jax.Array) -> list[jax.Array]:
        keys = jax.random.split(key, len(sets))
        return [part.from_unit(jax.random.uniform(own, part.shape)) for own, part in zip(keys, sets)]

    return draw(key) if n is None else jax.vmap(draw)(jax.random.split(key, n))
