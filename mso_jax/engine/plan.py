"""A lane program, traced once, and the block of lanes that suits it on the backend at hand."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
from jax.extend import core

from mso_jax._core import programs, trees
from mso_jax._core.trees import Tree
from mso_jax.engine import cpu
from mso_jax.engine.compiling import KEPT_PROGRAMS
from mso_jax.engine.cpu import scalarize, widths
from mso_jax.engine.cpu.threads import usable_threads
from mso_jax.engine.program import LaneProgram, Pace

_PLAIN_BYTES = 512 * 1024**2  # of a block on an accelerator, where width matters more than cache
_FEW_LANES = 1024  # a block there for the leftovers of a large batch; one size, because each is a compilation
_ROUND_WORK = 2e9  # operations; a round is never interrupted, so a costly step makes it shorter
_SHORT_ROUND = 3  # steps
_KERNEL_SPEED_UP = 4  # so idle lanes in one kernel may waste that many more operations
_IDLE_WORK = 1e8  # operations spent on idle lanes, after which a narrower block is worth a compilation
_LEAST_NARROWED = 8  # lanes
_SHORT_STEP = 400  # traced operations; a first-order step has fewer, and a Newton step far more
_HEAVY_STEP = 1e6  # operations in one step of all items


@dataclasses.dataclass(frozen=True, eq=False)
class Traces:
    """A program's functions for one lane. Each takes the leaves of the program first."""

    split: core.ClosedJaxpr  # the identity on an item
    init: core.ClosedJaxpr
    running: core.ClosedJaxpr
    step: core.ClosedJaxpr
    review: core.ClosedJaxpr
    result: core.ClosedJaxpr
    shared: list[Any]  # the shapes of the program's leaves
    state: list[Any]
    outputs: Tree

    @functools.cached_property
    def step_cost(self) -> float:
        return max(programs.cost(self.step.jaxpr), 1)

    @functools.cached_property
    def has_open_ended_cost(self) -> bool:
        return programs.has_open_ended_cost(self.step.jaxpr)

    @functools.cached_property
    def calls_python(self) -> bool:
        return any(map(programs.calls_python, programs.equations(self.step.jaxpr)))

    @functools.cached_property
    def is_short(self) -> bool:
        return sum(1 for _ in programs.equations(self.step.jaxpr)) < _SHORT_STEP

    @functools.cached_property
    def is_small(self) -> bool:
        return scalarize.is_all_small(self.step.jaxpr)

    @functools.cached_property
    def is_plain(self) -> bool:
        parts = self.init, self.running, self.step, self.review, self.result
        small_items = all(map(scalarize.is_small, self.split.out_avals))
        return small_items and all(scalarize.is_plain_arithmetic(part.jaxpr) for part in parts)


class Plan(NamedTuple):
    traces: Traces
    share_size: int  # items
    shares: int  # threads that each run a share of the items
    width: int  # lanes that advance together
    refills: bool  # whether there are more items than lanes
    round_steps: int  # steps between reviews and refills
    on_scalars: bool
    one_kernel: bool
    narrows: bool  # whether the block pauses once a narrower one would pay
    optimised: bool  # False for a run so light that compiling it is the whole cost
    is_heavy: bool  # whether the fastest code repays its compile time, as for a short step on many numbers
    folds: bool

    @property
    def round_cost(self) -> float:
        return self.width * self.round_steps * self.traces.step_cost

    @property
    def patience(self) -> float:
        """Idle rounds, summed over lanes, before a block may pause."""
        return _IDLE_WORK / (self.round_steps * self.traces.step_cost) * (_KERNEL_SPEED_UP if self.one_kernel else 1)

    @property
    def most_rounds(self) -> float:
        """Before code that is not optimised gives way to code that is."""
        return math.inf if self.optimised else math.ceil(widths.LONGEST_UNOPTIMISED / self.round_cost)

    def narrowed(self, busy: int) -> "Plan":
        """The plan for the last few busy lanes."""
        width = 1 << max(busy - 1, 3).bit_length()
        return self._replace(width=width, refills=False, narrows=width >= _LEAST_NARROWED)


def block_bytes() -> int:
    """How much working memory one block of rows may take."""
    return 3 * widths.CACHE_BYTES if cpu.Trick.BLOCKS in cpu.tricks() else _PLAIN_BYTES


def trace(program: LaneProgram, items: Tree) -> Traces:
    leaves, structure = jax.tree.flatten((program, trees.row_like(items)))
    settings = jax.config.jax_enable_x64, jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    return _trace(structure, tuple(map(trees.form_of, leaves)), settings)


@functools.lru_cache(maxsize=KEPT_PROGRAMS)
def _trace(structure: Any, forms: tuple[Any, ...], settings: Any) -> Traces:
    program, item = jax.tree.unflatten(structure, forms)

    def traced(name: str, *inputs: Tree) -> tuple[core.ClosedJaxpr, Tree]:
        return jax.make_jaxpr(lambda own, *args: getattr(own, name)(*args), return_shape=True)(program, *inputs)

    with programs.without_mesh(), jax.disable_jit(False):
        split, (init, state) = jax.make_jaxpr(lambda _, item: item)(program, item), traced("init", item)
        state = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), state)
        running, step, review = traced("running", state), traced("step", state, item), traced("review", state, item)
        result, outputs = traced("result", state, item)
    shapes = jax.tree.leaves(program), jax.tree.leaves(state)
    return Traces(split, init, running[0], step[0], review[0], result, *shapes, outputs)


def _bytes(leaves: list[Any]) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves)


def dealt_at_once(count: int, shares: int) -> int:
    """How many neighbouring items go to a share at a time. Dealing in turns evens out sorted work."""
    return 1 if shares == 1 else max(1, min(64, count // shares // 64))


def plan_for(traces: Traces, pace: Pace, count: int, wanted: int, *, eager: bool, on_mesh: bool) -> Plan:
    """The plan for `count` items on one device, of which at most `wanted` are run."""
    tricks, lane_bytes = cpu.tricks(), _bytes(traces.state) + pace.scratch_bytes
    work = count * pace.steps * traces.step_cost
    light = eager and not on_mesh and cpu.Trick.QUICK_COMPILE in tricks and work < widths.LIGHT_WORK
    alone = on_mesh or light or traces.calls_python or pace.scratch_bytes > widths.SELF_THREADING_BYTES
    shares = 1 if alone else usable_threads(min(count // 2, int(work / widths.WORK_PER_THREAD)))
    count = -(-count // (shares * dealt_at_once(count, shares))) * dealt_at_once(count, shares)
    narrows = eager and pace.uneven and not pace.keeps_lane and not on_mesh

    scalars = cpu.Trick.SCALARS in tricks and widths.is_worth_scalars(trees.size(traces.state), count)
    scalars = scalars and traces.is_small and not light and (work >= widths.LIGHT_WORK or traces.is_plain)
    one_kernel = scalars and cpu.Trick.ONE_KERNEL in tricks and traces.is_plain
    if pace.keeps_lane:
        width = count
    elif cpu.Trick.BLOCKS in tricks:
        matrices = _bytes([leaf for leaf in traces.shared if len(leaf.shape) > 1])
        layout = {"scalars": scalars, "one_kernel": one_kernel, "threads": shares > 1, "narrows": narrows}
        width = widths.block_width(count, lane_bytes, matrices, **layout)
    else:
        width = min(count, max(1, _PLAIN_BYTES // lane_bytes), _FEW_LANES if wanted <= _FEW_LANES else count)

    round_steps = pace.review_every
    if traces.calls_python or (cpu.is_backend() and width * round_steps * traces.step_cost > _ROUND_WORK):
        round_steps = min(round_steps, _SHORT_ROUND)
    narrows = narrows and width >= _LEAST_NARROWED
    heavy = traces.is_short and not scalars and count * traces.step_cost > _HEAVY_STEP
    form = scalars, one_kernel and width > 1, narrows, not light, heavy, heavy and cpu.Trick.FOLDING in tricks
    return Plan(traces, count, shares, width, width < count, round_steps, *form)
