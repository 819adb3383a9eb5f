import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mso_jax as mso
from benchmarks import niching
from mso_jax import Box
from mso_jax.problems.conics import conic_test_tasks
from mso_jax.search.merging import merge


def square(half_width, size=2):
    return Box(np.full(size, -half_width), half_width)


def assert_same_set(points, expected, atol):
    points, expected = (np.reshape(x, (len(x), -1)) for x in (points, np.array(expected, float)))
    assert len(points) == len(expected), points
    assert np.abs(points[:, None] - expected).max(axis=2).min(axis=0).max() <= atol, points


def himmelblau(x):
    return (x[0] ** 2 + x[1] - 11) ** 2 + (x[0] + x[1] ** 2 - 7) ** 2


CASES = {
    "sine": (jnp.sin, Box(10, 30), np.pi * np.array([3.5, 5.5, 7.5, 9.5]), 1e-5),
    "flat minimum": (lambda x: x**4, Box(-1, 1), [0], 1e-4),
    "flat minimum in noise": (lambda x: x**4 - 4 * x**3 + 6 * x**2 - 4 * x + 1, Box(-1, 3), [1], 0.02),
    "inflection": (lambda x: x**3, Box(-1, 1), [-1], 0),
    "inflections in noise": (lambda x: x + jnp.sin(x), Box(0, 12), [0], 0),
    "flat maximum": (lambda x: -(x**4), Box(-1, 1), [-1, 1], 0),
    "kink": (jnp.abs, Box(-1, 1), [0], 1e-6),
    "kinks in 4 dimensions": (lambda x: jnp.abs(x - 0.3).sum(), square(1, 4), [[0.3] * 4], 1e-4),
    "close pair": (lambda x: ((x - 0.5) * (x - 0.501)) ** 2, Box(0, 1), [0.5, 0.501], 1e-6),
    "boundary": (lambda x: x, Box(0, 1), [0], 0),
    "monkey saddle": (lambda x: x[0] ** 3 - 3 * x[0] * x[1] ** 2, square(1), [[1, 1], [1, -1], [-1, 0]], 1e-6),
    "partly NaN": (lambda x: himmelblau(x) + 0 * jnp.sqrt(x[0]), square(6), [[3, 2], [3.584428, -1.848127]], 1e-5),
    "underflowing tails": (lambda x: -jnp.exp(-100 * x @ x), square(3), [[0, 0]], 1e-6),
    "mixed scales": (
        lambda x: 1e-12 * himmelblau(x / jnp.array([1e4, 1e-3])),
        Box([1e4, 1e-3], [6e4, 6e-3]),
        [[3e4, 2e-3]],
        0.1,
    ),
    "sphere": (lambda x: x @ (jnp.arange(1, 4) * x), mso.Sphere(3), [[1, 0, 0], [-1, 0, 0]], 1e-5),
    "simplex": (lambda x: -x @ x, mso.Simplex(4), np.eye(4), 1e-6),
    "ball": (jnp.sum, mso.Ball(2), [[-(0.5**0.5)] * 2], 1e-5),
}


@pytest.mark.parametrize("name", CASES)
def test_isolated_minima(name, key, dtype):
    f, domain, expected, atol = CASES[name]
    found = mso.find_minima(f, domain, key)
    assert_same_set(found.points, expected, atol)
    assert found.complete and found.isolated.all() and found.points.dtype == dtype


def test_rastrigin(key, dtype):
    found = mso.find_minima(niching.rastrigin, square(5.12), key)
    assert_same_set(found.points, list(itertools.product(range(-5, 6), repeat=2)), 0.03)
    assert (np.diff(found.values) >= 0).all() and found.values[0] < 1e-5 < 0.9 < found.values[1]
    assert np.abs(jax.vmap(jax.grad(niching.rastrigin))(found.points)).max() < 1e4 * np.finfo(dtype).eps


def test_a_continuum_is_spread_and_marked(key, dtype):
    found = mso.find_minima(lambda x: (x @ x - 1) ** 2, square(2), key)
    angles = np.sort(np.arctan2(*found.points.T))
    assert not found.isolated.any() and np.diff(angles, append=angles[0] + 2 * np.pi).max() < 0.4
    np.testing.assert_allclose(np.linalg.norm(found.points, axis=1), 1, atol=1e-4)


@pytest.mark.parametrize("number", range(3))
def test_no_point_of_a_conic_passes_for_isolated(number, key):
    family = mso.problems.conic()
    found = mso.find_minima(family.objective, family.domain, key, (conic_test_tasks()[number],))
    assert found.complete and np.sum(found.values < 1e-6) > 20 and not found.isolated[found.values < 1e-6].any()


def test_trees_args_and_many_variables(key):
    def f(x, shift):
        return (x["a"] ** 2 - 1) ** 2 + 0.1 * x["a"] + jnp.sum(jnp.arange(1, 61) * (x["b"] - shift) ** 2)

    found = mso.find_minima(f, {"a": Box(-2, 2), "b": square(1, 60)}, key, args=(0.25,))
    np.testing.assert_allclose(found.points["a"], np.sort(np.roots([4, 0, -4, 0.1]))[::2], atol=1e-4)
    np.testing.assert_allclose(found.points["b"], 0.25, atol=1e-4)


def test_embed_merges_equivalent_minima(key):
    f = lambda x: x @ (jnp.arange(1, 4) * x)
    assert len(mso.find_minima(f, mso.Sphere(3), key, embed=lambda x: jnp.outer(x, x))) == 1


def test_the_budget_holds_and_is_reported(key):
    found = mso.find_minima(niching.rastrigin, square(5.12, 3), key, max_evals=20_000)
    assert 10_000 < found.evals <= 20_000 and not found.complete and "budget" in found.message


def test_nowhere_finite_gives_nothing(key):
    assert len(mso.find_minima(lambda x: jnp.log(x - 5), Box(0, 1), key)) == 0


@pytest.mark.parametrize(
    ("f", "domain", "names"),
    [
        (lambda x: x, square(1), "f must return a scalar"),
        (jnp.sin, None, "shape"),
        (jnp.sin, (0, 1), "domain"),
    ],
)
def test_bad_arguments_are_named(f, domain, names, key):
    with pytest.raises((ValueError, TypeError), match=names):
        mso.find_minima(f, domain, key)


@given(st.integers(0, 10**6), st.integers(1, 5), st.floats(0.01, 0.5))
def test_merging_covers_and_separates(seed, size, radius):
    points = np.random.default_rng(seed).random((200, size))
    kept, group = merge(points, radius)
    gaps = np.linalg.norm(points[kept][:, None] - points[kept], axis=2) + np.eye(len(kept))
    assert gaps.min() >= radius and (kept[group] <= np.arange(200)).all()
    assert np.linalg.norm(points - points[kept][group], axis=1).max() <= 1.25 * radius


@pytest.mark.parametrize("number", [1, 6, 9])
def test_niching(number, data, x64):
    problem = niching.read_problems(data / "niching")[number - 1]
    ratio, evals = niching.peak_ratio(problem, data / "niching", seeds=1)
    assert ratio == 1 and evals <= int(problem["max_evaluations"])


def test_niching_compositions_peak_at_the_published_optima(data, x64):
    for name, size in [("CF1", 2), ("CF3", 3), ("CF4", 5)]:
        f = niching.composition(name, size, data / "niching" / "data")
        optima = np.loadtxt(data / "niching" / "data" / f"{name}_M_D{size}_opt.dat")[:6]
        np.testing.assert_allclose(jax.vmap(f)(optima), 0, atol=1e-4)


def bimatrix_operator(z, A, B):
    return -A @ z[1], -z[0] @ B


def test_all_three_equilibria_of_a_bimatrix_game(key, dtype):
    A, B = np.array([[3.0, 3], [2, 5], [0, 6]]), np.array([[3.0, 2], [2, 6], [3, 1]])
    F = mso.game_operator([lambda x, y: -x @ A @ y, lambda x, y: -x @ B @ y])
    found = mso.find_equilibria(F, (mso.Simplex(3), mso.Simplex(2)), key)
    expected = [[1, 0, 0, 1, 0], [4 / 5, 1 / 5, 0, 2 / 3, 1 / 3], [0, 1 / 3, 2 / 3, 1 / 3, 2 / 3]]
    assert_same_set(np.hstack(found.points), expected, 1e-5)
    assert found.is_nash.all() and found.residuals.max() < 1e-5


def by_support_enumeration(A, B):
    def indifferent(payoffs, rows, columns):
        system = np.block([[payoffs[np.ix_(rows, columns)], -np.ones((len(rows), 1))], [np.ones(len(rows)), 0]])
        *weights, value = np.linalg.solve(system, np.eye(len(system))[-1])
        mix = np.bincount(columns, weights, payoffs.shape[1])
        return mix if min(weights) > 0 and (payoffs @ mix).max() <= value + 1e-12 else None

    for size in range(1, len(A) + 1):
        for rows, columns in itertools.product(itertools.combinations(range(len(A)), size), repeat=2):
            x, y = indifferent(B.T, columns, rows), indifferent(A, rows, columns)
            if x is not None and y is not None:
                yield np.append(x, y)


@pytest.mark.parametrize("seed", range(6))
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


def test_particle_descent_is_adam(key):
    ends = mso.particle_descent(lambda x, c: (x - c) ** 2, [0.0, 5.0], steps=1, step_size=0.1, args=(2.0,))
    np.testing.assert_allclose(ends, [0.1, 4.9], rtol=1e-5)


def test_witness_metrics(key):
    line, metrics = (
        Box(0, 1),
        lambda *sets, **options: mso.witness_metrics(*sets, line, key, witnesses=20_000, **options),
    )
    assert metrics([0.2, 0.8], [0.8, 0.2, 0.2, 7.0]) == (0, 1)
    assert metrics([0.2, 0.8], [0.2]) == pytest.approx((0.15, 0.5), abs=0.01)
    assert metrics([0.2], [0.9], objective=lambda x: x, threshold=0.5) == (1, 0)
    assert metrics([0.2], [0.9], objective=lambda x: x, threshold=0.1) == (0, 1)


@pytest.mark.parametrize("lower", [0, 1e-6])
def test_a_market_whose_marginal_cost_is_unbounded_at_the_boundary(lower, key):
    """With k firms active at one output q, `100 - (k + 1) q = 75 / sqrt(q)`, and the larger root is a best reply."""
    losses = [lambda *q, i=i: 150 * jnp.sqrt(q[i]) - q[i] * (100 - sum(q)) for i in range(3)]
    found = mso.find_equilibria(mso.game_operator(losses), mso.Box(np.full(3, lower), 100), key)
    outputs = [0] + [np.roots([k + 1, 0, -100, 75]).max() ** 2 for k in (1, 2, 3)]
    expected = [np.multiply(active, outputs[sum(active)]) for active in np.ndindex(2, 2, 2)]
    assert_same_set(found.points[found.is_nash], expected, 1e-3)
    assert len(found) == 27  # each firm is out, or at either root


def test_a_minimum_with_an_infinite_slope_at_the_boundary(key):
    found = mso.find_minima(lambda x: jnp.sqrt(x[0]) + (x[1] - 0.3) ** 2, mso.Box([0, 0], [1, 1]), key)
    np.testing.assert_allclose(found.points, [[0, 0.3]], atol=1e-4)
