import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.optimize import linprog

import mso_jax as mso
from mso_jax import domains
from mso_jax.minmax.method import declared_domain
from tests.helpers import METHODS, build

DOMAINS = [
    mso.Box([-1, 0, 2], [1, 0.5, 2]),
    mso.Ball(3, 2.0, [1, 0, 0]),
    mso.Simplex(3),
    mso.Sphere(3, 0.5),
    mso.Simplex((2, 7)),
]


@pytest.mark.parametrize("domain", DOMAINS, ids=repr)
def test_projection_is_nearest_and_tangent_is_its_derivative(domain, key, x64):
    @jax.jit
    def measure(outside, fields):
        inside, project = domain.sample(key, 2000), jax.vmap(domain.project)
        ends = project(outside)
        by_differences = (ends - project(ends - 1e-7 * fields)) / 1e-7
        return inside, project(inside), ends, jax.vmap(domain.tangent)(ends, fields), by_differences

    outside, fields = 2 * np.random.default_rng(0).normal(size=(2, 50, *domain.shape))
    inside, unmoved, projected, tangents, by_differences = jax.device_get(measure(outside, fields))
    np.testing.assert_allclose(unmoved, inside, atol=1e-12)
    distances = lambda points: np.linalg.norm((points - outside[:, None]).reshape(50, -1, outside[0].size), axis=2)
    assert (distances(projected[:, None]) <= distances(inside[None]) + 1e-12).all()
    np.testing.assert_allclose(tangents, by_differences, atol=1e-4)


def test_projections_of_huge_and_tiny_points():
    huge = -3.4e38
    for row in ([0.2, 0.5, huge, huge], [0.2, 0.5, -np.inf, huge, huge, -1]):
        np.testing.assert_allclose(mso.Simplex(len(row)).project(jnp.array(row))[:4], [0.35, 0.65, 0, 0], rtol=1e-6)
    np.testing.assert_array_equal(mso.Simplex(3).project(jnp.array([-huge, huge, -huge])), [0.5, 0, 0.5])
    np.testing.assert_allclose(mso.Ball(2).project(jnp.array([3e30, 4e30])), [0.6, 0.8], rtol=1e-6)
    np.testing.assert_allclose(mso.Sphere(2).project(jnp.array([3e-30, 4e-30])), [0.6, 0.8], rtol=1e-6)


def test_a_domain_keeps_its_own_copy_of_an_array():
    upper = np.ones(2)
    box = mso.Box(0, upper)
    upper[:] = 5
    np.testing.assert_array_equal(box.upper, 1)


class HalfPlane(mso.Domain):
    def __init__(self, normal):
        self.shape, self.normal, self.label = (2,), np.asarray(normal, float), "mine"

    def project(self, x):
        return x - jnp.maximum(x @ self.normal, 0) * self.normal


def test_a_domain_needs_only_its_projection():
    tangent = jax.jit(domains.tangent)
    for normal, expected in [([1, 0], [0, 3]), ([-1, 0], [-2, 3])]:
        found = tangent(HalfPlane(normal), jnp.array([0.0, 5]), jnp.array([-2.0, 3]))
        np.testing.assert_allclose(found, expected, atol=1e-5)
    assert jax.tree.structure(jax.tree.map(lambda _: 0, HalfPlane([1, 0]))) == jax.tree.structure(HalfPlane([0, 1]))
    with pytest.raises(ValueError, match="bounded"):
        HalfPlane([1, 0]).sample(jax.random.key(0))


def test_samples_are_uniform(key):
    product = mso.Ball(3), mso.Simplex(3), mso.Sphere(3)
    ball, simplex, sphere = jax.device_get(jax.jit(domains.sample, static_argnums=2)(product, key, 20_000))
    assert np.mean(np.linalg.norm(ball, axis=1) < 0.5) == pytest.approx(1 / 8, abs=0.01)
    assert np.mean(simplex[:, 0] > 0.5) == pytest.approx(1 / 4, abs=0.01)
    assert np.mean(sphere[:, 0] > 0.5) == pytest.approx(1 / 4, abs=0.01)


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (lambda: mso.Box(1, 0), "lower must not exceed upper"),
        (lambda: mso.Box([0, 0], [1, 1, 1]), "matching shapes"),
        (lambda: mso.Box(np.nan, 1), "lower"),
        (lambda: mso.Simplex(0), "n must"),
        (lambda: mso.Ball(2, radius=-1), "radius"),
        (lambda: mso.Box(0, np.inf).sample(jax.random.key(0)), "bounded"),
    ],
)
def test_bad_domains_are_named(make, names):
    with pytest.raises(ValueError, match=names):
        make()


@pytest.mark.parametrize("name", METHODS)
def test_f_is_never_evaluated_outside(name):
    solved = mso.solve(lambda x: 1 - 1 / x, 10.0, build(name), domain=mso.Box(0.01, 10), history=True, max_evals=2000)
    assert solved.converged and solved.value == pytest.approx(1, abs=1e-4)
    assert np.nanmin(solved.history.points) >= np.float32(0.01) and np.nanmax(solved.history.points) <= 10


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_a_domain_acts_the_same_on_the_method_and_on_solve(name):
    domain = {"ball": mso.Ball(2), "free": None, "mix": (mso.Simplex(3), mso.Box(0, np.inf))}
    target = {
        "ball": jnp.array([3.0, 4]),
        "free": jnp.array(7.0),
        "mix": (jnp.array([2.0, 1.5, -1]), jnp.array([-1.0, 2])),
    }
    F, start = (lambda z: optax.tree.sub(z, target)), optax.tree.ones_like(target)
    given = mso.solve(F, start, build(name), domain=domain)
    chain = optax.chain(optax.identity(), build(name, domain=domain))
    assert declared_domain(chain, start) == declared_domain(build(name), start, domain) == domain
    if name == "mdeg":  # a solve sees only those terms, so one more compilation covers every method
        chex.assert_trees_all_equal(given, mso.solve(F, start, chain))
    assert given.converged
    chex.assert_trees_all_close(given.value, domains.project(domain, target), atol=1e-4)


def test_optax_methods_are_projected_too():
    assert mso.solve(lambda z: z - 5, 0.0, optax.sgd(0.1), domain=mso.Box(-1, 1)).value == 1


@pytest.mark.slow
@pytest.mark.parametrize("method", [None, mso.extragradient(0.05)], ids=["default", "eg"])
def test_rayleigh_quotient_on_the_sphere(method, key):
    solved = mso.solve_batch(
        lambda x: 2 * jnp.arange(1, 4) * x, mso.Sphere(3).sample(key, 200), method, domain=mso.Sphere(3)
    )
    assert solved.converged.all()
    np.testing.assert_allclose(np.abs(solved.value), np.tile([1, 0, 0], (200, 1)), atol=1e-4)


def test_a_tiny_f_on_a_box():
    solved = mso.solve(lambda z: 1e-8 * (z - jnp.array([0.3, 2])), [0.9, 0.1], domain=mso.Box(0, 1))
    np.testing.assert_allclose(solved.value, [0.3, 1], atol=1e-5)


@pytest.mark.slow_for("200-300", "20-30")
@pytest.mark.parametrize(("n", "m"), [(3, 2), (20, 30), (200, 300)])
def test_matrix_games_agree_with_linprog(n, m, x64):
    A = np.random.default_rng(n).normal(size=(n, m))
    F, domain = mso.saddle_operator(lambda x, y: x @ A @ y), (mso.Simplex(n), mso.Simplex(m))
    x, y = mso.solve(F, (np.ones(n) / n, np.ones(m) / m), domain=domain).value
    exact = linprog(
        [0] * n + [1], np.c_[A.T, -np.ones(m)], np.zeros(m), [[1] * n + [0]], [1], [(0, None)] * n + [(None, None)]
    )
    assert (x @ A).max() - (A @ y).min() <= 1e-6
    assert x @ A @ y == pytest.approx(exact.fun, abs=1e-6)
