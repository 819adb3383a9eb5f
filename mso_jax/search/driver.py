"""The one multi-start loop: propose starts, run a local method, absorb the results, and decide whether to go on."""

import dataclasses
import math
import time
import warnings
from typing import Any, NamedTuple, Protocol, TypeVar

from tqdm.auto import tqdm

from mso_jax._core.checks import check_between
from mso_jax.engine import cpu
from mso_jax.search.found import Effort, Ending

_ACCELERATOR_NUMBERS = 2**22  # in a round's starts: enough to fill a GPU between trips to the host
_MOST_ACCELERATOR_STARTS = 2**14
_QUIET_SECONDS = 3  # before a progress bar appears

Starts = TypeVar("Starts")
Ends = TypeVar("Ends")


@dataclasses.dataclass
class Budget:
    """What a search may spend, and what it has spent. The clock starts when it is made."""

    max_evals: float = math.inf
    max_starts: float = math.inf
    time_limit: float | None = None
    evals: int = 0
    starts: int = 0
    began: float = dataclasses.field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        for name in ("max_evals", "max_starts", "time_limit"):
            if (limit := getattr(self, name)) is not None and limit != math.inf:
                check_between(name, limit, low=0)

    @property
    def evals_left(self) -> float:
        return self.max_evals - self.evals

    @property
    def out_of_time(self) -> bool:
        return self.time_limit is not None and time.monotonic() - self.began > self.time_limit

    @property
    def share_used(self) -> float:
        elapsed = (time.monotonic() - self.began) / (self.time_limit or math.inf)
        return min(1.0, max(self.evals / self.max_evals, self.starts / self.max_starts, elapsed))


class TimeIsUp(Exception):
    """Lets a strategy give up a round that has run past the time limit."""


class Report(NamedTuple):
    """What a round came to."""

    news: bool  # whether it changed the answer
    found: int  # solutions known so far
    sure: bool = False  # whether the strategy has its own reason to think that nothing is missing


class Strategy(Protocol[Starts, Ends]):
    """What is particular to one kind of search. It keeps the solutions, and adds its evaluations to the budget."""

    def round_size(self) -> int:
        """How many starts the next round has; 0 if the budget cannot pay for one."""

    def propose(self, count: int) -> Starts: ...

    def run(self, starts: Starts) -> Ends: ...

    def absorb(self, starts: Starts, ends: Ends) -> Report: ...


def starts_per_round(on_a_cpu: int, numbers_per_start: int, most: float = math.inf) -> int:
    """A round's size for the backend at hand: the size that suits a CPU, widened on an accelerator up to `most`.

    Patience must come from `on_a_cpu`, so that the same evidence completes a search on every backend.
    """
    widened = min(_ACCELERATOR_NUMBERS // numbers_per_start, _MOST_ACCELERATOR_STARTS, most)
    return on_a_cpu if cpu.is_backend() else max(on_a_cpu, int(widened))


def has_waited(starts: Any, last_news: Any, patience: float) -> Any:
    """The stopping rule, for numbers or arrays: as long without news as it took to get the last, or `patience`."""
    return (starts >= 2 * last_news) & (starts - last_news >= patience)


def drive(strategy: Strategy[Starts, Ends], budget: Budget, patience: float, progress: bool | None = None) -> Effort:
    """Runs rounds until new solutions stop appearing, the budget is spent or the user presses Ctrl-C.

    Args:
        strategy: Makes, runs and absorbs each round.
        budget: The strategy's own budget. The driver counts its starts.
        patience: The fewest starts with no news after which the search may end.
        progress: Whether a long search shows a bar. None shows one on a terminal or in a notebook.
    """
    last_news, ending = 0, None
    layout = "searching: {percentage:3.0f}% of the budget |{bar}| {elapsed}{postfix}"
    hidden = None if progress is None else not progress
    with tqdm(total=1.0, bar_format=layout, delay=_QUIET_SECONDS, leave=False, disable=hidden) as bar:
        try:
            while ending is None and (count := strategy.round_size()):
                starts = strategy.propose(count)
                report = strategy.absorb(starts, strategy.run(starts))
                budget.starts += count
                last_news = budget.starts if report.news else last_news
                ending = _ending(report.sure or has_waited(budget.starts, last_news, patience), budget)
                bar.set_postfix_str(f"{report.found} found", refresh=False)
                bar.update(budget.share_used - bar.n)
        except TimeIsUp:
            ending = Ending.TIME_LIMIT
        except KeyboardInterrupt:
            if not budget.starts:
                raise
            warnings.warn("the search was interrupted, and returns what it had found", stacklevel=2)
            ending = Ending.INTERRUPTED
    if ending is None and not budget.starts:
        raise ValueError(f"max_evals = {budget.max_evals} is too small for a single start")
    return Effort(starts=budget.starts, evals=budget.evals, ending=Ending.BUDGET if ending is None else ending)


def _ending(saturated: bool, budget: Budget) -> Ending | None:
    if saturated:
        return Ending.COMPLETE
    if budget.out_of_time:
        return Ending.TIME_LIMIT
    return Ending.BUDGET if budget.starts >= budget.max_starts else None
