import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mso_jax as mso
from benchmarks import tasks
from benchmarks.tasks import bimatrix_operator
from mso_jax import Box
from mso_jax.search.starts import shifted


def cubic(x, c):
    return x**3 - 4 * x + c


def real_roots(c):
    roots = np.roots([1, 0, -4, c])
    return np.sort(roots[np.isreal(roots)].real)


def test_each_task_has_its_own_count_and_ending(key):
    constants = np.append(np.linspace(-5, 5, 199), 1e3)
    found = mso.find_roots(cubic, Box(-5, 5), key, (constants,), args_axes=0, size=4)
    assert (
        found.points.shape == (200, 4) and found.complete[:-1].all() and not found.complete[-1] and found.count[-1] == 0
    )
    for c, points, count in zip(constants[:-1], np.asarray(found.points), np.asarray(found.count)):
        np.testing.assert_allclose(points[:count], real_roots(c), atol=1e-4)
        assert np.isnan(points[count:]).all()
    assert "in 200 tasks" in repr(found)


def test_jit_and_vmap_over_arguments_and_bounds(key):
    search = lambda c, upper: mso.find_roots(cubic, Box(-5, upper), key, (c,), size=2, max_evals=50_000)
    with jax.numpy_rank_promotion("raise"):
        found = jax.jit(jax.vmap(search))(jnp.array([1.0, 1, 4]), jnp.array([1.0, 5, 5]))
    assert found.count.tolist() == [2, 2, 1] and found.complete.tolist() == [True, False, True]  # three do not fit
    np.testing.assert_allclose(found.points[0], real_roots(1)[:2], atol=1e-5)
    assert (found.evals <= 50_000).all()


@pytest.mark.slow
def test_minima_that_derivatives_cannot_decide(key):
    shapes = [jnp.abs, lambda x: x**4, lambda x: x**3, lambda x: (x**2 - 0.25) ** 2 + 0.01 * x, lambda x: x**9 + 1]
    f = lambda x, k, shift: jnp.stack([shape(x - shift) for shape in shapes])[k]
    found = mso.find_minima(f, Box(-1, 1), key, (np.arange(5), 0.125), args_axes=(0, None), size=3)
    assert found.count.tolist() == [1, 1, 1, 2, 1] and found.complete[:4].all() and found.isolated[:, 0].all()
    np.testing.assert_allclose(found.points[:, 0], [0.125, 0.125, -1, -0.38, -1], atol=1e-3)


@pytest.mark.slow
def test_games(key):
    A, B = tasks.random_games(12, (2, 2), seed=0)
    found = mso.find_equilibria(bimatrix_operator, (mso.Simplex(2), mso.Simplex(2)), key, (A, B), args_axes=0, size=4)
    for game in zip(zip(*found.points), A, B):
        regret, listed, true, there_are = tasks.judge(*game)
        assert regret < 1e-3 and listed == true == there_are
    assert (found.is_nash.sum(axis=1) == found.count).all()


@pytest.mark.slow
def test_own_starts_alone(key):
    starts = np.array([[-2.0, np.nan], [1.9, 0.3]])
    found = mso.find_roots(cubic, Box(-5, 5), key, (np.ones(2),), args_axes=0, size=2, starts=starts, explore=False)
    np.testing.assert_allclose(found.points, [[real_roots(1)[0], np.nan], real_roots(1)[1:]], atol=1e-5)
    assert not found.complete.any() and found.evals.max() < 200


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"args_axes": 0}, "size="),
        ({"size": 0}, "size"),
        ({"size": 10**9}, "size"),
        ({"size": 2, "args_axes": 1}, "args_axes"),
        ({"size": 2, "args_axes": 0, "max_evals": 5}, "max_evals"),
        ({"explore": False}, "starts"),
        ({"size": 2, "args_axes": 0, "time_limit": -1}, "time_limit"),
    ],
)
def test_bad_options_are_named(options, names, key):
    with pytest.raises(ValueError, match=names):
        mso.find_roots(cubic, Box(-5, 5), key, (np.ones(3),), **options)


def test_under_jit_a_search_asks_for_a_size(key):
    with pytest.raises(ValueError, match="size="):
        jax.jit(lambda key: mso.find_minima(jnp.sin, Box(0, 9), key))(key)


def test_a_bred_start_repeats_the_offset_between_two_other_solutions(key):
    corners = jnp.array([[0.0, 0], [1, 0], [0, 1], [np.nan, np.nan]])
    bred = jax.vmap(lambda u: shifted(corners, 3, u))(jax.random.uniform(key, (200, 3))).tolist()
    assert [1, 1] in bred and np.isfinite(bred).all()
    assert not any(corner in bred for corner in corners.tolist())
