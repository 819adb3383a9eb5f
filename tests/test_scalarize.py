"""The rewrite to scalars changes no result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mso_jax.solving import scalarize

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
