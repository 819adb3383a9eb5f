"""Exact answers by brute force, in NumPy. The tests use them too."""

import itertools

import numpy as np
from scipy.optimize import minimize


def sparse_global_minimum(A, y, alpha, p):
    """A local minimum has at most as many non-zeros as A has rows, so descend on each such support."""
    best = y @ y / 2
    supports = (s for size in range(1, len(A) + 1) for s in itertools.combinations(range(A.shape[1]), size))
    for support in supports:
        columns = A[:, support]
        x = np.linalg.lstsq(columns, y)[0]
        if np.sum((columns @ x - y) ** 2) / 2 < best:

            def value_and_gradient(x, columns=columns):
                gap, size = columns @ x - y, np.abs(x) + 1e-300
                return gap @ gap / 2 + alpha * np.sum(size**p), gap @ columns + alpha * p * np.sign(x) * size ** (p - 1)

            best = min(best, minimize(value_and_gradient, x, jac=True, method="L-BFGS-B", tol=1e-12).fun)
    return best


def random_sparse_task(random):
    return random.normal(size=(4, 8)), random.normal(size=4), random.uniform(0, 1), random.uniform(0.2, 0.5)


def best_cuts(weights):
    signs = np.array([(1, *rest) for rest in itertools.product((1, -1), repeat=len(weights) - 1)])
    values = (weights.sum() - np.einsum("ki,ij,kj->k", signs, weights, signs)) / 4
    return set(map(tuple, signs[values > values.max() - 1e-9]))


def random_graph(random, size):
    """Uniform, signed or unweighted; the last have many tied cuts."""
    draws = random.random((size, size))
    upper = np.triu([draws, 2 * draws - 1, 1.0 * (draws < random.uniform(0.15, 0.9))][random.integers(3)], 1)
    return upper + upper.T
