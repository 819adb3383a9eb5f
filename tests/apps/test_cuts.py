import tracemalloc

import networkx
import numpy as np
import pytest
from scipy import sparse

from benchmarks import truths
from benchmarks.applications import BEST_KNOWN, read_gset
from mso_jax.apps import annealing, max_cut
from tests.helpers import assert_portable


@pytest.mark.parametrize("max_starts", [None, 2**17], ids=["enumerated", "annealed"])
def test_five_cycle(max_starts, key):
    ring = np.roll(np.eye(5, dtype=int), 1, axis=0)
    found = max_cut(ring + ring.T, key, max_starts=max_starts)
    assert found.values.tolist() == [4] * 5 and set(map(tuple, found.points)) == truths.best_cuts(ring + ring.T)


@pytest.mark.parametrize("max_starts", [None, 2**17], ids=["enumerated", "annealed"])
@pytest.mark.parametrize("size", [1, 2, 8, 13])
@pytest.mark.optimised
def test_every_best_cut(size, max_starts, key):
    random = np.random.default_rng(size)
    for weights in [truths.random_graph(random, size) for _ in range(8)] + [1 - np.eye(size), -np.ones((size, size))]:
        found = max_cut(weights, key, max_starts=max_starts)
        assert found.complete
        assert set(map(tuple, found.points)) == truths.best_cuts(weights - np.diag(np.diag(weights)))


def test_a_huge_weight_hides_no_small_gain(key):
    for seed in range(5):
        upper = np.triu(np.random.default_rng(seed).integers(-9, 10, (22, 22)), 1)
        upper[0, 1] = 10**7  # forces two vertices apart
        exact, searched = (max_cut(upper + upper.T, key, max_starts=budget) for budget in (None, 4096))
        assert searched.values[0] == exact.values[0]


def test_a_planted_cut_in_a_larger_graph(key):
    random = np.random.default_rng(0)
    sides = np.append(1, random.choice([-1, 1], 119))
    weights = np.triu(random.random((120, 120)) < 0.1, 1) * -np.outer(sides, sides)
    assert max_cut(weights + weights.T, key).points.tolist() == [sides.tolist()]


def test_networkx_graphs_keep_their_weights_and_order(key, dtype):
    """On a tree, the best cut takes exactly the positive edges."""
    tree, random = networkx.random_labeled_tree(40, seed=0), np.random.default_rng(0)
    graph = networkx.Graph()
    graph.add_weighted_edges_from((f"v{a}", f"v{b}", random.choice([-1.5, 0.5, 2.25])) for a, b in tree.edges)
    found = max_cut(graph, key)
    (sides,) = (dict(zip(graph, point)) for point in found.points)
    assert found.complete and found.values[0] == sum(max(weight, 0) for *_, weight in graph.edges(data="weight"))
    assert all((sides[a] != sides[b]) == (weight > 0) for a, b, weight in graph.edges(data="weight"))


def test_a_list_that_lacks_ties_is_not_complete(key):
    assert not max_cut(np.zeros((20, 20)), key).complete  # 2^19 cuts tie
    found = max_cut(1 - np.eye(30), key, max_starts=2048)
    assert found.values[0] == 15 * 15 and not found.complete


def test_slabs_hold_every_edge_once_and_flip_no_neighbours_together():
    for graph in (networkx.barabasi_albert_graph(300, 3, seed=0), networkx.star_graph(90), networkx.empty_graph(5)):
        matrix = networkx.to_scipy_sparse_array(graph, dtype=float)
        layout = annealing.Layout(matrix)
        rebuilt, flips = np.zeros((layout.rows, layout.rows)), np.zeros(layout.rows)
        slabs = [np.asarray(part)[: layout.slabs.count] for part in layout.slabs[:4]]
        for neighbours, weights, first, ready in zip(*slabs):
            np.add.at(rebuilt, (first + np.arange(weights.shape[1]), neighbours), weights)
            flips[first : first + ready] += 1
            assert not rebuilt[first : first + ready, first : first + ready].any()
        np.testing.assert_array_equal(rebuilt[layout.position][:, layout.position], matrix.toarray())
        assert (flips[layout.position] == 1).all()
    start = annealing.Start(np.ones(layout.rows), np.float32(1), np.uint32(0))
    assert_portable(lambda program: program.step(program.init(start), start), annealing.Annealing.of(layout, 0.1, 9))


@pytest.mark.optimised
def test_memory_follows_the_edges(key):
    size, random = 20_000, np.random.default_rng(0)
    left, right = random.integers(size // 2, size=(2, 5 * size))
    upper = sparse.coo_array((np.ones(5 * size), (left, size // 2 + right)), (size, size))
    tracemalloc.start()
    found = max_cut(upper + upper.T, key, sweeps=100)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.values[0] == 5 * size and peak < size**2 / 4  # the graph is bipartite


@pytest.mark.slow
@pytest.mark.parametrize("name", ["G11", "G14"])
@pytest.mark.optimised
def test_published_graphs(name, data, key):
    found = max_cut(read_gset(data / "gset" / f"{name}.txt"), key)
    assert 0.996 * BEST_KNOWN[name] <= found.values[0] <= BEST_KNOWN[name] and not found.complete
