import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mso_jax as mso
from benchmarks import black_boxes, niching
from mso_jax import Box
from tests.search.cases import HIMMELBLAU, assert_same_set, himmelblau, square


def thin_ring(x):
    return jnp.where(jnp.abs(x @ x - 1) < 0.02, x.sum(), jnp.nan)


ROUGH = {
    "NaN outside a thin set": (thin_ring, square(2), -(2.04**0.5), 1e-4),
    "steps": (lambda x: jnp.sum(jnp.floor(x + 0.5) ** 2), Box([-80, -80], 100), 0, 0),
    "Weierstrass": (niching.weierstrass, Box([-0.4, -0.4], 0.5), 2**-18, 1e-5),
    "NaN gradients": (lambda x: jnp.where(x[0] < 9, himmelblau(x), jnp.sqrt(-1 - x @ x)), square(6), 0, 1e-8),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ROUGH)
def test_the_best_point_where_gradients_fail(name, key, x64):
    _, domain, least, atol = ROUGH[name]
    f = lambda x, k: jax.lax.switch(k, [case[0] for case in ROUGH.values()], x)
    found = mso.find_minima(f, domain, key, (list(ROUGH).index(name),), max_evals=100_000)
    assert len(found) and found.evals <= 100_000
    assert found.values[0] <= least + atol


def test_a_function_with_no_reverse_derivative(key):
    root = lambda a: jax.lax.while_loop(lambda r: r * r > a * (1 + 1e-6), lambda r: (r + a / r) / 2, a + 1)
    assert_same_set(mso.find_minima(lambda x: (root(x) - 2) ** 2, Box(1, 9), key, max_evals=20_000).points, [4], 0.01)


def test_a_black_box_ends_early_and_gets_feasible_numpy_points(key):
    calls = []

    def f(x, scale):
        calls.append(x)
        return scale * float(himmelblau(x))

    found = mso.find_minima(mso.black_box(f), square(5), key, (2,))
    assert_same_set(found.points, HIMMELBLAU, 1e-5)
    assert found.complete and found.evals == len(calls) < 2000
    assert all(type(x) is np.ndarray and x.dtype == float and np.abs(x).max() <= 5 for x in calls)


@pytest.mark.parametrize("title", ["Ackley", "Rastrigin"])
def test_black_boxes_with_many_minima(title):
    _, f, size, lower, upper, least = next(row for row in black_boxes.FUNCTIONS if row[0] == title)
    assert black_boxes.ours(f, np.tile([lower, upper], (size, 1)), seed=0) == pytest.approx(least, abs=1e-4)


def test_a_black_box_on_a_simplex_with_a_size(key):
    found = mso.find_minima(mso.black_box(lambda p: np.sum((p - [0.8, 0.4, -0.2]) ** 2)), mso.Simplex(3), key, size=2)
    np.testing.assert_allclose(found.points, [[0.7, 0.3, 0], [np.nan] * 3], atol=1e-5)


def test_a_black_box_keeps_its_own_errors(key):
    with pytest.raises(ZeroDivisionError):
        mso.find_minima(mso.black_box(lambda x: 1 / 0), square(5), key)
    with pytest.raises(ValueError, match="real scalar"):
        mso.find_minima(mso.black_box(lambda x: x), square(5), key)


@pytest.mark.slow_for("6", "9")
@pytest.mark.parametrize("number", [1, 6, 9])
def test_niching(number, data, x64):
    problem = niching.read_problems(data / "niching")[number - 1]
    ratio, evals = niching.peak_ratio(problem, data / "niching", seeds=1)
    assert ratio == 1 and evals <= int(problem["max_evaluations"])


@pytest.mark.slow
def test_niching_compositions_peak_at_the_published_optima(data, x64):
    for name, size in [("CF1", 2), ("CF3", 3), ("CF4", 5)]:
        f = niching.composition(name, size, data / "niching" / "data")
        optima = np.loadtxt(data / "niching" / "data" / f"{name}_M_D{size}_opt.dat")[:6]
        np.testing.assert_allclose(jax.vmap(f)(optima), 0, atol=1e-4)
