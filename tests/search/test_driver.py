import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import mso_jax as mso
from mso_jax import Box
from mso_jax.search import driver
from tests.search.cases import assert_same_set, himmelblau, square


def test_ctrl_c_keeps_what_was_found(key):
    calls = itertools.count()

    def f(x):
        if next(calls) == 600:
            raise KeyboardInterrupt
        return himmelblau(x)

    with pytest.warns(UserWarning, match="interrupted"):
        found = mso.find_minima(mso.black_box(f), square(5), key)
    assert len(found) and found.values.max() < 1e-10 and not found.complete and "interrupted" in found.message


def test_a_time_limit(key, monkeypatch):
    calls = []
    monkeypatch.setattr(driver.Budget, "out_of_time", property(lambda budget: len(calls) > budget.time_limit))
    found = mso.find_minima(mso.black_box(lambda x: calls.append(x) or himmelblau(x)), square(5), key, time_limit=500)
    assert len(found) and len(calls) < 520 and not found.complete and "time ran out" in found.message


def test_own_starts_reach_a_needle(key):
    f = lambda x: 0.01 * x @ x - jnp.exp(-1e8 * jnp.sum((x - 1.5) ** 2))
    assert_same_set(mso.find_minima(f, square(5), key, starts=[[1.50005, 1.5]]).points, [[1.5, 1.5], [0, 0]], 1e-5)
    alone = mso.find_minima(f, square(5), key, starts=[[1.50005, 1.5], [np.nan, 0]], explore=False)
    assert len(alone) == alone.starts == 1 and not alone.complete


@pytest.mark.slow
def test_a_costly_objective_gets_small_rounds(key):
    data = np.linspace(-1, 1, 1_000_001, dtype="f4")
    found = mso.find_minima(lambda x: jnp.mean((x**2 - 1 - data) ** 2), Box(-2, 2), key)
    assert_same_set(found.points, [-1, 1], 1e-3)
    assert found.complete and found.starts < 100


def test_progress_and_printing(key, monkeypatch, capsys):
    monkeypatch.setattr(driver, "_QUIET_SECONDS", 0)
    found = mso.find_minima(mso.black_box(himmelblau), square(5), key, progress=True)
    assert "searching" in capsys.readouterr().err
    heading, columns, *rows = repr(found).splitlines()
    assert heading == f"Minima: {found.message}" and columns.split()[0] == "values" and len(rows) == 4
    mso.find_minima(mso.black_box(himmelblau), square(5), key)
    assert not capsys.readouterr().err


def test_solve_takes_a_periodic_domain():
    angle = mso.Periodic(-np.pi, np.pi)
    solved = mso.solve(lambda x: jnp.sin(x + 3), 2.5, domain=angle)
    assert solved.converged and angle.wrap(solved.value) == pytest.approx(-3, abs=1e-4)
    with pytest.raises(ValueError, match="finite"):
        mso.Periodic(0, np.inf)
