import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mso_jax as mso
from mso_jax import Box
from tests.search.cases import assert_same_set, reactor, square, steady_states


def katsura(u):
    term = lambda i: u[abs(i)] if abs(i) <= 5 else 0
    return [sum(term(k) * term(m - k) for k in range(-5, 6)) - u[m] for m in range(5)], u[0] + 2 * u[1:].sum() - 1


def kuramoto(angles):
    ring = jnp.append(0.0, angles)
    return (jnp.sin(jnp.roll(ring, 1) - ring) + jnp.sin(jnp.roll(ring, -1) - ring))[1:]


@pytest.mark.slow_for("kuramoto")
@pytest.mark.parametrize(
    ("F", "domain", "count"), [(katsura, square(1, 6), 16), (kuramoto, mso.Periodic(np.full(4, -np.pi), np.pi), 30)]
)
def test_published_counts_of_real_roots(F, domain, count, key):
    found = mso.find_roots(F, domain, key)
    gaps = np.abs(np.sin((found.points[:, None] - found.points) / 2)).max(axis=2) + np.eye(len(found))
    assert len(found) == count and gaps.min() > 1e-3 and found.complete and found.isolated.all()
    assert np.abs(jax.tree.leaves(jax.vmap(F)(found.points))[0]).max() < 1e-5 and found.residuals.max() < 1e-5
    assert ((domain.lower <= found.points + 1e-6) & (found.points <= domain.upper)).all()


def test_a_reactor_has_three_steady_states(key):
    assert_same_set(mso.find_roots(reactor, Box([0, 0], [1, 8]), key).points, steady_states(), 1e-4)


LINE = {
    "a near miss": (lambda x: x**2 + 1e-4, []),
    "a pole": (lambda x: 1 / x, []),
    "a jump": (lambda x: x + jnp.where(x > 0, 0.5, -0.5), []),
    "a kink above zero": (lambda x: jnp.abs(x - 1) + 1e-3, []),
    "tails that underflow": (lambda x: x * jnp.exp(-(x**2)), [0]),
    "a double root": (lambda x: x**2 - 2 * x + 1, [1]),
    "tiny values": (lambda x: 1e-23 * (x - 2), [2]),
    "a close pair": (lambda x: (x - 1e-3) * (x - 2e-3), [1e-3, 2e-3]),
    "on a bound": (lambda x: x - 100, [100]),
}


@pytest.mark.parametrize("name", LINE)
def test_only_true_zeros_are_listed(name, key):
    F = lambda x, k: jax.lax.switch(k, [case[0] for case in LINE.values()], x)
    found, expected = mso.find_roots(F, Box(-100, 100), key, (list(LINE).index(name),)), LINE[name][1]
    np.testing.assert_allclose(found.points, expected, rtol=1e-3, atol=1e-6)
    assert found.isolated.all()
    assert found.complete == bool(expected)


@pytest.mark.parametrize(("gap", "count"), [(0.0, 1), (1e-3, 0)])
def test_more_equations_than_unknowns(gap, count, key):
    F = lambda x, gap: (x @ x - 5, x[0] * x[1] - 2, x[0] - 2 - gap)
    assert len(mso.find_roots(F, square(np.inf), key, (np.float32(gap),))) == count


@pytest.mark.slow
def test_fewer_equations_give_a_continuum_unless_the_domain_supplies_one(key):
    circle = mso.find_roots(lambda x: x @ x - 1, square(2), key)
    assert len(circle) > 20 and not circle.isolated.any() and circle.residuals.max() < 1e-5
    found = mso.find_roots(lambda x: x[0] - 0.6, mso.Sphere(2), key)
    assert_same_set(found.points, [[0.6, 0.8], [0.6, -0.8]], 1e-5)
    assert found.isolated.all()
