"""`solve` and `solve_batch` with no method, beside the strongest simple alternatives."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from scipy import optimize

import mso_jax as mso
from benchmarks import games, real_problems
from benchmarks.batches import HEADER, cells, warm_up
from benchmarks.timing import duration, row, side_by_side, table, timed


def coupled_global_forsaken(z):
    """Copies of GlobalForsaken in a ring, with the players in the two halves of z."""
    x, y = jnp.split(z, 2)
    slope = lambda t: 4 * t**5 / 7 - 4 * t**3 / 3 + 2 * t / 3
    return jnp.concatenate([y + 0.2 * jnp.roll(y, 1) + slope(x), slope(y) - x - 0.2 * jnp.roll(x, -1)])


def plain_extragradient(F, step, tol, z):
    def iteration(carry):
        z, value, evals = carry
        z = z - step * F(z - step * value)
        return z, F(z), evals + 2

    return lax.while_loop(lambda c: (jnp.linalg.norm(c[1]) > tol) & (c[2] < 1000), iteration, (z, F(z), 1))


def batches(sizes=(2, 4, 8, 32, 128, 1000)):
    warm_up()
    title = "Coupled GlobalForsaken, 2^18 numbers in all, tol 1e-4, against extragradient with its best step"
    table(title, "variables", *HEADER, "with the default tol")
    F, ratios = coupled_global_forsaken, []
    over_starts = lambda step: jax.vmap(functools.partial(plain_extragradient, F, step, 1e-4))
    for size in sizes:
        starts = jax.random.uniform(jax.random.key(0), (2**18 // size, size), minval=-4 / 3, maxval=4 / 3)
        steps = np.linspace(0.2, 0.9, 15)
        _, values, evals = jax.jit(jax.vmap(lambda step, z: over_starts(step)(z), (0, None)))(
            steps, starts[: 2**15 // size]
        )
        plain = jax.jit(
            over_starts(steps[np.argmin(np.where(np.abs(values).max((1, 2)) <= 1e-4, evals.max(1), 10**6))])
        )
        calls = (plain, functools.partial(mso.solve_batch, F, tol=1e-4), functools.partial(mso.solve_batch, F))
        theirs, ours, checked = side_by_side(*(functools.partial(call, starts) for call in calls), seconds=0.5)
        assert np.mean(np.abs(theirs.result[1]).max(axis=1) <= 1e-4) > 0.99
        assert ours.result.converged.all() and checked.result.converged.all()
        ratios.append(theirs.run / ours.run)
        row(size, *cells(theirs, ours), f"{duration(checked.run)}, first {duration(checked.first)}")
    row("geometric mean", "", "", f"{np.exp(np.mean(np.log(ratios))):.2f}x", "", "", "")


def matrix_games(cases=((2000, 10), (50, 50), (4, 200))):
    table(
        "Zero-sum matrix games, float32",
        "games",
        "size",
        "HiGHS loop",
        "mso_jax",
        "speed-up",
        "first call",
        "worst gap",
    )
    F = lambda z, A: (A @ z[1], -z[0] @ A)
    for count, size in cases:
        A = np.random.default_rng(0).normal(size=(count, size, size)).astype("f4")
        start, domain = (np.full((count, size), 1 / size),) * 2, (mso.Simplex(size),) * 2
        solve = functools.partial(mso.solve_batch, F, start, args=(A,), domain=domain, args_axes=0)
        theirs, ours = side_by_side(lambda A=A: list(map(real_problems.game_value, A)), solve, least=1, seconds=0)
        x, y = ours.result.value
        gaps = np.einsum("ki,kij->kj", x, A).max(1) - np.einsum("kij,kj->ki", A, y).min(1)
        worst = f"{gaps.max():.0e}" if ours.result.converged.all() else f"{np.sum(~ours.result.converged)} failed"
        row(
            count,
            size,
            duration(theirs.run),
            duration(ours.run),
            f"{theirs.run / ours.run:.2f}x",
            duration(ours.first),
            worst,
        )


def _root_finders(problem):
    """Each gives a point. They take no domain, so they see `z - P(z - F(z))`, whose zeros are the solutions."""
    import optimistix as optx

    start, unravel = ravel_pytree(jax.tree.map(lambda x: jnp.asarray(x, float), problem.start))

    def residual(flat, _=None):
        z = unravel(flat)
        moved = mso.domains.project(problem.domain, jax.tree.map(jnp.subtract, z, problem.operator(z)))
        return ravel_pytree(problem.operator(z))[0] if problem.domain is None else flat - ravel_pytree(moved)[0]

    by = lambda solver: unravel(optx.root_find(residual, solver(1e-10, 1e-10), start, max_steps=500, throw=False).value)
    value, jacobian = jax.jit(residual), jax.jit(jax.jacfwd(residual))
    by_scipy = lambda: unravel(optimize.root(value, start, jac=jacobian).x)
    return [functools.partial(by, optx.Newton), functools.partial(by, optx.LevenbergMarquardt), by_scipy]


def real(problems=(*real_problems.GENERATED, *real_problems.FROM_SCIKIT_LEARN)):
    header = "problem", "evaluations", "mso_jax", "optimistix Newton", "optimistix LM", "SciPy root"
    table("Real problems, float64: time (first call), or that the answer is wrong", *header)
    with jax.enable_x64():
        for build in problems:
            problem, entries = build(), []
            solve = functools.partial(mso.solve, problem.operator, problem.start, domain=problem.domain)
            for call in [lambda solve=solve: solve().value, *_root_finders(problem)]:
                first, point = timed(call)
                with np.errstate(all="ignore"):
                    is_right = (
                        np.isfinite(ravel_pytree(point)[0]).all() and abs(problem.error(jax.device_get(point))) < 1e-5
                    )
                entries.append(f"{duration(timed(call)[0])} ({duration(first)})" if is_right else "wrong")
            row(build.__name__.replace("_", " "), int(solve().evals), *entries)


def units():
    """Evaluations as each coordinate gets a unit of its own."""
    table("Median evaluations, float64, 200 starts", "problem", "one unit", "units up to 10^6 apart", "solved")
    random = np.random.default_rng(0)
    F = lambda z, unit, operator, *args: operator(z / unit, *args) / unit
    with jax.enable_x64():
        for case in itertools.chain(
            itertools.islice(games.planar_cases(200), 0, None, 2), games.linear_cases(200, (10,), 10)
        ):
            counts = []
            for unit in np.ones(case.starts.shape), 10 ** random.uniform(-3, 3, case.starts.shape):
                args, axes = (unit, case.operator, *case.args), (0, None, *[None] * len(case.args))
                solved = mso.solve_batch(F, case.starts * unit, args=args, args_axes=axes)
                counts.append(int(np.median(solved.evals)))
            row(case.name, *counts, f"{solved.converged.mean():.1%}")
