"""`find_minima` against SciPy on the 121 minima of the two-dimensional Rastrigin function."""

import jax
import numpy as np
from scipy import optimize
from scipy.stats import qmc

import mso_jax as mso
from benchmarks.niching import rastrigin
from benchmarks.timing import duration, row, side_by_side, table

BOUNDS, MINIMA = [(-5.12, 5.12)] * 2, 121


def value(x):
    return np.sum(x**2 - 10 * np.cos(2 * np.pi * x) + 10)


def gradient(x):
    return 2 * x + 20 * np.pi * np.sin(2 * np.pi * x)


def basins(points):
    return {tuple(np.round(point)) for point in points if np.abs(gradient(point)).max() < 0.1}


def lbfgsb_loop(seed):
    """Stops at the very start that completes the list, which no real search could know."""
    found = set()
    for count, start in enumerate(qmc.scale(qmc.Sobol(2, rng=seed).random(2**14), *np.transpose(BOUNDS)), 1):
        found |= basins([optimize.minimize(value, start, jac=gradient, method="L-BFGS-B", bounds=BOUNDS).x])
        if len(found) == MINIMA:
            return count, MINIMA
    return count, len(found)


def shgo(samples):
    result = optimize.shgo(value, BOUNDS, n=samples, sampling_method="sobol", options={"jac": gradient})
    return samples, len(basins(result.xl))


def minima():
    seeds = sorted(range(5), key=lambda seed: lbfgsb_loop(seed)[0])
    samples = next((2**power for power in range(8, 15) if shgo(2**power)[1] == MINIMA), 2**14)

    def ours(x64):
        with jax.enable_x64(x64):
            found = mso.find_minima(rastrigin, mso.Box(*np.transpose(BOUNDS)), jax.random.key(0))
        return found.starts, len(found)

    names = ("find_minima, float32", "find_minima, float64", "L-BFGS-B loop, median of 5 seeds", "shgo")
    timings = side_by_side(
        lambda: ours(False), lambda: ours(True), lambda: lbfgsb_loop(seeds[2]), lambda: shgo(samples), least=7
    )
    table("All minima of Rastrigin", "method", "starts", "minima", "time", "over find_minima", "first call")
    for name, timing in zip(names, timings):
        row(name, *timing.result, duration(timing.run), f"{timing.run / timings[0].run:.1f}x", duration(timing.first))
