"""Generated solves with known answers, to count how often CONVERGED is false. The tests run a slice."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

import mso_jax as mso
from benchmarks.timing import row, table

# Each acts on the error w = (z - solution) / unit. Those with no zero replace the first row of a linear F.
SOLVABLE = ["linear", "cubic", "saturating", "kinked", "rational"]
HOPELESS = ["pole", "ripple", "bell", "sigmoid", "parabola", "jump", "infeasible"]
KINDS = SOLVABLE + HOPELESS


def operator(z, task):
    w = (z - task["solution"]) / task["unit"]
    linear, first = task["matrix"] @ w, w[0]
    solvable = [linear, linear + w**3, linear + jnp.tanh(w), linear + jnp.maximum(w, 0), linear + w / (4 - jnp.abs(w))]
    hopeless = [1 / (first + 1e-3), jnp.sin(first) + 1.5, 1 / (1 + first**2), jax.nn.sigmoid(first), first**2 + 1]
    hopeless += [jnp.where(first > 0, 1.0, -1.0) + first, -1 - linear[-1] ** 2]
    is_first = jnp.arange(len(z)) == 0
    fields = solvable + [jnp.where(is_first, value, linear) for value in hopeless]
    return task["gain"] * (jax.lax.select_n(task["kind"], *fields) + task["normal"])


def tasks(random, count, size, dtype, bounded):
    """Starts and tasks. With `bounded`, z >= 0, and some coordinates of a solution lie on that bound."""
    draw = lambda low, high, *shape: 10 ** (random.uniform(low, high, (count, *shape)) * sometimes(len(shape)))
    sometimes = lambda axes: random.random((count, *[1] * axes)) < 0.7
    turn = np.linalg.qr(random.normal(size=(count, size, size)))[0]
    spectrum = draw(-10, 0, 1) ** np.linspace(0, 1, size)
    spin = random.normal(size=(count, size, size)) * np.sqrt(spectrum[:, None] * spectrum[:, :, None]) * sometimes(2)
    matrix = turn @ (spectrum[:, None] * np.eye(size) + spin - spin.mT) @ turn.mT
    unit, kind = draw(-4, 4, size), random.integers(len(KINDS), size=count)
    solution = unit * draw(0, 3 if dtype == "float32" else 6, size) * random.choice([-1, 0, 1, 1], (count, size))
    normal = np.zeros((count, size))
    if bounded:
        # A bound gives the other hopeless kinds a solution.
        kind = np.where(kind < len(SOLVABLE), kind, KINDS.index("infeasible"))
        solution = np.abs(solution)
        normal = (solution == 0) * random.choice([0, 1], (count, size)) * (kind < len(SOLVABLE))[:, None]
    gain = np.where(sometimes(1), 1 / unit, draw(-4, 4, size)) * draw(-3, 3, 1)
    start = np.where(random.random((count, 1)) < 0.9, solution + unit * random.uniform(-2, 2, (count, size)), 0)
    task = {"matrix": matrix, "unit": unit, "solution": solution, "gain": gain, "normal": normal}
    # Past its poles the rational kind has other zeros.
    kind = np.where((kind == KINDS.index("rational")) & (start == 0).all(axis=1), 0, kind)
    return start.astype(dtype), {"kind": kind.astype("i4")} | {name: x.astype(dtype) for name, x in task.items()}


def _is_near_a_solution(w, free, kind, matrix, normal):
    """By Newton's method in NumPy, on the face of the domain that w lies on."""
    refined = w.copy()
    for _ in range(20):
        v, room = refined, 4 - np.abs(refined)
        terms = [
            (0, 0),
            (v**3, 3 * v**2),
            (np.tanh(v), 1 - np.tanh(v) ** 2),
            (np.maximum(v, 0), v > 0),
            (v / room, 4 / room**2),
        ]
        value, slope = matrix @ v + terms[kind][0] + normal, matrix + terms[kind][1] * np.eye(len(v))
        step = np.linalg.solve(slope[free][:, free], value[free])
        refined[free] -= step
    scale = np.maximum(np.abs(refined), 1)
    return (
        np.all(np.abs(refined - w) <= 0.01 * scale)
        and np.all(np.abs(step) <= 1e-4 * scale[free])
        and np.all(value[~free] >= 0)
    )


def outcomes(count, size, dtype, bounded, method=None, seed=0, max_evals=3000):
    """For each solve: its kind, whether it is CONVERGED, and whether it is within 1% of a solution."""
    max_evals = max(max_evals, 100 * size)
    starts, task = tasks(np.random.default_rng([seed, size]), count, size, dtype, bounded)
    with jax.enable_x64(dtype == "float64"):
        domain = mso.Box(0, np.inf) if bounded else None
        solved = mso.solve_batch(operator, starts, method, (task,), domain, max_evals=max_evals, args_axes=0)
    error = (np.asarray(solved.value, float) - task["solution"]) / task["unit"]
    is_right = (np.abs(error).max(axis=1) <= 0.01) & (task["kind"] < len(SOLVABLE))
    # There can be other solutions: beyond a pole, and on a bound once rounding has made the matrix indefinite.
    for lane in np.flatnonzero(np.asarray(solved.converged) & ~is_right & (task["kind"] < len(SOLVABLE))):
        free = ~(bounded & (np.asarray(solved.value)[lane] == 0))
        is_right[lane] = _is_near_a_solution(
            error[lane], free, *(task[name][lane] for name in ("kind", "matrix", "normal"))
        )
    return task["kind"], np.asarray(solved.converged), is_right


def solves(seed=1):
    header = "method", "dtype", "solves", "with a solution", "of which solved", "falsely converged"
    table("Generated solves of 2 to 150 variables, with and without bounds", *header)
    default = [(12, 150, False), (1500, 8, False), (1000, 8, True), (5000, 3, True), (20_000, 2, False)]
    methods = {"default": (None, default), "auto_eg": (mso.auto_eg(), [(25_000, 2, False)])}
    for (name, (method, groups)), dtype in itertools.product(methods.items(), ("float32", "float64")):
        runs = [outcomes(count, size, dtype, bounded, method, seed) for count, size, bounded in groups]
        kind, converged, is_right = map(np.concatenate, zip(*runs))
        solvable = kind < len(SOLVABLE)
        share = f"{np.mean((converged & is_right)[solvable]):.1%}"
        row(name, dtype, len(kind), int(solvable.sum()), share, int(np.sum(converged & ~is_right)))
