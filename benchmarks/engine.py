"""What each of the engine's CPU tricks buys, and what repeated calls cost."""

import functools
import pathlib
import time

import jax
import jax.numpy as jnp
import numpy as np

import mso_jax as mso
from benchmarks.batches import coupled_forsaken, warm_up
from benchmarks.timing import duration, row, side_by_side, table
from mso_jax.engine import cpu


def tricks():
    warm_up()
    draw = lambda *shape: jax.random.uniform(jax.random.key(0), shape, minval=-1.5, maxval=1.5)
    small, large = draw(32_768, 2), draw(4096, 20)
    solve = lambda starts: mso.solve_batch(coupled_forsaken, starts, mso.mdeg(0.08), tol=1e-4, max_evals=400)
    jobs = {
        cpu.Trick.BLOCKS: small,
        cpu.Trick.SCALARS: small,
        cpu.Trick.ONE_KERNEL: small,
        cpu.Trick.FOLDING: draw(256, 1000),
        cpu.Trick.THREADS: small,
        cpu.Trick.WIDE_VECTORS: small,
        cpu.Trick.FUSED_SUMS: large,
        cpu.Trick.QUICK_COMPILE: large[:1],
    }

    def under(allowed, starts):
        with cpu.using(allowed):
            return solve(starts)

    table("MDEG with each trick off, over its time with all on", "trick", "starts x variables", "time", "first call")
    for trick, starts in jobs.items():
        jax.clear_caches()
        on, off = side_by_side(
            *(functools.partial(under, cpu.Trick.ALL & ~left, starts) for left in (cpu.Trick.NONE, trick))
        )
        row(trick.name, "{:,} x {}".format(*starts.shape), f"{off.run / on.run:.2f}x", f"{off.first / on.first:.2f}x")


def memory(calls=1000):
    def held():
        pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
        return f"{pages * 4096 / 1e6:.0f} MB, {len(pathlib.Path('/proc/self/maps').read_text().splitlines())} maps"

    table("Solves, each of a new lambda with new numbers", "after 10", f"after {calls:,}", "a call")
    levels, began = [], 0
    for number in range(calls):
        target, weights = 3.1 + number, np.array([1, 1 + 1 / (number + 3)])
        solved = mso.solve(lambda z: weights * jnp.sinh(z / target - 1), [1, 2])  # noqa: B023
        assert solved.converged and np.allclose(solved.value, target)
        if number in (9, calls - 1):
            levels, began = [*levels, held()], began or time.perf_counter()
    row(*levels, duration((time.perf_counter() - began) / (calls - 10)))
