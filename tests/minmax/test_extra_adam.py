import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mso_jax as mso
from tests.helpers import rotation, run


def anchor_after(tx, F, z, updates):
    _, z, state = jax.jit(lambda z: run(tx, F, z, updates))(jnp.array(z))
    return mso.iterate(state, z)


class Diagonal(mso.Domain):
    shape = (3,)

    def project(self, x):
        return jnp.full(3, x.mean())


@pytest.mark.parametrize(
    ("domain", "answer"),
    [
        (mso.Simplex(3), [0.6, 0.3, 0.1]),
        (mso.Ball(3, 0.5), -0.5 * np.array([1, 1.3, 1.5]) / 4.94**0.5),
        (mso.Sphere(3), -np.array([1, 1.3, 1.5]) / 4.94**0.5),
        (mso.Box(-1.2, 1), [-1, -1.2, -1.2]),
        (Diagonal(), [-3.8 / 3] * 3),
    ],
    ids=lambda x: type(x).__name__,
)
def test_fixed_points_are_solutions_on_every_domain(domain, answer):
    found = anchor_after(mso.extra_adam(0.05, domain), lambda q: jnp.array([1, 1.3, 1.5]) + q, [1 / 3] * 3, 2000)
    np.testing.assert_allclose(found, answer, atol=1e-4)


def test_equals_adam_then_extragradient_with_no_domain(x64):
    chain = optax.chain(optax.scale_by_adam(0.5, 0.9), mso.extragradient(0.1))
    paths = [run(tx, rotation, jnp.ones(2), 30)[0] for tx in (chain, mso.extra_adam(0.1, b1=0.5, b2=0.9))]
    np.testing.assert_allclose(*paths, atol=1e-10)


@pytest.mark.parametrize("spoilt", [[0], [7], [8], [8, 9, 10]], ids=["start", "trial", "anchor", "several"])
def test_recovers_from_a_non_finite_gradient(spoilt):
    tx = mso.extra_adam(0.1)

    def step(carry, poison):
        z, state = carry
        change, state = tx.update(rotation(z) + jnp.array([0, poison]), state, z)
        return (z + change, state), jnp.abs(z).max()

    start, poison = jnp.ones(2), jnp.zeros(1500).at[np.array(spoilt)].set(np.nan)
    sizes = jax.lax.scan(step, (start, tx.init(start)), poison)[1]
    assert np.isfinite(sizes).all() and sizes[-1] < 1e-3
