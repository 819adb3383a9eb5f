"""The rewrite to scalars changes no result."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mso_jax as mso
from mso_jax.engine import cpu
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
    "unsorted broadcast": lambda x: jax.lax.broadcast_in_dim(x, (3, 2), (1, 0)),
    "product of flags": lambda x: (x > 0) @ (x < 0.5).T,
    "narrow floats": lambda x: (300 * x.astype(jnp.bfloat16)).sum(1) + (x.astype("f2") @ x.T.astype("f2"))[0],
    "complex numbers": lambda x: jnp.abs((x + 1j).prod(0)) + jnp.abs(x[0] * 1j),
    "empty pieces": lambda x: jnp.roll(x[:1], 1, 0) + jnp.concatenate([x[:0], x[1:]]) + x[:, :0].sum(),
    "gradient": jax.grad(lambda x: jnp.linalg.norm(jnp.roll(x, 1) * x[0]) + jax.nn.relu(x).mean()),
}


@pytest.fixture
def on_a_cpu():
    """The rewrite runs nowhere else, and a GPU rounds narrow floats in its own way."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.usefixtures("on_a_cpu")
def test_same_result(name, dtype):
    function, batch = FUNCTIONS[name], jnp.asarray(np.random.default_rng(0).normal(size=(5, 2, 3)))
    traced = jax.make_jaxpr(function)(batch[0])
    rewritten = jax.jit(jax.vmap(lambda x: scalarize.evaluate(traced, [scalarize.Value(x)])[0].whole))(batch)
    expected = jax.jit(jax.vmap(function))(batch)
    assert rewritten.dtype == expected.dtype
    np.testing.assert_allclose(rewritten, expected, rtol=1e-5, atol=1e-6)


def _permutation(random, x):
    return tuple(random.permutation(x.ndim).tolist())


def _broadcast(random, x, y):
    axes = random.permutation(x.ndim + 1)[: x.ndim]
    shape = np.full(x.ndim + 1, 2)
    shape[axes] = x.shape
    return jax.lax.broadcast_in_dim(x, shape.tolist(), axes.tolist())


def _sliced(random, x, y):
    return jax.lax.slice(x, [random.integers(n) for n in x.shape], x.shape, random.integers(1, 3, x.ndim).tolist())


def _padded(random, x, y):
    edges = [(random.integers(-1, 2), random.integers(1, 3), random.integers(2)) for _ in x.shape]
    return jax.lax.pad(x, y.ravel()[0].astype(x.dtype), edges)


def _product(random, x, y):
    if not x.ndim:
        return x
    summed, *others = _permutation(random, x)
    batch = others[: random.integers(2)]
    return jax.lax.dot_general(x, jnp.flip(x), (([summed], [summed]), (batch, batch)))


def _reduced(random, x, y):
    reduce = random.choice([jnp.sum, jnp.max, jnp.min, jnp.any, jnp.all])
    return reduce(x, axis=_permutation(random, x)[: random.integers(3)])


OPERATIONS = [
    _broadcast,
    _sliced,
    _padded,
    _product,
    _reduced,
    lambda random, x, y: x.transpose(_permutation(random, x)),
    lambda random, x, y: jax.lax.reshape(x, x.shape[::-1], _permutation(random, x) if random.random() < 0.5 else None),
    lambda random, x, y: jnp.flip(x, _permutation(random, x)[:1]),
    lambda random, x, y: jnp.stack([x, x > 0], random.integers(x.ndim + 1)),
    lambda random, x, y: jnp.concatenate(jnp.array_split(x.ravel(), min(x.size, 3))[::-1]),
    lambda random, x, y: x.astype(random.choice(["bool", "int32", "uint8" if x.dtype != "f4" else "f4", "float32"])),
    lambda random, x, y: jnp.where(x > y.ravel()[-1], x, jnp.arange(x.size).reshape(x.shape) % 3),
    lambda random, x, y: jnp.maximum(x * y.ravel()[0], 1) // 2 - x.squeeze().sum(),
]


def generated_program(seed):
    """Whole numbers keep every order of summation exact."""

    def program(x):
        random, values = np.random.default_rng(seed), [x]
        for _ in range(12):
            first, second = (values[at] for at in random.integers(len(values), size=2))
            value = OPERATIONS[random.integers(len(OPERATIONS))](random, first, second)
            values += (
                [value if value.dtype == bool else value.clip(0 if value.dtype == "u1" else -9, 9)]
                if value.size <= 24
                else []
            )
        return values

    return program


@pytest.mark.slow
def test_generated_programs_equal_the_plain_path():
    programs, batch = (
        map(generated_program, range(25)),
        np.random.default_rng(0).integers(-4, 5, (3, 2, 3)).astype("f4"),
    )
    for program in programs:
        traced = jax.make_jaxpr(program)(batch[0])
        rewritten = lambda x, traced=traced: [value.whole for value in scalarize.evaluate(traced, [scalarize.Value(x)])]
        both = jax.jit(
            jax.vmap(lambda x, f=program, g=rewritten: (f(x), g(x))), compiler_options=cpu.compiler_options(False)
        )
        chex.assert_trees_all_equal(*both(batch), strict=True)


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


@pytest.mark.slow_for("float64")
@pytest.mark.parametrize(("call", "count"), [("eager", 20_000), ("jit", 3000), ("vmap", 20_000)])
@pytest.mark.optimised
def test_one_kernel_runs_every_operation(call, count, dtype, key):
    starts = jax.random.uniform(key, (count, 2), minval=0.1, maxval=0.4)
    solve = lambda z: mso.solve_batch(every_operation, z, mso.gda(1e-9), tol=0, max_evals=2).residual
    assert "xla_cpu_small_call" in jax.jit(solve).lower(starts).as_text() or jax.default_backend() != "cpu"
    expected = jnp.linalg.norm(jax.vmap(every_operation)(starts), axis=1)
    np.testing.assert_allclose(CALLS[call](solve, starts), expected, rtol=1e-4)
