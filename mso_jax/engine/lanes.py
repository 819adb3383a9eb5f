"""A traced lane program, lifted to a block of lanes."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from mso_jax.engine.cpu import scalarize
from mso_jax.engine.cpu.folding import with_folded_reductions
from mso_jax.engine.cpu.lapack import with_inline_lapack
from mso_jax.engine.plan import Plan

Columns = list[Any]
"""The leaves of a tree, each with a leading lane axis; a small leaf may be one column per element."""

OnGroups = Callable[..., Columns]


def state_forms(plan: Plan) -> list[jax.ShapeDtypeStruct]:
    """Of the columns of a block's state."""
    return [
        jax.ShapeDtypeStruct((plan.width, *shape), leaf.dtype)
        for leaf in plan.traces.state
        for shape in ([()] * leaf.size if plan.on_scalars and scalarize.is_small(leaf) else [leaf.shape])
    ]


class Lanes:
    """The functions of a `LaneProgram`, on columns."""

    def __init__(self, plan: Plan, shared: list[Any]) -> None:
        self.plan, self._shared, traces = plan, shared, plan.traces
        self.split = self._lift(traces.split, split_inputs=False)
        self.init = self._lift(traces.init)
        self.review = self._lift(traces.review)
        self.result = self._lift(traces.result, split_outputs=False)
        self._running = self._lift(traces.running)

    def running(self, state: Columns) -> jax.Array:
        return self._running(state)[0]

    def steps(self, state: Columns, item: Columns, occupied: jax.Array) -> Columns:
        """The state after a round's steps, or fewer if the `occupied` lanes all stop."""
        plan, traces = self.plan, self.plan.traces
        step = self._vectorised(with_folded_reductions(traces.step) if plan.folds else traces.step)
        running = self._vectorised(traces.running)
        # For a step on scalars, asking whether any lane runs costs more than the steps that it saves.
        blind = plan.on_scalars and plan.width > 1

        def loop(state: Columns, item: Columns) -> Columns:
            def unfinished(carry: tuple[Any, Columns]) -> jax.Array:
                within = carry[0] < plan.round_steps
                return within if blind else within & (running(carry[1])[0] & occupied).any()

            return lax.while_loop(unfinished, lambda c: (c[0] + 1, step(c[1], item)), (np.int32(0), state))[1]

        return self._on_columns(loop)(state, item)

    def _lift(self, traced: core.ClosedJaxpr, split_inputs: bool = True, split_outputs: bool = True) -> OnGroups:
        return self._on_columns(self._vectorised(traced, split_inputs, split_outputs))

    def _vectorised(self, traced: core.ClosedJaxpr, split_inputs: bool = True, split_outputs: bool = True) -> OnGroups:
        """A lone lane goes without `vmap`, so that its own branches and loops skip what they do not need."""

        def one_lane(*columns: Any) -> Columns:
            if self.plan.on_scalars:
                return scalarize.call(traced, self._shared, columns, split_inputs, split_outputs)
            return core.jaxpr_as_fun(traced)(*self._shared, *columns)

        block = one_lane if self.plan.width == 1 else jax.vmap(one_lane, axis_size=self.plan.width)
        block = with_inline_lapack(block, traced)
        return lambda *groups: list(block(*(column for group in groups for column in group)))

    def _on_columns(self, function: OnGroups) -> OnGroups:
        """Takes off a lone lane's axis. Inside a loop, doing so would slow every pass over a large array."""

        def lone_lane(*groups: Columns) -> Columns:
            results = function(*([lax.squeeze(column, (0,)) for column in group] for group in groups))
            return [lax.expand_dims(result, (0,)) for result in results]

        return lone_lane if self.plan.width == 1 else function
