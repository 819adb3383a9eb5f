"""Proximal steps and tangents against SciPy, and penalties under every method."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize, special

import mso_jax as mso
from mso_jax import domains
from tests.helpers import EVERY_METHOD, build, run

WEIGHTS = np.array([0.3, 0.0, 1.0, 0.5, 0.2, 0.7])
ON_SIMPLEX = {"bounds": [(0, 1)] * 6, "constraints": {"type": "eq", "fun": lambda y: y.sum() - 1}}
IN_BALL = {"constraints": {"type": "ineq", "fun": lambda y: 0.25 - np.sum((y - 0.1) ** 2)}}
l1, entropy = lambda y: WEIGHTS @ np.abs(y), lambda y: -0.3 * special.entr(np.maximum(y, 0)).sum()

# Each is (domain, penalty, the penalty's value, SciPy's constraints).
CASES = {
    "simplex": (mso.Simplex(6), None, lambda y: 0, ON_SIMPLEX),
    "ball": (mso.Ball(6, 0.5, 0.1), None, lambda y: 0, IN_BALL),
    "l1": (None, mso.L1(WEIGHTS), l1, {}),
    "group": (None, mso.GroupL2(1.5), lambda y: 1.5 * np.linalg.norm(y), {}),
    "entropy": (None, mso.Entropy(0.3), entropy, {"bounds": [(0, None)] * 6}),
    "l1 in a box": (mso.Box(-0.4, 0.3), mso.L1(WEIGHTS), l1, {"bounds": [(-0.4, 0.3)] * 6}),
    "l1 on a simplex": (mso.Simplex(6), mso.L1(WEIGHTS), l1, ON_SIMPLEX),
    "entropy in a box": (mso.Box(-1, 0.3), mso.Entropy(0.3), entropy, {"bounds": [(0, 0.3)] * 6}),
    "entropy on a simplex": (mso.Simplex(6), mso.Entropy(0.3), entropy, ON_SIMPLEX),
}


@pytest.mark.parametrize("each_coordinate", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_proximal_steps_are_optimal_and_differentiable(name, each_coordinate, x64):
    domain, penalty, value, limits = CASES[name]
    terms, random = domains.combine(domain, penalty), np.random.default_rng(0)
    points, nudges = random.normal(size=(2, 12, 6)) * np.geomspace(0.1, 3, 12)[:, None]
    steps = 10 ** random.uniform(-2, 1, (12, 6) if each_coordinate else 12)

    def measure(x, step, nudge):
        near = jax.vmap(lambda t: domains.prox(terms, x + t * nudge, step))(jnp.array([0, -1e-6, 1e-6]))
        slope = jax.grad(lambda t: domains.prox(terms, x + t * nudge, step) @ WEIGHTS)(0.0)
        return (
            near[0],
            domains.tangent(terms, near[0], (near[0] - x) / step),
            slope,
            (near[2] - near[1]) @ WEIGHTS / 2e-6,
        )

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        ends, tangents, slopes, differences = jax.device_get(jax.jit(jax.vmap(measure))(points, steps, nudges))
    np.testing.assert_allclose(tangents, 0, atol=1e-10)
    np.testing.assert_allclose(slopes, differences, atol=1e-6)
    np.testing.assert_allclose(jax.vmap(terms.project)(ends), ends, atol=1e-14)
    for x, step, end in zip(points[::3], steps[::3], ends[::3]):
        cost = lambda y: value(y) + np.sum((y - x) ** 2 / (2 * step))  # noqa: B023
        rival = optimize.minimize(cost, np.full(6, 1 / 6), method="SLSQP", tol=1e-12, **limits).x
        assert cost(end) <= cost(rival) + 1e-7 and np.abs(end - rival).max() < 0.02


@pytest.mark.parametrize("name", ["l1", "group", "l1 in a box", "l1 on a simplex", "entropy on a simplex"])
def test_the_tangent_is_the_limit_of_short_proximal_steps(name, x64):
    terms, random = domains.combine(*CASES[name][:2]), np.random.default_rng(1)

    def both(x, field):
        x = domains.prox(terms, x, 0.5)
        return domains.tangent(terms, x, field), (x - domains.prox(terms, x - 1e-8 * field, 1e-8)) / 1e-8

    np.testing.assert_allclose(*jax.jit(jax.vmap(both))(*random.normal(size=(2, 50, 6)) * [[[0.3]], [[1]]]), atol=1e-3)


@pytest.mark.parametrize("name", CASES)
def test_a_step_of_zero_only_projects_and_nan_stays_nan(name):
    terms = domains.combine(*CASES[name][:2])
    x = jnp.array([0.1, 0.2, 0.3, 0.15, 0.25, 0])
    ends = jax.jit(jax.vmap(lambda x: domains.prox(terms, x, jnp.zeros(6))))(jnp.stack([x, x.at[0].set(jnp.nan)]))
    np.testing.assert_allclose(ends[0], x, atol=1e-6)
    assert np.isnan(ends[1]).any()


@pytest.mark.parametrize("name", EVERY_METHOD)
def test_every_method_takes_every_penalty(name):
    """In float32, with a rotation between the parts, so that each part's answer has a closed form only at the end."""
    answer = {"l1": [1.5, 0, 0, -0.25], "group": [[0, 0], [0.3, 0.4]], "p": special.softmax([0, -1, -20, -50.0])}
    answer = {part: np.array(x, "f4") for part, x in answer.items()}
    pull = {"l1": [0.5, 0.4, -0.1, -0.5], "group": [[0.3, -0.3], [0.3, 0.4]], "p": [0, -0.5, -10, -25]}

    def F(z):
        gap = optax.tree.sub(z, answer)
        field = {part: 0.7 * gap[part] - np.array(pull[part], "f4") for part in z}
        return {**field, "l1": field["l1"] + 0.5 * gap["p"], "p": field["p"] - 0.5 * gap["l1"]}

    penalty = {"l1": mso.L1(0.5), "group": mso.GroupL2(0.5), "p": mso.Entropy(0.5)}
    tx = build(name, domain={"l1": mso.Box(-2, 2), "group": None, "p": mso.Simplex(4)}, penalty=penalty)
    start = jax.tree.map(lambda x: np.full_like(x, 0.25), answer)
    _, z, state = jax.jit(lambda z: run(tx, F, z, 600))(start)
    for part, found in mso.iterate(state, z).items():
        np.testing.assert_allclose(found, answer[part], rtol=1e-4, atol=0, err_msg=part)


def test_lasso_has_the_zeros_of_coordinate_descent(x64):
    random = np.random.default_rng(0)
    A, y, exact = random.normal(size=(30, 60)), random.normal(size=30), np.zeros(60)
    for i in np.tile(np.arange(60), 500):
        pull = A[:, i] @ (y - A @ exact + A[:, i] * exact[i])
        exact[i] = np.sign(pull) * max(abs(pull) - 3, 0) / (A[:, i] @ A[:, i])
    solved = mso.solve(lambda x: A.T @ (A @ x - y), np.zeros(60), mso.auto_eg(penalty=mso.L1(3.0)))
    assert solved.converged and 5 < np.count_nonzero(exact) < 30
    np.testing.assert_allclose(solved.value, exact, rtol=1e-5, atol=0)


def test_a_domain_and_a_penalty_may_differ_in_depth():
    terms = domains.combine((mso.Box(0, 1), (None, mso.Box(2, 3))), ((mso.L1(1), None), mso.L1(0.5)))
    assert domains.prox(terms, ((1.5, 1.5), (1.5, 1.5)), 1.0) == ((0.5, 1), (1, 2))


class Ridge(mso.Penalty):
    def __init__(self, weight, center):
        self.weight, self.center = weight, center

    def prox(self, x, step):
        return (x + step * self.weight * self.center) / (1 + step * self.weight)


def test_a_penalty_needs_only_its_proximal_step(dtype):
    tangent = jax.jit(lambda *terms_point_field: domains.tangent(*terms_point_field))
    for weight, x, field in [(2.0, 1.1, 0.0), (1e6, 3.0, 1e-6), (1e-6, 0.0, 5.0), (1e-9, 1e4, 1e-8)]:
        found = tangent(Ridge(weight, 1.0), jnp.full(2, x, dtype), jnp.full(2, field, dtype))
        np.testing.assert_allclose(found, field + weight * (x - 1), rtol=0.01)
    np.testing.assert_array_equal(domains.usable_steps(Ridge(1.0, 1.0), jnp.array([2.0, 3])), [2, 2])


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (lambda: mso.L1(-1), "weight"),
        (lambda: mso.Entropy([1, np.inf]), "weight"),
        (lambda: mso.gda(1, penalty=mso.L1([1, 2])).init(jnp.ones(3)), "penalty L1"),
        (lambda: mso.gda(1, penalty=mso.GroupL2(1)).init(jnp.ones(())), "penalty GroupL2"),
        (lambda: mso.gda(1, penalty=0.1), "penalty must be"),
        (lambda: domains.combine(mso.Ball(2), mso.L1(1)), "penalty L1 cannot share a part with domain Ball"),
        (lambda: domains.combine(mso.Box(0, 1), mso.GroupL2(1)), "GroupL2 cannot share"),
        (lambda: domains.combine(mso.Periodic(0, 1), mso.L1(1)), "Periodic"),
        (lambda: domains.combine(mso.Box(-2, -1), mso.Entropy(1)), "not negative"),
    ],
)
def test_bad_penalties_are_named(make, names):
    with pytest.raises((ValueError, TypeError), match=names):
        make()
