"""The residual network that stands for a proximal operator."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from mso_jax._core.trees import Tree
from mso_jax.learned.family import Family

_UNIFORM_SPREAD = 12**-0.5  # of a uniform variable, over its range


class Architecture(NamedTuple):
    """All that is needed, with the family, to rebuild a network."""

    width: int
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
    return jnp.dot(*factors, preferred_element_type=jnp.float32) + layer.bias[...]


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


class Code(NamedTuple):
    """All that the network keeps of a task. It is computed once, however many points and steps follow."""

    scale: jax.Array
    shifts: list[jax.Array]
    context: Tree


class ProxNetwork(nnx.Module):
    def __init__(self, family: Family, architecture: Architecture, rngs: nnx.Rngs) -> None:
        width, summary = architecture.width, architecture.summary_size
        self.encoder = Standardise(summary) if family.encoder is None else family.encoder(rngs)
        self.task_in = _linear(summary, width, rngs)
        self.task_mix = _linear(width, width, rngs)
        self.task_scale = _linear(summary, width, rngs)
        self.task_shift = _linear(width, width, rngs, 0.5)
        self.point_in = _linear(family.space.size + architecture.feature_size, width, rngs)
        self.point_in.bias[...] = 0.5 * jax.random.normal(rngs.params(), (width,), jnp.float32)  # type: ignore[index]
        self.blocks = nnx.List(Block(width, rngs) for _ in range(architecture.blocks))
        self.out = _linear(width, architecture.output_size, rngs, 0.0)  # training starts from the identity

    def encode(self, observed: Tree) -> Code:
        summary, context = self.encoder(observed)
        hidden = self.task_in(summary)
        hidden += self.task_mix(nnx.silu(hidden))
        shifts = [self.task_shift(hidden), *(block.task(hidden) for block in self.blocks)]
        return Code(1 + self.task_scale(summary), shifts, context)

    def __call__(self, family: Family, x: jax.Array, code: Code, bfloat16: bool = False) -> jax.Array:
        """One step, not yet projected, from points of shape (n, size) on one task."""
        space, frame = family.space, None
        inputs = (x - space.center) / (_UNIFORM_SPREAD * space.extent)
        if family.probe is not None:
            features, frame = jax.vmap(family.probe, (None, 0))(code.context, space.unflatten(x))
            inputs = jnp.concatenate([inputs, features], axis=-1)
        hidden = self.point_in(inputs.astype(jnp.float32)) * code.scale + code.shifts[0]
        for block, shift in zip(self.blocks, code.shifts[1:]):
            hidden = block(hidden, shift, bfloat16)
        output = self.out(_normalise(hidden))
        step = 0.1 * space.extent * output if frame is None else jnp.sum(frame * output[:, None], axis=-1)
        return x + step.astype(x.dtype)


@functools.lru_cache(maxsize=32)
def skeleton(family: Family, architecture: Architecture) -> tuple[Any, Any]:
    """A network's graph, and the shapes of its variables."""
    return nnx.split(nnx.eval_shape(lambda: ProxNetwork(family, architecture, nnx.Rngs(0))))


@functools.partial(jax.tree_util.register_dataclass, data_fields=["weights"], meta_fields=["family", "architecture"])
@dataclasses.dataclass(frozen=True, repr=False)
class Model:
    """A network as a pytree: all that compiled code needs of an operator."""

    family: Family
    architecture: Architecture
    weights: Any

    def network(self) -> ProxNetwork:
        return nnx.merge(skeleton(self.family, self.architecture)[0], self.weights)


def architecture_for(family: Family, observed: Tree, width: int, blocks: int) -> Architecture:
    """The sizes that a family's encoder and probe imply, from one observed task."""

    def outputs(observed: Tree) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        encoder = family.encoder(nnx.Rngs(0)) if family.encoder else lambda task: (flat_task(task), task)
        summary, context = encoder(observed)
        point = family.space.unflatten(jnp.asarray(family.space.center))
        return summary, *(family.probe(context, point) if family.probe else (jnp.zeros(0), None))

    summary, features, frame = jax.eval_shape(outputs, observed)
    if summary.ndim != 1 or features.ndim != 1:
        raise ValueError(f"encoder and probe must give vectors, got shapes {summary.shape} and {features.shape}")
    shapes = tuple(jnp.shape(leaf) for leaf in jax.tree.leaves(observed))
    output_size = family.space.size if frame is None else frame.shape[-1]
    return Architecture(width, blocks, shapes, summary.size, features.size, output_size)
