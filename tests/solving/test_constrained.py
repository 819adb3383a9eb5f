"""`constraints=` and `penalty=`, against closed forms and published optima."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mso_jax as mso
from mso_jax import Box, Constraints, Status


def hs71():
    f = lambda x: x[0] * x[3] * x[:3].sum() + x[2]
    return f, Constraints(lambda x: x @ x - 40, lambda x: 25 - x.prod()), Box(1, 5), [1, 5, 5, 1], 17.0140173


def hs54():
    centre, spread = np.array([1e4, 1, 2e6, 10, 1e-3, 1e8]), np.array([8e3, 1, 7e6, 50, 5e-2, 5e8])

    def f(x):
        w = (x - centre) / spread
        return -jnp.exp(-((w[0] ** 2 + 0.4 * w[0] * w[1] + w[1] ** 2) / 0.96 + w[2:] @ w[2:]) / 2)

    box = Box([0, -10, 0, 0, -1, 0], [2e4, 10, 1e7, 20, 1, 2e8])
    return f, Constraints(lambda x: x[0] + 4e3 * x[1] - 1.76e4), box, [6e3, 1.5, 4e6, 2, 3e-3, 5e7], -np.exp(-27 / 280)


def hs72():
    weights, limits = np.array([[4, 2.25, 1, 0.25], [0.16, 0.36, 0.64, 0.64]]), np.array([0.0401, 0.010085])
    rules = Constraints(at_most=lambda x: weights @ (1 / x) - limits)
    return lambda x: 1 + x.sum(), rules, Box(0.001, [4e5, 3e5, 2e5, 1e5]), np.ones(4), 727.67936


def hs93():
    def parts(x):
        return x[0] * x[3] * x[:3].sum(), x[1] * x[2] * (x[0] + 1.57 * x[1] + x[3])

    def f(x):
        return (0.0204 + 0.0607 * x[4] ** 2) * parts(x)[0] + (0.0187 + 0.0437 * x[5] ** 2) * parts(x)[1]

    def limits(x):
        return 2.07 - 0.001 * x.prod(), 0.00062 * x[4] ** 2 * parts(x)[0] + 0.00058 * x[5] ** 2 * parts(x)[1] - 1

    return f, Constraints(at_most=limits), Box(0, np.inf), [5.54, 4.4, 12.02, 11.82, 0.702, 0.852], 135.075961


@pytest.mark.slow_for("hs93", "hs54", "hs72")
@pytest.mark.parametrize("build", [hs71, hs54, hs72, hs93], ids=lambda build: build.__name__)
def test_hock_schittkowski(build, x64):
    f, rules, box, start, optimum = build()
    solved = mso.solve(jax.grad(f), start, domain=box, constraints=rules)
    assert solved.converged and solved.violation < 1e-9
    assert f(solved.value) == pytest.approx(optimum, rel=1e-6)


NEAREST = Constraints(equal=lambda z, p, r: z[2] - 0.5, at_most=lambda z, p, r: {"disc": z[:2] @ z[:2] - r})


def to_target(z, target, radius_squared):
    return z - target


@pytest.mark.parametrize("method", [None, mso.extragradient(0.1)], ids=["default", "given"])
def test_multipliers_and_infeasibility_in_a_batch(method):
    args = np.array([3.0, 4, 2]), np.array([1.0, 100, -1])
    options = {"constraints": NEAREST, "args_axes": (None, 0), "max_evals": 3000}
    solved = mso.solve_batch(to_target, np.zeros((3, 3)), method, args, **options)
    assert solved.status.tolist() == [Status.CONVERGED, Status.CONVERGED, Status.INFEASIBLE]
    np.testing.assert_allclose(solved.value, [[0.6, 0.8, 0.5], [3, 4, 0.5], [0, 0, 0.5]], atol=1e-5)
    np.testing.assert_allclose(solved.multipliers.at_most["disc"][:2], [2, 0], rtol=1e-5)
    np.testing.assert_allclose(solved.multipliers.equal[:2], 1.5, rtol=1e-5)
    np.testing.assert_allclose(solved.violation, [0, 0, 1], atol=1e-6)


def test_gradients_reach_the_point_and_the_multipliers():
    def outputs(radius_squared):
        solved = mso.solve(to_target, np.zeros(3), args=(np.array([3.0, 4, 2]), radius_squared), constraints=NEAREST)
        return solved.value[0] + 10 * solved.multipliers.at_most["disc"]  # 0.6 sqrt(r) + 5 (5 / sqrt(r) - 1)

    assert jax.grad(outputs)(1.0) == pytest.approx(0.3 - 12.5, rel=1e-4)


@pytest.mark.slow
def test_a_bound_that_contradicts_a_constraint():
    solved = mso.solve(lambda x: 1.0, 0.5, domain=Box(0, 1), constraints=Constraints(at_most=lambda x: 2 - x))
    assert (solved.status, solved.value, solved.violation) == (Status.INFEASIBLE, 1, 1)


@pytest.mark.slow
def test_a_shared_capacity_gives_the_variational_equilibrium():
    F = mso.game_operator([lambda x, y: x * (x + y - 10), lambda x, y: y * (x + y - 9)])
    solved = mso.solve(F, (0.0, 0.0), constraints=Constraints(at_most=lambda z: z[0] + z[1] - 3))
    np.testing.assert_allclose([*solved.value, solved.multipliers.at_most], [2, 1, 5], rtol=1e-5)


def test_the_operator_in_an_optax_loop():
    rules = Constraints(at_most=lambda x, limit: x.sum() - limit, stiffness=1.0)
    F, tx = rules.operator(lambda x, limit: x - 2), mso.extragradient(0.2, domain=rules.domain(Box(0, [9, 0.25])))

    def step(carry, _):
        updates, state = tx.update(F(carry[0], 1.0), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    params = jnp.zeros(2), rules.init(jnp.zeros(2), 1.0)
    (x, multipliers), _ = jax.lax.scan(step, (params, tx.init(params)), length=1000)[0]
    np.testing.assert_allclose([*x, multipliers.at_most], [0.75, 0.25, 1.25], atol=1e-4)


@pytest.mark.slow
def test_a_lasso_in_raw_units_has_exact_zeros():
    random = np.random.default_rng(0)
    units = 10 ** random.uniform(-2, 2, 8)
    X, y = np.linalg.qr(random.normal(size=(30, 8)))[0] * units, random.normal(size=30)
    solved = mso.solve(lambda w: (X @ w - y) @ X, np.zeros(8), penalty=mso.L1(0.5))
    expected = np.sign(y @ X) * np.maximum(np.abs(y @ X) - 0.5, 0) / units**2
    assert solved.converged and 0 < np.count_nonzero(expected) < 8
    np.testing.assert_allclose(solved.value, expected, rtol=1e-4)


@pytest.mark.slow
def test_entropy_keeps_tiny_probabilities():
    costs = np.array([0, 0.1, 1, 3])
    solved = mso.solve(lambda p: costs, np.full(4, 0.25), domain=mso.Simplex(4), penalty=mso.Entropy(0.1))
    assert solved.converged
    np.testing.assert_allclose(solved.value, np.exp(-10 * costs) / np.exp(-10 * costs).sum(), rtol=1e-4)


@pytest.mark.parametrize(
    ("rules", "names"),
    [
        (lambda: Constraints(equal=3), "equal"),
        (lambda: Constraints(stiffness=-1), "stiffness"),
        (lambda: jnp.sin, "constraints must be"),
        (lambda: Constraints(at_most=lambda x: x <= 1), "at_most must return real"),
        (lambda: Constraints(at_most=jnp.log), "constraints.at_most is NaN"),
    ],
)
def test_bad_constraints_are_named(rules, names):
    with pytest.raises((TypeError, ValueError), match=names):
        mso.solve(lambda x: x, -1.0, constraints=rules())
