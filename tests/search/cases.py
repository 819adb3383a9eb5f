import jax.numpy as jnp
import numpy as np
from scipy.optimize import brentq

from mso_jax import Box


def square(half_width, size=2):
    return Box(np.full(size, -half_width), half_width)


def assert_same_set(points, expected, atol):
    points, expected = (np.reshape(x, (len(x), -1)) for x in (points, np.array(expected, float)))
    assert len(points) == len(expected), points
    assert np.abs(points[:, None] - expected).max(axis=2).min(axis=0).max() <= atol, points


def himmelblau(x):
    return (x[0] ** 2 + x[1] - 11) ** 2 + (x[0] + x[1] ** 2 - 7) ** 2


def reactor(z):
    """A stirred tank with an exothermic reaction (Uppal, Ray and Poore, 1974): conversion and temperature."""
    rate = 0.072 * (1 - z[0]) * jnp.exp(z[1])
    return jnp.stack([rate - z[0], 8 * rate - 1.3 * z[1]])


def steady_states():
    """The temperature is in proportion to the conversion there, which leaves one equation to bracket."""
    gap = lambda x: 0.072 * (1 - x) * np.exp(8 / 1.3 * x) - x
    grid = np.linspace(0, 1, 1001)
    conversions = [brentq(gap, grid[i], grid[i + 1]) for i in np.flatnonzero(np.diff(np.sign(gap(grid))))]
    return np.outer(conversions, [1, 8 / 1.3])


HIMMELBLAU = [[3, 2], [-2.805118, 3.131313], [-3.779310, -3.283186], [3.584428, -1.848127]]
