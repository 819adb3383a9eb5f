"""Uneven work, the C yardstick, growth with size, the cost of an update, and PyTorch."""

import concurrent.futures
import ctypes
import functools
import itertools
import pathlib
import subprocess
import sys
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import mso_jax as mso
from benchmarks.timing import duration, row, side_by_side, table

FORSAKEN = mso.problems.forsaken()


def solve_forsaken(starts):
    return mso.solve_batch(FORSAKEN.operator, starts, mso.mdeg(1 / FORSAKEN.lipschitz), tol=1e-4)


def yardstick():
    starts = FORSAKEN.box.sample(jax.random.key(0), 65_536)
    with tempfile.TemporaryDirectory() as folder, concurrent.futures.ThreadPoolExecutor(2) as pool:
        flags = ["-O3", "-march=native", "-mprefer-vector-width=512", "-fopenmp-simd", "-ffast-math", "-fPIC", "-c"]
        subprocess.run(
            ["cc", *flags, pathlib.Path(__file__).with_name("yardstick.c"), "-o", f"{folder}/c.o"], check=True
        )
        subprocess.run(["cc", "-shared", f"{folder}/c.o", "-o", f"{folder}/c.so"], check=True)
        solve = ctypes.CDLL(f"{folder}/c.so").solve

        def in_c():
            x, y = columns = np.array(starts).T.copy()
            settings = ctypes.c_float(1 / FORSAKEN.lipschitz), ctypes.c_float(1e-4), 5000
            list(pool.map(lambda first: solve(x.ctypes, y.ctypes, first, first + 32_768, *settings), (0, 32_768)))
            return columns.T

        c, ours = side_by_side(in_c, lambda: solve_forsaken(starts).value)
    wall, busy = time.perf_counter(), time.process_time()
    for _ in range(10):
        solve_forsaken(starts)
    cores = (time.process_time() - busy) / (time.perf_counter() - wall)
    table(
        "MDEG on Forsaken, 65,536 starts, two threads", "C", "solve_batch", "ratio", "cores busy", "largest difference"
    )
    row(
        duration(c.run),
        duration(ours.run),
        f"{ours.run / c.run:.1f}x",
        f"{cores:.2f}",
        f"{np.abs(c.result - ours.result).max():.0e}",
    )


def uneven():
    header = "starts", "variables", "call", "time", "time that the work implies", "ratio"
    table("1% of the starts need 100 times the evaluations", *header)
    F = lambda z, rate: rate * z / jnp.sqrt(1 + z * z)
    for count, size, jitted in itertools.product((4096, 16_384, 65_536), (2, 20), (False, True)):
        starts, even = jnp.ones((count, size)), jnp.full(count, 0.1)
        mixed = jnp.where(jax.random.uniform(jax.random.key(0), even.shape) < 0.01, 1e-3, even)
        solve = lambda z, rates: mso.solve_batch(F, z, mso.gda(1.0), (rates,), args_axes=0).evals
        solve = jax.jit(solve) if jitted else solve
        fast, slow = side_by_side(*(functools.partial(solve, starts, rates) for rates in (even, mixed)), least=1)
        implied = fast.run * float(slow.result.sum() / fast.result.sum())
        call = "under jit" if jitted else "eager"
        row(f"{count:,}", size, call, duration(slow.run), duration(implied), f"{slow.run / implied:.2f}x")


def growth():
    table("Ten times the size", "job", "size", "time", "at ten times", "ratio")
    family, key = mso.problems.conic(), jax.random.key(0)
    prox = mso.train_prox(family, key, steps=1, progress=False)
    over_tasks = jax.jit(jax.vmap(prox.rollout, (None, 0)))
    jobs = [
        ("solve_batch, starts", 100_000, lambda n: FORSAKEN.box.sample(key, n), solve_forsaken),
        ("rollout, points", 10_000, lambda n: family.domain.sample(key, n), lambda x: prox.rollout(x, np.ones(6))),
        (
            "vmap of rollout, tasks",
            25,
            lambda n: jnp.ones((n, 6)),
            lambda tasks: over_tasks(jnp.ones((1024, 2)), tasks),
        ),
    ]
    for name, size, make, run in jobs:
        small, large = side_by_side(*(functools.partial(run, make(n)) for n in (size, 10 * size)), least=2)
        row(name, f"{size:,}", duration(small.run), duration(large.run), f"{large.run / small.run:.1f}x")
    script = """
import resource, time, numpy as np, mso_jax as mso
starts, began = 3 * np.random.default_rng(0).random((10**7, 2), "f4") - 1.5, time.perf_counter()
share = mso.solve_batch(mso.problems.forsaken().operator, starts).converged.mean()
print(f"| {share:.2%} | {time.perf_counter() - began:.1f} s | {resource.getrusage(0).ru_maxrss / 1e6:.2f} GB |")"""
    table("10^7 starts on Forsaken with the defaults, in a new process", "solved", "time", "peak memory")
    subprocess.run([sys.executable, "-c", script], check=True)


def updates():
    table("One update of 10^7 weights in an optax loop, buffers donated", "leaves", "adam", "extragradient", "mdeg")
    for leaves in (1, 200):
        params = [jnp.ones((10**7 // leaves // 250, 250)) for _ in range(leaves)]
        grads = jax.tree.map(jnp.sin, params)

        def stepper(tx, params=params, grads=grads):
            carry = [jax.tree.map(jnp.copy, (params, tx.init(params)))]

            @jax.jit(donate_argnums=0)
            def step(carry, grads):
                change, state = tx.update(grads, carry[1], carry[0])
                return optax.apply_updates(carry[0], change), state

            def call():
                for _ in range(2):
                    carry[0] = step(carry[0], grads)
                return carry[0]

            return call

        timings = side_by_side(*map(stepper, (optax.adam(1e-3), mso.extragradient(1e-3), mso.mdeg(1e-3))), least=5)
        row(leaves, *(f"{duration(timing.run / 2)} ({timing.run / timings[0].run:.2f}x)" for timing in timings))


def pytorch():
    """The default conic network, loss and batch, with Muon on the same matrices."""
    import torch
    from torch import nn

    from mso_jax.problems.conics import conic_polynomial

    class Twin(nn.Module):
        def __init__(self):
            super().__init__()
            self.task_in, self.task_scale, self.point_in, self.out = (
                nn.Linear(*s) for s in ((6, 64), (6, 64), (2, 64), (64, 2))
            )
            self.mix, self.shifts = nn.Linear(64, 64), nn.ModuleList(nn.Linear(64, 64) for _ in range(5))
            self.blocks = nn.ModuleList(nn.ModuleList(nn.Linear(64, 64) for _ in range(3)) for _ in range(4))

        def encode(self, tasks):
            hidden = self.task_in(tasks[:, None])
            hidden = hidden + self.mix(nn.functional.silu(hidden))
            return 1 + self.task_scale(tasks[:, None]), [shift(hidden) for shift in self.shifts]

        def forward(self, x, code):
            hidden = self.point_in(x / 2.9) * code[0] + code[1][0]
            for (gate, value, out), shift in zip(self.blocks, code[1][1:]):
                unit = nn.functional.rms_norm(hidden, (64,), eps=1e-5)
                hidden = hidden + out(gate(unit).relu() * (value(unit) + shift))
            return (x + self.out(nn.functional.rms_norm(hidden, (64,), eps=1e-5))).clamp(-5, 5)

    twin = Twin()
    square = [p for p in twin.parameters() if p.shape == (64, 64)]
    optimizers = torch.optim.Muon(square, 1e-3), torch.optim.Adam([p for p in twin.parameters() if p.shape != (64, 64)])

    def torch_training(steps=100):
        for _ in range(steps):
            tasks, x, loss = 2 * torch.rand(64, 6) - 1, 10 * torch.rand(64, 8, 2) - 5, 0
            code = twin.encode(tasks)
            for _ in range(4):
                y = twin(x, code)
                loss = (
                    loss
                    + (conic_polynomial(y.unbind(-1), tasks.T[..., None]) ** 2 + 0.1 * ((y - x) ** 2).sum(-1)).mean()
                )
                x = y.detach()
            twin.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(twin.parameters(), 1)
            for optimizer in optimizers:
                optimizer.step()

    @torch.inference_mode()
    def torch_rollout(tasks):
        x, code = torch.ones(tasks, 1024, 2), twin.encode(torch.ones(tasks, 6))
        for _ in range(5):
            x = twin(x, code)

    from mso_jax.learned import lessons, losses, tasks, update

    family, key = mso.problems.conic(), jax.random.key(0)
    prox, recipe = mso.train_prox(family, key, steps=100, progress=False), update.Recipe(100, 64, 8, 4, 0.02)
    lesson = lessons.Descend.on(
        losses.ProximalLoss(prox.proximal_weight), prox.proximal_weight, family, np.ones(6, "f4")
    )
    course = update.Course(tasks.drawing(family, None, key), lesson)
    opt_state = recipe.optimizer().init(update.trainable(prox.weights))
    state = update.Progress(prox.model, opt_state, prox.losses, np.int32(0), np.float32(0), np.False_)
    over_tasks = jax.jit(jax.vmap(prox.rollout, (None, 0)))
    jobs = {
        "100 training steps": (
            torch_training,
            lambda: update.train_until(recipe, None, state, course, None, key, 100),
        ),
        "rollout, 1 task x 1,024 x 5": (
            lambda: torch_rollout(1),
            lambda: prox.rollout(np.ones((1024, 2), "f4"), np.ones(6, "f4")),
        ),
        "rollout, 256 tasks x 1,024 x 5": (
            lambda: torch_rollout(256),
            lambda: over_tasks(jnp.ones((1024, 2)), jnp.ones((256, 6))),
        ),
    }
    table("The same network in PyTorch", "job", "PyTorch", "mso_jax", "speed-up")
    for name, calls in jobs.items():
        # Each library's threads spin for a while after a call, so here they do not take turns.
        (theirs,), (ours,) = (side_by_side(call, least=2) for call in calls)
        row(name, duration(theirs.run), duration(ours.run), f"{theirs.run / ours.run:.1f}x")
