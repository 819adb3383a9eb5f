"""The network that stands for a proximal operator: a residual one, or the user's own."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from mso_jax._core.trees import Tree
from mso_jax.learned.family import Family

_UNIFORM_SPREAD = 12**-0.5  # of a uniform variable, over its range
_STEP_SCALE = 0.1  # of the domain's extent, for an output of 1

NetworkFactory: TypeAlias = Callable[[int, int, int, nnx.Rngs], Any]
"""`(point_size, task_size, step_size, rngs)` to a Flax module, which maps `(point, task)` vectors to a step."""


class Architecture(NamedTuple):
    """All that is needed, with the family, to rebuild a network."""

    width: int  # 0 for a network of the user's own
    blocks: int
    task_shapes: tuple[tuple[int, ...], ...]  # of the observed task's leaves
    summary_size: int
    feature_size: int
    output_size: int


class Statistic(nnx.Variable):
    """Measured before training, and not trained."""


def flat_task(observed: Tree) -> jax.Array:
    return jnp.concatenate([jnp.zeros(0, jnp.float32)] + [jnp.ravel(x).astype("f4") for x in jax.tree.leaves(observed)])


class Standardise(nnx.Module):
    """The default encoder."""

    def __init__(self, size: int) -> None:
        self.mean = Statistic(jnp.zeros(size, jnp.float32))
        self.gain = Statistic(jnp.ones(size, jnp.float32))

    def fit(self, observed: Tree) -> None:
        flat = jax.vmap(flat_task)(observed)
        finite = jnp.isfinite(flat)
        mean, spread = jnp.nan_to_num(flat.mean(0, where=finite)), flat.std(0, where=finite)
        self.mean[...], self.gain[...] = mean, jnp.where(spread > 1e-6 * jnp.abs(mean), 1 / spread, 0)

    def __call__(self, observed: Tree) -> tuple[jax.Array, Tree]:
        return (flat_task(observed) - self.mean[...]) * self.gain[...], observed


def _linear(inputs: int, outputs: int, rngs: nnx.Rngs, gain: float = 1.0) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, kernel_init=nnx.initializers.normal(gain / max(inputs, 1) ** 0.5), rngs=rngs)


def _normalise(hidden: jax.Array) -> jax.Array:
    return hidden * jax.lax.rsqrt(jnp.mean(hidden**2, axis=-1, keepdims=True) + 1e-5)


def _in_bfloat16(layer: Any, inputs: jax.Array) -> jax.Array:
    """Only the factors are rounded: sums, and so the residual stream, stay in float32."""
    factors = inputs.astype(jnp.bfloat16), layer.kernel[...].astype(jnp.bfloat16)
    return jnp.dot(*factors, preferred_element_type=jnp.float32) + layer.bias[...][None]


class Block(nnx.Module):
    """A gated residual block. Its product lets the network form polynomials of x and the task cheaply."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.task = _linear(width, width, rngs, 0.5)
        self.gate = _linear(width, width, rngs)
        self.value = _linear(width, width, rngs)
        self.out = _linear(width, width, rngs, 0.5)

    def __call__(self, hidden: jax.Array, shift: jax.Array, bfloat16: bool) -> jax.Array:
        unit, apply = _normalise(hidden), _in_bfloat16 if bfloat16 else nnx.Linear.__call__
        return hidden + apply(self.out, nnx.relu(apply(self.gate, unit)) * (apply(self.value, unit) + shift))


def _point_inputs(family: Family, x: jax.Array) -> jax.Array:
    """Coordinates with unit spread. An angle becomes a point on a circle, so that the network sees no seam."""
    shares, is_angle = (x - family.space.center[None]) / family.space.extent[None], family.space.periodic
    if not is_angle.any():
        return shares / _UNIFORM_SPREAD
    angles = 2 * np.pi * shares[:, is_angle]
    return jnp.hstack([shares[:, ~is_angle] / _UNIFORM_SPREAD, 2**0.5 * jnp.cos(angles), 2**0.5 * jnp.sin(angles)])


def _step(family: Family, x: jax.Array, output: jax.Array) -> jax.Array:
    """An angle takes two outputs, which are added to its point on the circle.

    Large ones then name an angle outright. As a step, that angle would have a seam, which a network learns slowly.
    """
    space, is_angle = family.space, family.space.periodic
    step = _STEP_SCALE * space.extent[None] * output[:, : space.size]
    if not is_angle.any():
        return step
    angles = 2 * np.pi * ((x - space.center[None]) / space.extent[None])[:, is_angle]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    across, up = output[:, np.flatnonzero(is_angle)], output[:, space.size :]
    turn = jnp.arctan2(up * cos - across * sin, 1 + across * cos + up * sin)
    return step.at[:, is_angle].set(turn * space.extent[None, is_angle] / (2 * np.pi))


class Code(NamedTuple):
    """All that the network keeps of a task. It is computed once, however many points and steps follow."""

    task: Tree
    context: Tree


class ProxNetwork(nnx.Module):
    """What every network shares: the encoder, the probe, and the units of points and steps."""

    def __init__(self, family: Family, architecture: Architecture, rngs: nnx.Rngs) -> None:
        self.encoder = Standardise(architecture.summary_size) if family.encoder is None else family.encoder(rngs)
        self.point_size = family.space.size + int(family.space.periodic.sum()) + architecture.feature_size

    def prepare(self, summary: jax.Array) -> Tree:
        """The share of the work that depends on the task alone."""
        return summary

    def body(self, inputs: jax.Array, task: Tree, bfloat16: bool) -> jax.Array:
        raise NotImplementedError

    def encode(self, observed: Tree) -> Code:
        summary, context = self.encoder(observed)
        return Code(self.prepare(summary), context)

    def __call__(self, family: Family, x: jax.Array, code: Code, bfloat16: bool = False) -> jax.Array:
        """One step, not yet projected, from points of shape (n, size) on one task."""
        inputs, frame = _point_inputs(family, x), None
        if family.probe is not None:
            features, frame = jax.vmap(family.probe, (None, 0))(code.context, family.space.unflatten(x))
            inputs = jnp.concatenate([inputs, features], axis=-1)
        output = self.body(inputs.astype(jnp.float32), code.task, bfloat16)
        if frame is None:
            return x + _step(family, x, output).astype(x.dtype)
        return x + jnp.sum(frame * output[:, None], axis=-1).astype(x.dtype)


class Residual(ProxNetwork):
    def __init__(self, family: Family, architecture: Architecture, rngs: nnx.Rngs) -> None:
        super().__init__(family, architecture, rngs)
        width, summary = architecture.width, architecture.summary_size
        self.task_in = _linear(summary, width, rngs)
        self.task_mix = _linear(width, width, rngs)
        self.task_scale = _linear(summary, width, rngs)
        self.task_shift = _linear(width, width, rngs, 0.5)
        self.point_in = _linear(self.point_size, width, rngs)
        self.point_in.bias[...] = 0.5 * jax.random.normal(rngs.params(), (width,), jnp.float32)  # type: ignore[index]
        self.blocks = nnx.List(Block(width, rngs) for _ in range(architecture.blocks))
        self.out = _linear(width, architecture.output_size, rngs, 0.0)  # training starts from the identity

    def prepare(self, summary: jax.Array) -> Tree:
        hidden = self.task_in(summary)
        hidden += self.task_mix(nnx.silu(hidden))
        rows = [1 + self.task_scale(summary), self.task_shift(hidden), *(block.task(hidden) for block in self.blocks)]
        return [row[None] for row in rows]

    def body(self, inputs: jax.Array, task: Tree, bfloat16: bool) -> jax.Array:
        scale, first_shift, *shifts = task
        hidden = self.point_in(inputs) * scale + first_shift
        for block, shift in zip(self.blocks, shifts):
            hidden = block(hidden, shift, bfloat16)
        return self.out(_normalise(hidden))


class UsersOwn(ProxNetwork):
    def __init__(self, family: Family, architecture: Architecture, factory: NetworkFactory, rngs: nnx.Rngs) -> None:
        super().__init__(family, architecture, rngs)
        self.module = factory(self.point_size, architecture.summary_size, architecture.output_size, rngs)
        example = jnp.zeros(self.point_size, jnp.float32), jnp.zeros(architecture.summary_size, jnp.float32)
        step = _call_unchanged(self.module, "network", *example)
        if jnp.shape(step) != (architecture.output_size,):
            raise ValueError(f"network must give a vector of {architecture.output_size}, got shape {jnp.shape(step)}")

    def body(self, inputs: jax.Array, task: Tree, bfloat16: bool) -> jax.Array:
        return jax.vmap(lambda point: self.module(point, task))(inputs)


def _call_unchanged(module: Any, name: str, *inputs: Any) -> Any:
    """Calls a user's module, and refuses one that keeps statistics or draws random numbers."""
    before = jax.tree.leaves(module)
    outputs = module(*inputs)
    after = jax.tree.leaves(module)
    if len(before) != len(after) or any(old is not new for old, new in zip(before, after)):
        raise ValueError(
            f"{name} changes its own state when it is called, as Dropout and BatchNorm do in training mode. Call its "
            ".eval() first, or use LayerNorm, and Family(augment=) for noise."
        )
    return outputs


def build(family: Family, architecture: Architecture, factory: NetworkFactory | None, rngs: nnx.Rngs) -> ProxNetwork:
    return Residual(family, architecture, rngs) if factory is None else UsersOwn(family, architecture, factory, rngs)


@functools.lru_cache(maxsize=32)
def skeleton(family: Family, architecture: Architecture, factory: NetworkFactory | None) -> tuple[Any, Any]:
    """A network's graph, and the shapes of its variables."""
    return nnx.split(nnx.eval_shape(lambda: build(family, architecture, factory, nnx.Rngs(0))))


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["weights"], meta_fields=["family", "architecture", "factory"]
)
@dataclasses.dataclass(frozen=True, repr=False)
class Model:
    """A network as a pytree: all that compiled code needs of an operator."""

    family: Family
    architecture: Architecture
    factory: NetworkFactory | None
    weights: Any

    def network(self) -> ProxNetwork:
        return nnx.merge(skeleton(self.family, self.architecture, self.factory)[0], self.weights)


def architecture_for(family: Family, observed: Tree, width: int, blocks: int) -> Architecture:
    """The sizes that a family's encoder and probe imply, from one observed task."""

    def outputs(observed: Tree) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        summary, context = flat_task(observed), observed
        if family.encoder is not None:
            summary, context = _call_unchanged(family.encoder(nnx.Rngs(0)), "encoder", observed)
        point = family.space.unflatten(jnp.asarray(family.space.center))
        return summary, *(family.probe(context, point) if family.probe else (jnp.zeros(0), None))

    summary, features, frame = jax.eval_shape(outputs, observed)
    if summary.ndim != 1 or features.ndim != 1:
        raise ValueError(f"encoder and probe must give vectors, got shapes {summary.shape} and {features.shape}")
    shapes = tuple(jnp.shape(leaf) for leaf in jax.tree.leaves(observed))
    output_size = family.space.size + int(family.space.periodic.sum()) if frame is None else frame.shape[-1]
    return Architecture(width, blocks, shapes, summary.size, features.size, output_size)
