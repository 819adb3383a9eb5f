"""The default solver, on problems as users bring them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mso_jax as mso
from benchmarks import real_problems
from mso_jax import Status
from mso_jax._core import linear


def robust_line():
    random = np.random.default_rng(0)
    X = np.c_[np.ones(20), random.uniform(1900, 2000, 20), 1e-3 * random.normal(size=20)]
    return real_problems.robust_regression(X, X @ [3, 0.5, 2e3] + random.standard_cauchy(20))


def small_game():
    return real_problems.matrix_game(10)


def small_transport():
    return real_problems.transport_dual(20, 0.002)


PROBLEMS = [build for build in real_problems.GENERATED if build.__name__ not in ("matrix_game", "far_exponential")]


@pytest.mark.slow_for("transport_dual", "small_game", "steep_pair", "robust_line")
@pytest.mark.parametrize("build", [*PROBLEMS, robust_line, small_game], ids=lambda build: build.__name__)
def test_real_problems_in_float32(build):
    problem = build()
    solved = mso.solve(problem.operator, problem.start, domain=problem.domain)
    # Its shares, 0.9 and 0.1, do not sum to 1 in float32, so there it has no exact equilibrium.
    assert solved.converged or (build is real_problems.mathiesen and "float64" in solved.message)
    assert problem.error(jax.tree.map(lambda x: np.asarray(x, float), solved.value)) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    "build", [real_problems.mathiesen, real_problems.steep_pair, small_transport], ids=lambda f: f.__name__
)
def test_real_problems_in_float64(build, x64):
    problem = build()
    solved = mso.solve(problem.operator, problem.start, domain=problem.domain)
    assert solved.converged and problem.error(jax.device_get(solved.value)) < 1e-8


@pytest.mark.parametrize("name", ["quadratic", "polar", "forsaken", "wells"])
def test_limit_cycles_are_left_and_maxima_avoided(name, key):
    problem = getattr(mso.problems, name)()
    solved = mso.solve_batch(problem.operator, problem.box.sample(key, 100), tol=1e-5)
    assert solved.converged.all()
    assert np.abs(np.asarray(solved.value)[:, None] - problem.solutions).max(axis=2).min(axis=1).max() < 1e-4


@pytest.mark.slow
def test_any_units_end_at_a_minimum(x64):
    random = np.random.default_rng(0)
    turn, units = np.linalg.qr(random.normal(size=(5, 5)))[0], 10 ** random.uniform(-3, 3, (200, 5))
    f = lambda x: jnp.sum(np.geomspace(1, 100, 5) * ((turn @ x) ** 2 - 1) ** 2) + jnp.sin(2 * x).sum()
    F = jax.grad(lambda z, unit: f(z / unit))
    solved = mso.solve_batch(F, units * random.uniform(-2, 2, (200, 5)), args=(units,), args_axes=0)
    assert solved.converged.all()
    assert np.linalg.eigvalsh(jax.jit(jax.vmap(jax.hessian(f)))(solved.value / units)).min() > 0


def test_newton_steps_stay_feasible_and_are_recorded():
    problem, seen = real_problems.mathiesen(), []

    def F(z):
        jax.debug.callback(lambda z: seen.append(z.min()), z)
        return problem.operator(z)

    solved = mso.solve(F, problem.start, domain=mso.Box(1e-3, np.inf), tol=1e-4, max_evals=900, history=True)
    recorded = np.isfinite(solved.history.residuals)
    assert solved.converged and np.min(seen) >= np.float32(1e-3)
    assert recorded.tolist() == (np.arange(900) < solved.evals).tolist()


@pytest.mark.parametrize("budget", [1, 64, 70, 140])
def test_the_budget_holds_across_stages(budget):
    problem = real_problems.rosenbrock(6)
    solved = mso.solve(problem.operator, problem.start, max_evals=budget)
    assert (solved.status, solved.evals) == (Status.BUDGET_SPENT, budget)


def test_every_stage_runs_under_jit_and_vmap():
    """F's operations have rules that JAX traces only when it batches or lowers them."""

    def F(z, unit):
        error = jnp.cumsum(jnp.diff(z / unit - 1, prepend=0))
        jax.debug.callback(lambda _: None, error)
        return jnp.array([[1, 0.999, 0], [0.999, 1, 0], [0, 0, 1]]) @ error.at[2].add(jax.lax.erf(error[2])) / unit

    units = np.array([[1, 1, 1], [1e-3, 1, 1e3]], "f4")
    solved = jax.jit(jax.vmap(lambda unit: mso.solve(F, 3 * unit * np.arange(3), args=(unit,))))(units)
    assert solved.converged.all()
    np.testing.assert_allclose(solved.value, units, rtol=1e-5)


@pytest.mark.slow
def test_strict_settings_give_the_same_answers():
    problem = real_problems.line_through_years()
    F = lambda z: {"a": z["a"] - jnp.array([2.0, 3]), "b": 1e-3 * (z["b"] - 5)}
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        fitted = mso.solve(problem.operator, problem.start, domain=mso.Box(-1e5, 1e5))
        tree = mso.solve(F, {"a": [0, 0], "b": 0}, domain={"a": mso.Box(0, 2.5), "b": None})
    assert fitted.converged and problem.error(np.asarray(fitted.value)) < 1e-5
    np.testing.assert_allclose([*tree.value["a"], tree.value["b"]], [2, 2.5, 5], rtol=1e-6)
    with jax.disable_jit():
        assert mso.solve(lambda z: z - 2, 3.0).value == 2


@pytest.mark.parametrize("size", [3, 7, 15])
def test_small_linear_algebra(size, x64):
    matrices = np.random.default_rng(size).normal(size=(20, size, size)) * (1 - np.eye(size))
    target, symmetric = np.arange(size, dtype=float), matrices + matrices.mT + 3 * size**0.5 * np.eye(size)

    def answers(matrix, symmetric):
        by_krylov = linear.krylov_cycle(lambda v: matrix @ v, target, size + 2)
        return linear.solver(matrix)(target), by_krylov, linear.is_definite(symmetric - size**0.5 / 2 * np.eye(size))

    direct, by_krylov, definite = jax.jit(jax.vmap(answers))(matrices, symmetric)
    np.testing.assert_allclose([direct, by_krylov], [np.linalg.solve(matrices, target)] * 2, rtol=1e-6, atol=1e-8)
    np.testing.assert_array_equal(definite, np.linalg.eigvalsh(symmetric)[:, 0] > size**0.5 / 2)


@pytest.mark.slow
@pytest.mark.parametrize("problem", [mso.problems.quadratic(), mso.problems.forsaken()], ids=lambda p: p.name)
def test_units_hardly_change_the_effort_on_a_cycle(problem, key, x64):
    starts, uneven = problem.box.sample(key, 100), 10 ** np.random.default_rng(0).uniform(-3, 3, (100, 2))
    F = lambda z, unit: problem.operator(z / unit) / unit
    even, scaled = (mso.solve_batch(F, starts * unit, args=(unit,), args_axes=0) for unit in (uneven**0, uneven))
    assert even.converged.all() and scaled.converged.sum() >= 97
    assert np.median(scaled.evals) < 2 * np.median(even.evals)


def test_each_leaf_of_a_large_point_may_have_its_own_unit():
    target, unit = np.random.default_rng(0).normal(size=(2, 600)).astype("f4"), 1000
    F = lambda z: (z[0] - target[0] + (z[1] / unit - target[1]), (z[1] / unit - target[1] - z[0] + target[0]) / unit)
    solved = mso.solve(F, (np.ones(600), np.ones(600)), max_evals=1500)
    assert solved.converged
    np.testing.assert_allclose([solved.value[0], solved.value[1] / unit], target, atol=1e-3)
