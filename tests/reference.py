"""Each method in NumPy, as ordinary nested loops that yield every point at which they evaluate F."""

import itertools

import numpy as np


def same(z):
    return z


def _step(start, value, g, F, P):
    """A projected step, and F there plus the normal that the projection added."""
    asked = start - g * value
    arrived = P(asked)
    return arrived, F(arrived) + (asked - arrived) / g


def _alpha(z, w, field, rho):
    return rho + field @ (z - w) / (field @ field)


def gda(F, z, g, P=same):
    while True:
        yield z
        z = P(z - g * F(z))


def eg_plus(F, z, g, a, P=same):
    while True:
        w = P(z - g * F(z))
        yield from (z, w)
        z = P(z - a * F(w))


def n_step_eg(F, z, steps, rho, relaxation, P=same):
    while True:
        yield z
        w = z
        for g in steps:
            w, field = _step(w, F(w), g, F, P)
            yield w
        z = P(z - relaxation * max(_alpha(z, w, field, rho), 0) * field)


def mdeg(F, z, g, rho, relaxation, P=same):
    while True:
        yield z
        w, best = z, None
        for _ in range(100):
            w, field = _step(w, F(w), g, F, P)
            yield w
            alpha, length = _alpha(z, w, field, rho), np.linalg.norm(field)
            if best is not None and alpha * length - best[0] <= 1e-3 * g * length:
                break
            best = alpha * length, alpha, w, field
        _, alpha, w, field = best
        z = P(z - relaxation * alpha * field) if alpha > 0 else w


def proximal_eg(F, z, g, rho, relaxation, P=same):
    while True:
        yield z
        w, alpha = z, -np.inf
        while alpha < (g + rho) / 2:
            w, field = _step(z, F(w), g, F, P)
            yield w
            alpha = _alpha(z, w, field, rho)
        z = P(z - relaxation * alpha * field)


def first(points, count):
    return np.array(list(itertools.islice(points, count)))
