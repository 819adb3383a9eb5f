"""Learning from solved tasks."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mso_jax as mso
from mso_jax.problems.arms import arm_pose
from mso_jax.problems.conics import conic_test_tasks

SMALL = {"width": 32, "blocks": 2, "batch_tasks": 32, "batch_points": 16, "rollout_steps": 1, "progress": False}


@pytest.mark.slow
def test_an_angle_keeps_all_its_minima_of_unequal_depth(key, tmp_path):
    def objective(angle, phase):
        return -jnp.cos(5 * (angle - phase)) - 3 * jnp.cos(angle - phase)

    family = mso.Family(objective, mso.Periodic(-np.pi, np.pi), lambda key: jax.random.uniform(key, minval=2, maxval=4))
    train = lambda **options: mso.train_prox(family, key, checkpoint=tmp_path / "run", **options, **SMALL)
    prox = train(loss="solved", steps=1000)
    assert prox.proximal_weight is None and prox.score.reached > 0.99 and prox.score.error < 0.003
    assert "reaches 100% of unseen solutions" in repr(prox)
    chex.assert_trees_all_equal(mso.load_prox(tmp_path / "run", family), prox)
    chex.assert_trees_all_equal(train(), prox)  # it takes the loss and the steps from the checkpoint
    ends = prox.rollout([np.pi - 1e-4, 1e-4 - np.pi, 7 * np.pi], 3.3)
    np.testing.assert_allclose(ends, 3.3 - 2 * np.pi, atol=0.03)

    phases, grid = np.array([2.2, np.pi, 3.9]), np.linspace(-np.pi, np.pi, 100_000, endpoint=False)
    found = jax.jit(jax.vmap(lambda phase: prox.find_minima(phase, key, size=6)))(phases)
    assert (found.count == 5).all() and not found.complete.any()
    np.testing.assert_allclose(np.nansum(found.shares, axis=1), 1, rtol=1e-5)
    for phase, points in zip(phases, np.asarray(found.points)):
        values = -np.cos(5 * (grid - phase)) - 3 * np.cos(grid - phase)
        exact = grid[(values < np.roll(values, 1)) & (values <= np.roll(values, -1))]
        assert np.abs(np.exp(1j * exact[:, None]) - np.exp(1j * points[:5])).min(axis=1).max() < 1e-3
    with pytest.raises(ValueError, match="size="):
        jax.jit(prox.find_minima)(3.0, key)
    with pytest.raises(TypeError, match="use find_minima"):
        prox.find_equilibria(3.0, key)


def test_a_family_of_games_keeps_the_unstable_equilibrium(key):
    """Each player gains by matching the other, so the mixed equilibrium is the point at which both are indifferent."""
    F = lambda z, indifferent: indifferent - z[::-1]
    family = mso.Family.of_game(
        F, mso.Box([0, 0], 1), lambda key: jax.random.uniform(key, (2,), minval=0.1, maxval=0.9)
    )
    prox = mso.train_prox(family, key, steps=400, **SMALL)
    found = prox.find_equilibria([0.3, 0.8], key)
    np.testing.assert_allclose(sorted(found.points.tolist()), [[0, 0], [0.8, 0.3], [1, 1]], atol=1e-5)
    assert prox.score.reached > 0.95 and found.shares.sum() == pytest.approx(1) and found.starts == 1000
    assert len(prox.find_equilibria([0.87, 0.87], key, starts=48)) == 3  # few uniform starts lie nearest to (1, 1)
    with pytest.raises(TypeError, match="use find_equilibria"):
        prox.find_minima([0.3, 0.8], key)
    with pytest.raises(ValueError, match="no objective to descend"):
        mso.train_gol(family, key, 0.1)
    with pytest.raises(ValueError, match="loss must be"):
        mso.train_prox(dataclasses.replace(family, is_game=False), key, 1.0, loss="solved")


@pytest.mark.slow
def test_the_default_loss_learns_a_continuum(key):
    family = mso.problems.conic()
    prox, starts = mso.train_prox(family, key, steps=1500, **SMALL), family.domain.sample(key, 512)
    values = jax.jit(jax.vmap(lambda task: jax.vmap(family.objective, (0, None))(prox.rollout(starts, task), task)))
    assert np.mean(values(conic_test_tasks()[:32]) < 0.1) > 0.75
    assert prox.proximal_weight > 0 and prox.score is None


def test_the_arm_has_its_published_pose_at_rest():
    np.testing.assert_allclose(arm_pose(jnp.zeros(6))[3], [-0.81725, -0.19145, -0.005491], atol=1e-6)
