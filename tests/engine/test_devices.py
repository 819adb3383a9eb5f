"""Several devices, several processes, and lowering for accelerators."""

import os
import pathlib
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mso_jax as mso
from mso_jax import engine
from mso_jax.apps import cuts, sparse, symmetry
from mso_jax.engine import cpu, plan
from mso_jax.learned import rollout, trainer, update
from tests.helpers import METHODS, QUICK_COMPILING, assert_portable, build

ROOT = pathlib.Path(__file__).parents[2]


def launch(folder, *arguments, devices):
    options = {name: value for name, value in QUICK_COMPILING.items() if isinstance(value, int)}
    flags = " ".join(f"--{name}={str(value).lower()}" for name, value in options.items())
    environment = {**os.environ, "XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    command = [sys.executable, "-m", "tests.sharded_job", str(folder), *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, env=environment)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    from tests.sharded_job import job

    return job(None, tmp_path_factory.mktemp("single"))


def assert_same(expected, file):
    for name, value in np.load(file).items():
        np.testing.assert_allclose(value, expected[name], atol=2e-3 if name == "rollout" else 1e-5, err_msg=name)


@pytest.mark.slow
def test_virtual_devices_and_two_processes_match_one_device(expected, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    jobs = [launch(tmp_path / "virtual", devices=4)]
    jobs += [launch(tmp_path / f"process{number}", address, number, devices=2) for number in (0, 1)]
    try:
        assert [job.wait(timeout=400) for job in jobs] == [0, 0, 0]
    finally:
        for job in jobs:
            job.kill()
    for name in ("virtual", "process0", "process1"):
        assert_same(expected, tmp_path / name / "results.npz")
    assert (tmp_path / "process0" / "model").exists() and not (tmp_path / "process1" / "model").exists()


@pytest.fixture
def accelerator_layout():
    with cpu.using(cpu.Trick.NONE):
        yield


@pytest.mark.usefixtures("accelerator_layout")
@pytest.mark.parametrize("name", METHODS)
def test_solves_lower_for_accelerators(name):
    F, domain = (lambda z, A: (A @ z[0], z[1])), (mso.Simplex(20), mso.Ball(2))
    starts = (jnp.ones((7, 20)), jnp.ones((7, 2)))
    assert_portable(lambda A: mso.solve_batch(F, starts, build(name), (A,), domain, tol=1e-4), jnp.eye(20))


@pytest.mark.usefixtures("accelerator_layout")
def test_every_stage_of_the_default_solver_lowers_for_accelerators():
    rules = mso.Constraints(at_most=lambda z, A: z[0] - z[1])
    solve = lambda A: mso.solve_batch(lambda z, A: A @ z, A, None, (A,), mso.Simplex(20), constraints=rules)
    assert_portable(lambda A: solve(A).value, jnp.eye(20))


@pytest.fixture
def accelerator_rounds(monkeypatch):
    monkeypatch.setattr(cpu, "is_backend", lambda: False)


@pytest.mark.usefixtures("accelerator_rounds")
def test_wide_rounds_stay_within_the_budget_and_still_complete(key):
    found = mso.apps.sparse_recovery([[1]], [2.0], 0.5, 1, key)
    assert found.complete and found.effort.starts <= 8192
    ring = np.roll(np.eye(1001), 1, 0)
    assert mso.apps.max_cut(ring + ring.T, key, max_starts=64, sweeps=2).effort.starts == 64


@pytest.mark.slow
@pytest.mark.usefixtures("accelerator_rounds")
def test_wide_rounds_do_not_cut_the_runs_of_a_hard_search_short(key):
    valley = lambda x: 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2
    found = mso.find_minima(valley, mso.Box(np.full(2, -1000.0), np.full(2, 1000.0)), key)
    np.testing.assert_allclose(found.points, [[1, 1]], atol=1e-4)
    assert found.complete


def test_implicit_gradients_lower_for_accelerators():
    assert_portable(
        jax.grad(lambda c: mso.solve(lambda z: z**2 - c, jnp.ones(3), mso.gda(0.1), tol=1e-4).value.sum()), 2.0
    )


def test_accelerator_layout_gives_the_same_answers(accelerator_layout, monkeypatch):
    monkeypatch.setattr(plan, "_PLAIN_BYTES", 4096)  # forces refilling
    targets = jnp.linspace(1, 4, 500)[:, None] * jnp.ones(20)
    solved = mso.solve_batch(lambda z, c: z**2 - c, targets, mso.mdeg(0.1), (targets,), args_axes=0)
    np.testing.assert_allclose(solved.value, targets**0.5, rtol=1e-5)


class Captured(Exception):
    pass


def first_call(monkeypatch, owner, name, action, skip=0):
    """The arguments that `action` passes to the compiled function behind a host-side driver."""
    real, calls = getattr(owner, name), []

    def spy(*arguments, **options):
        calls.append(arguments)
        if len(calls) > skip:
            raise Captured
        return real(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(Captured):
        patch.setattr(owner, name, spy)
        action()
    return calls[-1]


SEARCHES = {
    "find_minima": (lambda key: mso.find_minima(jnp.sum, mso.Ball(3), key), 0),
    "find_equilibria": (lambda key: mso.find_equilibria(jnp.sin, mso.Simplex(3), key), 0),
    "sparse_recovery": (lambda key: sparse.sparse_recovery(np.ones((2, 3)), [1, 2], 0.1, 0.5, key), 0),
    "max_cut": (lambda key: cuts.max_cut(np.ones((4, 4)), key, max_starts=1), 0),
}


@pytest.mark.parametrize("name", SEARCHES)
def test_search_loops_lower_for_accelerators(name, key, monkeypatch):
    action, skip = SEARCHES[name]
    assert_portable(engine.run, *first_call(monkeypatch, engine, "run", lambda: action(key), skip))


def test_training_and_rollout_lower_for_accelerators(key, monkeypatch):
    action = lambda: mso.train_prox(mso.problems.conic(), key, 0.2, progress=False, blocks=1, rollout_steps=1)
    recipe, mesh, state, course, pool, _, stop = first_call(monkeypatch, trainer, "train_until", action)
    assert_portable(lambda state: update.train_until(recipe, mesh, state, course, pool, key, stop).losses, state)
    assert_portable(lambda x: rollout.roll_out(state.model, x, jnp.ones(6), rollout.Rollout(5)), jnp.ones((5, 2)))
    task = {"points": jnp.ones((256, 3)), "field": jnp.ones((48,) * 3), "moments": jnp.ones(3)}
    planes = {"normal": jnp.ones((5, 3)), "offset": jnp.ones(5)}
    assert_portable(lambda task: symmetry.family.shipped_operator().rollout(planes, task), task)
