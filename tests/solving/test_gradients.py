import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mso_jax as mso

pytestmark = pytest.mark.usefixtures("x64")
MATRIX = np.array([[1, 2, 0], [-2, 1, 1], [0, -1, 2.0]])
THETA, WEIGHTS = np.array([2.0, -1.5, 1.0]), np.array([1.0, -2, 0.5])


def F(z, theta):
    return MATRIX @ z + 0.1 * z**3 - theta


def differences(function, theta):
    return np.array([(function(theta + 1e-5 * e) - function(theta - 1e-5 * e)) / 2e-5 for e in np.eye(len(theta))])


@pytest.mark.parametrize(
    "domain", [None, mso.Box(-1, 0.6), mso.Ball(3, 0.5), mso.Simplex(3), mso.Sphere(3, 0.5)], ids=repr
)
def test_against_finite_differences(domain):
    loss = lambda theta: WEIGHTS @ mso.solve(F, np.ones(3), args=(theta,), domain=domain, tol=1e-12).value
    expected = differences(loss, THETA)
    assert np.abs(expected).max() > 0.01
    np.testing.assert_allclose(jax.grad(loss)(THETA), expected, atol=1e-6)


@pytest.mark.slow
def test_closures_bounds_forward_mode_and_second_order():
    root = lambda c: mso.solve(lambda z: z**2 - c, 3.0, mso.extragradient(0.1), tol=1e-12).value
    assert jax.jacfwd(root)(4.0) == pytest.approx(0.25)
    assert jax.grad(jax.grad(root))(4.0) == pytest.approx(-1 / 32)
    assert jax.grad(lambda upper: mso.solve(lambda z: z - 5, 0.0, domain=mso.Box(-1, upper)).value)(2.0) == 1


def test_a_failed_start_leaves_the_batch_gradient_finite():
    def total(gain, targets):
        starts, F = jnp.array([3, jnp.nan, 3, 3]), lambda z, g, c: z**2 - g * c
        return jnp.nansum(
            mso.solve_batch(F, starts, mso.gda(0.1), (gain, targets), None, 1e-12, 200, args_axes=(None, 0)).value
        )

    by_gain, by_target = jax.jit(jax.grad(total, (0, 1)))(1.0, jnp.array([1.0, 1, 4, 0]))  # the last runs out of budget
    np.testing.assert_allclose([by_gain, *by_target], [1.5, 0.5, 0, 0.25, 0])


def test_a_firm_at_zero_output_whose_cost_has_an_infinite_curvature():
    def total_output(costs):
        F = lambda q, costs: costs + q ** (1 / 1.2) - (10 - q.sum() - q)
        return mso.solve(F, np.ones(3), args=(costs,), domain=mso.Box(0, np.inf)).value.sum()

    costs = np.array([1.0, 2, 9])
    expected = differences(total_output, costs)
    assert expected[0] < -0.1 and abs(expected[2]) < 1e-9
    np.testing.assert_allclose(jax.grad(total_output)(costs), expected, atol=1e-5)


def test_a_continuum_gives_no_false_gradient():
    F = lambda z, c: np.array([0.1, 0.3]) * (np.array([0.7, 1.3]) @ z - c)
    solve = lambda c: mso.solve(F, np.ones(2), args=(c,), tol=1e-9).value
    assert np.isnan(jax.grad(lambda c: solve(c)[0])(1.0))


def test_large_systems_go_matrix_free():
    theta = jnp.linspace(1, 2, 3000)
    loss = lambda theta: mso.solve(lambda z: 2 * z + jnp.roll(z, 1) - theta, theta, mso.gda(0.3), tol=1e-9).value.sum()
    np.testing.assert_allclose(jax.grad(loss)(theta), 1 / 3, rtol=1e-6)


def test_memory_does_not_grow_with_the_budget():
    def scratch(budget):
        loss = lambda theta: mso.solve(F, np.ones(3), mso.gda(0.1), (theta,), tol=0, max_evals=budget).value.sum()
        return jax.jit(jax.grad(loss)).lower(THETA).compile().memory_analysis().temp_size_in_bytes

    assert scratch(10**7) <= 1.1 * scratch(10)
