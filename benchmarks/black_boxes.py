"""`black_box` against SciPy's global optimisers, on standard test functions written from their formulas."""

import contextlib
import time

import jax
import numpy as np
from numpy import cos, exp, pi, sin, sqrt
from scipy import optimize

import mso_jax as mso
from benchmarks.timing import duration, row, table

CALLS, ACCURACY = 10_000, 1e-4


def index(x):
    return np.arange(1, len(x) + 1)


def ackley(x):
    return 20 + np.e - 20 * exp(-0.2 * sqrt(np.mean(x**2))) - exp(np.mean(cos(2 * pi * x)))


def rastrigin(x):
    return np.sum(x**2 - 10 * cos(2 * pi * x) + 10)


def griewank(x):
    return 1 + x @ x / 4000 - np.prod(cos(x / sqrt(index(x))))


def schwefel(x):
    return 418.9828872724338 * len(x) - x @ sin(sqrt(abs(x)))


def rosenbrock(x):
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def levy(x):
    w = 1 + (x - 1) / 4
    inner = np.sum((w[:-1] - 1) ** 2 * (1 + 10 * sin(pi * w[:-1] + 1) ** 2))
    return sin(pi * w[0]) ** 2 + inner + (w[-1] - 1) ** 2 * (1 + sin(2 * pi * w[-1]) ** 2)


def michalewicz(x):
    return -np.sum(sin(x) * sin(index(x) * x**2 / pi) ** 20)


def weierstrass(x):
    k = np.arange(21)
    return np.sum(0.5**k * (cos(2 * pi * 3.0**k * (x[:, None] + 0.5)) + 1))


def goldstein_price(x, y):
    first = 1 + (x + y + 1) ** 2 * (19 - 14 * x + 3 * x**2 - 14 * y + 6 * x * y + 3 * y**2)
    return first * (30 + (2 * x - 3 * y) ** 2 * (18 - 32 * x + 12 * x**2 + 48 * y - 36 * x * y + 27 * y**2))


def hartmann(x):
    A = np.array([[3, 10, 30], [0.1, 10, 35], [3, 10, 30], [0.1, 10, 35]])
    P = np.array([[3689, 1170, 2673], [4699, 4387, 7470], [1091, 8732, 5547], [381, 5743, 8828]]) / 1e4
    return -np.array([1, 1.2, 3, 3.2]) @ exp(-np.sum(A * (x - P) ** 2, axis=1))


def shekel(x):
    wells = np.array([[4, 4, 4, 4], [1, 1, 1, 1], [8, 8, 8, 8], [6, 6, 6, 6], [3, 7, 3, 7]])
    return -np.sum(1 / (np.sum((x - wells) ** 2, axis=1) + np.array([0.1, 0.2, 0.2, 0.4, 0.4])))


def colville(a, b, c, d):
    valleys = 100 * (a**2 - b) ** 2 + (a - 1) ** 2 + (c - 1) ** 2 + 90 * (c**2 - d) ** 2
    return valleys + 10.1 * ((b - 1) ** 2 + (d - 1) ** 2) + 19.8 * (b - 1) * (d - 1)


def trefethen(x, y):
    waves = exp(sin(50 * x)) + sin(60 * exp(y)) + sin(70 * sin(x)) + sin(sin(80 * y)) - sin(10 * (x + y))
    return waves + (x**2 + y**2) / 4


def whitley(x):
    inner = 100 * (x[:, None] ** 2 - x) ** 2 + (1 - x) ** 2
    return np.sum(inner**2 / 4000 - cos(inner) + 1)


def eggholder(x, y):
    return -(y + 47) * sin(sqrt(abs(x / 2 + y + 47))) - x * sin(sqrt(abs(x - y - 47)))


def branin(x, y):
    return (y - 5.1 / (4 * pi**2) * x**2 + 5 / pi * x - 6) ** 2 + 10 * (1 - 1 / (8 * pi)) * cos(x) + 10


def apart(f):
    return lambda x: f(*x)


def turned(f, size):
    """So that no coordinate can be searched alone."""
    rotation = np.linalg.qr(np.random.default_rng(size).normal(size=(size, size)))[0]
    return lambda x: f(rotation @ x)


# Name, function, variables, lower, upper, least value. A box that is symmetric about its minimum is moved off it.
FUNCTIONS = [
    ("Ackley", ackley, 2, -25, 35, 0),
    ("Ackley", ackley, 10, -25, 35, 0),
    ("Alpine 1", lambda x: np.sum(abs(x * sin(x) + 0.1 * x)), 5, -8, 10, 0),
    ("Alpine 2", lambda x: -np.prod(sqrt(x) * sin(x)), 5, 0, 10, -(2.8081311800070**5)),
    ("Beale", apart(lambda x, y: np.sum(([1.5, 2.25, 2.625] - x + x * y ** np.arange(1, 4)) ** 2)), 2, -4.5, 4.5, 0),
    (
        "Bohachevsky",
        apart(lambda x, y: x**2 + 2 * y**2 - 0.3 * cos(3 * pi * x) - 0.4 * cos(4 * pi * y) + 0.7),
        2,
        -80,
        100,
        0,
    ),
    ("Branin", apart(branin), 2, [-5, 0], [10, 15], 0.3978873577),
    ("Bukin 6", apart(lambda x, y: 100 * sqrt(abs(y - 0.01 * x**2)) + 0.01 * abs(x + 10)), 2, [-15, -3], [-5, 3], 0),
    (
        "Camel, six humps",
        apart(lambda x, y: (4 - 2.1 * x**2 + x**4 / 3) * x**2 + x * y + (4 * y**2 - 4) * y**2),
        2,
        -5,
        5,
        -1.0316284535,
    ),
    ("Colville", apart(colville), 4, -10, 10, 0),
    (
        "Cross in tray",
        apart(lambda x, y: -1e-4 * (abs(sin(x) * sin(y) * exp(abs(100 - np.hypot(x, y) / pi))) + 1) ** 0.1),
        2,
        -10,
        10,
        -2.0626118708,
    ),
    ("Dixon-Price", lambda x: (x[0] - 1) ** 2 + index(x)[1:] @ (2 * x[1:] ** 2 - x[:-1]) ** 2, 6, -10, 10, 0),
    ("Drop wave", lambda x: -(1 + cos(12 * sqrt(x @ x))) / (0.5 * x @ x + 2), 2, -4, 5.12, -1),
    ("Easom", lambda x: -np.prod(cos(x)) * exp(-np.sum((x - pi) ** 2)), 2, -100, 100, -1),
    ("Eggholder", apart(eggholder), 2, -512, 512, -959.6406627),
    ("Goldstein-Price", apart(goldstein_price), 2, -2, 2, 3),
    ("Griewank", griewank, 2, -500, 600, 0),
    ("Griewank", griewank, 10, -500, 600, 0),
    ("Hartmann", hartmann, 3, 0, 1, -3.8627798),
    (
        "Holder table",
        apart(lambda x, y: -abs(sin(x) * cos(y) * exp(abs(1 - np.hypot(x, y) / pi)))),
        2,
        -10,
        10,
        -19.2085025679,
    ),
    ("Levy", levy, 10, -10, 10, 0),
    ("Michalewicz", michalewicz, 5, 0, pi, -4.687658),
    ("Michalewicz", michalewicz, 10, 0, pi, -9.6601517),
    (
        "Perm",
        lambda x: sum(np.sum((index(x) ** k + 0.5) * ((x / index(x)) ** k - 1)) ** 2 for k in index(x)),
        4,
        -4,
        5,
        0,
    ),
    (
        "Powell",
        apart(lambda a, b, c, d: (a + 10 * b) ** 2 + 5 * (c - d) ** 2 + (b - 2 * c) ** 4 + 10 * (a - d) ** 4),
        4,
        -4,
        5,
        0,
    ),
    ("Rastrigin", rastrigin, 2, -4, 5.12, 0),
    ("Rastrigin", rastrigin, 10, -4, 5.12, 0),
    ("Rastrigin, turned", turned(rastrigin, 4), 4, -4, 5.12, 0),
    ("Rosenbrock", rosenbrock, 10, -5, 10, 0),
    ("Salomon", lambda x: 1 - cos(2 * pi * sqrt(x @ x)) + 0.1 * sqrt(x @ x), 2, -80, 100, 0),
    (
        "Schaffer 2",
        apart(lambda x, y: 0.5 + (sin(x**2 - y**2) ** 2 - 0.5) / (1 + 0.001 * (x**2 + y**2)) ** 2),
        2,
        -80,
        100,
        0,
    ),
    ("Schwefel", schwefel, 2, -500, 500, 0),
    ("Schwefel", schwefel, 10, -500, 500, 0),
    ("Schwefel 2.21", lambda x: abs(x).max(), 5, -80, 100, 0),
    ("Schwefel 2.22", lambda x: abs(x).sum() + abs(x).prod(), 5, -8, 10, 0),
    ("Shekel", shekel, 4, 0, 10, -10.1531997),
    ("Shubert", lambda x: np.prod(sum(j * cos((j + 1) * x + j) for j in range(1, 6))), 2, -10, 10, -186.7309088),
    ("Step", lambda x: np.sum(np.floor(x + 0.5) ** 2), 5, -80, 100, 0),
    ("Styblinski-Tang", lambda x: np.sum(x**4 - 16 * x**2 + 5 * x) / 2, 10, -5, 5, -391.6616570),
    ("Trefethen", apart(trefethen), 2, -1, 1, -3.3068686475),
    ("Trid", lambda x: np.sum((x - 1) ** 2) - x[1:] @ x[:-1], 10, -100, 100, -210),
    ("Weierstrass", weierstrass, 2, -0.4, 0.5, 0),
    ("Weierstrass", weierstrass, 5, -0.4, 0.5, 0),
    ("Whitley", whitley, 3, -10.24, 10.24, 0),
    ("Zakharov", lambda x: x @ x + (index(x) @ x / 2) ** 2 + (index(x) @ x / 2) ** 4, 10, -5, 10, 0),
]


class OutOfCalls(Exception):
    pass


def ours(f, bounds, seed):
    """Only a listed minimum counts."""
    found = mso.find_minima(mso.black_box(f), mso.Box(*bounds.T), jax.random.key(seed), max_evals=CALLS)
    return found.values.min(initial=np.inf)


def restarted(optimiser):
    """The lowest value of any call counts, and an optimiser that stops early starts again."""

    def least(f, bounds, seed):
        values, random = [], np.random.default_rng(seed)

        def counted(x):
            if len(values) == CALLS:
                raise OutOfCalls
            values.append(f(x))
            return values[-1]

        with contextlib.suppress(OutOfCalls):
            while True:
                optimiser(counted, bounds, rng=random)
        return min(values)

    return least


METHODS = {
    "find_minima": ours,
    "dual_annealing": restarted(optimize.dual_annealing),
    "differential_evolution": restarted(optimize.differential_evolution),
}


def successes(seeds=3, methods=METHODS):
    table(
        f"Global minima in {CALLS:,} calls, {len(FUNCTIONS)} functions",
        "method",
        "found, for each seed",
        "time a function",
        "missed",
    )
    for name, method in methods.items():
        began, missed = time.perf_counter(), [[] for _ in range(seeds)]
        for title, f, size, lower, upper, least in FUNCTIONS:
            bounds = np.column_stack([lower * np.ones(size), upper * np.ones(size)])
            for seed in range(seeds):
                if not method(f, bounds, seed) <= least + ACCURACY * max(1, abs(least)):
                    missed[seed].append(f"{title} ({size})")
        seconds = (time.perf_counter() - began) / seeds / len(FUNCTIONS)
        found = ", ".join(str(len(FUNCTIONS) - len(misses)) for misses in missed)
        row(name, found, duration(seconds), ", ".join(sorted(set().union(*missed))))
