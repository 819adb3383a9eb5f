import dataclasses
import json
import os
import pathlib
import shutil
import subprocess
import sys
import time

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import mso_jax as mso
from mso_jax.learned import storage, tasks, trainer

SMALL = {"loss": "proximal", "width": 32, "blocks": 2, "batch_tasks": 32, "rollout_steps": 2, "progress": False}
TINY = {**SMALL, "steps": 30, "width": 16, "blocks": 1, "rollout_steps": 1}
# Muon, which takes most of the compile time, leaves matrices this narrow to Adam.
NARROW = {**TINY, "width": 8}

# Two minima, at +-task.
WELLS = mso.Family(
    lambda x, task: (x**2 - task**2) ** 2,
    mso.Box(-2, 2),
    lambda key: jax.random.uniform(key, minval=0.7, maxval=1.5),
    name="wells",
)


@pytest.fixture(scope="module")
def prox():
    return mso.train_prox(WELLS, jax.random.key(0), steps=500, **SMALL)


def test_finds_both_minima_of_an_unseen_task(prox, key):
    np.testing.assert_allclose(np.sort(prox.find_minima(1.234, key).points), [-1.234, 1.234], rtol=1e-6)
    rough = prox.find_minima(1.234, key, polish=False)
    np.testing.assert_allclose(np.sort(rough.points[:2]), [-1.234, 1.234], atol=0.03)
    assert rough.shares[:2].sum() > 0.95


def test_rollout_is_a_scan_under_jit_and_vmap(prox, key):
    starts, batch = WELLS.domain.sample(key, 3000), jnp.array([0.8, 1.4])
    mapped = jax.jit(jax.vmap(lambda prox, task: prox.rollout(starts, task, steps=3), (None, 0)))(prox, batch)
    path = prox.trajectory(starts, 1.4, steps=3)
    np.testing.assert_allclose(mapped[1], path[:, 3], atol=1e-4)
    np.testing.assert_allclose(prox.rollout(starts[:7], 1.4, steps=1), path[:7, 1], atol=1e-5)
    np.testing.assert_array_equal(prox.rollout(starts, 1.4, steps=0), starts)
    assert "scan" in str(jax.make_jaxpr(prox.rollout)(starts[:7], 1.4))


def test_rollout_on_threads_and_in_bfloat16(prox, key):
    starts = WELLS.domain.sample(key, 5001)
    expected = jax.jit(prox.rollout)(starts, 1.4)
    np.testing.assert_allclose(prox.rollout(starts, 1.4), expected, atol=1e-4)
    assert 0 < np.mean(np.abs(prox.rollout(starts, 1.4, bfloat16=True) - expected)) < 5e-3


def test_gradients_through_a_mapped_rollout(prox):
    ends = lambda tasks: jax.vmap(prox.rollout, (None, 0))(jnp.array([0.9, 1.5]), tasks).sum(axis=1)
    tasks = jnp.array([1.0, 1.2])
    by_differences = (ends(tasks + 1e-3) - ends(tasks - 1e-3)) / 2e-3
    np.testing.assert_allclose(jax.grad(lambda tasks: ends(tasks).sum())(tasks), by_differences, rtol=0.03)


@pytest.mark.slow
def test_the_default_weight_keeps_every_basin(key):
    f = lambda x, t: (x[0] ** 2 + x[1] - t[0]) ** 2 + (x[0] + x[1] ** 2 - t[1]) ** 2
    family = mso.Family(f, mso.Box([-5, -5], [5, 5]), lambda key: jax.random.uniform(key, (2,), minval=6, maxval=12))
    found = mso.train_prox(family, key, steps=600, **SMALL).find_minima([11.0, 7.0], key)
    assert len(found) == 4 and found.shares.min() > 0.1


@pytest.mark.slow
def test_tilted_wells_keep_their_higher_minima(key):
    f = lambda x, tilt: jnp.sum((x**2 - 1) ** 2 + tilt * x)
    family, tilts = mso.Family(f, mso.Box([-2, -2], [2, 2])), np.random.default_rng(0).uniform(-0.5, 0.5, (4096, 2))
    assert len(mso.train_prox(family, key, tasks=tilts, steps=1500, **SMALL).find_minima([0.03, -0.04], key)) == 4


@pytest.mark.slow
def test_soft_thresholding(key):
    family = mso.Family(lambda x, _: jnp.abs(x).sum(), mso.Box(-np.ones(8), 1), lambda _: jnp.zeros(1))
    prox, x = (
        mso.train_prox(family, key, 2.0, steps=600, **{**SMALL, "rollout_steps": 1}),
        family.domain.sample(jax.random.key(1), 2000),
    )
    assert np.mean((prox.rollout(x, jnp.zeros(1), 1) - np.sign(x) * np.maximum(np.abs(x) - 0.5, 0)) ** 2) <= 1e-3


@pytest.mark.slow
def test_error_bound_on_a_weakly_convex_family(key):
    weight, weakness = 3.0, 1.0
    family = mso.Family(lambda x, t: jnp.cos(x - t), mso.Box(-4, 4), lambda key: jax.random.uniform(key, maxval=2))
    prox = mso.train_prox(family, key, weight, **{**TINY, "steps": 500})
    random = np.random.default_rng(0)
    x, t = random.uniform(-4, 4, 2000), random.uniform(0, 2, 2000)
    exact = x
    for _ in range(60):
        exact = np.clip(x + np.sin(exact - t) / weight, -4, 4)  # a contraction, as weight > weakness
    learned = np.asarray(jax.vmap(lambda x, t: prox.rollout(x[None], t, 1)[0])(x, t), float)
    loss = lambda y: np.mean(np.cos(y - t) + weight / 2 * (y - x) ** 2)
    assert np.mean((learned - exact) ** 2) <= 2 * (loss(learned) - loss(exact)) / (weight - weakness) < 1e-3


@pytest.mark.slow
def test_default_weight_follows_the_scale_of_the_objective(key, capfd):
    scaled = dataclasses.replace(WELLS, objective=lambda x, task: 1024 * WELLS.objective(x, task))
    plain, steep = (mso.train_prox(family, key, **{**NARROW, "progress": True}) for family in (WELLS, scaled))
    assert capfd.readouterr() == ("", "")  # no bar in a log
    assert steep.proximal_weight == pytest.approx(1024 * plain.proximal_weight)
    chex.assert_trees_all_close(plain.weights, steep.weights, atol=1e-2)


@pytest.mark.slow
def test_observe_hides_part_of_the_task_and_x_may_be_a_tree(key):
    def sample_task(key):
        seen = jax.random.uniform(key, (2,))
        return {"seen": seen, "answer": 1 - seen}

    objective = lambda x, task: jnp.sum((x["a"] - task["answer"]) ** 2) + x["b"][0]
    family = mso.Family(
        objective, {"a": mso.Box([0, 0], [1, 1]), "b": mso.Simplex(2)}, sample_task, observe=lambda t: t["seen"]
    )
    prox, task = mso.train_prox(family, key, **{**TINY, "steps": 500}), sample_task(jax.random.key(3))
    guess, polished = prox.find_minima(task["seen"], key), prox.find_minima(task, key)
    np.testing.assert_allclose(guess.points["a"][0], task["answer"], atol=0.03)
    np.testing.assert_allclose(
        np.hstack([polished.points["a"], polished.points["b"]]), [[*task["answer"], 0, 1]], atol=1e-5
    )


@pytest.mark.slow
def test_gol_imitates_gradient_steps(key):
    family = mso.Family(lambda x, t: (x - t) ** 2 / 2, mso.Box(-1, 1), jax.random.uniform)
    gol, x = (
        mso.train_gol(family, key, 0.1, steps=300, width=16, blocks=1, batch_tasks=32, rollout_steps=1),
        np.linspace(-1, 1, 9),
    )
    np.testing.assert_allclose(gol.rollout(x, 0.5, 1), 0.5 + 0.9**10 * (x - 0.5), atol=0.02)


def test_save_and_load(prox, tmp_path):
    prox.save(tmp_path / "new folder" / "wells.mso")
    loaded = mso.load_prox(tmp_path / "new folder" / "wells.mso", WELLS)
    chex.assert_trees_all_equal(loaded, prox)
    np.testing.assert_array_equal(loaded.rollout([0.5], 1.0), prox.rollout([0.5], 1.0))


def test_a_failed_save_keeps_the_old_file(prox, tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError("no space left")

    (path := tmp_path / "model").write_bytes(b"old")
    monkeypatch.setattr(storage.os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        prox.save(path)
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


def test_a_save_clears_what_killed_saves_left(prox, tmp_path):
    old, recent = (tmp_path / f".model[1].{digit * 32}.partial" for digit in "01")
    old.touch(), recent.touch(), os.utime(old, (0, 0))
    prox.save(tmp_path / "model[1]")
    assert set(tmp_path.iterdir()) == {recent, tmp_path / "model[1]"}


def test_bad_files_say_what_is_wrong(prox, tmp_path):
    prox.save(path := tmp_path / "model")
    for change in (
        {"name": "other"},
        {"domain": mso.Box(-3, 3)},
        {"domain": mso.Simplex(2)},
        {"sample_task": lambda _: jnp.ones(2)},
    ):
        with pytest.raises(ValueError, match="another family"):
            mso.load_prox(path, dataclasses.replace(WELLS, **change))
    whole = path.read_bytes()
    newer = safetensors.numpy.save({"x": np.ones(1)}, {"mso_jax": json.dumps({"format": 99})})
    foreign = safetensors.numpy.save({"x": np.ones(1)})
    for content, message in [
        (whole[:-9], "truncated"),
        (b"", "truncated"),
        (newer, "newer"),
        (foreign, "not an mso_jax model"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            mso.load_prox(path, WELLS)


@pytest.mark.parametrize("streamed", [False, True])
def test_resuming_gives_the_unbroken_result(streamed, key, tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "POOL_BYTES", 256)
    options = {**NARROW, "tasks": np.linspace(0.7, 1.5, 100).tolist()} if streamed else TINY
    unbroken, real = mso.train_prox(WELLS, key, **options), trainer.train_until

    def interrupted(recipe, mesh, state, *rest):
        if state.step > 3:
            raise KeyboardInterrupt
        return real(recipe, mesh, state, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer, "train_until", interrupted)
        mso.train_prox(WELLS, key, checkpoint=tmp_path / "run", **options)
    assert 3 < len(mso.load_prox(tmp_path / "run", WELLS).losses) < 30
    with pytest.raises(ValueError, match="key differs"):
        mso.train_prox(WELLS, jax.random.key(1), checkpoint=tmp_path / "run", **options)
    chex.assert_trees_all_equal(mso.train_prox(WELLS, key, checkpoint=tmp_path / "run", **options), unbroken)


def test_a_non_finite_loss_keeps_the_last_good_state(key, tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "POOL_BYTES", 1)
    dataset = np.ones(64)
    dataset[np.random.default_rng(0).permutation(64)[32:]] = np.nan  # the second piece
    with pytest.raises(mso.TrainingError, match="not finite at step 8") as caught:
        mso.train_prox(WELLS, key, tasks=dataset.tolist(), checkpoint=tmp_path / "run", **NARROW)
    chex.assert_tree_all_finite(caught.value.prox)
    chex.assert_trees_all_equal(mso.load_prox(tmp_path / "run", WELLS), caught.value.prox)


def test_an_objective_that_is_partly_undefined_trains_with_a_warning(key):
    family = dataclasses.replace(WELLS, objective=lambda x, task: (jnp.log(x + 1) - task / 2) ** 2)
    with pytest.warns(RuntimeWarning, match="skipped"):
        chex.assert_tree_all_finite(mso.train_prox(family, key, tasks=jnp.linspace(0.7, 1.5, 9), **NARROW))


def test_bad_arguments_are_named(prox, key):
    for call, names in [
        (lambda: prox.rollout(1.0, 1.0), "x0"),
        (lambda: prox.rollout([1.0], [1.0, 2.0]), "task"),
        (lambda: prox.rollout([1.0], 1.0, steps=-1), "steps"),
        (lambda: mso.train_prox(WELLS, key, -1.0), "proximal_weight"),
        (lambda: mso.train_prox(WELLS, key, steps=0), "steps"),
        (lambda: mso.train_prox(dataclasses.replace(WELLS, sample_task=None), key), "tasks="),
        (
            lambda: mso.train_prox(dataclasses.replace(WELLS, objective=lambda x, t: x * jnp.ones(2)), key),
            "objective must",
        ),
    ]:
        with pytest.raises(ValueError, match=names):
            call()


def test_a_file_of_format_1_still_opens():
    """Never regenerate this fixture: it stands for the files that users have saved."""
    prox = mso.load_prox(pathlib.Path(__file__).with_name("wells_format_1.mso"), WELLS)
    np.testing.assert_allclose(prox.rollout([-1.9, -0.4, 0.5, 1.8], 1.2), [-1.2, -1.2, 1.2, 1.2], atol=0.03)
    assert len(prox.losses) == 600


def test_a_model_and_a_checkpoint_of_version_0_1_0(key, tmp_path):
    """Never regenerate these files. That version wrote them, and gave these rollouts."""
    folder, family, x = pathlib.Path(__file__).parent, dataclasses.replace(WELLS, name=None), [-1.9, -0.4, 0.5, 1.8]
    finished, unfinished = (
        [-1.6992104, -1.2987032, -0.0221289, 1.3633833],
        [-1.8427836, -1.3152159, 0.0483866, 1.4407061],
    )
    np.testing.assert_allclose(mso.load_prox(folder / "model_0.1.0.mso", family).rollout(x, 1.2), finished, atol=1e-4)
    path = shutil.copy(folder / "checkpoint_0.1.0.mso", tmp_path)
    np.testing.assert_allclose(mso.load_prox(path, family).rollout(x, 1.2), unfinished, atol=1e-4)
    np.testing.assert_allclose(
        mso.train_prox(family, key, checkpoint=path, **TINY).rollout(x, 1.2), finished, atol=0.01
    )


@pytest.mark.slow
def test_an_unnamed_family_is_known_by_its_values_and_is_never_stale(key, tmp_path):
    shift, scale = np.zeros(1), {"task": 1.0}
    objective = lambda x, task: jnp.sum((x - shift - task["at"]) ** 2)
    family = mso.Family(objective, mso.Box([-3], [3]), lambda key: {"at": scale["task"] * jax.random.uniform(key)})
    train = lambda: mso.train_prox(
        family, key, 0.1, stiff_start=False, **{**NARROW, "steps": 400, "learning_rate": 0.05}
    )
    (first := train()).save(path := tmp_path / "model")
    chex.assert_trees_all_equal(mso.load_prox(path, family), first)
    assert mso.load_prox(path, dataclasses.replace(family, sample_task=None)).architecture == first.architecture
    np.testing.assert_allclose(first.find_minima({"at": 0.5}, key).points, [[0.5]], atol=1e-5)
    for other in ({"observe": lambda task: -task["at"]}, {"objective": lambda x, task: task[0] * x[0]}):
        with pytest.raises(ValueError, match="another family"):
            mso.load_prox(path, dataclasses.replace(family, **other))

    shift[0], scale["task"] = 1.5, -3.0
    with pytest.raises(ValueError, match="another family: its objective has other values"):
        mso.load_prox(path, family)
    np.testing.assert_allclose(first.find_minima({"at": 0.5}, key).points, [[2]], atol=1e-5)
    np.testing.assert_allclose(train().rollout([[0.0]], {"at": -2.5}), [[-1]], atol=0.1)


class Encoder(nnx.Module):
    def __init__(self, layer, rngs):
        self.linear, self.layer = nnx.Linear(1, 4, rngs=rngs), layer(rngs)

    def __call__(self, task):
        return self.layer(self.linear(task.reshape(1, 1)))[0], task


@pytest.mark.parametrize("layer", [lambda rngs: nnx.Dropout(0.1, rngs=rngs), lambda rngs: nnx.BatchNorm(4, rngs=rngs)])
def test_an_encoder_that_changes_its_state_is_refused_before_training(layer, key):
    with pytest.raises(ValueError, match=r"encoder changes its own state.*\.eval\(\)"):
        mso.train_prox(dataclasses.replace(WELLS, encoder=lambda rngs: Encoder(layer, rngs)), key, **TINY)


def test_a_network_and_an_encoder_of_ones_own_are_saved(key, tmp_path):
    def encoder(rngs):
        module = Encoder(lambda rngs: nnx.Sequential(nnx.Dropout(0.1, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)), rngs)
        module.eval()
        return module

    class Network(nnx.Module):
        def __init__(self, point_size, task_size, step_size, rngs):
            self.linear = nnx.Linear(point_size + task_size, step_size, rngs=rngs)

        def __call__(self, point, task):
            return self.linear(jnp.concatenate([point, task]))

    family = dataclasses.replace(WELLS, objective=lambda x, task: (x - task) ** 2 / 2, encoder=encoder)
    options = {**TINY, "steps": 600, "learning_rate": 0.1, "stiff_start": False, "network": Network}
    mso.train_prox(family, key, 1.0, checkpoint=tmp_path / "run", **options)
    loaded = mso.load_prox(tmp_path / "run", family, network=Network)
    np.testing.assert_allclose(loaded.rollout([-1.0, 2.0], 1.0, steps=1), [0, 1.5], atol=0.02)
    with pytest.raises(ValueError, match="trained with network="):
        mso.load_prox(tmp_path / "run", family)


@pytest.mark.optimised  # as the other process is
@pytest.mark.slow
def test_a_run_killed_while_saving_loads_and_resumes(key, tmp_path):
    jax.clear_caches()  # earlier tests leave unoptimised code, which rounds differently
    path, options = tmp_path / "run", {**NARROW, "steps": 999}
    script = f"""
import jax, mso_jax as mso
from mso_jax.learned import trainer
from tests.learned.test_learned import WELLS
trainer._CHECKPOINT_SECONDS = trainer._CHUNK_SECONDS = 0  # it spends most of its time saving
mso.train_prox(WELLS, jax.random.key(0), checkpoint={str(path)!r}, **{options})"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=pathlib.Path(__file__).parents[2]) as child:
        while child.poll() is None and not (path.exists() and any(tmp_path.glob(".*.partial"))):
            time.sleep(0.001)
        child.kill()
    assert 0 < len(mso.load_prox(path, WELLS).losses) < 999
    resumed, unbroken = (mso.train_prox(WELLS, key, checkpoint=file, **options) for file in (path, None))
    chex.assert_trees_all_equal(resumed, unbroken)
