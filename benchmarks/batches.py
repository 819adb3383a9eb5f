"""`solve_batch` against `jit(vmap(...))` of the same method."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import mso_jax as mso
from benchmarks.plain_jax import nested_mdeg, optax_loop, over_starts
from benchmarks.timing import duration, row, side_by_side, table

HEADER = ("plain", "mso_jax", "speed-up", "first call, plain", "first call, mso_jax")


def cells(plain, ours):
    return (
        duration(plain.run),
        duration(ours.run),
        f"{plain.run / ours.run:.2f}x",
        duration(plain.first),
        duration(ours.first),
    )


def coupled_forsaken(z):
    """Copies of Forsaken, with the players in the two halves of z."""
    x, y = jnp.split(z, 2)
    return jnp.concatenate([y - 0.45 + x / 2 - 2 * x**3 + x**5, y / 2 - 2 * y**3 + y**5 - x])


def dense_game(size):
    draws = np.random.default_rng(0).normal(size=(size, size)) / np.sqrt(8 * size)
    matrix = jnp.asarray(0.2 * np.eye(size) + 0.9 * (draws - draws.T))
    return lambda z: matrix @ z - 1


def warm_up():
    """Pays what only the first compilation in a process costs, so that no row is charged for it."""
    F = lambda z: z - 1
    over_starts(nested_mdeg(F, 0.5, 1e-3, 9))(jnp.zeros((3, 2)))
    mso.solve_batch(F, jnp.zeros((3, 2)), mso.mdeg(0.5))


def compare(F, starts, step, tol, max_evals, jitted):
    plain = over_starts(nested_mdeg(F, step, tol, max_evals))
    ours = lambda z: mso.solve_batch(F, z, mso.mdeg(step), tol=tol, max_evals=max_evals)
    ours = jax.jit(ours) if jitted else ours
    return side_by_side(lambda: plain(starts), lambda: ours(starts), seconds=0.5, least=1 if starts.size > 1e6 else 3)


def headline():
    warm_up()
    problem = mso.problems.forsaken()
    starts = problem.box.sample(jax.random.key(0), 65_536)
    table("MDEG on Forsaken, 65,536 starts, float32, tol 1e-4", "call", *HEADER, "largest difference")
    for name, jitted in (("eager", False), ("under jit", True)):
        plain, ours = compare(problem.operator, starts, 1 / problem.lipschitz, 1e-4, 5000, jitted)
        row(name, *cells(plain, ours), f"{np.abs(plain.result[0] - ours.result.value).max():.0e}")

    problem = mso.problems.global_forsaken()
    starts = problem.box.sample(jax.random.key(0), 65_536)
    optimistic = lambda rate: optax_loop(problem.operator, optax.optimistic_gradient_descent(rate), 1e-6, 1000)
    rates = jnp.linspace(0.1, 0.7, 25)
    slowest = jax.jit(jax.vmap(lambda rate: jax.vmap(lambda z: optimistic(rate)(z))(starts[:2048])))(rates)
    rate = float(rates[np.argmin(np.where(np.isfinite(slowest[0]).all((1, 2)), slowest[1].max(1), 10**6))])
    plain = over_starts(optimistic(rate))
    table(f"auto_eg against optimistic descent tuned to {rate:.3g}: GlobalForsaken, 65,536 starts, tol 1e-6", *HEADER)
    row(
        *cells(
            *side_by_side(
                lambda: plain(starts), lambda: mso.solve_batch(problem.operator, starts, mso.auto_eg(), tol=1e-6)
            )
        )
    )


def sizes():
    warm_up()
    table("MDEG, both under jit", "problem", "variables", "starts", *HEADER)
    forsaken = mso.problems.forsaken()
    cases = [("Forsaken", forsaken.operator, 2, count) for count in (1, 3, 30, 1000, 10_000, 10**6)]
    cases += [
        ("Forsaken copies", coupled_forsaken, *size) for size in ((4, 1), (8, 10_000), (100, 1), (100, 10), (100, 1000))
    ]
    cases += [("Forsaken copies", coupled_forsaken, 10_000, count) for count in (1, 4, 100)]
    cases += [
        ("dense game", dense_game(size), size, count)
        for size, count in ((10, 1), (10, 10_000), (100, 1000), (1000, 1), (1000, 300))
    ]
    for name, F, size, count in cases:
        starts = jax.random.uniform(jax.random.key(0), (count, size), minval=-1.5, maxval=1.5)
        step, budget = (0.9, 5000) if name == "dense game" else (1 / forsaken.lipschitz, 5000 if size == 2 else 400)
        row(name, size, count, *cells(*compare(F, starts, step, 1e-4, budget, jitted=True)))
