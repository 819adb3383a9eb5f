import jax.numpy as jnp
import numpy as np
import pytest

import mso_jax as mso
from benchmarks import regressions
from mso_jax import Box


def nist(data, name):
    return regressions.Regression.read(data / "nist", name)


@pytest.mark.slow_for("MGH10")
@pytest.mark.parametrize("name", ["DanWood", "MGH10"])
def test_the_certified_fit_comes_first_and_no_listed_point_is_on_a_slope(name, data, key, x64):
    problem = nist(data, name)
    found = mso.find_minima(mso.least_squares(problem.residuals), problem.box(100), key)
    np.testing.assert_allclose(found.points[0], problem.answer, rtol=1e-6)
    assert found.evals < 200_000 and not any(problem.descends_from(point, problem.box(100)) for point in found.points)


@pytest.mark.slow
@pytest.mark.parametrize("upper", [1, 1000])
def test_a_plateau_where_a_term_underflows_is_no_minimum(upper, data, key):
    problem = nist(data, "Misra1a")
    found = mso.find_minima(lambda b: jnp.sum(problem.residuals(b) ** 2), Box([0, 0], [1000, upper]), key)
    np.testing.assert_allclose(found.values, [problem.least], rtol=1e-3)


@pytest.mark.slow
def test_a_valley_too_narrow_for_float32_is_solved_or_not_complete(data, key):
    problem = nist(data, "MGH10")
    box = Box(0, 2 * problem.starts.max(axis=0))
    found = mso.find_minima(lambda b: jnp.sum(problem.residuals(b) ** 2), box, key, max_evals=200_000)
    assert not found.complete or found.values[0] == pytest.approx(problem.least, rel=0.01)
    assert not any(problem.descends_from(point, box) for point in found.points)


@pytest.mark.slow
def test_a_fit_is_an_ordinary_objective_and_needs_no_bounds(key):
    t = np.linspace(0, 50, 20)
    fit = mso.least_squares(lambda b, y: {"misfit": b["size"] * jnp.exp(-b["rate"] * t) - y})
    y, everywhere = 3e4 * np.exp(-0.07 * t), Box(-np.inf, np.inf)
    assert fit({"size": 0.0, "rate": 0.0}, y) == pytest.approx(y @ y)
    found = mso.find_minima(fit, {"size": everywhere, "rate": everywhere}, key, (y,))
    np.testing.assert_allclose([found.points["size"][0], found.points["rate"][0]], [3e4, 0.07], rtol=1e-5)
