"""Simulated annealing of a cut on a sparse graph, in time and memory that follow the edges.

Vertices of one colour share no edge, so a block of them can flip at once. A sweep goes through slabs, each
of which holds a few edges for every vertex of a block. The starts lie along the last axis, where an edge
costs one vector operation for many of them.
"""

import dataclasses
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import sparse

from mso_jax.engine import LaneProgram, Pace, cpu

_BLOCKS = 1, 4, 16, 32, 64, 256, 1024, 4096
_DEPTHS = 2, 4, 8, 12, 16  # XLA unrolls no deeper sum, which then takes three times as long
_VERTEX_COST = 8  # of testing a flip, in edges
_CPU_SLAB_COST, _ACCELERATOR_SLAB_COST = 100, 100_000  # of a pass through the loop, in edges
# Temperatures, in units of the field on a typical, a strong and a weak vertex. A spin glass starts to freeze at 0.5.
_HOT, _HOT_FOR_STRONG, _COLD = 0.42, 0.25, 0.075
_LEAST_STEPS, _STEP_COST = 50, 2e7  # temperatures; and edges visited at one, which Ctrl-C may wait for


class Slabs(NamedTuple):
    """A graph whose vertices are numbered by colour. Arrays are padded, so that similar graphs share compiled code."""

    neighbours: Any  # (slabs, depth, block)
    weights: Any
    first: Any  # the first vertex of each slab's block
    ready: Any  # how many of the block's vertices may flip after this slab: none until its last
    count: Any


def _colours(graph: sparse.csr_array) -> np.ndarray:
    """Greedy, the highest degree first."""
    degrees, bounds = np.diff(graph.indptr), graph.indptr.tolist()
    colours, taken_near = np.full(len(degrees), -1), np.full(degrees.max() + 3, -1)
    for vertex in np.argsort(-degrees, kind="stable").tolist():
        start, end = bounds[vertex : vertex + 2]
        taken_near[colours[graph.indices[start:end]]] = vertex
        colours[vertex] = (taken_near[: end - start + 1] != vertex).argmax()
    return colours


def _padded(count: int, least: int) -> int:
    unit = max(least, 1 << max(count.bit_length() - 3, 0))
    return -(-count // unit) * unit


class Layout:
    """Cuts a graph into the slabs that make a sweep cheapest.

    Attributes:
        position: Of each vertex in the slabs' numbering.
        rows: The length of a padded vector of signs.
        cost: Of a sweep, in edges.
    """

    def __init__(self, graph: sparse.csr_array) -> None:
        colours, degrees = _colours(graph), np.diff(graph.indptr)
        order = np.lexsort((-degrees, colours))
        self.position, self._degrees = np.argsort(order), degrees[order]
        self._rank = np.arange(len(order)) - np.searchsorted(colours[order], colours[order])  # within its colour
        self.cost, block, depth = min((self._cost(*shape), *shape) for shape in itertools.product(_BLOCKS, _DEPTHS))
        self.rows = _padded(len(order) + block, 32)
        self.slabs = self._fill(graph, block, depth)

    def _blocks(self, block: int, depth: int) -> tuple[np.ndarray, np.ndarray]:
        """Each block's first vertex, which has its highest degree, and the number of its slabs."""
        firsts = np.flatnonzero(self._rank % block == 0)
        return firsts, np.maximum(-(-self._degrees[firsts] // depth), 1)

    def _cost(self, block: int, depth: int) -> int:
        overhead = _CPU_SLAB_COST if cpu.is_backend() else _ACCELERATOR_SLAB_COST
        return int(self._blocks(block, depth)[1].sum()) * (overhead + block * (depth + _VERTEX_COST))

    def _fill(self, graph: sparse.csr_array, block: int, depth: int) -> Slabs:
        firsts, counts = self._blocks(block, depth)
        ends, size = np.cumsum(counts), _padded(int(counts.sum()), 32)
        first, ready = np.zeros((2, size), np.int32)
        first[: ends[-1]], ready[ends - 1] = np.repeat(firsts, counts), np.diff(firsts, append=len(self.position))
        # Each vertex's edges go down one column, through as many slabs as they need.
        own = np.searchsorted(firsts, self.position, "right") - 1
        tops = (ends - counts)[own] * depth * block + self.position - firsts[own]
        places = np.repeat(tops - block * graph.indptr[:-1].astype(int), np.diff(graph.indptr))
        places += block * np.arange(graph.nnz)
        neighbours, weights = np.zeros((size, depth, block), np.int32), np.zeros((size, depth, block), graph.dtype)
        neighbours.flat[places], weights.flat[places] = self.position[graph.indices], graph.data
        return Slabs(jnp.asarray(neighbours), jnp.asarray(weights), first, ready, np.int32(ends[-1]))


def _log_uniform(counter: jax.Array) -> jax.Array:
    """Nearly the logarithms of uniform numbers. JAX's own generator and logarithm would cost more than the sweep."""
    for multiplier in (0x9E3779B1, 0x85EBCA6B):
        counter = (counter ^ (counter >> 15)) * np.uint32(multiplier)
    uniform = (counter >> 1).astype(np.int32).astype(np.float32)  # below 2^31
    # Read as an integer, a float's bits are its logarithm to base 2, drawn with straight lines between whole numbers.
    bits = lax.bitcast_convert_type(uniform, np.int32) - np.float32(2**31).view(np.int32)
    return bits.astype(np.float32) * np.float32(np.log(2) / 2**23)


def _sweep_columns(slabs: Slabs, sweeps: Any, signs: jax.Array, temperature: jax.Array, seed: jax.Array) -> jax.Array:
    """Metropolis sweeps of each column of `signs`. Flipping a vertex adds its sign times its field to the cut."""
    block = slabs.weights.shape[2]
    members = np.arange(block, dtype=np.uint32)[:, None]

    def visit(slab: Any, carry: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
        signs, field, counter = carry
        neighbours, weights, first, ready = (lax.dynamic_index_in_dim(x, slab, keepdims=False) for x in slabs[:4])
        others = signs.at[neighbours].get(mode="promise_in_bounds", wrap_negative_indices=False)
        field += jnp.sum(weights[..., None] * others, axis=0)
        own = lax.dynamic_slice_in_dim(signs, first, block)
        accepted = own * field > temperature * _log_uniform(counter + members).astype(signs.dtype)
        own = jnp.where(accepted & (members < ready.astype(np.uint32)), -own, own)
        return lax.dynamic_update_slice_in_dim(signs, own, first, 0), jnp.where(ready > 0, 0, field), counter + block

    start = signs, jnp.zeros_like(signs[:block]), seed
    return lax.fori_loop(0, sweeps, lambda _, carry: lax.fori_loop(0, slabs.count, visit, carry), start)[0]


@jax.custom_batching.custom_vmap
def _sweep(slabs: Slabs, sweeps: Any, signs: jax.Array, temperature: jax.Array, seed: jax.Array) -> jax.Array:
    return _sweep_columns(slabs, sweeps, signs[:, None], temperature[None], seed[None])[:, 0]


@_sweep.def_vmap
def _sweep_lanes(lanes: int, batched: Any, slabs: Slabs, sweeps: Any, signs: jax.Array, *own: jax.Array) -> Any:
    """`vmap` would put the lanes first, where every edge would cost a separate load for each."""
    return _sweep_columns(slabs, sweeps, signs.T, *own).T, True


class Start(NamedTuple):
    signs: Any  # (rows,)
    heat: Any  # the first temperature
    seed: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Annealing(LaneProgram):
    """A lane program. Each step is some sweeps at a lower temperature, and the last is at none."""

    slabs: Slabs
    cold: Any
    steps: Any
    sweeps_per_step: Any

    @classmethod
    def of(cls, layout: Layout, cold: float, sweeps: int) -> "Annealing":
        steps = int(np.clip(sweeps * layout.cost / _STEP_COST, min(_LEAST_STEPS, sweeps / 3), sweeps)) + 2
        return cls(
            layout.slabs, jnp.asarray(cold, float), np.int32(steps), np.int32(max(sweeps // (steps - 2 or 1), 1))
        )

    @property
    def pace(self) -> Pace:
        return Pace(steps=10_000, review_every=1, keeps_lane=True)

    def init(self, item: Start) -> tuple[jax.Array, jax.Array]:
        return item.signs.astype(self.cold.dtype), jnp.int32(0)

    def running(self, state: tuple[jax.Array, jax.Array]) -> jax.Array:
        return state[1] < self.steps

    def step(self, state: tuple[jax.Array, jax.Array], item: Start) -> tuple[jax.Array, jax.Array]:
        signs, step = state
        cooled = item.heat * (self.cold / item.heat) ** (
            step.astype(signs.dtype) / (self.steps - 1).astype(signs.dtype)
        )
        temperature = jnp.where(step < self.steps - 1, cooled, 0)
        seed = item.seed + step.astype(np.uint32) * np.uint32(0x9E3779B9)
        swept = _sweep(self.slabs, self.sweeps_per_step, signs, temperature, seed)
        return jnp.where(self.running(state), swept, signs), step + 1

    def result(self, state: tuple[jax.Array, jax.Array], item: Start) -> jax.Array:
        return state[0].astype(np.int8)


def temperatures(graph: sparse.csr_array) -> tuple[float, float]:
    """From where strongly tied vertices still move, to where weakly tied ones have settled."""
    fields = np.sqrt(graph.power(2).sum(axis=1))
    weak, typical, strong = np.quantile(fields[fields > 0], [0.1, 0.5, 0.9]) if fields.any() else (1, 1, 1)
    return max(_HOT * typical, _HOT_FOR_STRONG * strong), _COLD * weak
