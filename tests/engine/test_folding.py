"""Folding a reduction changes only its rounding."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from mso_jax.engine.cpu.folding import with_folded_reductions


def test_folded_reductions_equal_numpys():
    def reductions(arrays, xp):
        return [(xp.sum(x, axis), xp.max(x, axis)) for x in arrays for axis in (0, -1, None)]

    random = np.random.default_rng(0)
    shapes = (5,), (33,), (64,), (1003,), (7, 1), (7, 2), (2, 5, 4), (3, 40)
    arrays = [random.integers(-99, 99, shape).astype("f4") for shape in shapes]  # whole numbers add up exactly
    arrays += [np.array([[1, np.nan], [-np.inf, 2]], "f4"), np.arange(40, dtype="i4")]
    traced = jax.make_jaxpr(jax.jit(lambda arrays: reductions(arrays, jnp)))(arrays)
    folded = with_folded_reductions(traced)
    assert str(folded) != str(traced)
    np.testing.assert_equal(
        jax.device_get(jax.jit(core.jaxpr_as_fun(folded))(*arrays)), jax.tree.leaves(reductions(arrays, np))
    )
