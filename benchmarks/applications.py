"""Sparse recovery and max-cut against brute force, the LASSO and annealing in C++."""

import functools
import subprocess
import sys
import time
import warnings

import jax
import numpy as np
from scipy import sparse

from benchmarks import truths
from benchmarks.timing import data_folder, duration, row, table, timed
from mso_jax import plot
from mso_jax.apps import max_cut, sparse_recovery


def exactness(tasks=300):
    table(f"Agreement with brute force, {tasks} random tasks", "problem", "share exact", "median time")
    random, key = np.random.default_rng(0), jax.random.key(0)
    runs = []
    for task in (truths.random_sparse_task(random) for _ in range(tasks)):
        seconds, found = timed(lambda task=task: sparse_recovery(*task, key))
        runs.append((found.values[0] <= truths.sparse_global_minimum(*task) * (1 + 1e-5), seconds))
    row("sparse recovery, 4x8: the global minimum", np.mean(runs, 0)[0], duration(np.median(runs, 0)[1]))
    runs = []
    for weights in (truths.random_graph(random, 8 + number % 7) for number in range(tasks)):
        seconds, found = timed(lambda weights=weights: max_cut(weights, key, max_starts=2**17))
        runs.append((set(map(tuple, found.points)) == truths.best_cuts(weights), seconds))
    row(
        "max-cut by annealing, 8 to 14 vertices: every best cut",
        np.mean(runs, 0)[0],
        duration(np.median(runs, 0)[1]),
    )


BEST_KNOWN = {"G1": 11624, "G11": 564, "G14": 3064, "G22": 13359, "G55": 10299, "G70": 9591}


def read_gset(path):
    size, (first, second, weights) = int(path.read_text().split(maxsplit=1)[0]), np.loadtxt(path, int, skiprows=1).T
    upper = sparse.coo_array((weights, (first - 1, second - 1)), (size, size))
    return upper + upper.T


def gset(names=tuple(BEST_KNOWN), seeds=3):
    """`dwave-samplers` runs 4 reads of 20,000 sweeps. Building its model is not timed; all of `max_cut` is."""
    import dimod
    from dwave.samplers import SimulatedAnnealingSampler

    if (folder := data_folder("gset")) is None:
        return
    header = "graph", "best known", "max_cut", "dwave-samplers", "first call", "later calls", "dwave-samplers", "ratio"
    table(f"Max-cut on the G-set: the range of cuts and the median time of {seeds} seeds", *header)
    for name in names:
        graph = read_gset(folder / f"{name}.txt")
        model = dimod.BQM.from_ising({}, dict(sparse.triu(graph).todok().items()))

        def ours(seed, graph=graph):
            return max_cut(graph, jax.random.key(seed)).values[0]

        def theirs(seed, graph=graph, model=model):
            samples = SimulatedAnnealingSampler().sample(model, num_reads=4, num_sweeps=20_000, seed=seed)
            return (graph.sum() / 2 - samples.first.energy) / 2

        first = timed(lambda: ours(0))[0]
        runs = np.array([[timed(functools.partial(call, seed)) for call in (ours, theirs)] for seed in range(seeds)])
        cuts, seconds = runs[..., 1].T, np.median(runs[..., 0], axis=0)
        ranges = (f"{each.min():.0f} to {each.max():.0f}" for each in cuts)
        row(name, BEST_KNOWN[name], *ranges, *map(duration, (first, *seconds)), f"{seconds[1] / seconds[0]:.1f}x")


def real_sizes():
    """Each in a new process, with its compilation. The scripts print their result, then seconds and peak kilobytes."""
    start = "import jax, numpy as np, resource, time; from scipy import sparse; from mso_jax import apps\n"
    start += "random, key = np.random.default_rng(0), jax.random.key(0)\n"
    graph = """
ends = random.integers(100_000, size=(2, 500_000))
upper, began = sparse.coo_array((np.ones(500_000), ends), (100_000, 100_000)), time.perf_counter()
print(f"a cut of {apps.max_cut(upper + upper.T, key).values[0]:,.0f}")
"""
    signal = """
A, x = random.normal(size=(500, 2000)) / 500**0.5, np.zeros(2000)
x[random.choice(2000, 100, replace=False)] = random.choice([-1, 1], 100) * (0.1 + abs(random.normal(size=100)))
y, began = A @ x + 1e-3 * random.normal(size=500), time.perf_counter()
print(np.sum((apps.sparse_recovery(A, y, 3e-3**1.5, 0.5, key).points[0] != 0) != (x != 0)), "wrong in the support")
"""
    end = "print(time.perf_counter() - began, resource.getrusage(0).ru_maxrss)"
    table("Real sizes, compilation included", "problem", "result", "time", "peak memory")
    for name, script in (("500x2000, 100 non-zeros", signal), ("100,000 vertices, 500,000 edges", graph)):
        result, spent = subprocess.check_output([sys.executable, "-c", start + script + end], text=True).splitlines()
        seconds, kilobytes = map(float, spent.split())
        row(name, result, duration(seconds), f"{kilobytes / 1e6:.2f} GB")


def recovery(trials=20, noise=1e-3, out="docs/images/sparse_recovery.png"):
    """The LASSO is tuned by an oracle: it succeeds if any point of its path has the true support on top."""
    from sklearn.linear_model import lars_path

    table(
        f"Exact-support recovery at 64x256, {trials} trials",
        "non-zeros",
        "sparse_recovery",
        "LASSO",
        "time",
        "LASSO time",
    )
    random, counts, shares = np.random.default_rng(0), range(8, 37, 4), []
    for count in counts:
        runs = []
        for trial in range(trials):
            A, signal = random.normal(size=(64, 256)) / 8, np.zeros(256)
            support = random.choice(256, count, replace=False)
            signal[support] = random.choice([-1, 1], count) * (0.1 + np.abs(random.normal(size=count)))
            y = A @ signal + noise * random.normal(size=64)
            began = time.perf_counter()
            found = sparse_recovery(A, y, (3 * noise) ** 1.5, 0.5, jax.random.key(trial)).points[0]
            middle = time.perf_counter()
            with warnings.catch_warnings(action="ignore"):
                path = lars_path(A, y, method="lasso")[2].T
            on_top = any(set(np.argsort(-np.abs(x))[:count]) == set(support) and x[support].all() for x in path)
            runs.append(
                (set(np.flatnonzero(found)) == set(support), on_top, middle - began, time.perf_counter() - middle)
            )
        shares.append(np.mean(runs, 0)[:2])
        row(count, *shares[-1], *map(duration, np.median(runs, 0)[2:]))
    figure, axes = plot.figure(1, 1, size=4.5)
    axes[0, 0].plot(counts, shares, marker="o", label=["sparse_recovery, p = 0.5", "LASSO, oracle-tuned"])
    axes[0, 0].set(xlabel="non-zeros", ylabel="share with the exact support")
    axes[0, 0].legend()
    figure.savefig(out, dpi=80)
