import jax.numpy as jnp
import numpy as np
import pytest

import mso_jax as mso
from benchmarks import games
from mso_jax import problems
from tests.helpers import rotation


@pytest.mark.slow
@pytest.mark.parametrize(
    ("problem", "methods"),
    [
        (problems.quadratic(0.2), {"extragradient", "eg_plus", "adaptive_eg_plus", "n_step_eg", "proximal_eg"}),
        (problems.global_forsaken(), {"eg_plus", "adaptive_eg_plus", "n_step_eg", "proximal_eg"}),
        (problems.quadratic(), {"n_step_eg", "proximal_eg"}),
        (problems.polar(), {"proximal_eg"}),
        (problems.forsaken(), set()),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_finds_the_published_constants(problem, methods, key):
    found = mso.diagnose(problem.operator, problem.solutions[0], problem.box, key)
    assert (found.lipschitz, found.rho) == pytest.approx((problem.lipschitz, problem.rho), rel=0.01)
    assert set(found.methods) == methods
    for call in list(found.methods.values())[-2:]:
        assert call in str(found)
        assert mso.solve(problem.operator, [0.5, 0.5], eval(call, vars(mso)), tol=1e-3).converged


def test_many_variables(key):
    case = list(games.linear_cases(1, conditions=(3,), size=30))[-1]
    found = mso.diagnose(case.operator, case.args[1], mso.Ball(30, 1.0, case.args[1]), key, case.args)
    assert (found.lipschitz, found.rho) == pytest.approx((1, -0.4), rel=0.02)


@pytest.mark.slow
def test_constraints_count(key):
    box, F = mso.Box([-1, -1], [1, 1]), problems.quadratic(-0.8).operator
    free, boxed = (mso.diagnose(F, [0, 0], box, key, domain=domain) for domain in (None, box))
    assert boxed.rho < 1.5 * free.rho < 0
    assert "extragradient" in mso.diagnose(rotation, [0, 0], box, key, domain=box).methods
    sphere = mso.diagnose(lambda x: jnp.arange(1, 4) * x, np.eye(3)[0], mso.Sphere(3), key, domain=mso.Sphere(3))
    assert not sphere.methods and "not convex" in str(sphere)


def test_refuses_a_point_that_is_no_solution(key):
    with pytest.raises(ValueError, match="not a solution"):
        mso.diagnose(rotation, [1, 1], mso.Box([-1, -1], [1, 1]), key)
