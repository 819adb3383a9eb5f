"""The learned operator: the paper's conic protocol, and a comparison with searches that need no training."""

import functools
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import mso_jax as mso
from benchmarks.timing import duration, row, table, timed
from mso_jax.apps import max_cut_family, sparse_family
from mso_jax.problems.conics import conic_test_tasks

STARTS = 1024


def conic_reference(family, tasks):
    """The paper's: Adam at 1e-3 for 50,000 steps from 1,024 starts, with no projection."""
    adam = optax.adam(1e-3)

    @jax.jit
    def descend(task, starts):
        def step(_, carry):
            updates, state = adam.update(jax.grad(lambda xy: family.objective(xy, task).sum())(carry[0]), carry[1])
            return optax.apply_updates(carry[0], updates), state

        columns = tuple(starts.T)
        return jnp.stack(jax.lax.fori_loop(0, 50_000, step, (columns, adam.init(columns)))[0], axis=1)

    return [
        descend(task, family.domain.sample(jax.random.key(10**6 + number), STARTS)) for number, task in enumerate(tasks)
    ]


class Setting(NamedTuple):
    family: mso.Family
    tasks: list
    references: list
    thresholds: list
    gol_step: float
    adam_rate: float


def conic_setting(count=256):
    family, tasks = mso.problems.conic(), list(conic_test_tasks()[:count].astype("f4"))
    return Setting(family, tasks, conic_reference(family, tasks), [0.1] * len(tasks), 2e-3, 3e-2)


def sampled_setting(family, margin, gol_step, adam_rate, count=16):
    """The reference is every minimum that a long search with other starts finds within `margin` of the best."""
    tasks = [family.sample_task(key) for key in jax.random.split(jax.random.key(9999), count)]
    found = [
        mso.find_minima(family.objective, family.domain, jax.random.key(9999), (task,), embed=family.embed)
        for task in tasks
    ]
    return Setting(family, tasks, [f.points for f in found], [f.values[0] + margin for f in found], gol_step, adam_rate)


def score(name, setting, solve, training=None):
    family, runs = setting.family, []
    solve(setting.tasks[0], jax.random.key(0))
    values = jax.jit(jax.vmap(family.objective, (0, None)))
    for number, (task, reference, threshold) in enumerate(zip(setting.tasks, setting.references, setting.thresholds)):
        seconds, points = timed(functools.partial(solve, task, jax.random.key(number)))
        # Repeating points changes no metric, and keeps the shapes fixed.
        points, reference = (np.resize(x, (max(STARTS, len(x)), *x.shape[1:])) for x in (points, reference))
        objective = functools.partial(lambda task, x: family.objective(x, task), task)
        metrics = mso.witness_metrics(
            points,
            reference,
            family.domain,
            jax.random.key(1),
            objective=objective,
            threshold=threshold,
            embed=family.embed,
        )
        runs.append(
            (*metrics, float(values(points, task).min(initial=np.inf)), float(np.median(values(points, task))), seconds)
        )
    divergence, precision, best, typical, seconds = np.mean(runs, axis=0)
    cells = f"{divergence:.3f}", f"{precision:.3f}", f"{best:.3f}", f"{typical:.3f}", duration(seconds)
    row(family.name, name, *cells, duration(training) if training else "")


def compare(setting, baselines=True, **options):
    family = setting.family
    draw = jax.jit(lambda key: family.domain.sample(key, STARTS))
    training, prox = timed(lambda: mso.train_prox(family, jax.random.key(0), loss="proximal", **options))
    score("learned, 5 steps", setting, lambda task, key: prox.rollout(draw(key), task), training)
    if not baselines:
        return score("the same, in bfloat16", setting, lambda task, key: prox.rollout(draw(key), task, bfloat16=True))
    score("learned, 20 steps", setting, lambda task, key: prox.rollout(draw(key), task, 20), training)
    score("learned and polished", setting, lambda task, key: prox.find_minima(task, key).points, training)
    training, gol = timed(lambda: mso.train_gol(family, jax.random.key(0), setting.gol_step, progress=False, **options))
    for steps in (5, 20, 100):
        score(f"GOL, {steps} steps", setting, lambda task, key, n=steps: gol.rollout(draw(key), task, n), training)
    rate = optax.cosine_decay_schedule(setting.adam_rate, 500)
    score(
        "particle descent, 500 steps",
        setting,
        lambda task, key: mso.particle_descent(family.objective, draw(key), 500, rate, (task,), family.domain),
    )
    score(
        "find_minima",
        setting,
        lambda task, key: mso.find_minima(family.objective, family.domain, key, (task,), embed=family.embed).points,
    )


HEADER = ("family", "method", "WD", "WP", "best objective", "median objective", "time a task", "training")


def conic():
    table("The conic protocol, with the defaults", *HEADER)
    compare(conic_setting(), baselines=False)
    family = mso.Family(lambda x, _: jnp.abs(x).sum(), mso.Box(-np.ones(8), 1), lambda _: jnp.zeros(1))
    began = time.perf_counter()
    prox, x = (
        mso.train_prox(family, jax.random.key(0), 2.0, steps=2000, progress=False),
        family.domain.sample(jax.random.key(1), 4096),
    )
    error = jnp.mean((prox.rollout(x, jnp.zeros(1), 1) - jnp.sign(x) * jnp.maximum(jnp.abs(x) - 0.5, 0)) ** 2)
    table("The L1 norm in 8 dimensions, lam = 2, 2,000 steps", "squared error a coordinate", "training")
    row(f"{error:.1e}", duration(time.perf_counter() - began))


def families():
    table("Learned and plain methods; 1,500 training steps", *HEADER)
    random = np.random.default_rng(0)
    compare(conic_setting(32), steps=1500)
    compare(
        sampled_setting(sparse_family(random.normal(size=(4, 8)), random.normal(size=4)), 0.5, 1e-2, 0.1), steps=1500
    )


def max_cut():
    table("Max-cut on 8 vertices, with the default training", *HEADER)
    compare(sampled_setting(max_cut_family(), 0.05, 0.3, 0.1, count=64))
