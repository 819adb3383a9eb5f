"""`solve` and `solve_batch`."""

import functools
import math
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh
from jax.typing import ArrayLike

from mso_jax import domains, engine
from mso_jax._core import trees
from mso_jax._core.checks import check_between
from mso_jax._core.functions import BoundFunction
from mso_jax._core.trees import Tree
from mso_jax.domains import Domains
from mso_jax.engine.compiling import is_eager, tuned_jit
from mso_jax.engine.rows import as_rows, count_rows, mesh_of
from mso_jax.minmax.auto_eg import auto_eg
from mso_jax.minmax.operators import Operator
from mso_jax.solving.implicit import with_implicit_gradients
from mso_jax.solving.program import Item, SolveProgram
from mso_jax.solving.solution import Solution

DEFAULT_MAX_EVALS = 100_000
MAX_HISTORY_BYTES = 4 * 1024**3
_MAX_COUNT = 2**31 - 16


def solve(
    F: Operator,
    z0: Tree,
    method: optax.GradientTransformation | None = None,
    args: tuple[Any, ...] = (),
    domain: Domains = None,
    tol: ArrayLike | None = None,
    max_evals: int = DEFAULT_MAX_EVALS,
    history: bool = False,
) -> Solution:
    """Finds a zero of `F(z, *args)`, or with a domain a solution of the variational inequality.

    Works under `jit` and `vmap`. `value` is differentiable with respect to `args`, the domain and
    anything that F closes over, by implicit differentiation.

    Args:
        F: Maps a point to a vector of the same structure and shapes; see `saddle_operator`.
        z0: The start, any pytree of real arrays. A list of numbers is one array.
        method: Any optax transformation that needs only gradients. None is `auto_eg()`.
        args: Further arguments of F. Numbers and arrays in it are traced, so new values do not recompile.
        domain: The feasible set; F is evaluated only inside it. It overrides the method's own.
        tol: A bound on the residual's 2-norm. None asks for a relative accuracy in z of about 1e-6 in
            float32 and 1e-10 in float64, whatever the scale of F.
        max_evals: The budget of evaluations of F.
        history: Whether to keep every evaluated point and its residual.

    >>> from mso_jax import saddle_operator
    >>> solution = solve(saddle_operator(lambda x, y: (x - 1) * (y - 2)), (0.0, 0.0))
    >>> bool(solution.converged), [round(float(part), 3) for part in solution.value]
    (True, [1.0, 2.0])
    """
    start = trees.as_floats(z0, "z0")
    program = _program(BoundFunction.of(F, args, "F", start), method, domain, tol, max_evals, history)
    _check_history(program, start)
    return _solve_one(program, start, is_eager())


def solve_batch(
    F: Operator,
    starts: Tree,
    method: optax.GradientTransformation | None = None,
    args: tuple[Any, ...] = (),
    domain: Domains = None,
    tol: ArrayLike | None = None,
    max_evals: int = DEFAULT_MAX_EVALS,
    history: bool = False,
    *,
    args_axes: Any = None,
    mesh: Mesh | None = None,
) -> Solution:
    """`solve` from every start along the leading axis, much faster than `vmap(solve)`.

    Each start gets its own status, and a failure never affects the others. F and the method see one start
    at a time. The other arguments are those of `solve`.

    Args:
        args_axes: Which `args` differ between starts, as `vmap`'s `in_axes`: None, an axis for all of
            them, or a tuple with an entry for each.
        mesh: Devices to split the starts over. None is the mesh that they already lie on, if any.
    """
    starts = as_rows(starts, "starts")
    operator, own = BoundFunction.of_rows(F, args, "F", trees.row_like(starts), args_axes, count_rows(starts))
    program = _program(operator, method, domain, tol, max_evals, history)
    _check_history(program, starts)
    return _run(program, Item(starts, own), is_eager(), mesh or mesh_of(starts))


def _run(program: SolveProgram, items: Item, eager: bool, mesh: Mesh | None = None) -> Solution:
    if eager:
        return engine.run(program, items, mesh=mesh)
    solution = engine.run(*jax.lax.stop_gradient((program, items)), mesh=mesh)
    return with_implicit_gradients(jax.lax.stop_gradient(solution), program, items)


@functools.partial(tuned_jit, static_argnums=2)
def _solve_one(program: SolveProgram, start: Tree, eager: bool) -> Solution:
    batch = _run(program, Item(jax.tree.map(lambda leaf: leaf[None], start), {}), eager)
    return jax.tree.map(lambda leaf: leaf[0], batch)


def _program(
    operator: BoundFunction, method: Any, domain: Domains, tol: Any, max_evals: Any, history: bool
) -> SolveProgram:
    method = auto_eg() if method is None else method
    if not (hasattr(method, "init") and hasattr(method, "update")):
        raise TypeError(f"method must be an optax transformation, such as mdeg(0.1), got {method!r}")
    domains.parts(domain)
    if tol is not None and not isinstance(tol, jax.core.Tracer) and not (np.ndim(tol) == 0 and tol >= 0):
        raise ValueError(f"tol must be a non-negative number or None, got {tol!r}")
    if not isinstance(max_evals, jax.core.Tracer):
        max_evals = np.int32(min(max_evals, _MAX_COUNT)) if max_evals > 0 else max_evals
        check_between("max_evals", max_evals, low=0)
    elif history:
        raise ValueError("max_evals must be a Python number when history=True, because it sets a shape")
    length = int(max_evals) if history else 0
    return SolveProgram(operator, domain, tol, max_evals, method, length)


def _check_history(program: SolveProgram, starts: Tree) -> None:
    needed = program.history_length * sum(leaf.nbytes for leaf in jax.tree.leaves(starts))
    if needed > MAX_HISTORY_BYTES:
        raise ValueError(
            f"history=True would take {math.ceil(needed / 1024**3)} GiB (the limit is "
            f"{MAX_HISTORY_BYTES // 1024**3}); lower max_evals from {program.history_length}, or use fewer starts"
        )
