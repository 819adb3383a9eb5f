"""The compiled loop that advances a block of lanes through one share of the items."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mso_jax._core.trees import Tree
from mso_jax.engine.cpu.kernel import one_kernel
from mso_jax.engine.lanes import Columns, Lanes, state_forms
from mso_jax.engine.plan import Plan, dealt_at_once

NO_ITEM = np.int32(2**31 - 1)
"""The position of an idle lane. Its results are dropped."""


class Block(NamedTuple):
    position: Any  # of each lane's item in the share
    busy: Any
    state: Columns
    started: Any  # items so far
    idle_rounds: Any  # summed over lanes


class Progress(NamedTuple):
    """All that a share needs to go on."""

    block: Block
    results: Columns
    rounds: Any
    unfinished: Any  # False once the block has stopped, or paused to be narrowed


def blank_progress(plan: Plan, *devices: int) -> Progress:
    """In NumPy, which compiles nothing. With `devices`, every array has that leading axis."""

    def zeros(dtype: Any, *shape: int) -> Any:
        is_key = jnp.issubdtype(dtype, jax.dtypes.prng_key)
        return (jnp if is_key else np).zeros((*devices, *shape), dtype)

    state = [zeros(form.dtype, *form.shape) for form in state_forms(plan)]
    block = Block(zeros(np.int32, plan.width), zeros(bool, plan.width), state, zeros(np.int32), zeros(np.float32))
    results = [zeros(form.dtype, plan.share_size, *form.shape) for form in jax.tree.leaves(plan.traces.outputs)]
    return Progress(block, results, zeros(np.float32), zeros(bool))


class _Queue:
    """The items of one share that are wanted, in order. The last item stands in for any past the end."""

    def __init__(self, items: Tree, wanted: Any, share: Any, plan: Plan) -> None:
        self._leaves, self._share, self._shares = jax.tree.leaves(items), share, plan.shares
        self._order: Any = None
        self.length: Any = np.int32(plan.share_size)
        if wanted is not None:
            mine = jnp.take(wanted, self._rows(lax.iota(np.int32, plan.share_size)), mode="fill", fill_value=False)
            self._order, self.length = (
                jnp.flatnonzero(mine, size=plan.share_size).astype(np.int32),
                mine.sum(dtype=np.int32),
            )

    def _rows(self, positions: Any) -> Any:
        if self._shares == 1:
            return positions
        run = np.int32(dealt_at_once(len(self._leaves[0]), self._shares))
        return positions + run * (self._share + (self._shares - 1) * lax.div(positions, run))

    def position(self, turns: jax.Array) -> jax.Array:
        positions = turns if self._order is None else jnp.take(self._order, turns, mode="clip")
        return jnp.where(turns < self.length, positions, NO_ITEM)

    def fetch(self, positions: jax.Array) -> Columns:
        # An idle lane repeats the first item, so it sees only valid data.
        rows = self._rows(jnp.where(positions == NO_ITEM, 0, positions))
        return [jnp.take(leaf, rows, axis=0, mode="clip") for leaf in self._leaves]


def _refill(lanes: Lanes, queue: _Queue, block: Block) -> tuple[Block, Columns]:
    """Lanes that have stopped take the next items. Also gives each lane's item."""
    turn = block.started + jnp.cumsum(~block.busy, dtype=np.int32) - 1
    position = jnp.where(block.busy, block.position, queue.position(turn))
    item = lanes.split(queue.fetch(position))
    state = [
        lax.select(lax.broadcast_in_dim(block.busy, old.shape, (0,)), old, new)
        for old, new in zip(block.state, lanes.init(item))
    ]
    return Block(position, position != NO_ITEM, state, jnp.minimum(turn[-1] + 1, queue.length), block.idle_rounds), item


def _round(lanes: Lanes, block: Block, item: Columns) -> Block:
    """A few steps and a review."""
    plan, occupied = lanes.plan, block.position != NO_ITEM
    state = lanes.review(lanes.steps(block.state, item, occupied), item)
    idle_rounds = block.idle_rounds + jnp.sum(~block.busy, dtype=np.float32) if plan.narrows else block.idle_rounds
    return block._replace(busy=lanes.running(state) & occupied, state=state, idle_rounds=idle_rounds)


def _goes_on(plan: Plan, block: Block, rounds: Any) -> jax.Array:
    """False once all lanes have stopped, or so much has gone on idle ones that a narrower block would pay."""
    if not plan.narrows:
        return block.busy.any()
    busy = block.busy.sum(dtype=np.int32)
    patient = block.idle_rounds < jnp.maximum(rounds * (plan.width / 4), plan.patience)
    return (busy > 0) & ((2 * busy > plan.width) | patient)


def _record(results: Columns, position: jax.Array, latest: Columns) -> Columns:
    rows = [jnp.asarray(old).at[position] for old in results]
    return [row.set(new, mode="drop", wrap_negative_indices=False) for row, new in zip(rows, latest)]


def advance(
    program: Tree, items: Tree, wanted: Any, share: Any, progress: Progress, rounds: Any, plan: Plan
) -> Progress:
    """Goes on for at most `rounds` rounds."""
    lanes, queue = Lanes(plan, jax.tree.leaves(program)), _Queue(items, wanted, share, plan)
    fused: Callable[[Any], Any] = one_kernel if plan.one_kernel else lambda function: function

    def unfinished(block: Block, taken: Any) -> jax.Array:
        return (block.started < queue.length) | _goes_on(plan, block, progress.rounds + taken.astype(np.float32))

    def repeat(round_: Callable[[Block, Any], tuple[Block, Any]], block: Block, results: Any) -> Any:
        return lax.while_loop(
            lambda carry: (carry[2] < rounds) & unfinished(carry[0], carry[2]),
            lambda carry: (*round_(*carry[:2]), carry[2] + 1),
            (block, results, np.int32(0)),
        )

    if plan.refills:

        @fused
        def refill_and_round(block: Block) -> tuple[Block, Columns]:
            block, item = _refill(lanes, queue, block)
            block = _round(lanes, block, item)
            return block, lanes.result(block.state, item)

        def recorded_round(block: Block, results: Columns) -> tuple[Block, Columns]:
            block, latest = refill_and_round(block)
            return block, _record(results, block.position, latest)

        block, results, taken = repeat(recorded_round, progress.block, progress.results)
    else:
        block, item = _refill(lanes, queue, progress.block)
        block, _, taken = fused(lambda block, item: repeat(lambda b, _: (_round(lanes, b, item), ()), block, ()))(
            block, item
        )
        results = _record(progress.results, block.position, lanes.result(block.state, item))
    return Progress(block, results, progress.rounds + taken.astype(np.float32), unfinished(block, taken))
