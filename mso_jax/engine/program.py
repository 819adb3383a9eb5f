"""What the engine runs: an iteration on one lane, which says how it should be paced."""

from typing import NamedTuple, Protocol

import jax

from mso_jax._core.trees import Tree


class Pace(NamedTuple):
    """What a program knows of its own work. The cost of one step is read from its trace.

    Attributes:
        steps: How many steps an item typically takes.
        review_every: Steps between reviews and refills. A prime lets reviews see every phase of a method.
        uneven: Whether a few items can take so much longer that a narrower block for them is worth compiling.
        keeps_lane: Whether each item needs a lane of its own, because its result is too large to copy often.
        scratch_bytes: What a step needs for each lane besides its state, if that is much.
    """

    steps: int = 40
    review_every: int = 11
    uneven: bool = False
    keeps_lane: bool = False
    scratch_bytes: int = 0


class LaneProgram(Protocol):
    """An iteration on one lane. It is a pytree whose arrays all lanes share; `item` is the lane's own data."""

    @property
    def pace(self) -> Pace:
        return Pace()

    def init(self, item: Tree) -> Tree: ...

    def running(self, state: Tree) -> jax.Array: ...

    def step(self, state: Tree, item: Tree) -> Tree:
        """Called on stopped lanes too, whose `result` it must not change. The rest of their state is free."""

    def review(self, state: Tree, item: Tree) -> Tree:
        """Like `step`, but called once every few steps, for checks that are too costly for each."""
        return state

    def result(self, state: Tree, item: Tree) -> Tree: ...
