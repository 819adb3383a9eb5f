import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mso_jax as mso
from benchmarks import niching
from mso_jax import Box
from mso_jax.problems.conics import conic_test_tasks
from tests.search.cases import HIMMELBLAU, assert_same_set, himmelblau, square


def rosenbrock(x):
    return 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2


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
    "wide valley": (rosenbrock, square(1000), [[1, 1]], 1e-4),
    "wide box": (himmelblau, square(1e4), HIMMELBLAU, 1e-5),
    "no bounds": (himmelblau, square(np.inf), HIMMELBLAU, 1e-5),
    "many decades": (lambda x: (jnp.log10(x) ** 2 - 25) ** 2, Box(1e-9, 1e9), [1e-5, 1e5], 0.2),
    "slope hidden by rounding": (lambda x: x[0] ** 2 + x[1] ** 9 + 1, square(1), [[0, -1]], 1e-5),
    "oblique hidden slope": (lambda x: (x[0] - x[1]) ** 2 + ((x[0] + x[1]) / 2) ** 9 + 1, square(1), [[-1, -1]], 1e-5),
    "two bowls in a wide box": (lambda x: jnp.minimum((x - 1) ** 2, (x + 1) ** 2 + 0.1), Box(-1e6, 1e6), [1, -1], 1e-5),
    "angle": (lambda x: jnp.cos(x) + 0.1 * jnp.sin(x), mso.Periodic(-np.pi, np.pi), [np.arctan(0.1) - np.pi], 1e-5),
    "sphere": (lambda x: x @ (jnp.arange(1, 4) * x), mso.Sphere(3), [[1, 0, 0], [-1, 0, 0]], 1e-5),
    "simplex": (lambda x: -x @ x, mso.Simplex(4), np.eye(4), 1e-6),
    "ball": (jnp.sum, mso.Ball(2), [[-(0.5**0.5)] * 2], 1e-5),
}


def among_its_like(name):
    """The case as a branch of one function for all cases of its form, so that they share a compilation."""
    form = lambda name: (type(CASES[name][1]), CASES[name][1].shape)
    alike = [other for other in CASES if form(other) == form(name)]
    return (lambda x, k: jax.lax.switch(k, [CASES[other][0] for other in alike], x)), (alike.index(name),)


@pytest.mark.slow_for("float64", "sphere", "monkey saddle", "simplex", "kinks in 4")
@pytest.mark.optimised
@pytest.mark.parametrize("name", CASES)
def test_isolated_minima(name, key, dtype):
    (f, args), (_, domain, expected, atol) = among_its_like(name), CASES[name]
    domain = Box(*domain.bounds()) if type(domain) is Box else domain  # scalar bounds would compile apart
    found = mso.find_minima(f, domain, key, args)
    assert_same_set(found.points, expected, atol)
    assert found.isolated.all() and found.points.dtype == dtype
    assert found.complete


@pytest.mark.slow_for("float64")
def test_rastrigin(key, dtype):
    found = mso.find_minima(niching.rastrigin, square(5.12), key)
    assert_same_set(found.points, list(itertools.product(range(-5, 6), repeat=2)), 0.03)
    assert (np.diff(found.values) >= 0).all() and found.values[0] < 1e-5 < 0.9 < found.values[1]
    assert np.abs(jax.vmap(jax.grad(niching.rastrigin))(found.points)).max() < 1e4 * np.finfo(dtype).eps


@pytest.mark.slow_for("float64")
@pytest.mark.parametrize("half_width", [2, 1e4])
def test_a_continuum_is_spread_and_marked(half_width, key, dtype):
    found = mso.find_minima(lambda x: (x @ x - 1) ** 2, square(half_width), key)
    angles = np.sort(np.arctan2(*found.points.T))
    assert not found.isolated.any() and np.diff(angles, append=angles[0] + 2 * np.pi).max() < (
        0.4 if half_width == 2 else 1.2
    )
    np.testing.assert_allclose(np.linalg.norm(found.points, axis=1), 1, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("number", range(3))
def test_no_point_of_a_conic_passes_for_isolated(number, key):
    family = mso.problems.conic()
    found = mso.find_minima(family.objective, family.domain, key, (conic_test_tasks()[number],))
    assert found.complete and np.sum(found.values < 1e-6) > 20 and not found.isolated[found.values < 1e-6].any()


@pytest.mark.slow
def test_trees_args_and_many_variables(key):
    def f(x, shift):
        return (x["a"] ** 2 - 1) ** 2 + 0.1 * x["a"] + jnp.sum(jnp.arange(1, 61) * (x["b"] - shift) ** 2)

    found = mso.find_minima(f, {"a": Box(-2, 2), "b": square(1, 60)}, key, args=(0.25,))
    np.testing.assert_allclose(found.points["a"], np.sort(np.roots([4, 0, -4, 0.1]))[::2], atol=1e-4)
    np.testing.assert_allclose(found.points["b"], 0.25, atol=1e-4)


@pytest.mark.slow
def test_embed_merges_equivalent_minima(key):
    f = lambda x: x @ (jnp.arange(1, 4) * x)
    assert len(mso.find_minima(f, mso.Sphere(3), key, embed=lambda x: jnp.outer(x, x))) == 1


def test_the_budget_holds_and_is_reported(key):
    found = mso.find_minima(niching.rastrigin, square(5.12, 3), key, max_evals=20_000)
    assert 10_000 < found.evals <= 20_000 and not found.complete and "budget" in found.message


def test_nowhere_finite_gives_nothing(key):
    found = mso.find_minima(lambda x: jnp.log(x - 5), Box(0, 1), key)
    assert len(found) == 0 and not found.complete


@pytest.mark.parametrize(
    ("f", "domain", "names"),
    [
        (lambda x: x, square(1), "f must return a scalar"),
        (jnp.sin, None, "shape"),
        (jnp.sin, (0, 1), "domain"),
        (lambda x: np.sin(x), Box(0, 1), "black_box"),
        (lambda x: x if x > 0 else -x, Box(0, 1), "black_box"),
    ],
)
def test_bad_arguments_are_named(f, domain, names, key):
    with pytest.raises((ValueError, TypeError), match=names):
        mso.find_minima(f, domain, key)


def test_a_minimum_with_an_infinite_slope_at_the_boundary(key):
    found = mso.find_minima(lambda x: jnp.sqrt(x[0]) + (x[1] - 0.3) ** 2, mso.Box([0, 0], [1, 1]), key)
    np.testing.assert_allclose(found.points, [[0, 0.3]], atol=1e-4)
    assert found.at_bound.all()


def test_a_higher_continuum_is_listed_too(key):
    found = mso.find_minima(lambda x: (x[0] ** 2 - 1) ** 2 + 0.1 * x[0], square(2), key)
    assert_same_set(np.unique(found.points[:, 0].round(3)), np.sort(np.roots([4, 0, -4, 0.1]))[::2], 1e-3)
    assert not found.isolated.any() and found.complete


def test_a_search_sees_its_function_and_embedding_as_they_are_now(key):
    settings = {"shift": 1.0, "fold": 0.0}
    f, embed = lambda x: (x**2 - settings["shift"]) ** 2, lambda x: x**2 + settings["fold"] * x
    assert np.abs(mso.find_minima(f, Box(-5, 5), key, embed=embed).points).tolist() == pytest.approx([1])
    settings.update(shift=9.0, fold=3.0)
    assert_same_set(mso.find_minima(f, Box(-5, 5), key, embed=embed).points, [-3, 3], 1e-5)
