"""The compiled loops that advance a block of lanes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mso_jax.engine.lanes import Columns, Lanes

Fetch = Callable[[Any], Columns]
"""Gives the items at some positions."""

_MAX_TICKET = 2**31 - 2**28


class Block(NamedTuple):
    """Lanes that may have paused before all have stopped."""

    owner: Any  # each lane's item
    busy: Any
    state: Columns
    spent: Any  # rounds so far, summed over lanes


def _round(lanes: Lanes, state: Columns, item: Columns, refilling: bool) -> Columns:
    """A few steps and a review."""
    # For cheap steps, asking whether any lane runs can cost more than the steps that it saves.
    blind = lanes.plan.on_scalars and (refilling or lanes.plan.one_kernel or 1 < lanes.plan.width < 256)

    def unfinished(carry: tuple[Any, Columns]) -> jax.Array:
        within = carry[0] < lanes.plan.round_steps
        return within if blind else within & lanes.running(carry[1]).any()

    _, state = lax.while_loop(unfinished, lambda c: (c[0] + 1, lanes.step(c[1], item)), (np.int32(0), state))
    return lanes.review(state, item)


def _goes_on(lanes: Lanes, busy: jax.Array, spent: Any, idle: Any) -> jax.Array:
    """False once all lanes have stopped, or so much has gone on idle ones that a narrower block would pay."""
    if lanes.plan.patience is None:
        return busy.any()
    count = busy.sum(dtype=jnp.int32)
    return (count > 0) & ((2 * count > lanes.plan.width) | (idle < jnp.maximum(spent / 4, lanes.plan.patience)))


def _run_rounds(lanes: Lanes, state: Columns, item: Columns, spent: Any) -> tuple[Columns, Any]:
    def body(carry: tuple[Columns, Any, Any]) -> tuple[Columns, Any, Any]:
        state, spent, idle = carry
        if lanes.plan.patience is not None:
            spent, idle = spent + lanes.plan.width, idle + jnp.sum(~lanes.running(state), dtype=jnp.int32)
        return _round(lanes, state, item, False), spent, idle

    def unfinished(carry: tuple[Columns, Any, Any]) -> jax.Array:
        return _goes_on(lanes, lanes.running(carry[0]), *carry[1:])

    return lax.while_loop(unfinished, body, (state, spent, np.float32(0)))[:2]


def run_block(lanes: Lanes, items: Columns) -> tuple[Columns, Block]:
    """Runs one lane for each item."""
    item = lanes.split(items)
    state, spent = lanes.as_one_kernel(lambda item: _run_rounds(lanes, lanes.init(item), item, np.float32(0)))(item)
    owner = jnp.arange(lanes.plan.width, dtype=jnp.int32)
    return lanes.result(state, item), Block(owner, lanes.running(state), state, spent)


def _record(results: Columns, owner: jax.Array, latest: Columns) -> Columns:
    return [old.at[owner].set(new, mode="drop", wrap_negative_indices=False) for old, new in zip(results, latest)]


def run_refilling(lanes: Lanes, fetch: Fetch, count: int) -> tuple[Columns, Block]:
    """Keeps one block busy: after each round, lanes that have stopped take the next items."""
    width = lanes.plan.width

    @lanes.as_one_kernel
    def advance(handed_out: Any, block: Block) -> tuple[Any, Block, Columns]:
        ticket = handed_out + jnp.cumsum(~block.busy, dtype=jnp.int32) - 1
        # Past the last item a lane is idle and its results are dropped, so the spare tickets count idle rounds.
        owner = jnp.where(block.busy, block.owner, ticket)
        item = lanes.split(fetch(owner))
        state = [
            lax.select(lax.broadcast_in_dim(block.busy, old.shape, (0,)), old, new)
            for old, new in zip(block.state, lanes.init(item))
        ]
        state = _round(lanes, state, item, True)
        block = Block(owner, lanes.running(state) & (owner < count), state, block.spent + width)
        return jnp.minimum(ticket[-1] + 1, _MAX_TICKET), block, lanes.result(state, item)

    def body(carry: tuple[Any, Block, Columns]) -> tuple[Any, Block, Columns]:
        handed_out, block, latest = advance(*carry[:2])
        return handed_out, block, _record(carry[2], block.owner, latest)

    def unfinished(carry: tuple[Any, Block, Columns]) -> jax.Array:
        handed_out, block, _ = carry
        return (handed_out < count) | _goes_on(lanes, block.busy, block.spent, handed_out - count)

    owner = np.zeros(width, np.int32)
    shapes = jax.eval_shape(lambda: lanes.init(lanes.split(fetch(owner))))
    empty = Block(owner, np.zeros(width, bool), [jnp.zeros(x.shape, x.dtype) for x in shapes], np.float32(0))
    results = [jnp.zeros((count, *leaf.shape), leaf.dtype) for leaf in jax.tree.leaves(lanes.outputs)]
    _, block, results = lax.while_loop(unfinished, body, (np.int32(0), empty, results))
    return results, block


def run_rest(lanes: Lanes, fetch: Fetch, results: Columns, paused: Block) -> tuple[Columns, Block]:
    """Goes on with the busy lanes of a wider block."""
    first = jnp.argmax(paused.busy)
    chosen = jnp.flatnonzero(paused.busy, size=lanes.plan.width, fill_value=first)  # spare lanes repeat one
    owner, state = paused.owner[chosen], [column[chosen] for column in paused.state]
    real = paused.busy[chosen] & ((chosen != first) | (jnp.arange(lanes.plan.width) == 0))
    item = lanes.split(fetch(owner))
    state, spent = lanes.as_one_kernel(lambda *inputs: _run_rounds(lanes, *inputs))(state, item, paused.spent)
    results = _record(results, jnp.where(real, owner, _MAX_TICKET), lanes.result(state, item))
    return results, Block(owner, lanes.running(state) & real, state, spent)
