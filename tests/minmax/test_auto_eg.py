import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mso_jax as mso
from benchmarks import games
from tests.helpers import run

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.slow_for("GlobalForsaken", "wells", "polar")
@pytest.mark.parametrize("case", [*games.planar_cases(1000)], ids=lambda case: case.name)
def test_converges_on_test_problems_and_moved_copies(case):
    assert mso.solve_batch(case.operator, case.starts, mso.auto_eg(), case.args).converged.mean() >= 0.99


@pytest.mark.parametrize("case", [*games.linear_cases(2, (2, 30))], ids=lambda case: case.name)
def test_solves_linear_games(case):
    solved = mso.solve_batch(case.operator, case.starts, mso.auto_eg(), case.args, tol=1e-6, max_evals=3000)
    assert solved.converged.all() and np.abs(solved.value - case.args[1]).max() < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "float64"])
def test_scale_hardly_changes_the_count(precision, key):
    problem = mso.problems.forsaken()
    F = lambda z, stretch, gain: gain * problem.operator(z / stretch)
    counts = []
    for stretch, gain in np.array([(1, 1), (1e6, 1), (1e-6, 1), (1, 1e6), (1, 1e-6)], precision):
        solved = mso.solve_batch(
            F, stretch * problem.box.sample(key, 500).astype(precision), mso.auto_eg(), args=(stretch, gain)
        )
        assert solved.converged.all()
        counts.append(np.median(solved.evals))
    assert max(counts) <= 1.1 * min(counts)


def test_wells_ends_only_at_nash_equilibria(key):
    problem = mso.problems.wells()
    solved = mso.solve_batch(problem.operator, problem.box.sample(key, 30_000), mso.auto_eg(), tol=1e-8)
    np.testing.assert_allclose(np.abs(solved.value), 1, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 3, 6, 20])
def test_minimisation_avoids_saddles_and_maxima(size):
    random = np.random.default_rng(size)
    turn, weights = games.rotation(random, size), np.geomspace(1, 10, size)
    f = lambda x: jnp.sum(weights * ((turn @ x) ** 2 - 1) ** 2) + jnp.sin(2 * x).sum()
    solved = mso.solve_batch(jax.grad(f), random.uniform(-2, 2, (500, size)), mso.auto_eg(), tol=1e-8)
    assert solved.converged.all()
    assert np.linalg.eigvalsh(jax.jit(jax.vmap(jax.hessian(f)))(solved.value)).min() > 0


def test_returns_from_where_f_is_undefined():
    assert mso.solve(lambda z: jnp.log(z), 50.0, mso.auto_eg(), tol=1e-9).value == pytest.approx(1)


def test_memory_is_as_documented():
    state = mso.auto_eg().init(jnp.zeros(10_000))
    assert sum(x.size for x in jax.tree.leaves(state)) // 10_000 == 26


def test_a_bare_loop_stays_at_the_solution():
    problem = mso.problems.forsaken()
    _, z, state = run(mso.auto_eg(), problem.operator, jnp.ones(2, "f4"), 5000)
    np.testing.assert_allclose(mso.iterate(state, z), problem.solutions[0], atol=1e-5)
