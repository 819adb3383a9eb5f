"""What the three searches share: from a user's arguments, through the driver, to a ranked list."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from mso_jax._core import trees
from mso_jax._core.functions import BoundFunction, OwnArgs
from mso_jax._core.trees import Tree
from mso_jax.domains import Domains
from mso_jax.domains.constraints import Constraints, check_constraints
from mso_jax.engine.compiling import is_eager, tuned_jit
from mso_jax.engine.cpu.lapack import with_inline_lapack
from mso_jax.search import tasks
from mso_jax.search.driver import Budget, drive
from mso_jax.search.entries import Chart, Embedding, Entries, Kind, is_spread
from mso_jax.search.found import Effort, Ending
from mso_jax.search.job import Job, map_tasks
from mso_jax.search.limits import Limits
from mso_jax.search.local.base import LocalMethod, Task
from mso_jax.search.local.descent import Descent
from mso_jax.search.rugged import RuggedSurvey
from mso_jax.search.space import Space, host_generator, namespace
from mso_jax.search.survey import Survey
from mso_jax.search.workbench import Workbench, in_batches

MAX_DENSE = 1000  # variables, for a method that factorises a Jacobian
_MOST_LISTED_NUMBERS = 2**28
_SORTED_COORDINATES = 8
_DESCRIBED_AT_ONCE = 16

Details = dict[str, Any]
Describe = Callable[[Any, jax.Array], Details]
"""Maps a local method and a solution to the attributes that only this kind of result has."""


@dataclasses.dataclass(frozen=True)
class Request:
    """A search's arguments, as `find_minima` documents them."""

    domain: Domains
    key: jax.Array
    args: tuple[Any, ...] = ()
    max_evals: float | None = None
    size: int | None = None
    args_axes: Any = None
    starts: Tree = None
    explore: bool = True
    time_limit: float | None = None
    progress: bool | None = None
    mesh: Mesh | None = None
    constraints: Constraints | None = None
    embed: Embedding | None = None

    def __post_init__(self) -> None:
        check_constraints(self.constraints)
        if self.size is None and (self.args_axes is not None or not is_eager()):
            raise ValueError("with args_axes, or under jit or vmap, give size=: the most solutions to list for a task")
        if self.size is not None and (not isinstance(self.size, numbers.Integral) or self.size < 1):
            raise ValueError(f"size must be a positive Python integer, got {self.size!r}")
        if self.time_limit is not None and not is_eager():
            raise ValueError("time_limit needs a search outside jit and vmap; use max_evals there")
        if not self.explore and self.starts is None:
            raise ValueError("explore=False runs only the points in starts=, and there are none")

    def budget(self, default_evals: float) -> Budget:
        return Budget(default_evals if self.max_evals is None else self.max_evals, time_limit=self.time_limit)

    def count_tasks(self) -> int | None:
        """The length of the first axis that `args_axes` marks; `BoundFunction.of_rows` checks the others."""
        if self.args_axes is None:
            return None
        args, axes = trees.lists_as_arrays(tuple(self.args)), self.args_axes
        try:
            prefix = tuple(axes) if isinstance(axes, list) else axes
            return jax.tree.leaves(jax.tree.map(_lengths, prefix, args, is_leaf=lambda axis: axis is None))[0]
        except (ValueError, IndexError, TypeError):
            raise ValueError(f"args_axes = {axes} must mark an axis of tasks in args, {trees.describe(args)}") from None


def _lengths(axis: int | None, subtree: Tree) -> Tree:
    return None if axis is None else jax.tree.map(lambda leaf: np.shape(leaf)[axis], subtree)


class Listing(NamedTuple):
    """Flat points and their values, with NaN in any spare rows."""

    points: Any
    values: Any
    isolated: Any
    shares: Any
    details: Details
    effort: Effort

    def in_rows(self, size: int) -> "Listing":
        """A list from the host, cut or filled to a fixed size."""

        def fitted(column: np.ndarray) -> np.ndarray:
            spare = np.full((size, *column.shape[1:]), False if column.dtype == bool else np.nan, column.dtype)
            return np.concatenate([column, spare])[:size]

        effort = dataclasses.replace(self.effort, ending=Ending.FULL) if len(self.values) > size else self.effort
        return Listing._make((*jax.tree.map(fitted, self[:-1]), effort))

    def fields(self, space: Space) -> dict[str, Any]:
        """The attributes of a `Found`, other than `values`."""
        common = {"isolated": self.isolated, "shares": self.shares, "effort": self.effort}
        return {"points": space.unflatten(self.points), **common, **self.details}


def bind(request: Request, function: Any, name: str) -> tuple[Space, BoundFunction, OwnArgs | None]:
    """The domain and the function in the forms that local methods take, and each task's own arguments."""
    space, count = Space.of(request.domain, bounded=False), request.count_tasks()
    if count == 0:
        raise ValueError("args_axes marks an axis of length 0")
    if (count or 1) * (request.size or 1) * space.size > _MOST_LISTED_NUMBERS:
        raise ValueError(f"size = {request.size} for {count or 1} tasks is over {_MOST_LISTED_NUMBERS} numbers")
    bound, own_args = BoundFunction.of_rows(function, request.args, name, space.example, request.args_axes, count or 0)
    return space, bound, own_args or None


def bind_constraints(request: Request) -> BoundFunction | None:
    """The constraints' values, or None if there are none."""
    if request.constraints is None:
        return None
    space, function, _ = bind(request, request.constraints.values, "constraints")
    check_dense(space)
    if (count := Limits(function, space).count) > MAX_DENSE:
        raise ValueError(f"constraints has {count} entries, over a search's limit of {MAX_DENSE}; use solve_batch")
    return function if count else None


def check_dense(space: Space) -> None:
    if space.size > MAX_DENSE:
        raise ValueError(f"domain has {space.size} variables, over the limit of {MAX_DENSE}; use solve_batch")


def search(method: LocalMethod, own_args: OwnArgs | None, request: Request, describe: Describe) -> Listing:
    """Runs the search that was asked for: a list of any length on the host, or of a fixed size on the device."""
    chart, budget = Chart.of(method.space, request.embed), request.budget(method.default_evals)
    if request.size is None:
        return survey(Workbench(method, chart, budget, request.mesh), request, describe)
    starts = None if request.starts is None else _own_starts(method.space, request.starts, request.count_tasks())
    job = Job.of(method, chart, own_args, starts, request.key, budget, request.size, request.explore, request.mesh)
    entries, effort = tasks.search_all(job, budget, request.progress)
    return _listing_of_tasks(method, job.tasks, entries, effort, describe, own_args is None)


def survey(bench: Workbench, request: Request, describe: Describe) -> Listing:
    """One task, on the host."""
    space, random = bench.space, host_generator(request.key)
    own = np.zeros((0, space.size)) if request.starts is None else np.asarray(_own_starts(space, request.starts, None))
    if not request.explore and not np.isfinite(own).all(axis=1).any():
        raise ValueError("explore=False runs only the points in starts=, and none of them is finite")
    strategy = (RuggedSurvey if isinstance(bench.method, Descent) else Survey)(
        bench, random, own[np.isfinite(own).all(axis=1)].astype(space.dtype), request.explore
    )
    effort = drive(strategy, bench.budget, bench.patience, request.progress)
    found = strategy.catalogue.listed()
    if not request.explore and effort.ending in (Ending.COMPLETE, Ending.BUDGET) and not len(strategy.own):
        effort = dataclasses.replace(effort, ending=Ending.OWN_STARTS)
    elif effort.ending == Ending.COMPLETE and (strategy.catalogue.unresolved or not len(found.values)):
        effort = dataclasses.replace(
            effort, ending=Ending.UNRESOLVED if strategy.catalogue.unresolved else Ending.EMPTY
        )
    rows = np.vstack([found.points, space.center])  # the spare row keeps the call from being empty
    at_once = _DESCRIBED_AT_ONCE * (16 if bench.method.minimises else 1)  # of a minimum, only geometry is asked
    details = in_batches(lambda points: _described(bench.method, points, describe), at_once, rows)
    return _ranked(space, found, jax.tree.map(lambda column: column[:-1], details), effort)


def _own_starts(space: Space, starts: Tree, count: int | None) -> Any:
    """Flat starts, with an axis of tasks in front if there are several. Tasks may share them."""
    starts = trees.as_floats(starts, "starts")
    leaf = jax.tree.leaves(starts)[0]
    if count is not None and leaf.ndim == len(space.shapes[0]) + 2 and len(leaf) == count:
        return jax.vmap(lambda own: space.flatten_batch(own, "starts"))(starts).astype(space.dtype)
    return space.flatten_batch(starts, "starts").astype(space.dtype)


def _describe_rows(method: LocalMethod, points: jax.Array, describe: Describe) -> Details:
    return with_inline_lapack(jax.vmap(lambda x: describe(method, x)))(points)


_described = tuned_jit(_describe_rows, static_argnums=2)


def _ranked(space: Space, found: Entries, details: Details, effort: Effort) -> Listing:
    """Lowest first; then Nash equilibria, and those that no bound creates; then by position."""
    xp, real = namespace(found.values), found.kinds >= Kind.ISOLATED
    position = xp.round(1e4 * xp.arcsinh(found.points / space.span(space.center)[None]))[:, :_SORTED_COORDINATES]
    flags = [details["at_bound"], ~details["is_nash"]] if "is_nash" in details else []
    order = xp.lexsort([*position.T[::-1], *flags, found.values, ~real])

    def ranked(column: Any) -> Any:
        shown = real.reshape(-1, *[1] * (column.ndim - 1))
        return xp.where(shown, column, False if column.dtype == bool else np.nan)[order]

    shares = found.hits / xp.maximum(xp.asarray(effort.starts, found.hits.dtype), 1)
    columns = map(ranked, (found.points, found.values, ~is_spread(found.kinds), shares))
    return Listing._make((*columns, jax.tree.map(ranked, details), effort))


def _list_tasks(
    method: LocalMethod, own: Task, entries: Entries, effort: Effort, describe: Describe, single: bool
) -> Listing:
    def one(row: tuple[Task, Entries, Effort]) -> Listing:
        task, found, spent = row
        points = jnp.where((found.kinds >= Kind.ISOLATED)[:, None], found.points, method.space.center[None])
        details = jax.vmap(lambda x: describe(method.for_task(task), x))(points)
        return _ranked(method.space, found, details, spent)

    listing = map_tasks(one, (own, entries, effort))
    return jax.tree.map(lambda column: column[0], listing) if single else listing


_listing_of_tasks = tuned_jit(_list_tasks, static_argnums=(4, 5))
