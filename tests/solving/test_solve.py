import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mso_jax as mso
from mso_jax import Status
from tests.helpers import METHODS, build, rotation

FORSAKEN = mso.problems.forsaken()


def square_less(z, c):
    return z**2 - c


@pytest.mark.parametrize("start", [[1, 2], np.array([1, 2]), np.array([1.0, 2.0])])
def test_any_kind_of_start(start):
    chex.assert_trees_all_equal(mso.solve(rotation, start), mso.solve(rotation, jnp.array([1.0, 2.0])))


def test_python_ints_in_a_tuple():
    assert mso.solve(mso.saddle_operator(lambda x, y: (x - 2) * (y + 1)), (1, 1)).value == pytest.approx((2, -1))


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_a_solution_converges_at_once(name):
    solved = mso.solve(rotation, [0, 0], build(name))
    assert (solved.converged, solved.evals, solved.residual) == (True, 1, 0)


@pytest.mark.slow
@pytest.mark.parametrize("method", [None, mso.extragradient(0.1)], ids=["default", "eg"])
def test_a_start_with_no_root_spoils_nothing(method):
    solved = mso.solve_batch(square_less, jnp.full(3, 3.0), method, args=(jnp.array([1.0, -1, 4]),), args_axes=0)
    np.testing.assert_array_equal(solved.converged, [True, False, True])
    np.testing.assert_allclose(solved.value[::2], [1, 2], rtol=1e-5)
    assert "1 of 3" in solved.message


def test_non_finite_starts_stop_at_once():
    solved = mso.solve_batch(lambda z: z, [5, np.inf, np.nan], max_evals=10**12)
    assert solved.status.tolist() == [Status.CONVERGED, Status.NOT_FINITE, Status.NOT_FINITE]
    assert solved.evals[1:].tolist() == [1, 1]
    assert mso.solve(lambda z: jnp.exp(-z), np.inf).status == Status.NOT_FINITE


def test_mdeg_on_a_constant_field_ends():
    F = lambda z, constant: jnp.where(constant, 1.0, rotation(z))
    starts, flags = jnp.array([[1.0, 1], [1, 1], [2, 0]]), jnp.array([False, True, False])
    batch = mso.solve_batch(F, starts, mso.mdeg(0.5), (flags,), args_axes=0, max_evals=2000)
    assert batch.converged.tolist() == [True, False, True]
    for lane in (0, 2):
        solo = mso.solve(F, starts[lane], mso.mdeg(0.5), (flags[lane],))
        assert solo.evals == batch.evals[lane]
        np.testing.assert_allclose(solo.value, batch.value[lane], atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-8, 1, 1e6])
@pytest.mark.parametrize("tuned", [False, True])
def test_default_tolerance_follows_the_scale_of_f(scale, tuned):
    F, method = (lambda z, scale: scale * (z**2 - 2)), mso.extragradient(0.1 / scale) if tuned else None
    solved = mso.solve(F, 3.0, method, (scale,))
    assert solved.converged and solved.value == pytest.approx(2**0.5, abs=3e-6)
    assert mso.solve(F, 2**0.5, method, (scale,)).converged
    hopeless = mso.solve(F, 3.0, method, (scale,), tol=1e-12 * scale)
    assert hopeless.status == Status.PRECISION_LIMIT and hopeless.evals < 2000 and "float64" in hopeless.message


def test_an_angle_crosses_its_seam_and_comes_back_between_its_bounds():
    solved = mso.solve(lambda angle: jnp.sin(angle + 3), 3.0, domain=mso.Periodic(-np.pi, np.pi))
    assert solved.converged and solved.value == pytest.approx(-3, abs=1e-5)


def test_a_domain_on_one_partition_binds_only_that_part():
    method = optax.partition({"x": mso.gda(0.5), "y": mso.gda(0.5, domain=mso.Box(0, 1))}, {"x": "x", "y": "y"})
    solved = mso.solve(lambda z: jax.tree.map(lambda x: x - 5, z), {"x": 0.0, "y": 0.0}, method)
    assert solved.converged and solved.value == pytest.approx({"x": 5, "y": 1})


def test_a_far_start_costs_no_accuracy():
    assert mso.solve(lambda z: z**3 - 8, 1e3).value == pytest.approx(2, abs=1e-5)


def test_underflow_and_tiny_steps_are_not_convergence():
    assert not mso.solve(lambda z: 1e-30 * (z - 1), 3.0, mso.gda(0.1)).converged
    assert mso.solve(lambda z: z - 1, 3.0, mso.gda(1e-12)).status == Status.PRECISION_LIMIT


def test_new_args_and_equal_methods_do_not_recompile(compilations):
    mso.solve(square_less, 3.0, mso.mdeg(0.05), (1.0,))
    compilations.clear()
    for c in np.linspace(1, 9, 10).tolist():
        assert float(mso.solve(square_less, 3.0, mso.mdeg(0.05), (c,)).value) == pytest.approx(c**0.5, rel=1e-5)
    assert not compilations


def test_args_may_hold_anything_and_f_may_be_unhashable():
    @dataclasses.dataclass
    class Shifted:
        shift: float

        def __call__(self, z, function, label, settings):
            return getattr(function, label)(z) - self.shift * settings["gain"]

    assert mso.solve(Shifted(0.25), 0.0, args=(jnp, "tanh", {"gain": 2})).value == pytest.approx(np.arctanh(0.5))


@pytest.mark.parametrize("name", ["mdeg", "auto_eg"])
def test_evals_counts_every_call_and_history_holds_them(name):
    seen = []

    def F(z):
        jax.debug.callback(seen.append, z, ordered=True)
        return rotation(z)

    solved = mso.solve(F, [1, 1], build(name), tol=1e-3, max_evals=200, history=True)
    jax.effects_barrier()
    np.testing.assert_array_equal(solved.history.points[: solved.evals], seen)
    np.testing.assert_array_equal(solved.value, seen[-1])
    assert np.isnan(solved.history.residuals[solved.evals :]).all()
    assert solved.residual == pytest.approx(np.linalg.norm(solved.value)) and solved.residual <= 1e-3


def test_a_spent_budget_reports_the_iterate():
    solved = mso.solve(rotation, [1, 1], mso.extragradient(0.5), max_evals=4)
    assert (solved.status, solved.evals, solved.value.tolist()) == (Status.BUDGET_SPENT, 4, [0.25, 1.25])


def test_a_long_warm_up_is_not_a_stall():
    method = mso.adaptive_eg_plus(optax.linear_schedule(0.01, 0.9, 2000), rho=-0.3)
    assert mso.solve(mso.problems.quadratic(-0.3).operator, [1, 1], method).converged


@pytest.mark.parametrize(
    "method",
    [
        optax.sgd(0.3, momentum=0.3),
        optax.optimistic_gradient_descent(0.3),
        optax.chain(optax.clip_by_block_rms(0.3), mso.mdeg(0.3)),
        optax.chain(optax.add_noise(1e-14, 0.5, key=0), mso.gda(0.3)),
        optax.MultiSteps(mso.extragradient(0.3), 2),
    ],
)
def test_batch_equals_solo_runs_with_any_transformation(method, key):
    F = lambda z: {"a": z["a"] + 0.5 * z["b"][:2] - 1, "b": z["b"] - 0.5 * z["a"].sum() * jnp.eye(3)[0]}
    starts = {"a": 3 * jax.random.normal(key, (9, 2)), "b": jnp.ones((9, 3))}
    batch = mso.solve_batch(F, starts, method, tol=1e-3)
    assert batch.converged.all()
    for lane in (0, 8):
        solo = mso.solve(F, jax.tree.map(lambda x, lane=lane: x[lane], starts), method, tol=1e-3)
        chex.assert_trees_all_close(solo, jax.tree.map(lambda x, lane=lane: x[lane], batch), atol=1e-5)


def test_many_small_leaves_act_as_one_vector():
    F = lambda z: jax.tree.map(lambda x: jnp.tanh(x - 1), z)
    flat = jnp.linspace(-2, 2, 2060)
    whole = mso.solve(F, flat, mso.mdeg(0.5), tol=1e-3)
    parts = mso.solve(F, tuple(jnp.split(flat, np.arange(3, 61, 3))), mso.mdeg(0.5), tol=1e-3)
    assert parts.evals == whole.evals and parts.converged
    np.testing.assert_allclose(jnp.concatenate(parts.value), whole.value, atol=1e-5)


@pytest.mark.slow
def test_solve_under_jit_and_vmap_with_a_closure():
    roots = jax.jit(jax.vmap(lambda c: mso.solve(lambda z: z**2 - c, 3.0).value))(jnp.array([1.0, 4, 16]))
    np.testing.assert_allclose(roots, [1, 2, 4], rtol=1e-5)


def test_matrix_products_are_at_full_precision():
    text = (
        jax.jit(lambda z: mso.solve_batch(lambda z: jnp.ones((30, 30)) @ z, z, mso.gda(0.1)))
        .lower(jnp.ones((4, 30)))
        .as_text()
    )
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


@pytest.mark.parametrize(
    ("call", "names"),
    [
        (lambda: mso.solve(lambda z: z[:1], [1, 2]), "F must return"),
        (lambda: mso.solve(lambda z: (z[0], z[1]), [1, 2]), "F must return"),
        (lambda: mso.solve(rotation, "ab"), "z0"),
        (lambda: mso.solve(rotation, [1j, 1]), "z0"),
        (lambda: mso.solve(rotation, [1, 2], mso.mdeg), "method"),
        (lambda: mso.solve(rotation, [1, 2], tol=-1), "tol"),
        (lambda: mso.solve(rotation, [1, 2], max_evals=0), "max_evals"),
        (lambda: mso.solve(square_less, 1.0, args=jnp.ones(2)), "args"),
        (lambda: mso.solve(rotation, [1, 2], domain=mso.Simplex(3)), "domain"),
        (lambda: mso.solve(rotation, [1, 2], domain=(0, 1)), "domain"),
        (lambda: mso.solve_batch(rotation, 1.0), "starts"),
        (lambda: mso.solve_batch(rotation, (jnp.ones(2), jnp.ones(3))), "starts"),
        (lambda: mso.solve_batch(square_less, jnp.ones(2), args=(jnp.ones(3),), args_axes=0), "args_axes"),
        (lambda: mso.solve_batch(rotation, jnp.ones((10**5, 2)), history=True), "lower max_evals"),
    ],
)
def test_bad_arguments_are_named(call, names):
    with pytest.raises((ValueError, TypeError), match=names):
        call()
