"""Each method against NumPy, and its behaviour as an optax transformation."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import mso_jax as mso
from tests import reference
from tests.helpers import EVERY_METHOD, build, rotation, run

MATRIX = np.array([[0.4, 0.8, 0], [-0.8, 0.3, 0.2], [0, -0.2, 0.5]])
START, TARGET = np.array([0.9, -0.4, 0.3]), np.array([0.2, 1.6, -0.1])
REFERENCES = {
    "gda": lambda F, z, P: reference.gda(F, z, 0.3, P),
    "extragradient": lambda F, z, P: reference.eg_plus(F, z, 0.5, 0.5, P),
    "eg_plus": lambda F, z, P: reference.eg_plus(F, z, 0.6, 0.3, P),
    "adaptive_eg_plus": lambda F, z, P: reference.n_step_eg(F, z, [0.6], -0.1, 1.2, P),
    "n_step_eg": lambda F, z, P: reference.n_step_eg(F, z, [0.3, 0.2, 0.4], -0.1, 1.2, P),
    "mdeg": lambda F, z, P: reference.mdeg(F, z, 0.3, -0.05, 1.2, P),
    "proximal_eg": lambda F, z, P: reference.proximal_eg(F, z, 0.7, -0.1, 1.2, P),
}


def field(z):
    gap = z - TARGET.astype(z.dtype)
    return MATRIX.astype(z.dtype) @ gap + 0.02 * gap**3


@pytest.mark.parametrize("projector", ["nobody", "method", "caller"])
@pytest.mark.parametrize("name", REFERENCES)
def test_matches_numpy_step_for_step(name, projector, x64):
    clip = reference.same if projector == "nobody" else lambda z: z.clip(-1, 1)
    tx = build(name, domain=mso.Box(-1, 1) if projector == "method" else None)
    points = run(tx, field, jnp.array(START), 40, clip if projector == "caller" else reference.same)[0]
    np.testing.assert_allclose(points, reference.first(REFERENCES[name](field, START, clip), 40), atol=1e-9)


def tree_field(z):
    value = field(jnp.append(z["x"], z["y"]))
    return {"x": value[:2], "y": value[2]}


def eager(tx, z, updates):
    state = tx.init(z)
    for _ in range(updates):
        change, state = tx.update(tree_field(z), state, z)
        z = optax.apply_updates(z, change)
    return z, mso.iterate(state, z)


def scanned(tx, z, updates):
    _, z, state = run(tx, tree_field, z, updates)
    return z, mso.iterate(state, z)


def under_jit(name, z, updates):
    tx = build(name)
    return eager(optax.GradientTransformation(jax.jit(tx.init), jax.jit(tx.update)), z, updates)


def under_vmap(name, z, updates):
    pair = jax.tree.map(lambda x: jnp.stack([x + 1, x]), z)
    return jax.tree.map(lambda x: x[1], jax.vmap(lambda z: scanned(build(name), z, updates))(pair))


def in_chain(name, z, updates):
    flip = {"x": False, "y": True}
    return scanned(optax.chain(mso.ascend(flip), optax.scale(1.0), mso.ascend(lambda _: flip), build(name)), z, updates)


def in_nnx_optimizer(name, z, updates):
    class Model(nnx.Module):
        def __init__(self):
            self.x, self.y = nnx.Param(z["x"]), nnx.Param(z["y"])

    @nnx.jit
    def step(model, optimizer):
        value = tree_field({"x": model.x[...], "y": model.y[...]})
        optimizer.update(model, jax.tree.structure(nnx.state(model)).unflatten([value["x"], value["y"]]))

    model = Model()
    optimizer = nnx.Optimizer(model, build(name), wrt=nnx.Param)
    for _ in range(updates):
        step(model, optimizer)
    return nnx.to_pure_dict(nnx.state(model)), nnx.to_pure_dict(mso.iterate(optimizer.opt_state, nnx.state(model)))


def in_train_state(name, z, updates):
    state = TrainState.create(apply_fn=None, params=z, tx=build(name))
    state = jax.lax.fori_loop(0, updates, lambda _, s: s.apply_gradients(grads=tree_field(s.params)), state)
    return state.params, mso.iterate(state.opt_state, state.params)


HOSTS = {
    "jit": under_jit,
    "vmap": under_vmap,
    "scan": lambda name, z, updates: scanned(build(name), z, updates),
    "chain": in_chain,
    "inject": lambda name, z, updates: scanned(
        optax.inject_hyperparams(EVERY_METHOD[name][0])(**EVERY_METHOD[name][1]), z, updates
    ),
    "MultiSteps": lambda name, z, updates: scanned(
        optax.MultiSteps(build(name), 2, accumulator_dtype=z["x"].dtype), z, 2 * updates
    ),
    "nnx.Optimizer": in_nnx_optimizer,
    "TrainState": in_train_state,
}


@pytest.mark.parametrize("name", EVERY_METHOD)
def test_contract(name, dtype):
    z = {"x": jnp.array(START[:2], dtype), "y": jnp.array(START[2], dtype)}
    with jax.numpy_rank_promotion("raise"):
        expected = eager(build(name), z, 7)
    assert not np.allclose(expected[0]["x"], z["x"], atol=0.05)
    for host, loop in HOSTS.items():
        if dtype == "float32" and host != "scan":  # float64 compares the values, and more tightly
            chex.assert_trees_all_equal_dtypes(jax.eval_shape(lambda z: loop(name, z, 1), z), expected)  # noqa: B023
            continue
        result = loop(name, z, 7)
        chex.assert_trees_all_equal_dtypes(result, expected)
        chex.assert_trees_all_close(result, expected, atol=3e-4 if dtype == "float32" else 1e-9, custom_message=host)


@pytest.mark.parametrize("name", EVERY_METHOD)
def test_optax_conventions(name):
    tx, z = build(name), {"a": jnp.ones(2, jnp.bfloat16), "b": jnp.ones(())}
    assert tx.update({}, tx.init({}), {})[0] == {}
    change, state = tx.update(z, tx.init(z), params=z, value=1.0, unknown=2)
    chex.assert_trees_all_equal_dtypes((change, state), (z, tx.init(z)))
    with pytest.raises(ValueError, match="params"):
        tx.update(z, state)


@pytest.mark.parametrize("name", EVERY_METHOD)
def test_float32_stays_float32_with_numpy_hyperparameters(name, x64):
    factory, settings = EVERY_METHOD[name]
    tx = factory(**{key: np.float64(value) for key, value in settings.items()})
    floats = {x.dtype for x in jax.tree.leaves(run(tx, field, jnp.array(START, "f4"), 5)) if x.dtype.kind == "f"}
    assert floats == {np.dtype("f4")}


@pytest.mark.parametrize("name", EVERY_METHOD)
def test_stays_at_an_exact_solution(name):
    np.testing.assert_array_equal(run(build(name), rotation, jnp.zeros(2), 300)[0], 0)


@pytest.mark.parametrize("name", [name for name in EVERY_METHOD if name != "gda"])
def test_retreats_from_a_non_finite_trial(name):
    tx, start = build(name), jnp.array(START)

    def update(value, z, state):
        change, state = tx.update(value, state, z)
        return z + change, state

    trial, state = update(field(start), start, tx.init(start))
    back, state = update(jnp.array([0, jnp.nan, jnp.inf]), trial, state)
    shorter, state = update(field(back), back, state)
    np.testing.assert_allclose(back, start, atol=1e-6)
    assert 0 < np.linalg.norm(shorter - start) < 0.6 * np.linalg.norm(trial - start)
    chex.assert_tree_all_finite(update(field(shorter), shorter, state)[0])


def test_extragradient_equals_sam():
    sam = optax.contrib.sam(optax.sgd(0.3), optax.sgd(-0.3))
    np.testing.assert_allclose(
        *(run(tx, field, jnp.array(START), 20)[0] for tx in (sam, mso.extragradient(0.3))), atol=1e-5
    )


def test_first_iteration_on_xy():
    np.testing.assert_allclose(run(mso.extragradient(0.5), rotation, jnp.ones(2), 2)[1], [0.25, 1.25])


def test_one_step_eg_is_adaptive_eg_plus():
    pair = mso.n_step_eg([0.6], -0.1), mso.adaptive_eg_plus(0.6, -0.1)
    np.testing.assert_array_equal(*(run(tx, field, jnp.array(START), 100)[0] for tx in pair))


def test_schedules_tick_once_an_iteration():
    points = run(mso.extragradient(lambda count: 0.5 / (1 + count)), jnp.ones_like, jnp.zeros(()), 6)[0]
    np.testing.assert_allclose(points, [0, -0.5, -0.5, -0.75, -0.75, -0.75 - 1 / 6], rtol=1e-6)


def test_injected_warm_up_may_start_at_zero():
    tx = optax.inject_hyperparams(mso.mdeg)(optax.linear_schedule(0, 0.5, 5))
    assert np.abs(run(tx, rotation, jnp.ones(2), 200)[1]).max() < 1e-3


def test_anchor_follows_a_restart():
    tx = mso.extragradient(0.5)
    state, z = run(tx, rotation, jnp.ones(2), 4)[2], jnp.array([5.0, 0])
    change, state = tx.update(rotation(z), state, z)
    np.testing.assert_array_equal(mso.iterate(state, z + change), z)


def test_iterate_inside_a_partition():
    tx = optax.partition({"a": mso.extragradient(0.5), "b": optax.sgd(0.25)}, {"x": "b", "y": "a"})
    _, z, state = run(tx, lambda z: z, {"x": jnp.ones(()), "y": jnp.ones(())}, 1)
    assert (z["y"], mso.iterate(state, z)) == (0.5, {"x": 0.75, "y": 1})


@pytest.mark.parametrize("z", [jnp.ones((3, 1)), {"a": jnp.ones((2, 2)), "b": jnp.ones(())}], ids=["column", "tree"])
def test_iterate_under_flatten(z):
    _, trial, state = run(optax.flatten(mso.extragradient(0.5)), lambda z: z, z, 1)
    chex.assert_trees_all_equal(mso.iterate(state, trial), z, strict=True)
    with pytest.raises(ValueError, match="opt_state was made for"):
        mso.iterate(state, jnp.ones((2, 1)))


@pytest.mark.parametrize("name", EVERY_METHOD)
def test_strict_modes_change_nothing(name):
    domain = [mso.Box(0, [1, 2]), mso.Simplex((2, 2)), mso.Simplex(5), mso.Ball((2, 2), 2, [1, 0]), mso.Sphere(2), None]
    penalty = [mso.L1([1, 2]), mso.Entropy(0.1), None, None, None, mso.GroupL2([1, 2])]
    z = [jnp.full(shape, 0.5, "f4") for shape in (2, (2, 2), 5, (2, 2), 2, (2, 2))]
    F, tx = lambda z: [x - jnp.cumsum(x, x.ndim - 1) ** 2 for x in z], build(name, domain=domain, penalty=penalty)
    trace = lambda: str(jax.make_jaxpr(lambda z: mso.iterate(*run(tx, F, z, 3)[:0:-1]))(z))
    expected = trace()
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert trace() == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", EVERY_METHOD)
def test_runs_without_jit(name):
    tx = build(name, domain=mso.Simplex(5), penalty=mso.Entropy(0.1) if name == "gda" else None)
    path = lambda: run(tx, lambda z: z * np.arange(5, dtype="f4"), jnp.full(5, 0.2), 3)[0]
    with jax.disable_jit():
        plain = path()
    np.testing.assert_allclose(plain, path(), atol=1e-4)


def test_operators_on_pytrees():
    F = mso.saddle_operator(lambda x, y, c: c * x["w"] @ y + jnp.sum(y**2))
    dx, dy = F(({"w": jnp.array([1.0, 2])}, jnp.array([3.0, 4])), 2.0)
    np.testing.assert_array_equal([dx["w"], dy], [[6, 8], [-8, -12]])
    G = mso.game_operator([lambda a, b, c: a * b, lambda a, b, c: b * c**2, lambda a, b, c: a + c])
    assert G((1.0, 2.0, 3.0)) == (2, 9, 1)


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (lambda: mso.gda(0), "step_size"),
        (lambda: mso.extragradient(-1.0), "step_size"),
        (lambda: mso.mdeg(float("nan")), "step_size"),
        (lambda: mso.eg_plus(0.1, 0.0), "update_size"),
        (lambda: mso.n_step_eg([], 0.0), "step_sizes"),
        (lambda: mso.n_step_eg(0.1, 0.0), "step_sizes"),
        (lambda: mso.n_step_eg([0.1, -0.1], 0.0), "step_sizes"),
        (lambda: mso.mdeg(0.1, relaxation=2), "relaxation"),
        (lambda: mso.proximal_eg(0.5, -0.6), "step_size must exceed -rho"),
        (lambda: mso.auto_eg(memory=0), "memory"),
        (lambda: mso.extra_adam(0), "learning_rate"),
        (lambda: mso.extra_adam(0.1, b2=1), "b2"),
        (lambda: mso.saddle_operator(lambda x, y: x * y)((jnp.ones(2), jnp.ones(2))), "f must return a scalar"),
        (lambda: mso.saddle_operator(lambda x, y: x * y)(jnp.ones(3)), "z must be"),
    ],
)
def test_bad_arguments_are_named(make, names):
    with pytest.raises(ValueError, match=names):
        make()
