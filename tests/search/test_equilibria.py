import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mso_jax as mso
from benchmarks import tasks
from benchmarks.tasks import bimatrix_operator, by_support_enumeration
from mso_jax import Box
from tests.search.cases import assert_same_set, reactor, steady_states


@pytest.mark.slow_for("float64")
def test_all_three_equilibria_of_a_bimatrix_game(key, dtype):
    A, B = np.array([[3.0, 3], [2, 5], [0, 6]]), np.array([[3.0, 2], [2, 6], [3, 1]])
    F = mso.game_operator([lambda x, y: -x @ A @ y, lambda x, y: -x @ B @ y])
    found = mso.find_equilibria(F, (mso.Simplex(3), mso.Simplex(2)), key)
    expected = [[1, 0, 0, 1, 0], [4 / 5, 1 / 5, 0, 2 / 3, 1 / 3], [0, 1 / 3, 2 / 3, 1 / 3, 2 / 3]]
    assert_same_set(np.hstack(found.points), expected, 1e-5)
    assert found.is_nash.all() and found.residuals.max() < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.optimised
def test_random_games_against_support_enumeration(seed, key):
    A, B = np.random.default_rng(seed).normal(size=(2, 5, 5))
    found = mso.find_equilibria(bimatrix_operator, (mso.Simplex(5), mso.Simplex(5)), key, (A, 100 * B))
    assert_same_set(np.hstack(found.points), list(by_support_enumeration(A, B)), 1e-4)
    assert found.is_nash.all()


def test_wells_has_nine_equilibria_and_four_are_nash(key):
    problem = mso.problems.wells()
    found = mso.find_equilibria(problem.operator, problem.box, key)
    assert_same_set(found.points, list(itertools.product((-1, 0, 1), repeat=2)), 1e-5)
    assert_same_set(found.points[found.is_nash], problem.solutions, 1e-5)


def test_a_flat_maximum_is_not_nash(key):
    F = lambda z: {"a": -(z["a"] ** 3), "b": z["b"] - 0.5}
    found = mso.find_equilibria(F, {"a": Box(-1, 1), "b": Box(0, 1)}, key)
    assert dict(zip(found.points["a"].round(2), found.is_nash)) == {-1: True, 0: False, 1: True}


def test_a_game_with_no_interior_zero(key):
    assert_same_set(mso.find_equilibria(lambda z: z**2 + 0.01, Box(-1, 1), key).points, [-1], 0)


@pytest.mark.slow
@pytest.mark.parametrize("lower", [0, 1e-6])
def test_a_market_whose_marginal_cost_is_unbounded_at_the_boundary(lower, key):
    """With k firms active at one output q, `100 - (k + 1) q = 75 / sqrt(q)`, and the larger root is a best reply."""
    losses = [lambda *q, i=i: 150 * jnp.sqrt(q[i]) - q[i] * (100 - sum(q)) for i in range(3)]
    found = mso.find_equilibria(mso.game_operator(losses), mso.Box(np.full(3, lower), 100), key)
    outputs = [0] + [np.roots([k + 1, 0, -100, 75]).max() ** 2 for k in (1, 2, 3)]
    expected = [np.multiply(active, outputs[sum(active)]) for active in np.ndindex(2, 2, 2)]
    assert_same_set(found.points[found.is_nash], expected, 1e-3)
    assert len(found) == 27  # each firm is out, or at either root


@pytest.mark.slow
@pytest.mark.parametrize("constant", [1e3, 1e4])
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.optimised
def test_a_constant_added_to_every_payoff_changes_nothing(seed, constant, key):
    A, B = (np.random.default_rng(seed).normal(size=(2, 5, 5)) + constant).astype("f4")
    found = mso.find_equilibria(bimatrix_operator, (mso.Simplex(5), mso.Simplex(5)), key, (A, B))
    assert_same_set(np.hstack(found.points), list(by_support_enumeration(A - constant, B - constant)), 0.01)
    assert found.is_nash.all() and found.isolated.all()


@pytest.mark.optimised
def test_scaled_and_shifted_games_have_no_regret(key):
    for game in zip(*tasks.random_games(4, (5, 5), seed=7)):
        found = mso.find_equilibria(bimatrix_operator, (mso.Simplex(5), mso.Simplex(5)), key, game)
        regret, listed, true, there_are = tasks.judge(found.points, *game)
        assert regret < 1e-3 and listed == true == there_are


def test_payoffs_lost_in_rounding_give_no_answer(key):
    A, B = (np.random.default_rng(0).normal(size=(2, 5, 5)) + 1e7).astype("f4")
    found = mso.find_equilibria(bimatrix_operator, (mso.Simplex(5), mso.Simplex(5)), key, (A, B))
    assert not len(found) and not found.complete


def test_solutions_that_a_bound_creates_are_marked(key):
    found = mso.find_equilibria(reactor, Box([0, 0], [1, 8]), key)
    assert_same_set(found.points[~found.at_bound], steady_states(), 1e-4)
    assert (
        found.at_bound.any() and (np.linalg.norm(jax.vmap(reactor)(found.points[found.at_bound]), axis=1) > 0.01).all()
    )


def test_a_market_with_no_upper_bound(key):
    """Two firms with costs 10 and 70 face the price 100 - q1 - q2, which keeps the second out."""
    F = lambda q: q + q.sum() - 100 + jnp.array([10, 70])
    found = mso.find_equilibria(F, Box([0, 0], np.inf), key)
    assert_same_set(found.points, [[45, 0]], 1e-4)
    assert found.at_bound.all() and found.complete


@pytest.mark.slow
def test_a_start_just_off_an_equilibrium_s_face_leads_to_that_equilibrium(key):
    random = np.random.default_rng(0)
    pairs = [(game, point) for game in random.random((60, 2, 3, 3)) for point in by_support_enumeration(*game)]
    games, exact = (np.array(column) for column in zip(*pairs))
    starts = np.split((exact + 0.002 * random.random(exact.shape))[:, None], 2, axis=-1)
    F, domain = lambda z, payoffs: bimatrix_operator(z, *payoffs), (mso.Simplex(3),) * 2
    found = mso.find_equilibria(F, domain, key, (games,), args_axes=0, size=1, starts=tuple(starts), explore=False)
    np.testing.assert_allclose(np.concatenate(found.points, axis=-1)[:, 0], exact, atol=1e-3)
