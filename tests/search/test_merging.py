import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mso_jax as mso
from mso_jax.search.clusters import cluster_points
from mso_jax.search.merging import merge, pairs_within


@given(st.integers(0, 10**6), st.integers(1, 5), st.floats(0.01, 0.5))
def test_merging_covers_and_separates(seed, size, radius):
    points = np.random.default_rng(seed).random((200, size))
    kept, group = merge(points, radius)
    gaps = np.linalg.norm(points[kept][:, None] - points[kept], axis=2) + np.eye(len(kept))
    assert gaps.min() >= radius and (kept[group] <= np.arange(200)).all()
    assert np.linalg.norm(points - points[kept][group], axis=1).max() <= 1.25 * radius


@given(st.integers(0, 10**6), st.integers(1, 5))
def test_pairs_within_boxes_of_any_size(seed, size):
    random = np.random.default_rng(seed)
    centers, points = random.random((2, 150, size)) * 10.0 ** random.integers(-6, 6, size)
    reach = centers.max(axis=0) * 10 ** random.uniform(-3, 0, centers.shape)
    expected = np.argwhere(np.all(np.abs(centers[:, None] - points) <= reach[:, None], axis=2))
    assert sorted(zip(*pairs_within(centers, reach, points))) == list(map(tuple, expected))


@pytest.mark.filterwarnings("error")
def test_points_near_the_largest_float_pair_with_no_warning():
    points = np.array([[1.0, 2], [1e308, 1e308], [-1e308, 1], [1, 2.0001]])
    pairs = pairs_within(points, np.full((4, 2), 1e-3), points)
    assert sorted(zip(*pairs)) == [(0, 0), (0, 3), (1, 1), (2, 2), (3, 0), (3, 3)]


@pytest.mark.parametrize("size", [None, 3])
def test_clusters_reach_across_a_seam(size):
    found = cluster_points(mso.Periodic(-np.pi, np.pi), jnp.array([1, 3.14, -3.14, 3.13, 1.001]), None, size)
    assert found.count == 2 and found.shares[:2].tolist() == pytest.approx([0.6, 0.4])
    np.testing.assert_allclose(np.abs(found.points[:2]), [3.14, 1], atol=0.02)


@pytest.mark.parametrize("size", [None, 3])
def test_a_smaller_radius_keeps_near_clusters_apart(size):
    points = jnp.array([0.5, 0.5, 0.51, 0.51, 0.5001])
    assert [cluster_points(mso.Box(0, 1), points, None, size, radius).count for radius in (0.02, 0.002)] == [1, 2]
