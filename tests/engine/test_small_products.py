import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mso_jax._core.programs import equations
from mso_jax.engine.cpu.small_products import with_small_products


@given(st.integers(0, 10**6))
def test_any_tiny_product_equals_the_plain_one(seed):
    random = np.random.default_rng(seed)
    sizes = dict(zip("bcijkl", random.integers(1, 3, 6)))
    used = [axis for axis in sizes if random.random() < 0.7]
    left, right = ("".join(random.permutation([axis for axis in used if axis not in other] or [""])) for other in "ji")
    numbers = [
        [[side.index(axis) for axis in group if axis in used] for side in (left, right)] for group in ("kl", "cb")
    ]
    operands = [random.normal(size=[sizes[axis] for axis in side]).astype("f4") for side in (left, right)]
    plain = lambda a, b: jax.lax.dot_general(a, b, numbers, precision="highest")
    program = with_small_products(jax.make_jaxpr(plain)(*operands))
    assert jax.default_backend() != "cpu" or "dot_general" not in {
        eqn.primitive.name for eqn in equations(program.jaxpr)
    }
    np.testing.assert_allclose(jax.extend.core.jaxpr_as_fun(program)(*operands)[0], plain(*operands), atol=1e-5)
