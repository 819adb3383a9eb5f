"""With the default tolerance, CONVERGED is true."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mso_jax as mso
from benchmarks import honesty, real_problems
from mso_jax import Status
from mso_jax._core.functions import BoundFunction

NO_ZERO = {
    "pole": (lambda z: 1 / z, 1.0),
    "pole between floats": (lambda z: -jnp.tan(z) - 1 / jnp.tan(z), 1.4),
    "ripple": (lambda z: jnp.sin(z) + 1.5, 1.0),
    "ripple between floats": (lambda z: jnp.sin(z) + 1.5, 3e16),
    "bell": (lambda z: 1 / (1 + z**2), 1.0),
    "sigmoid": (jax.nn.sigmoid, 1.0),
    "underflow at the start": (jax.nn.sigmoid, -2000.0),
    "saturation": (lambda z: jnp.tanh(z) - 1, 0.5),
    "far tail": (lambda z: jnp.exp(z - 1e5), 1e5),
    "near miss": (lambda z: z**2 + 1e-6, 1.0),
    "near miss far away": (lambda z: (z - 3e11) ** 2 + 1, 2e11),
    "jump": (lambda z: jnp.where(z > 1, 1.0, -1.0), 3.0),
}
ZEROS = {  # with the ends of the set of zeros
    "at zero": (jnp.sinh, 1.0, 0, 0),
    "at zero, with cancellation": (lambda z: jnp.exp(z) - 1, 1.0, 0, 0),
    "double": (lambda z: (z - 1) ** 2, 3.0, 1, 1),
    "triple": (lambda z: (z - 1) ** 3, 3.0, 1, 1),
    "triple at zero": (lambda z: z**3, 1.0, 0, 0),
    "kink": (lambda z: jnp.maximum(z - 1, 3 * (z - 1)), 3.0, 1, 1),
    "infinite slope": (lambda z: jnp.cbrt(z - 1), 3.0, 1, 1),
    "dead zone": (lambda z: z - jnp.clip(z, -1, 1), 3.0, -1, 1),
    "inside a dead zone": (lambda z: z - jnp.clip(z, -1, 1), 0.5, -1, 1),
    "nothing": (lambda z: 0 * z, 0.5, 0.5, 0.5),
    "step to a dead zone": (lambda z: jnp.where(z > 1, 1.0, 0), 3.0, -np.inf, 1),
    "tiny": (lambda z: 1e-23 * (z - 2), 3.0, 2, 2),
    "huge": (lambda z: jnp.exp(z) - 2, 50.0, np.log(2), np.log(2)),
}
SCALAR = NO_ZERO | ZEROS


def scalar_field(z, kind):
    return jax.lax.switch(kind, [case[0] for case in SCALAR.values()], z)


@pytest.mark.slow_for("float64")
@pytest.mark.parametrize("method", [None, mso.auto_eg()], ids=["default", "given"])
def test_one_variable(method, dtype):
    starts, kinds = np.array([case[1] for case in SCALAR.values()]), np.arange(len(SCALAR), dtype="i4")
    solved = mso.solve_batch(scalar_field, starts, method, (kinds,), max_evals=3000, args_axes=0)
    for name, z, status in zip(SCALAR, np.asarray(solved.value), map(Status, np.asarray(solved.status))):
        if name in NO_ZERO:
            assert status != Status.CONVERGED, name
        elif status == Status.CONVERGED:
            assert ZEROS[name][2] - 1e-6 <= z <= ZEROS[name][3] + 1e-6, name
        else:  # the methods' own norms leave the range of float32
            assert method is not None and dtype == "float32" and name in ("tiny", "huge"), (name, status)
    advice = {name: Status(int(solved.status[list(SCALAR).index(name)])).advice for name in ("bell", "sigmoid")}
    assert all("no zero" in text for text in advice.values()), advice


def test_a_tiny_tolerance_on_a_tiny_f():
    solved = mso.solve(lambda z: 1e-23 * (z - 2), 3.0, tol=1e-27)
    assert solved.converged and solved.value == pytest.approx(2, abs=1e-4)


def test_a_repelling_zero_gets_the_right_advice():
    solved = mso.solve_batch(lambda z, c: jnp.cos(c * z) - z, [3.0, 3], args=([0.0, 1],), args_axes=0, max_evals=2000)
    assert not solved.converged.any() and all(
        "-F" in line and "find_roots" in line for line in solved.message.splitlines()
    )


def plane_field(z, kind):
    x, y = z
    fields = [
        (x + y - 1, x + y - 1),  # a line of solutions
        (x * (x**2 + y**2 - 1), y * (x**2 + y**2 - 1)),  # a circle of them
        (x - 2, y - 1e-9),
        (x + y - 1, x + y - 2),
        (10 * jnp.sign(x - 1) + (x == 1), 0.01 * (y - 3)),
    ]
    return jax.lax.select_n(kind, *map(jnp.stack, fields))


@pytest.mark.slow_for("float64")
@pytest.mark.parametrize("method", [None, mso.auto_eg()], ids=["default", "given"])
def test_continua_converge_and_contradictions_do_not(method, dtype):
    starts, kinds = np.tile([0.7, 1.9], (5, 1)), np.arange(5, dtype="i4")
    solved = mso.solve_batch(plane_field, starts, method, (kinds,), max_evals=3000, args_axes=0)
    line, circle, small = np.asarray(solved.value[:3])
    assert solved.converged.tolist() == [True, True, True, False, False]
    np.testing.assert_allclose([line.sum(), circle @ circle, small[0], small[1] * 1e9], [1, 1, 2, 1], rtol=1e-5)


@pytest.mark.slow_for("float64")
def test_an_infeasible_lagrangian_never_converges(dtype):
    F = mso.saddle_operator(lambda x, weight: x + weight * (2 - x))
    assert not mso.solve(F, (0.5, 0.0), domain=(mso.Box(0, 1), mso.Box(0, np.inf)), max_evals=3000).converged


@pytest.mark.slow
@pytest.mark.parametrize(
    "build", [real_problems.mixed_units, real_problems.line_through_years], ids=lambda f: f.__name__
)
def test_a_given_method_is_right_or_fails(build):
    problem = build()
    solved = mso.solve(problem.operator, problem.start, mso.auto_eg(), max_evals=5000)
    assert not solved.converged or problem.error(jax.device_get(solved.value)) < 1e-5


@pytest.mark.slow_for("float64")
@pytest.mark.parametrize(("dtype", "size", "bounded"), [("float32", 2, False), ("float64", 3, True)])
def test_generated_problems(dtype, size, bounded):
    kind, converged, is_right = honesty.outcomes(300, size, dtype, bounded, max_evals=1500)
    assert not (converged & ~is_right).any() and converged[kind < len(honesty.SOLVABLE)].mean() > 0.9


def by_callback(z):
    field = lambda z: np.array([np.tanh(z[0] - 2) + z[1] - 1e3, 1e-3 * z[1] - 1], z.dtype)
    return jax.pure_callback(field, jax.ShapeDtypeStruct(z.shape, z.dtype), z, vmap_method="sequential")


@pytest.mark.slow_for("float32")
def test_an_f_with_no_derivative(dtype):
    solved = mso.solve(by_callback, [1, 999], domain=mso.Box(0, 1e4))
    assert solved.converged
    np.testing.assert_allclose(solved.value, [2, 1e3], rtol=1e-3 if dtype == "float32" else 1e-9)


@pytest.mark.slow
def test_a_soft_coordinate_among_thousands():
    """Too many variables for a Jacobian. The cheap test passes long before the last coordinate has moved."""
    stiffness, target = np.r_[np.linspace(1, 2, 1999), 1e-9], np.linspace(1, 3, 2000)
    F = lambda z, stiffness: stiffness * (z - target)
    stiffnesses = np.stack([stiffness, np.ones(2000)])
    solved = mso.solve_batch(F, np.zeros((2, 2000)), mso.gda(0.6), (stiffnesses,), max_evals=500, args_axes=0)
    assert solved.converged.tolist() == [False, True]
    np.testing.assert_allclose(solved.value[1], target, rtol=1e-6)


def test_widening_replays_loops_branches_and_factorisations_in_float64():
    matrix = np.array([[2, 1], [0.5, 3]])

    def f(z):
        z = jax.lax.scan(lambda x, c: (jax.nn.softplus(x) * c, None), z, jnp.array([0.5, 1.5], z.dtype))[0]
        z = jax.lax.while_loop(lambda x: x[0] < 4, lambda x: x * 2, jax.checkpoint(jnp.sin)(z) + 1)
        return jax.lax.cond(z[0] > 0, lambda: jnp.linalg.solve(matrix, jnp.sort(z).at[0].add(z[1])), lambda: z)

    bound = BoundFunction.of(f, (), "f", np.ones(2, "f4"))
    with jax.enable_x64():
        point = jnp.array([0.3, 0.7])
        np.testing.assert_allclose(jax.jit(lambda z: bound.widened()(z))(point), jax.jit(f)(point), rtol=1e-14)
