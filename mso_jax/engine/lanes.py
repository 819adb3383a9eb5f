"""A lane program, traced once and lifted to a block of lanes."""

from collections.abc import Callable
from typing import Any, Protocol

import jax
from jax.extend import core

from mso_jax._core.trees import Tree
from mso_jax.engine.cpu import kernel, scalarize
from mso_jax.engine.cpu.lapack import with_inline_lapack
from mso_jax.engine.plan import Job, plan_for

Columns = list[Any]
"""The leaves of a tree, each with a leading lane axis; a small leaf may be one column per element."""


class LaneProgram(Protocol):
    """An iteration on one lane. It is a pytree whose arrays all lanes share; `item` is the lane's own data."""

    def init(self, item: Tree) -> Tree: ...

    def running(self, state: Tree) -> jax.Array: ...

    def step(self, state: Tree, item: Tree) -> Tree:
        """Called on stopped lanes too, whose `result` it must not change. The rest of their state is free."""

    def review(self, state: Tree, item: Tree) -> Tree:
        """Like `step`, but called once every few steps, for checks that are too costly for each."""
        return state

    def result(self, state: Tree, item: Tree) -> Tree: ...


class Lanes:
    """The functions of a `LaneProgram`, on columns."""

    def __init__(self, program: LaneProgram, items: Tree, count: int, job: Job) -> None:
        item = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), items)
        init, state = jax.make_jaxpr(program.init, return_shape=True)(item)
        state = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), state)
        step = jax.make_jaxpr(program.step)(state, item)
        result, outputs = jax.make_jaxpr(program.result, return_shape=True)(state, item)
        review = jax.make_jaxpr(program.review)(state, item)
        running = jax.make_jaxpr(program.running)(state)
        plain = all(scalarize.is_plain_arithmetic(part.jaxpr) for part in (init, step, review, running, result))
        plain = plain and all(map(scalarize.is_small, jax.tree.leaves(item)))
        self.plan = plan_for(count, state, step, plain, job)
        self.outputs = outputs
        self.init = self._lift(init)
        self.step = self._lift(step)
        self.review = self._lift(review)
        self.result = self._lift(result, split_outputs=False)
        self._running = self._lift(running)
        self.split = self._lift(jax.make_jaxpr(lambda x: x)(item), split_inputs=False)

    def running(self, state: Columns) -> jax.Array:
        return self._running(state)[0]

    def as_one_kernel(self, function: Callable[..., Tree]) -> Callable[..., Tree]:
        return kernel.one_kernel(function) if self.plan.one_kernel else function

    def _lift(
        self, traced: core.ClosedJaxpr, split_inputs: bool = True, split_outputs: bool = True
    ) -> Callable[..., Columns]:
        def on_scalars(*columns: Any) -> Columns:
            remaining = iter(columns)
            inputs = [
                scalarize.Value.of_scalars([next(remaining) for _ in range(aval.size)], aval.shape)
                if split_inputs and scalarize.is_small(aval)
                else scalarize.Value(next(remaining))
                for aval in traced.in_avals
            ]
            return [
                column
                for value, aval in zip(scalarize.evaluate(traced, inputs), traced.out_avals)
                for column in (value.grid.flat if split_outputs and scalarize.is_small(aval) else [value.whole])
            ]

        one_lane = on_scalars if self.plan.on_scalars else core.jaxpr_as_fun(traced)
        block = one_lane if self.plan.width == 1 else jax.vmap(one_lane, axis_size=self.plan.width)
        block = with_inline_lapack(block, traced)
        return lambda *groups: list(block(*(column for group in groups for column in group)))
