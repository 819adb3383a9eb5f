"""The three searches under `Constraints`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mso_jax as mso
from benchmarks.constrained_minima import CEC_2006


@pytest.mark.slow_for("g08", "g24", "g11")
@pytest.mark.parametrize(("name", "count"), [("g06", 1), ("g08", None), ("g11", 2), ("g24", 4)])
def test_cec_2006(name, count, key):
    f, rules, box, best = CEC_2006[name]
    found = mso.find_minima(f, box, key, constraints=rules)
    assert found.values[0] == pytest.approx(best, rel=1e-4)
    assert count is None or (len(found) == count and found.complete and found.isolated.all())
    assert max(float(rules.violation(x)) for x in found.points) == pytest.approx(found.violation.max(), abs=2e-5)
    assert found.violation.max() < 1e-3


@pytest.mark.slow
def test_eigenvectors_and_their_multipliers_for_many_tasks(key, x64):
    """On the unit sphere, x'Ax is least at the two lowest eigenvectors; the others are saddles."""
    halves = np.random.default_rng(0).normal(size=(6, 3, 3))
    matrices = 1e4 * (halves + halves.transpose(0, 2, 1))
    rules, box = mso.Constraints(equal=lambda x, A: {"length": x @ x - 1}), mso.Box(-2 * np.ones(3), 2)
    found = mso.find_minima(lambda x, A: x @ A @ x, box, key, (matrices,), constraints=rules, args_axes=0, size=4)
    values, vectors = np.linalg.eigh(matrices)
    assert (found.count == 2).all() and found.complete.all() and not found.at_bound.any()
    np.testing.assert_allclose(abs(np.einsum("tki,ti->tk", found.points[:, :2], vectors[..., 0])), 1, atol=1e-8)
    np.testing.assert_allclose(found.multipliers.equal["length"][:, 0], -values[:, 0], rtol=1e-7)


@pytest.mark.slow_for("find_equilibria")
@pytest.mark.parametrize(("search", "f"), [(mso.find_minima, lambda x: x @ x), (mso.find_equilibria, lambda x: 2 * x)])
def test_the_end_of_a_continuum_is_not_isolated(search, f):
    rules = mso.Constraints(at_most=lambda x: jnp.stack([1.2**2 - x @ x, x[0] - 0.5]))
    for seed in range(5):
        ring = search(f, mso.Box([-2, -2], [2, 2]), jax.random.key(seed), constraints=rules, max_evals=1e6)
        assert len(ring) > 10 and not ring.isolated.any()


def test_a_continuum_on_a_constraint_and_an_empty_feasible_set(key):
    def search(radius):
        rules = mso.Constraints(at_most=lambda x: jnp.stack([radius**2 - x @ x, x[0] - 0.5]))
        return mso.find_minima(lambda x: x @ x, mso.Box([-2, -2], [2, 2]), key, constraints=rules, max_evals=1e6)

    ring, nothing = search(1.2), search(3.1)
    assert len(ring) > 10 and not ring.isolated.any() and ring.at_bound.all() and ring.points[:, 0].max() < 0.5001
    np.testing.assert_allclose(np.linalg.norm(ring.points, axis=1), 1.2, rtol=1e-4)
    assert len(nothing) == 0 and not nothing.complete


def test_roots_that_break_a_constraint_are_left_out(key):
    rules = mso.Constraints(equal=lambda x: x[0] - x[1], at_most=lambda x: x @ x - 100)
    found = mso.find_roots(lambda x: jnp.sin(x[0]), mso.Box([-20, -20], [20, 20]), key, constraints=rules)
    np.testing.assert_allclose(found.points, np.pi * np.arange(-2, 3)[:, None] * [1, 1], atol=1e-5)
    assert found.complete and found.violation.max() < 1e-5 and found.multipliers is None


@pytest.mark.slow
def test_a_shared_capacity_gives_the_variational_equilibrium(key):
    """Cournot's firms with costs 10 and 20, price 100 - q, and room for 40 units."""
    F = lambda q: jnp.array([10.0, 20.0]) - 100 + q.sum() + q
    found = mso.find_equilibria(
        F, mso.Box([0, 0], 100), key, constraints=mso.Constraints(at_most=lambda q: q.sum() - 40)
    )
    np.testing.assert_allclose(found.points, [[25, 15]], rtol=1e-5)
    np.testing.assert_allclose(found.multipliers.at_most, [25], rtol=1e-4)
    assert found.complete and found.is_nash.all() and found.at_bound.all()


@pytest.mark.slow
def test_stationary_points_on_a_disc_are_told_apart(key):
    """One player, with the loss x^2 - y^2: two minima and two maxima on the rim, of which only the minima are held."""
    rules = mso.Constraints(at_most=lambda z: z[0] @ z[0] - 1)
    F = jax.grad(lambda z: z[0][0] ** 2 - z[0][1] ** 2)
    found = mso.find_equilibria(F, (mso.Box([-2, -2], [2, 2]),), key, constraints=rules)
    np.testing.assert_allclose(found.points[0], [[0, -1], [0, 1], [0, 0]], atol=1e-5)
    assert found.is_nash.tolist() == found.at_bound.tolist() == [True, True, False]


def test_bad_constraints_are_named(key):
    box, rules = mso.Box(0, 1), mso.Constraints(equal=jnp.sin)
    with pytest.raises(TypeError, match="constraints must be"):
        mso.find_roots(jnp.sin, box, key, constraints=jnp.sin)
    with pytest.raises(ValueError, match="constraints= needs derivatives"):
        mso.find_minima(mso.black_box(np.sin), box, key, constraints=rules)
    with pytest.raises(ValueError, match="2000 entries"):
        mso.find_minima(jnp.sin, box, key, constraints=mso.Constraints(at_most=lambda x: x - jnp.arange(2000)))
