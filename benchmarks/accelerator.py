"""`python -m benchmarks.accelerator`: the tests that depend most on the backend, then each job beside plain `vmap`."""

import subprocess
import sys

import jax
import jax.numpy as jnp

import mso_jax as mso
from benchmarks import batches, tasks
from benchmarks.timing import duration, machine, row, side_by_side, table, timed

TESTS = ["solving/test_solve.py", "search/test_roots.py", "search/test_tasks.py", "learned/test_solved.py"]


def jobs():
    key, problem, poses = jax.random.key(0), mso.problems.forsaken(), tasks.random_poses(1000)
    starts = problem.box.sample(key, 65_536)
    table("Float32", "job", *batches.HEADER)
    nested = batches.over_starts(batches.nested_mdeg(problem.operator, 1 / problem.lipschitz, 1e-4, 5000))
    for name, method in (("MDEG", mso.mdeg(1 / problem.lipschitz)), ("the default solver", None)):
        ours = lambda method=method: mso.solve_batch(problem.operator, starts, method, tol=1e-4)
        row(f"{name}, 65,536 starts", *batches.cells(*side_by_side(lambda: nested(starts), ours)))
    searches = side_by_side(lambda: tasks.plain_gauss_newton(poses), lambda: tasks.solve_poses(poses), least=1)
    row("all roots of 1,000 poses", *batches.cells(*searches))

    family = mso.problems.conic()
    training, prox = timed(lambda: mso.train_prox(family, key, loss="proximal", steps=1000, progress=False))
    row("1,000 training steps", "", "", "", "", duration(training))
    task = jnp.ones(6)
    one_by_one = jax.jit(jax.vmap(lambda x: prox.rollout(x[None], task)))
    row(
        "a rollout of 65,536",
        *batches.cells(*side_by_side(lambda: one_by_one(starts), lambda: prox.rollout(starts, task))),
    )


if __name__ == "__main__":
    # The tests go first and in one process, because a process holds the device's memory until it ends.
    tests = subprocess.run([sys.executable, "-m", "pytest", "-q", "-n0", *(f"tests/{name}" for name in TESTS)])
    print(machine())
    jobs()
    sys.exit(tests.returncode)
