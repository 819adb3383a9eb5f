"""Cooper's ExtraSGD and optimistix's Newton on the same problems, and the methods under noise."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import mso_jax as mso
from benchmarks.timing import duration, row, side_by_side, table

TOL, BUDGET = 1e-4, 2000

# The same operators as polynomials in x and y, so that PyTorch needs no autograd for them.
FIELDS = {
    "quadratic": lambda x, y: ((2 / 3) ** 0.5 * y - x / 3**0.5, -((2 / 3) ** 0.5) * x - y / 3**0.5),
    "polar game": lambda x, y: ((pull := (x * x + y * y - 1) * (x * x + y * y - 9 / 16)) * x - y, pull * y + x),
    "Forsaken": lambda x, y: (y - 0.45 + x / 2 - 2 * x**3 + x**5, y / 2 - 2 * y**3 + y**5 - x),
    "GlobalForsaken": lambda x, y: (
        y + (4 * x**4 / 7 - 4 * x * x / 3 + 2 / 3) * x,
        (4 * y**4 / 7 - 4 * y * y / 3 + 2 / 3) * y - x,
    ),
    "wells": lambda x, y: (4 * x * (x * x - 1), 4 * y * (y * y - 1)),
}


def cooper_solve(problem, starts):
    """All starts as one tensor, with the step 0.9 / L, until all are solved or the budget is spent."""
    import torch
    from cooper.optim import ExtraSGD

    z = torch.tensor(np.asarray(starts).T.copy(), requires_grad=True)
    optimizer = ExtraSGD([z], lr=0.9 / problem.lipschitz)
    for evals in range(BUDGET):
        z.grad = torch.stack(FIELDS[problem.name](*z.detach()))
        if evals % 20 == 0 and not (torch.hypot(*z.grad) > TOL).any():
            break
        optimizer.step() if evals % 2 else optimizer.extrapolation()
    return z.detach().numpy().T


def libraries():
    import optimistix

    table(
        "65,536 starts, float32: time (share that ends at an equilibrium)",
        "problem",
        "solve_batch",
        "Cooper ExtraSGD",
        "optimistix Newton",
    )
    problems = mso.problems
    for problem in (
        problems.quadratic(),
        problems.polar(),
        problems.forsaken(),
        problems.global_forsaken(),
        problems.wells(),
    ):
        starts, F = problem.box.sample(jax.random.key(0), 65_536), problem.operator
        solver = optimistix.Newton(rtol=TOL, atol=TOL)
        newton = jax.jit(
            jax.vmap(
                lambda z, F=F, solver=solver: (
                    optimistix.root_find(lambda z, _: F(z), solver, z, max_steps=100, throw=False).value
                )
            )
        )
        timings = side_by_side(
            lambda F=F, starts=starts: mso.solve_batch(F, starts, tol=TOL, max_evals=BUDGET).value,
            lambda problem=problem, starts=starts: cooper_solve(problem, starts),
            lambda newton=newton, starts=starts: newton(starts),
            least=1,
        )
        gaps = [
            np.abs(np.asarray(timing.result)[:, None] - problem.solutions).max(axis=2).min(axis=1) for timing in timings
        ]
        row(
            problem.name, *(f"{duration(timing.run)} ({np.mean(gap < 1e-2):.1%})" for timing, gap in zip(timings, gaps))
        )


def noise(gradients=20_000, deviation=0.1):
    """A bare optax loop on GlobalForsaken, with fresh Gaussian noise in each evaluation."""
    problem = mso.problems.global_forsaken()
    step = 0.9 / problem.lipschitz
    decaying = lambda iteration: step / (1 + iteration / 50)
    methods = {
        "extragradient, constant step": mso.extragradient(step),
        "extragradient, decaying step": mso.extragradient(decaying),
        "eg_plus, constant step and decaying update": mso.eg_plus(step, lambda iteration: decaying(iteration) / 2),
        "adaptive_eg_plus": mso.adaptive_eg_plus(step, problem.rho),
        "mdeg": mso.mdeg(step),
        "auto_eg": mso.auto_eg(),
    }
    table(
        f"GlobalForsaken with noise of deviation {deviation}, {gradients:,} evaluations, 256 starts",
        "method",
        "median distance",
    )
    for name, tx in methods.items():

        def run(z, key, tx=tx):
            def update(carry, key):
                z, state = carry
                updates, state = tx.update(problem.operator(z) + deviation * jax.random.normal(key, (2,)), state, z)
                return (z + updates, state), None

            (z, state), _ = jax.lax.scan(update, (z, tx.init(z)), jax.random.split(key, gradients))
            return optax.tree.norm(mso.iterate(state, z))

        ends = jax.jit(jax.vmap(run))(
            problem.box.sample(jax.random.key(0), 256), jax.random.split(jax.random.key(1), 256)
        )
        row(name, f"{jnp.median(jnp.nan_to_num(ends, nan=jnp.inf)):.2g}")


def gan():
    from examples import gan

    print("\n### A GAN on a ring of 8 Gaussians, 20,000 gradients\n")
    gan.main()
