"""Problems as users bring them: raw units, bad conditioning and active constraints. The tests use them too."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import linprog

import mso_jax as mso


class Real(NamedTuple):
    operator: Callable
    start: Any
    domain: Any
    error: Callable  # of a point in NumPy, by an independent truth; about relative


def _distance(*solutions):
    flat = lambda z: np.hstack([np.ravel(leaf) for leaf in jax.tree.leaves(z)])
    return lambda z: min(np.max(np.abs(flat(z) - x) / np.where(np.equal(x, 0), 1, np.abs(x))) for x in solutions)


def mixed_units():
    F = mso.saddle_operator(lambda x, y: ((x - 1500) / 1000) ** 2 - (y - 1.5) ** 2)
    return Real(F, (1000.0, 1.0), None, _distance([1500, 1.5]))


def _least_squares(X, y):
    F = jax.grad(lambda w: jnp.sum((X @ w - y) ** 2))
    return Real(F, np.zeros(X.shape[1]), None, _distance(np.linalg.lstsq(X, y)[0]))


def line_through_years():
    years = np.arange(1990.0, 2021)
    return _least_squares(np.c_[np.ones(31), years], 5 + 2 * (years - 1990))


def steep_pair():
    def F(z, xp=jnp):
        return xp.stack([(z[0] + 3) * (z[1] ** 3 - 7) + 18, xp.sin(z[1] * xp.exp(z[0]) - 1)])

    return Real(F, np.array([0.07, 1.19]), None, lambda z: np.abs(F(z, np)).max() / 10)


def far_exponential():
    return Real(lambda z: jnp.exp(z) - 2, 50.0, None, _distance([np.log(2)]))


def mathiesen():
    def F(z):
        y, p1, p2, p3 = z
        income = 5 * p2 + 3 * p3
        return jnp.stack([p2 + p3 - p1, y - 0.9 * income / p1, 5 - y - 0.1 * income / p2, 3 - y])

    return Real(F, np.ones(4), mso.Box(0, np.inf), lambda z: _distance([3, 6, 5])([z[0], z[1] / z[2], z[3] / z[2]]))


def transport_dual(points=50, weight=0.001):
    cost = np.subtract.outer(*[np.linspace(0, 1, points)] * 2) ** 2
    source, target = np.full(points, 1 / points), np.arange(1, points + 1) * 2 / (points * (points + 1))

    def F(z, xp=jnp):
        plan = xp.exp((z[0][:, None] + z[1][None] - cost) / weight)
        return plan.sum(1) - source, plan.sum(0) - target

    return Real(F, (np.zeros(points), np.zeros(points)), None, lambda z: np.abs(F(z, np)).sum() / 2)


def rosenbrock(size=20):
    F = jax.grad(lambda x: jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2))
    return Real(F, np.resize([-1.2, 1], size), None, lambda z: np.abs(F(z)).max())  # it has two minima


def kojima_shindo():
    def F(z):
        a, b, c, d = z
        return jnp.stack(
            [
                3 * a**2 + 2 * a * b + 2 * b**2 + c + 3 * d - 6,
                2 * a**2 + a + b**2 + 10 * c + 2 * d - 2,
                3 * a**2 + a * b + 2 * b**2 + 2 * c + 9 * d - 9,
                a**2 + 3 * b**2 + 2 * c + 3 * d - 3,
            ]
        )

    return Real(F, np.ones(4), mso.Box(0, np.inf), _distance([1, 0, 3, 0], [6**0.5 / 2, 0, 0, 0.5]))


def quantal_response(precision=100, size=6):
    A = np.random.default_rng(0).normal(size=(size, size))

    def F(z):
        return z[0] - jax.nn.softmax(-precision * A @ z[1]), z[1] - jax.nn.softmax(precision * z[0] @ A)

    return Real(F, (np.full(size, 1 / size),) * 2, None, lambda z: np.abs(F(z)).max() / precision)


def game_value(A):
    rows, columns = A.shape
    limits = {"A_ub": np.c_[A.T, -np.ones(columns)], "b_ub": np.zeros(columns), "A_eq": [[1] * rows + [0]], "b_eq": [1]}
    return linprog([0] * rows + [1], **limits, bounds=[(0, None)] * rows + [(None, None)]).fun


def matrix_game(size=50, seed=0):
    A = np.random.default_rng(seed).normal(size=(size, size))
    F, start = (lambda z: (A @ z[1], -z[0] @ A)), (np.full(size, 1 / size),) * 2
    return Real(F, start, (mso.Simplex(size),) * 2, lambda z: (z[0] @ A).max() - (A @ z[1]).min())


def _diabetes():
    from sklearn.datasets import load_diabetes

    X, y = load_diabetes(return_X_y=True, scaled=False)
    return np.c_[np.ones(len(X)), X], y


def diabetes_least_squares():
    return _least_squares(*_diabetes())


def robust_regression(X=None, y=None):
    X, y = _diabetes() if X is None else (X, y)
    least = -linprog(y, A_eq=X.T, b_eq=np.zeros(X.shape[1]), bounds=(-1, 1)).fun
    F, start = mso.saddle_operator(lambda w, u: u @ (X @ w - y)), (np.zeros(X.shape[1]), np.zeros(len(X)))
    return Real(F, start, (None, mso.Box(-1, 1)), lambda z: np.abs(X @ z[0] - y).sum() / least - 1)


def group_robust_classifier():
    from sklearn.datasets import load_breast_cancer

    X, y = load_breast_cancer(return_X_y=True)
    groups = np.eye(4)[2 * y + (X[:, 1] > np.median(X[:, 1]))]
    X, signs = np.c_[np.ones(len(X)), X], 2 * y - 1
    losses = lambda w: jax.nn.softplus(-signs * (X @ w)) @ groups / groups.sum(0) + 1e-3 * w @ w

    def gap(z):
        """The worst group's loss, less a bound on the least that these weights allow."""
        slope = jax.grad(lambda w: z[1] @ losses(w))(z[0])
        step = np.linalg.solve(jax.hessian(lambda w: z[1] @ losses(w))(z[0]), slope)
        return float(losses(z[0]).max() - z[1] @ losses(z[0]) + slope @ step)

    return Real(
        mso.saddle_operator(lambda w, p: p @ losses(w)), (np.zeros(31), np.full(4, 0.25)), (None, mso.Simplex(4)), gap
    )


GENERATED = [
    mixed_units,
    line_through_years,
    steep_pair,
    far_exponential,
    mathiesen,
    transport_dual,
    rosenbrock,
    kojima_shindo,
    quantal_response,
    matrix_game,
]
FROM_SCIKIT_LEARN = [diabetes_least_squares, robust_regression, group_robust_classifier]
