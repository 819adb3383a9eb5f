import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse
from threadpoolctl import threadpool_limits

import mso_jax as mso
from benchmarks import truths
from mso_jax.apps import max_cut, max_cut_family, sparse_family, sparse_recovery
from mso_jax.apps.sparse import sparse_objective


@pytest.mark.parametrize(("y", "expected"), [(0.3, 0), (2.0, 1.5), (-2.0, -1.5)])
def test_p_equal_to_one_is_soft_thresholding(y, expected, key):
    found = sparse_recovery([[1]], [y], 0.5, 1, key)
    assert found.points.ravel().tolist() == pytest.approx([expected], rel=1e-5, abs=0) and found.complete


@pytest.mark.parametrize("p", [0.2, 0.5, 0.99])
def test_gradients_are_finite_at_zero(p):
    gradients = jax.grad(sparse_objective, (0, 3, 4))(jnp.array([0.0, 1]), jnp.eye(2), jnp.ones(2), 0.5, p)
    assert all(np.isfinite(gradient).all() for gradient in gradients)


@pytest.fixture(scope="module")
def solved_tasks():
    random = np.random.default_rng(1)
    with threadpool_limits(1):  # on a busy machine, idle BLAS threads make SciPy's small descents crawl
        tasks = [truths.random_sparse_task(random) for _ in range(15)]
        return [(task, truths.sparse_global_minimum(*task)) for task in tasks]


@pytest.mark.slow_for("float64")
@pytest.mark.optimised
def test_global_minimum_of_small_tasks(solved_tasks, key, dtype):
    for (A, y, alpha, p), least in solved_tasks:
        found = sparse_recovery(A, y, alpha, p, key)
        assert found.values[0] == pytest.approx(least, rel=1e-5)
        assert (np.diff(found.values) >= 0).all() and np.count_nonzero(found.points, axis=1).max() <= 4
        slopes = (found.points @ A.T - y) @ A * found.points + alpha * p * np.abs(found.points) ** p
        assert np.abs(slopes).max() < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "columns", "count", "scale"), [(64, 256, 18, 1), (64, 256, 10, 1e5), (50, 20, 5, 1), (192, 768, 45, 1)]
)
def test_recovers_the_support(rows, columns, count, scale, key):
    random = np.random.default_rng(0)
    A, signal = random.normal(size=(rows, columns)) / rows**0.5, np.zeros(columns)
    signal[:count] = scale * random.choice([-1, 1], count) * random.uniform(0.2, 2, count)
    y = A @ signal + 1e-3 * scale * random.normal(size=rows)
    found = sparse_recovery(A, y, (3e-3 * scale) ** 1.5, 0.5, key)
    best = found.points[0]
    assert columns < 32 or not found.complete  # it cannot have met every local minimum
    np.testing.assert_array_equal(best != 0, signal != 0)
    np.testing.assert_allclose(best, signal, atol=0.01 * scale)


@pytest.mark.parametrize("alpha", [1e-6, 1e-12])
def test_a_tiny_alpha_recovers_a_noiseless_signal(alpha, key):
    random = np.random.default_rng(3)
    A, signal = random.normal(size=(64, 256)) / 8, np.pad(random.uniform(0.2, 2, 12), (0, 244))
    np.testing.assert_allclose(sparse_recovery(A, A @ signal, alpha, 0.5, key).points[0], signal, rtol=1e-4)


def test_degenerate_sparse_tasks(key):
    assert not sparse_recovery(np.ones((2, 3)), [0, 0], 0.1, 0.5, key).points[0].any()
    assert sparse_recovery([[1, 0]], [5], 0.1, 0.5, key).points[0, 1] == 0
    assert sparse_recovery([[1, 2], [3, 4]], [5, 11], 0, 0.5, key).points[0] == pytest.approx([1, 2], abs=1e-3)


@pytest.mark.parametrize(
    ("call", "names"),
    [
        (lambda key: max_cut(np.triu(np.ones((3, 3))), key), "symmetric"),
        (lambda key: max_cut(np.ones((2, 3)), key), "symmetric"),
        (lambda key: max_cut([[0, np.nan], [np.nan, 0]], key), "NaN"),
        (lambda key: max_cut(np.broadcast_to(0, (10**5, 10**5)), key), "limit"),
        (lambda key: max_cut(sparse.coo_array((10**12, 10**12)), key), "limit"),
        (lambda key: max_cut(sparse.eye_array(30, k=1), key), "symmetric"),
        (lambda key: max_cut(np.ones((30, 30)), key, sweeps=0), "sweeps"),
        (lambda key: sparse_recovery(np.broadcast_to(0, (10**5, 10**5)), [1], 0.1, 0.5, key), "limit"),
        (lambda key: sparse_recovery(sparse.coo_array((10**6, 10**6)), [1], 0.1, 0.5, key), "limit"),
        (lambda key: sparse_recovery(np.eye(2), [1], 0.1, 0.5, key), "y must"),
        (lambda key: sparse_recovery(np.eye(2), [1, 1], -1, 0.5, key), "alpha"),
        (lambda key: sparse_recovery(np.eye(2), [1, 1], 0.1, 2, key), "p must"),
    ],
)
def test_bad_arguments_are_named(call, names, key):
    with pytest.raises(ValueError, match=names):
        call(key)


@pytest.mark.parametrize(
    "family", [max_cut_family(5), sparse_family(np.random.default_rng(0).normal(size=(2, 4)))], ids=["cut", "sparse"]
)
@pytest.mark.slow
def test_families_train_and_reach_the_best_minimum(family, key):
    prox = mso.train_prox(family, key, loss="proximal", steps=300, width=32, blocks=1, batch_tasks=16, rollout_steps=2)
    task = family.sample_task(jax.random.key(5))
    exact = mso.find_minima(family.objective, family.domain, key, (task,), embed=family.embed)
    assert prox.losses[-50:].mean() < prox.losses[:10].mean()
    assert prox.find_minima(task, key).values[0] == pytest.approx(exact.values[0], abs=1e-3)
