"""Every layout of lanes gives the plain answers, with the CPU's tricks and without."""

import functools
import gc
import pathlib
import signal
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mso_jax as mso
from benchmarks.plain_jax import nested_mdeg
from mso_jax import engine
from mso_jax.engine import compiling, cpu, loops
from mso_jax.engine.cpu import threads, widths

FORSAKEN = mso.problems.forsaken()


@pytest.fixture(params=[cpu.Trick.ALL, cpu.Trick.NONE], ids=["tuned", "plain"])
def tricks(request):
    with cpu.using(request.param):
        yield


@pytest.mark.slow
@pytest.mark.usefixtures("tricks")
@pytest.mark.parametrize(("size", "count"), [(3, 5), (40, 7), (40, 3001), (700, 3)])
def test_dense_linear_batch(size, count):
    random = np.random.default_rng(0)
    matrix = np.eye(size) + random.normal(size=(size, size)) / (4 * size**0.5)
    targets = random.normal(size=(size, count))
    F = lambda z, A, b: A @ z - b
    solved = mso.solve_batch(F, np.zeros((count, size)), mso.extragradient(0.4), (matrix, targets), args_axes=(None, 1))
    assert solved.converged.all()
    np.testing.assert_allclose(solved.value, np.linalg.solve(matrix, targets).T, atol=1e-4)


@pytest.mark.slow_for("20001-True", "5-True", "plain-20001", "plain-100-True")
@pytest.mark.usefixtures("tricks")
@pytest.mark.parametrize(
    ("count", "jitted"), [(1, False), (1, True), (5, True), (100, False), (100, True), (20_001, False), (20_001, True)]
)
@pytest.mark.optimised
def test_every_layout_gives_the_answers_of_nested_loops(count, jitted, key, x64):
    starts, step = FORSAKEN.box.sample(key, count), 1 / FORSAKEN.lipschitz
    solve = lambda z: mso.solve_batch(FORSAKEN.operator, z, mso.mdeg(step), tol=1e-6)
    solved = (jax.jit(solve) if jitted else solve)(starts)
    points, evals = jax.vmap(nested_mdeg(FORSAKEN.operator, step, 1e-6, 10**5))(starts)
    assert solved.converged.all() and solved.value.dtype == "float64"
    np.testing.assert_allclose(solved.value, points, atol=1e-5)
    assert np.mean((solved.evals <= evals) & (solved.evals > evals - 60)) > 0.99  # it also tests trial points


def test_the_leftovers_of_a_large_batch_take_a_narrow_block_on_an_accelerator(monkeypatch):
    widths_used, blank = [], loops.blank_progress
    monkeypatch.setattr(loops, "blank_progress", lambda plan: widths_used.append(plan.width) or blank(plan))
    stiffness = np.where(np.arange(3000) % 100 == 0, 1e5, 1)[:, None] ** np.linspace(0, 1, 3)
    with cpu.using(cpu.Trick.NONE):
        solved = mso.solve_batch(
            lambda z, k: k * (z - 1), np.zeros((3000, 3)), None, (stiffness,), args_axes=0, tol=0.1
        )
    assert solved.converged.all() and widths_used[0] == 3000 and widths_used[-1] < 3000
    np.testing.assert_allclose(solved.value, 1, atol=0.1)


@pytest.mark.parametrize("jitted", [False, True])
def test_sums_over_shared_data_in_a_large_batch(jitted, key):
    """jaxlib 0.10.2, which the package therefore excludes, fuses this F wrongly under `vmap`."""
    points = np.random.default_rng(0).normal(size=(256, 3)).astype("f4")
    F = lambda z, xp=jnp: z + xp.sin(points - 2 * (points * z).sum(-1, keepdims=True) * z)[:20].mean(0)
    starts, solve = (
        mso.Sphere(3).sample(key, 300),
        lambda z: mso.solve_batch(jax.checkpoint(F), z, mso.gda(0.1), tol=0, max_evals=1),
    )
    expected = [np.linalg.norm(F(z, np)) for z in np.asarray(starts)]
    np.testing.assert_allclose((jax.jit(solve) if jitted else solve)(starts).residual, expected, rtol=1e-4)


@pytest.mark.slow_for("32")
@pytest.mark.parametrize("size", [4, 32])
def test_factorisations_inside_f_on_every_core(size, key):
    """Batched LAPACK calls from several threads deadlock jaxlib 0.10, unless they are shielded."""

    def F(z, xp=jnp):
        matrix = xp.eye(size) + xp.outer(z, z) / size
        return xp.linalg.solve(matrix, z - 1) * xp.linalg.eigvalsh(matrix)[-1] * xp.linalg.qr(matrix)[1][0, 0] ** 2 / 4

    starts = jax.random.uniform(key, (32_768 // size + 3, size))
    solved = mso.solve_batch(F, starts, mso.gda(0.1), tol=0, max_evals=40)
    expected = [np.linalg.norm(F(z, np)) for z in np.asarray(solved.value[-20:], float)]
    np.testing.assert_allclose(solved.residual[-20:], expected, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.usefixtures("tricks")
@pytest.mark.parametrize(("count", "size"), [(3000, 2), (20_001, 2), (300, 20), (5001, 20)])
def test_a_narrowed_block_finishes_the_slow_starts(count, size, monkeypatch):
    """Each start moves 1 a step from its own whole number to 0, so its count and its end are known."""
    distances = np.random.default_rng(0).integers(1, 20, count)
    distances[::97], distances[::1000], distances[-1] = 4000, 90_000, 30_000
    widths, narrowed = [None], engine.running._narrowed
    monkeypatch.setattr(engine.running, "_narrowed", lambda *call: widths.append(call[-1]) or narrowed(*call))
    F = lambda z, label: jnp.sign(z - label)
    labels = np.arange(count, dtype="f4")
    starts = np.repeat((labels + distances)[:, None], size, axis=1)
    solved = mso.solve_batch(F, starts, mso.gda(1.0), (labels,), tol=0, args_axes=0)
    np.testing.assert_array_equal(solved.evals, distances + 1)
    np.testing.assert_array_equal(solved.value[:, -1], labels)
    assert solved.converged.all() and (len(widths) > 1 or jax.default_backend() != "cpu")


@pytest.mark.parametrize(("count", "size"), [(30_001, 2), (23, 3000)])
def test_any_number_of_threads_keeps_the_order(count, size, monkeypatch):
    monkeypatch.setattr(threads, "_cores", lambda: 5)
    labels = np.arange(count, dtype="f4")
    solved = mso.solve_batch(lambda z, c: z - c, np.zeros((count, size)), mso.gda(1.0), (labels,), tol=0, args_axes=0)
    np.testing.assert_array_equal(solved.value[:, -1], labels)


@jax.tree_util.register_static
class Countdown(engine.LaneProgram):
    """Counts its item down to 0, and gives the sum of the numbers on the way."""

    def init(self, item):
        return item, jnp.zeros_like(item)

    def running(self, state):
        return state[0] > 0

    def step(self, state, item):
        return jnp.maximum(state[0] - 1, 0), state[1] + state[0]

    def result(self, state, item):
        return state[1]


COUNTDOWN = Countdown()


@pytest.mark.usefixtures("tricks")
@pytest.mark.parametrize(("count", "jitted"), [(7, False), (30_001, False), (30_001, True)])
def test_only_the_wanted_items_run(count, jitted):
    random = np.random.default_rng(count)
    items, wanted = random.integers(1, 99, count, np.int32), random.random(count) < 0.3
    items[~wanted] = 2**30  # these would never end
    run = lambda items, wanted: engine.run(COUNTDOWN, items, only=wanted, otherwise=-items)
    results = (jax.jit(run) if jitted else run)(items, wanted)
    np.testing.assert_array_equal(results, np.where(wanted, items * (items + 1) // 2, -items))


def test_a_run_that_seemed_light_goes_on_in_optimised_code(monkeypatch):
    monkeypatch.setattr(widths, "LONGEST_UNOPTIMISED", 1000)
    assert engine.run(COUNTDOWN, np.array([5, 3000], np.int32)).tolist() == [15, 4_501_500]


@pytest.mark.slow
def test_compiled_programs_are_freed(monkeypatch):
    """Each function differs in its structure, so each is compiled anew."""

    def maps_after(powers):
        for power in powers:
            compiling.tuned_jit(lambda x, n: jnp.sin(x) ** n + jnp.sort(x), 1)(np.ones(3), power).block_until_ready()
        gc.collect()
        return len(pathlib.Path("/proc/self/maps").read_text().splitlines())

    if not pathlib.Path("/proc/self/maps").exists():
        pytest.skip("counts Linux's memory maps")
    monkeypatch.setattr(compiling, "_jitted", functools.lru_cache(maxsize=4)(compiling._jitted.__wrapped__))
    first, full = maps_after(range(2, 3)), maps_after(range(3, 6))
    assert maps_after(range(6, 30)) - full <= max(full - first, 10)


def test_ctrl_c_stops_a_solve_that_would_take_hours():
    script = """
import signal, jax.numpy as jnp, mso_jax as mso
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may have started us ignoring it
solve = lambda budget: mso.solve_batch(jnp.cos, jnp.ones((999, 30)), mso.gda(9.0), tol=0, max_evals=budget)
solve(9).value.block_until_ready()
print(flush=True)
solve(10**9).value.block_until_ready()
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as child:
        try:
            child.stdout.readline()
            time.sleep(1)
            child.send_signal(signal.SIGINT)
            assert b"KeyboardInterrupt" in child.communicate(timeout=60)[1]
        finally:
            child.kill()


@pytest.mark.optimised
@pytest.mark.parametrize("optimised", [False, True])
def test_our_compiler_options_keep_the_gradient_of_a_minimum(optimised):
    f, x = lambda x, c: jnp.minimum((x - 1) ** 2, (x + 1) ** 2 + c), np.linspace(-9, -0.2, 1000, dtype="f4")
    both = jax.jit(jax.vmap(jax.value_and_grad(f), (0, None)), compiler_options=cpu.compiler_options(optimised, 2))
    np.testing.assert_allclose(both(x, 0.1)[1], 2 * (x + 1), rtol=1e-5)
