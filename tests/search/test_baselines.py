import numpy as np
import pytest

import mso_jax as mso
from mso_jax import Box


def test_particle_descent_is_adam(key):
    ends = mso.particle_descent(lambda x, c: (x - c) ** 2, [0.0, 5.0], steps=1, step_size=0.1, args=(2.0,))
    np.testing.assert_allclose(ends, [0.1, 4.9], rtol=1e-5)


def test_witness_metrics(key):
    line, metrics = (
        Box(0, 1),
        lambda *sets, **options: mso.witness_metrics(*sets, line, key, witnesses=20_000, **options),
    )
    assert metrics([0.2, 0.8], [0.8, 0.2, 0.2, 7.0]) == (0, 1)
    assert metrics([0.2, 0.8], [0.2]) == pytest.approx((0.15, 0.5), abs=0.01)
    assert metrics([0.2], [0.9], objective=lambda x: x, threshold=0.5) == (1, 0)
    assert metrics([0.2], [0.9], objective=lambda x: x, threshold=0.1) == (0, 1)
