"""`find_minima` on constrained problems of CEC 2006, beside multi-start SLSQP."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import minimize

import mso_jax as mso
from benchmarks.timing import duration, row, side_by_side, table


def at_most(rows):
    return mso.Constraints(at_most=lambda x: jnp.stack(rows(*x)))


def g01_rows(a, b, c, d, e, f, g, h, i, j, k, m, _):
    pairs = [2 * a + 2 * b + j + k - 10, 2 * a + 2 * c + j + m - 10, 2 * b + 2 * c + k + m - 10]
    return [*pairs, j - 8 * a, k - 8 * b, m - 8 * c, j - 2 * d - e, k - 2 * f - g, m - 2 * h - i]


def g04_rows(a, b, c, d, e):
    u = 85.334407 + 0.0056858 * b * e + 0.0006262 * a * d - 0.0022053 * c * e
    v = 80.51249 + 0.0071317 * b * e + 0.0029955 * a * b + 0.0021813 * c**2
    w = 9.300961 + 0.0047026 * c * e + 0.0012547 * a * c + 0.0019085 * c * d
    return [u - 92, -u, v - 110, 90 - v, w - 25, 20 - w]


def g05_equalities(x):
    a, b, c, d = x
    sines = jnp.sin(jnp.array([[-c, -d], [c, c - d], [d, d - c]]) - 0.25).sum(axis=1)
    return 1000 * sines + jnp.array([894.8 - a, 894.8 - b, 1294.8])


def g09(x):
    a, b, c, d, e, f, g = x
    squares = (a - 10) ** 2 + 5 * (b - 12) ** 2 + c**4 + 3 * (d - 11) ** 2
    return squares + 10 * e**6 + 7 * f**2 + g**4 - 4 * f * g - 10 * f - 8 * g


def g09_rows(a, b, c, d, e, f, g):
    return [
        2 * a**2 + 3 * b**4 + c + 4 * d**2 + 5 * e - 127,
        7 * a + 3 * b + 10 * c**2 + d - e - 282,
        23 * a + b**2 + 6 * f**2 - 8 * g - 196,
        4 * a**2 + b**2 - 3 * a * b + 2 * c**2 + 5 * f - 11 * g,
    ]


def g10_rows(a, b, c, d, e, f, g, h):
    linear = [0.0025 * (d + f) - 1, 0.0025 * (e + g - d) - 1, 0.01 * (h - e) - 1]
    first = 833.33252 * d + 100 * a - a * f - 83333.333
    return [*linear, first, 1250 * (e - d) + b * (d - g), 1250000 + c * (e - h) - 2500 * e]


def g13_equalities(x):
    return jnp.array([x @ x - 10, x[1] * x[2] - 5 * x[3] * x[4], x[0] ** 3 + x[1] ** 3 + 1])


def g24_rows(x, y):
    return [-2 * x**4 + 8 * x**3 - 8 * x**2 + y - 2, -4 * x**4 + 32 * x**3 - 88 * x**2 + 96 * x + y - 36]


# The objective, the constraints, the box and the least value, with equalities held exactly.
CEC_2006 = {
    "g01": (
        lambda x: 5 * jnp.sum(x[:4] - x[:4] ** 2) - x[4:].sum(),
        at_most(g01_rows),
        mso.Box(0, [1] * 9 + [100] * 3 + [1]),
        -15,
    ),
    "g04": (
        lambda x: 5.3578547 * x[2] ** 2 + 0.8356891 * x[0] * x[4] + 37.293239 * x[0] - 40792.141,
        at_most(g04_rows),
        mso.Box([78, 33, 27, 27, 27], [102, 45, 45, 45, 45]),
        -30665.5387,
    ),
    "g05": (
        lambda x: 3 * x[0] + 1e-6 * x[0] ** 3 + 2 * x[1] + 2e-6 / 3 * x[1] ** 3,
        mso.Constraints(g05_equalities, lambda x: jnp.array([x[2] - x[3], x[3] - x[2]]) - 0.55),
        mso.Box([0, 0, -0.55, -0.55], [1200, 1200, 0.55, 0.55]),
        5126.4981,
    ),
    "g06": (
        lambda x: (x[0] - 10) ** 3 + (x[1] - 20) ** 3,
        at_most(lambda x, y: [100 - (x - 5) ** 2 - (y - 5) ** 2, (x - 6) ** 2 + (y - 5) ** 2 - 82.81]),
        mso.Box([13, 0], 100),
        -6961.81388,
    ),
    "g08": (
        lambda x: -(jnp.sin(2 * jnp.pi * x[0]) ** 3) * jnp.sin(2 * jnp.pi * x[1]) / (x[0] ** 3 * x.sum()),
        at_most(lambda x, y: [x**2 - y + 1, 1 - x + (y - 4) ** 2]),
        mso.Box([0, 0], 10),
        -0.09582504,
    ),
    "g09": (g09, at_most(g09_rows), mso.Box(np.full(7, -10), 10), 680.630057),
    "g10": (
        lambda x: x[:3].sum(),
        at_most(g10_rows),
        mso.Box([100, 1000, 1000] + [10] * 5, [10_000] * 3 + [1000] * 5),
        7049.24802,
    ),
    "g11": (
        lambda x: x[0] ** 2 + (x[1] - 1) ** 2,
        mso.Constraints(equal=lambda x: x[1] - x[0] ** 2),
        mso.Box([-1, -1], 1),
        0.75,
    ),
    "g13": (
        lambda x: jnp.exp(x.prod()),
        mso.Constraints(equal=g13_equalities),
        mso.Box([-2.3, -2.3, -3.2, -3.2, -3.2], [2.3, 2.3, 3.2, 3.2, 3.2]),
        0.05394985,
    ),
    "g24": (lambda x: -x.sum(), at_most(g24_rows), mso.Box([0, 0], [3, 4]), -5.50801327),
}


def slsqp_from_many_starts(f, rules, box):
    """A function of the number of starts. It gives the least feasible value, and neither merges nor verifies."""
    kinds = [("eq", rules.equal), ("ineq", rules.at_most and (lambda x: -rules.at_most(x)))]
    given = [{"type": kind, "fun": jax.jit(g), "jac": jax.jit(jax.jacfwd(g))} for kind, g in kinds if g]
    both, violation, bounds = jax.jit(jax.value_and_grad(f)), jax.jit(rules.violation), np.transpose(box.bounds())

    def search(count):
        starts = np.random.default_rng(0).uniform(*box.bounds(), (count, len(bounds)))
        ends = [minimize(both, x, jac=True, method="SLSQP", bounds=bounds, constraints=given) for x in starts]
        return min((end.fun for end in ends if violation(end.x) < 1e-6), default=np.nan)

    return search


def cec_2006():
    header = "minima", "complete", "error of the best", "starts", "time", "first call"
    table("CEC 2006 in float64", "problem", *header, "SLSQP from 100 starts: error", "time")
    with jax.enable_x64():
        for name, (f, rules, box, best) in CEC_2006.items():
            peer = slsqp_from_many_starts(f, rules, box)
            ours, theirs = side_by_side(
                lambda f=f, box=box, rules=rules: mso.find_minima(f, box, jax.random.key(0), constraints=rules),
                lambda peer=peer: peer(100),
                least=1,
            )
            found, error = ours.result, lambda value, best=best: f"{abs(value / best - 1):.0e}"
            figures = len(found), found.complete, error(found.values.min(initial=np.inf)), found.starts
            row(name, *figures, duration(ours.run), duration(ours.first), error(theirs.result), duration(theirs.run))
