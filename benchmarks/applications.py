"""Sparse recovery and max-cut against brute force and the LASSO."""

import time
import warnings

import jax
import numpy as np

from benchmarks import truths
from benchmarks.timing import duration, row, table, timed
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
        "max-cut by the relaxation, 8 to 14 vertices: every best cut",
        np.mean(runs, 0)[0],
        duration(np.median(runs, 0)[1]),
    )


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
