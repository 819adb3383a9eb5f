"""The published claims and guarantees."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mso_jax as mso
from mso_jax import problems
from tests.helpers import run


def test_bounds_of_the_slides():
    assert mso.n_step_bound([0.5, 0.5]) == pytest.approx(-5 / 9)
    assert mso.n_step_bound([0.52212, 0.644793]) == pytest.approx(-0.5834, abs=1e-4)
    assert mso.n_step_bound([1e-5] * 10**5) == pytest.approx(-(1 - 1 / math.e), abs=1e-5)
    assert mso.n_step_bound([0.05, 0.05], lipschitz=10) == pytest.approx(-5 / 90)
    with pytest.raises(ValueError, match="no bound is known"):
        mso.n_step_bound([0.5] * 3)


@given(st.floats(-0.631, 1), st.floats(1e-3, 1e3))
def test_step_sizes_cover_their_rho(hardness, lipschitz):
    assert mso.n_step_bound(mso.n_step_sizes(hardness / lipschitz, lipschitz), lipschitz) < hardness / lipschitz


def test_no_step_sizes_past_the_limit():
    with pytest.raises(ValueError, match="no step sizes"):
        mso.n_step_sizes(-0.64)


@pytest.mark.slow
def test_only_two_steps_solve_the_first_example(key):
    problem = problems.quadratic()
    solve = lambda method: mso.solve_batch(problem.operator, problem.box.sample(key, 16), method, tol=1e-4)
    assert solve(mso.n_step_eg(mso.n_step_sizes(problem.rho), problem.rho)).converged.all()
    for step in (0.3, 0.99):
        assert (solve(mso.extragradient(step)).status == mso.Status.DIVERGED).all()
        assert not solve(mso.eg_plus(step, 0.05)).converged.any()
        assert (solve(mso.adaptive_eg_plus(step, problem.rho)).status == mso.Status.STALLED).all()


@pytest.mark.slow
@pytest.mark.parametrize("problem", [problems.polar(), problems.forsaken()], ids=["polar", "forsaken"])
def test_mdeg_leaves_the_cycle_that_traps_extragradient(problem, key):
    starts, step = problem.box.sample(key, 2000), 1 / problem.lipschitz
    solved = mso.solve_batch(problem.operator, starts, mso.mdeg(step), max_evals=10_000)
    assert np.mean(solved.converged & (np.abs(solved.value - problem.solutions).max(axis=1) < 1e-4)) >= 0.99
    trapped = mso.solve_batch(problem.operator, starts, mso.extragradient(step), max_evals=10_000)
    cycling = trapped.status == mso.Status.BUDGET_SPENT
    radii = np.linalg.norm(trapped.value[cycling], axis=1)
    assert cycling.mean() > 0.5 and radii.min() > 0.5 and radii.max() < 2


def test_proximal_eg_goes_past_the_published_range():
    assert mso.solve(problems.quadratic(-0.9).operator, [1, 1], mso.proximal_eg(0.95, -0.9)).converged


@jax.jit
def proximal_points(matrix, start, step, rho, relaxation):
    tx = mso.proximal_eg(step, rho, relaxation)

    def advance(carry, _):
        z, state = carry
        change, new = tx.update(matrix @ z, state, z)
        return (z + change, new), (z, state.phase == 0)

    return jax.lax.scan(advance, (start, tx.init(start)), length=300)[1]


@given(st.integers(0, 10**6), st.floats(-0.95, 0), st.floats(0.1, 0.9), st.floats(0.2, 1.8))
def test_proximal_eg_obeys_its_distance_inequality(seed, rho, position, relaxation):
    random = np.random.default_rng(seed)
    sizes, turn = random.uniform(0.5, 1, 3), np.linalg.qr(random.normal(size=(6, 6)))[0]
    real, imaginary = np.diag(rho * sizes**2), np.diag(sizes * np.sqrt(1 - (rho * sizes) ** 2))
    matrix, step = turn @ np.block([[real, imaginary], [-imaginary, real]]) @ turn.T, -rho + position * (1 + rho)
    with jax.enable_x64():
        points, is_anchor = jax.device_get(proximal_points(matrix, random.normal(size=6), step, rho, relaxation))
    anchors = np.flatnonzero(is_anchor)
    assert len(anchors) > 1
    for old, new in itertools.pairwise(anchors[:10]):
        least_distance = (step + rho) / 2 * np.linalg.norm(matrix @ points[new - 1])
        gain = relaxation * (2 - relaxation) * least_distance**2
        assert points[new] @ points[new] <= points[old] @ points[old] - gain + 1e-12


@given(st.floats(0.05, 0.95), st.floats(0.05, 0.95))
def test_two_steps_never_move_away_inside_their_bound(first, second):
    rho = min(0.99 * mso.n_step_bound([first, second]), 0)
    with jax.enable_x64():
        distances = np.linalg.norm(two_step_anchors(first, second, rho), axis=1)
    assert (np.diff(distances) < 0).all() or rho == 0


@jax.jit
def two_step_anchors(first, second, rho):
    F = lambda z: rho * z + jnp.sqrt(1 - rho**2) * jnp.stack([z[1], -z[0]])
    return run(mso.n_step_eg((first, second), rho), F, jnp.ones(2), 30)[0][::3]


@pytest.mark.parametrize("name", ["quadratic", "polar", "forsaken", "global_forsaken", "wells"])
def test_problem_constants(name, x64):
    problem = getattr(problems, name)()
    ticks = np.linspace(problem.box.lower[0], problem.box.upper[0], 600)
    grid = np.stack(np.meshgrid(ticks, ticks), axis=-1).reshape(-1, 2)
    measure = jax.jit(jax.vmap(lambda z: (problem.operator(z), jax.jacfwd(problem.operator)(z))))
    values, jacobians = jax.device_get(measure(np.vstack([grid, problem.solutions])))
    values, at_solutions = np.split(values, [len(grid)])
    slopes = np.linalg.norm(jacobians, 2, axis=(1, 2))
    assert slopes.max() == pytest.approx(problem.lipschitz, rel=1e-3)
    np.testing.assert_allclose(at_solutions, 0, atol=1e-6)
    if problem.rho is not None:
        ratios = np.sum(values * (grid - problem.solutions), axis=1) / np.sum(values**2, axis=1)
        assert ratios.min() == pytest.approx(problem.rho, rel=2e-3)


def test_polar_game_matches_the_slides():
    assert problems.polar().rho * problems.polar().lipschitz == pytest.approx(-0.885521, abs=1e-5)
