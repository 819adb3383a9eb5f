"""`auto_eg` against methods that are tuned with the true constants, in evaluations of F."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import mso_jax as mso
from benchmarks import games
from benchmarks.timing import row, table

BUDGET = 100_000
STEPS = (0.1, 0.3, 0.5, 0.6, 0.7, 0.85, 0.99, 1.5, 3)  # times 1/L; L is global, so longer steps may win
RIVALS = {
    "EG": lambda step, rho, relaxation: mso.extragradient(step),
    "optimistic": lambda step, rho, relaxation: optax.optimistic_gradient_descent(step),
    "AdaptiveEG+": mso.adaptive_eg_plus,
    "MDEG": mso.mdeg,
}


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def rival_evals(name, operator, static_args, args, starts, setting, tol, budget):
    solved = mso.solve_batch(operator, starts, RIVALS[name](*setting), (*static_args, *args), tol=tol, max_evals=budget)
    return jnp.median(jnp.where(solved.converged, solved.evals, 10**9))


def best_rival(case):
    """The least median over every rival and setting. Each run's budget is the best so far."""
    static = tuple(itertools.takewhile(callable, case.args))
    rhos = {0.0, case.rho, max(case.rho, -0.5 / case.lipschitz)}
    for budget in (1000, 10_000, BUDGET):
        winner = None
        for name in RIVALS:
            extras = itertools.product(rhos, (1.0, 1.5)) if name in ("AdaptiveEG+", "MDEG") else [(0.0, 1.0)]
            for (rho, relaxation), step in itertools.product(extras, STEPS):
                setting = (step / case.lipschitz, rho, relaxation)
                evals = rival_evals(
                    name, case.operator, static, case.args[len(static) :], case.starts, setting, case.tol, budget
                )
                if evals < budget:
                    budget, winner = int(evals), name
        if winner:
            return budget, winner
    return BUDGET, None


def auto_eg():
    table(
        "Median evaluations to a residual of 1e-6, float64", "problem", "auto_eg", "solved", "best tuned rival", "ratio"
    )
    ratios = []
    with jax.enable_x64():
        for case in itertools.chain(games.planar_cases(1000), games.linear_cases(3)):
            solved = mso.solve_batch(case.operator, case.starts, mso.auto_eg(), case.args, tol=case.tol)
            ours, (theirs, name) = int(np.median(solved.evals)), best_rival(case._replace(starts=case.starts[:101]))
            ratios += [theirs / ours] if name else []
            rival = f"{theirs} ({name})" if name else f"none within {BUDGET}"
            row(case.name, ours, f"{solved.converged.mean():.1%}", rival, f"{theirs / ours:.2f}" if name else "")
    row("geometric mean, where a rival converges", "", "", "", f"{np.exp(np.mean(np.log(ratios))):.2f}")
