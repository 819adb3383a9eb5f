"""`find_minima` on the CEC 2013 niching problems (Li, Engelbrecht and Epitropakis), at their budgets."""

import csv
import time

import jax
import jax.numpy as jnp
import numpy as np

import mso_jax as mso
from benchmarks.timing import data_folder, duration, row, table

ACCURACY = 1e-4


def trap(x):
    knots = jnp.array([0, 2.5, 5, 7.5, 12.5, 17.5, 22.5, 27.5, 30])
    return jnp.interp(x[0], knots, jnp.array([200.0, 0, 160, 0, 140, 0, 160, 0, 200]))


def decreasing_maxima(x):
    return jnp.exp(-2 * jnp.log(2) * ((x[0] - 0.08) / 0.854) ** 2) * jnp.sin(5 * jnp.pi * (x[0] ** 0.75 - 0.05)) ** 6


def camel_back(z):
    x, y = z
    return -((4 - 2.1 * x**2 + x**4 / 3) * x**2 + x * y + (4 * y**2 - 4) * y**2)


def shubert(x):
    return -jnp.prod(sum(j * jnp.cos((j + 1) * x + j) for j in range(1, 6)))


def vincent(x):
    return jnp.mean(jnp.sin(10 * jnp.log(x)))


SIMPLE = [
    trap,
    lambda x: jnp.sin(5 * jnp.pi * x[0]) ** 6,
    decreasing_maxima,
    lambda x: 200 - (x[0] ** 2 + x[1] - 11) ** 2 - (x[0] + x[1] ** 2 - 7) ** 2,
    camel_back,
    shubert,
    vincent,
    shubert,
    vincent,
    lambda x: -jnp.sum(10 + 9 * jnp.cos(2 * jnp.pi * jnp.array([3, 4]) * x)),
]


def sphere(x):
    return jnp.sum(x**2)


def rastrigin(x):
    return jnp.sum(x**2 - 10 * jnp.cos(2 * jnp.pi * x) + 10)


def griewank(x):
    return jnp.sum(x**2) / 4000 - jnp.prod(jnp.cos(x / jnp.sqrt(jnp.arange(1, x.size + 1)))) + 1


def weierstrass(x):
    k = np.arange(21)
    return jnp.sum(0.5**k * (jnp.cos(2 * jnp.pi * 3.0**k * (x[:, None] + 0.5)) + 1))


def griewank_of_rosenbrock(x):
    inner = 100 * ((x + 1) ** 2 - jnp.roll(x + 1, -1)) ** 2 + x**2
    return jnp.sum(1 + inner**2 / 4000 - jnp.cos(inner))


# Each base function appears twice; then the widths and the stretches of all components.
COMPOSITIONS = {
    "CF1": ([griewank, weierstrass, sphere], [1] * 6, [1, 1, 8, 8, 1 / 5, 1 / 5]),
    "CF2": ([rastrigin, weierstrass, griewank, sphere], [1] * 8, [1, 1, 10, 10, 1 / 10, 1 / 10, 1 / 7, 1 / 7]),
    "CF3": ([griewank_of_rosenbrock, weierstrass, griewank], [1, 1, 2, 2, 2, 2], [1 / 4, 1 / 10, 2, 1, 2, 5]),
    "CF4": (
        [rastrigin, griewank_of_rosenbrock, weierstrass, griewank],
        [1, 1, 1, 1, 1, 2, 2, 2],
        [4, 1, 4, 1, 1 / 10, 1 / 5, 1 / 10, 1 / 40],
    ),
}


def composition(name, size, data):
    bases, widths, stretches = COMPOSITIONS[name]
    count, widths, stretches = len(widths), np.array(widths), np.array(stretches)[:, None]
    shifts = np.loadtxt(data / "optima.dat")[:count, :size]
    rotations = np.tile(np.eye(size), (count, 1, 1))
    if name in ("CF3", "CF4"):
        rotations = np.loadtxt(data / f"{name}_M_D{size}.dat").reshape(-1, size, size)[:count]

    def components(offsets):
        turned = jnp.einsum("ij,ijk->ik", offsets / stretches, rotations).reshape(-1, 2, size)
        return jnp.concatenate([jax.vmap(base)(pair) for base, pair in zip(bases, turned)])

    peaks = components(np.full((count, size), 5.0))

    def f(x):
        weights = jnp.exp(-jnp.sum((x - shifts) ** 2, axis=1) / (2 * size * widths**2))
        weights = jnp.where(weights == weights.max(), weights, weights * (1 - weights.max() ** 10))
        return -2000 * jnp.sum(weights * components(x - shifts) / peaks) / weights.sum()

    return f


def count_optima(points, heights, optimum, radius):
    """The official count, for points that are sorted best first."""
    kept = []
    for point in points[np.abs(heights - optimum) <= ACCURACY]:
        if all(np.linalg.norm(point - other) > radius for other in kept):
            kept.append(point)
    return len(kept)


def peak_ratio(problem, folder, seeds):
    number, size = int(problem["problem"]), int(problem["dimension"])
    f = SIMPLE[number - 1] if number <= 10 else composition(problem["name"], size, folder / "data")
    lower, upper = (np.array(problem[side].split(), float) * np.ones(size) for side in ("lower", "upper"))
    budget, known = int(problem["max_evaluations"]), int(problem["global_optima"])
    negated, ratios, evals = (lambda x: -f(x)), [], []
    for seed in range(seeds):
        found = mso.find_minima(negated, mso.Box(lower, upper), jax.random.key(seed), max_evals=budget)
        count = count_optima(
            found.points, -found.values, float(problem["optimum_value"]), float(problem["niche_radius"])
        )
        ratios.append(min(count, known) / known)
        evals.append(found.evals)
    return float(np.mean(ratios)), max(evals)


def read_problems(folder):
    with (folder / "problems.csv").open() as file:
        return list(csv.DictReader(file))


def report(first, last, seeds):
    if (folder := data_folder("niching")) is None:
        return
    table(
        f"CEC 2013 niching, seeds: {seeds}", "problem", "variables", "peak ratio", "most evals", "budget", "time a run"
    )
    ratios = []
    with jax.enable_x64():
        for problem in read_problems(folder)[first - 1 : last]:
            began = time.perf_counter()
            ratio, evals = peak_ratio(problem, folder, seeds)
            ratios.append(ratio)
            name, seconds = f"{problem['problem']} {problem['name']}", (time.perf_counter() - began) / seeds
            row(name, problem["dimension"], ratio, evals, problem["max_evaluations"], duration(seconds))
    row("mean", "", float(np.mean(ratios)), "", "", "")


def simple():
    report(1, 10, seeds=5)


def compositions():
    report(11, 20, seeds=5)
