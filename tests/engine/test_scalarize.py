"""The rewrite to scalars changes no result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mso_jax as mso
from mso_jax.engine.cpu import scalarize

FUNCTIONS = {
    "elementwise": lambda x: jnp.where(x > 0, jnp.tanh(x) ** 3, jax.nn.softplus(x)).clip(-1, 0.5) / 2,
    "slices": lambda x: jnp.concatenate([x[::-1, 1:], x[:, ::2]]).T.reshape(2, 4),
    "stack and split": lambda x: jnp.stack([*x, *jnp.split(x.ravel(), 2)], axis=1),
    "pads": lambda x: jnp.pad(x[0], (1, 2), constant_values=3) + jax.lax.pad(x[1], 0.0, [(0, 1, 1)]),
    "reductions": lambda x: x.sum(0) * x.max(1)[0] + x.prod() + (x > 0).any(0) - x.min(),
    "products": lambda x: x @ x.T + jnp.einsum("ij,ij->i", x, x) + jnp.outer(x[:, 0], x[:, 1]),
    "contraction over two axes": lambda x: jnp.tensordot(x, x.T, ((0, 1), (1, 0))),
    "no rule": lambda x: jnp.sort(x, axis=1).at[0, jnp.argmax(x[1])].add(1) + jnp.cumsum(x, 1),
    "control flow": lambda x: jax.lax.cond(
        x[0, 0] > 0, jnp.sin, lambda y: jax.lax.fori_loop(0, 3, lambda i, v: v + i, y), x
    ),
    "through a large array": lambda x: jnp.tile(x, 9).sum(1) + jnp.eye(2)[0] + jnp.arange(2),
    "gradient": jax.grad(lambda x: jnp.linalg.norm(jnp.roll(x, 1) * x[0]) + jax.nn.relu(x).mean()),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_same_result(name, dtype):
    function, batch = FUNCTIONS[name], jnp.asarray(np.random.default_rng(0).normal(size=(5, 2, 3)))
    traced = jax.make_jaxpr(function)(batch[0])
    rewritten = jax.jit(jax.vmap(lambda x: scalarize.evaluate(traced, [scalarize.Value(x)])[0].whole))(batch)
    expected = jax.jit(jax.vmap(function))(batch)
    assert rewritten.dtype == expected.dtype
    np.testing.assert_allclose(rewritten, expected, rtol=1e-5, atol=1e-6)


def every_operation(z):
    """Uses each function that a lane may run inside one kernel."""
    x, y = z
    unary = "abs acos asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 floor log log1p logistic"
    unary += " round rsqrt sign sin sinh sqrt square tan tanh"
    terms = [getattr(jax.lax, name)(x) for name in unary.split()]
    terms += [jnp.arccosh(1 + y), jnp.arctan2(x, y), x**y, x % 0.5, jax.lax.clamp(x / 2, y, x), (x < y) ^ (y < 0.3)]
    return jnp.stack([sum(terms), z @ jnp.flip(z) + jnp.prod(z) + jnp.roll(z, 1)[0]])


CALLS = {
    "eager": lambda solve, z: solve(z),
    "jit": lambda solve, z: jax.jit(solve)(z),
    "vmap": lambda solve, z: jax.vmap(solve)(z.reshape(100, -1, 2)).ravel(),
}


@pytest.mark.parametrize(("call", "count"), [("eager", 20_000), ("jit", 3000), ("vmap", 20_000)])
def test_one_kernel_runs_every_operation(call, count, dtype, key):
    starts = jax.random.uniform(key, (count, 2), minval=0.1, maxval=0.4)
    solve = lambda z: mso.solve_batch(every_operation, z, mso.gda(1e-9), max_evals=2).residual
    assert "xla_cpu_small_call" in jax.jit(solve).lower(starts).as_text() or jax.default_backend() != "cpu"
    expected = jnp.linalg.norm(jax.vmap(every_operation)(starts), axis=1)
    np.testing.assert_allclose(CALLS[call](solve, starts), expected, rtol=1e-4)
