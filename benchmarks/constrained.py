"""`constraints=` and `penalty=`, beside the usual special-purpose solvers."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from scipy.optimize import minimize
from tqdm import tqdm

import mso_jax as mso
from benchmarks.timing import duration, row, side_by_side, table


def slsqp(f, rules, example, *args):
    """SciPy's SLSQP with jitted derivatives, as a function of the start, the bounds and the arguments."""
    flat = lambda function: lambda x, *args: ravel_pytree(function(x, *args))[0]
    compiled = lambda function: {"fun": jax.jit(function), "jac": jax.jit(jax.jacfwd(function))}
    kinds = {"eq": rules.equal, "ineq": rules.at_most and (lambda *inputs: -flat(rules.at_most)(*inputs))}
    present = {
        kind: flat(part) for kind, part in kinds.items() if part and jax.eval_shape(flat(part), example, *args).size
    }
    limits, objective = {kind: compiled(part) for kind, part in present.items()}, jax.jit(jax.value_and_grad(f))

    def solve(start, bounds, *args, **options):
        constraints = [{"type": kind, "args": args, **parts} for kind, parts in limits.items()]
        return minimize(objective, start, args, "SLSQP", True, bounds=bounds, constraints=constraints, options=options)

    return solve


def _hock_schittkowski(problem):
    """Whether SLSQP and `solve` reach a feasible point as good as the reference, and `solve`'s solution."""
    f = lambda x: problem.objective(x, problem.args)
    rules = mso.Constraints(
        lambda x: problem.constraint(x)[0], lambda x: jax.tree.map(jnp.negative, problem.constraint(x)[1])
    )
    lower, upper = np.array(problem.bounds or np.outer([-np.inf, np.inf], np.ones(len(problem.y0))), float)
    start = np.clip(problem.y0, lower, upper)
    theirs = slsqp(f, rules, start)(start, np.c_[lower, upper], maxiter=1000, ftol=1e-12).x
    solved = mso.solve(jax.grad(f), start, domain=mso.Box(lower, upper), constraints=rules)
    reached = jax.jit(lambda x: jnp.where(rules.violation(x) <= 1e-6, f(x), jnp.nan))
    try:
        published = np.nan if problem.expected_objective_value is None else float(problem.expected_objective_value)
    except NotImplementedError:
        published = np.nan
    as_good = lambda x, bar: bool(reached(x) <= bar + 1e-5 * (1 + abs(bar)))
    slsqp_is_good = as_good(theirs, np.inf if np.isnan(published) else published)
    return slsqp_is_good, as_good(solved.value, np.nan_to_num(np.fmax(published, reached(theirs)), nan=np.inf)), solved


def hock_schittkowski(pattern=r"HS(?!105$)\d+\w*"):
    """Number 105 is written as a Python loop of 235 terms, whose Newton stage compiles for over five minutes."""
    jax.config.update("jax_enable_x64", True)
    import sif2jax

    problems = {p.name: p for p in sif2jax.constrained_minimisation_problems if re.fullmatch(pattern, p.name)}
    results = {name: _hock_schittkowski(problem) for name, problem in tqdm(problems.items(), disable=None)}
    header = "problems", "SLSQP at the published optimum", "mso_jax at that or SLSQP's", "of which CONVERGED", "missed"
    table("Hock-Schittkowski problems from sif2jax, float64, feasible to 1e-6", *header)
    theirs, ours, solutions = zip(*results.values())
    missed = [f"{name} ({mso.Status(int(s.status)).name})" for name, (_, good, s) in results.items() if not good]
    converged = sum(good and bool(solved.converged) for good, solved in zip(ours, solutions))
    row(len(results), sum(theirs), sum(ours), converged, ", ".join(missed))


def many_small(count=10_000, sampled=200):
    table(
        f"Hock-Schittkowski 71 with {count:,} right-hand sides, float64",
        "SLSQP loop",
        "mso_jax",
        "speed-up",
        "first call",
        "as good",
    )
    f = lambda x, limits: x[0] * x[3] * x[:3].sum() + x[2]
    rules = mso.Constraints(lambda x, limits: x @ x - limits[0], lambda x, limits: limits[1] - x.prod())
    limits, start = np.random.default_rng(0).uniform([35, 20], [45, 30], (count, 2)), np.array([1.0, 5, 5, 1])
    with jax.enable_x64():
        one = slsqp(f, rules, start, limits[0])
        starts, options = np.tile(start, (count, 1)), {"domain": mso.Box(1, 5), "constraints": rules, "args_axes": 0}
        theirs, ours = side_by_side(
            lambda: [one(start, [(1, 5)] * 4, own).fun for own in limits[:sampled]],
            lambda: mso.solve_batch(jax.grad(f), starts, args=(limits,), **options),
        )
        values = jax.vmap(f)(ours.result.value, limits)[:sampled]
        good = np.mean((values <= np.array(theirs.result) + 1e-5) & ours.result.converged[:sampled])
    loop = theirs.run * count / sampled
    row(duration(loop), duration(ours.run), f"{loop / ours.run:.1f}x", duration(ours.first), f"{good:.1%}")


def _differences(image):
    return jnp.stack([jnp.diff(image, axis=axis, append=jnp.take(image, np.array([-1]), axis)) for axis in (0, 1)], -1)


def _chambolle_pock(noisy, weight, steps):
    """The accelerated form, for an objective that is strongly convex."""
    adjoint = jax.linear_transpose(_differences, noisy)

    def step(_, carry):
        image, ahead, dual, primal_step = carry
        dual = dual + _differences(ahead) / (8 * primal_step)
        dual = dual / jnp.maximum(1, jnp.linalg.norm(dual, axis=-1, keepdims=True) / weight)
        new = (image + primal_step * (noisy - adjoint(dual)[0])) / (1 + primal_step)
        inertia = lax.rsqrt(1 + primal_step)
        return new, new + inertia * (new - image), dual, inertia * primal_step

    return lax.fori_loop(0, steps, step, (noisy, noisy, jnp.zeros((*noisy.shape, 2)), jnp.float32(1)))[0]


def denoising(side=256, weight=0.1):
    """Each gets the fewest steps, of a rising series, that bring the objective within 1e-4 of its least."""
    table(
        f"Total-variation denoising, {side}x{side}",
        "Chambolle-Pock",
        "mso_jax",
        "ratio",
        "its steps",
        "our evaluations",
    )
    x, y = np.mgrid[:side, :side] / side
    clean = 0.5 * ((x - 0.4) ** 2 + (y - 0.5) ** 2 < 0.08) + 0.4 * (x + y > 1.2)
    noisy = jnp.asarray(clean + 0.1 * np.random.default_rng(0).normal(size=clean.shape), "f4")
    objective = lambda u: (
        np.sum(np.square(u - noisy), dtype=float) / 2
        + weight * np.linalg.norm(_differences(u), axis=-1).sum(dtype=float)
    )
    F = mso.saddle_operator(lambda u, p: jnp.sum((u - noisy) ** 2) / 2 + jnp.vdot(p, _differences(u)))
    start, domain = (noisy, jnp.zeros((side, side, 2))), (None, mso.Ball((side, side, 2), weight))
    theirs = functools.partial(jax.jit(_chambolle_pock), noisy, weight)
    ours = lambda evals: mso.solve(F, start, domain=domain, tol=1e-9, max_evals=evals).value[0]
    least = objective(theirs(3000))
    needs = lambda run: next(
        n for n in np.geomspace(50, 10**5, 40).astype(int).tolist() if objective(run(n)) <= least * 1.0001
    )
    counts = needs(theirs), needs(ours)
    first, second = side_by_side(lambda: theirs(counts[0]), lambda: ours(counts[1]), least=1, seconds=0)
    row(duration(first.run), duration(second.run), f"{second.run / first.run:.1f}x", *counts)
