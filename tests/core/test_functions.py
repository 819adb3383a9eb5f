"""A bound function is what the user's function was when it was bound, and equal ones share a compilation."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mso_jax as mso
from mso_jax._core.functions import BoundFunction
from mso_jax.engine.compiling import tuned_jit

POINT = np.ones(2, "f4")
value_and_gradient = tuned_jit(lambda bound: jax.value_and_grad(lambda z: bound(z).sum())(POINT))


def with_jvp(slope):
    function = jax.custom_jvp(lambda z: z)
    function.defjvp(lambda primals, tangents: (primals[0], slope() * tangents[0]))
    return function


def with_vjp(slope):
    function = jax.custom_vjp(lambda z: z)
    function.defvjp(lambda z: (z, None), lambda _, cotangent: (slope() * cotangent,))
    return function


READERS = {
    "number": lambda p: lambda z: z * p.number,
    "exponent": lambda p: lambda z: (2 * z) ** p.number,
    "index": lambda p: lambda z: z * jnp.arange(9.0)[int(p.number)],
    "array changed in place": lambda p: lambda z: z * p.array,
    "gradient with that array": lambda p: jax.grad(lambda z: jnp.sum(p.array * z**3)),
    "array with no axis": lambda p: lambda z: z * p.scalar,
    "python branch": lambda p: lambda z: jnp.sin(z) if p.number > 2 else z,
    "inside a loop": lambda p: lambda z: jax.lax.fori_loop(0, 2, lambda _, x: x * p.number + p.array, z),
    "inside a branch": lambda p: lambda z: jax.lax.cond(z[0] > 0, lambda: z * p.number * p.array, lambda: z),
    "forward rule": lambda p: with_jvp(lambda: p.number),
    "backward rule": lambda p: with_vjp(lambda: p.number),
}


@pytest.mark.parametrize("name", READERS)
def test_every_change_is_seen(name):
    p = types.SimpleNamespace(number=1.0, array=np.ones(2), scalar=np.ones(()))
    function = READERS[name](p)
    for number in (1.0, 3.0, 4.5, 1.0):
        p.number, p.array[:], p.scalar[...] = number, number, number
        fresh = READERS[name](types.SimpleNamespace(number=number, array=np.full(2, number), scalar=number))
        expected = jax.value_and_grad(lambda z, fresh=fresh: fresh(z).sum())(jnp.asarray(POINT))
        got = value_and_gradient(BoundFunction.of(function, (), "f", POINT))
        np.testing.assert_allclose(np.hstack(got), np.hstack(expected), rtol=1e-6)


def test_a_solve_sees_its_args_and_closures_as_they_are():
    @dataclasses.dataclass
    class Settings:
        c: float

    p, weights, shift = Settings(1.0), np.ones(2), np.zeros(2)
    F = lambda z, p, shift: z - p.c * weights - shift
    for c in (3.0, 5.0, 7.0):
        p.c, weights[0], shift[1] = c, c, -c
        np.testing.assert_allclose(mso.solve(F, [1, 1], mso.gda(1.0), (p, shift), tol=0).value, [c * c, 0])


def test_new_functions_and_numbers_do_not_recompile(compilations):
    def solve(c, weights):
        F = lambda z, scale: scale * (jax.nn.softplus(z) + jax.nn.relu(z) - c * weights)
        return np.asarray(mso.solve(F, np.ones(3), mso.gda(0.3), (c / 7,), tol=1e-4).value)

    solve(3.0, np.ones(3))
    compilations.clear()
    for c in np.linspace(4, 9, 10).tolist():
        z = solve(c, np.full(3, 2.0))
        np.testing.assert_allclose(np.logaddexp(0, z) + z, 2 * c, rtol=1e-4)
    assert not compilations


def test_a_list_of_numbers_in_args_is_an_array():
    assert BoundFunction.of(lambda x, t: x - t, ([1.0, 3.0],), "f", POINT)(POINT).tolist() == [0, -2]
