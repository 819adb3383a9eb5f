"""A traced lane program, lifted to a block of lanes."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

from mso_jax.engine.cpu import scalarize
from mso_jax.engine.cpu.folding import with_folded_reductions
from mso_jax.engine.cpu.lapack import with_inline_lapack
from mso_jax.engine.plan import Plan

Columns = list[Any]
"""The leaves of a tree, each with a leading lane axis; a small leaf may be one column per element."""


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
        self.step = self._lift(with_folded_reductions(traces.step) if plan.folds else traces.step)
        self.review = self._lift(traces.review)
        self.result = self._lift(traces.result, split_outputs=False)
        self._running = self._lift(traces.running)

    def running(self, state: Columns) -> jax.Array:
        return self._running(state)[0]

    def _lift(
        self, traced: core.ClosedJaxpr, split_inputs: bool = True, split_outputs: bool = True
    ) -> Callable[..., Columns]:
        def one_lane(*columns: Any) -> Columns:
            if self.plan.on_scalars:
                return scalarize.call(traced, self._shared, columns, split_inputs, split_outputs)
            return core.jaxpr_as_fun(traced)(*self._shared, *columns)

        def lone_lane(*columns: Any) -> Columns:
            """Without `vmap`, the lane's own branches and loops skip what they do not need."""
            results = one_lane(*(jax.lax.squeeze(column, (0,)) for column in columns))
            return [jax.lax.expand_dims(result, (0,)) for result in results]

        block = lone_lane if self.plan.width == 1 else jax.vmap(one_lane, axis_size=self.plan.width)
        block = with_inline_lapack(block, traced)
        return lambda *groups: list(block(*(column for group in groups for column in group)))
