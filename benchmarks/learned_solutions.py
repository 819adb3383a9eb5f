"""Operators that learn from solved tasks, with the defaults: how many solutions they keep, and when they pay."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import mso_jax as mso
from benchmarks import tasks
from benchmarks.timing import duration, row, side_by_side, table, timed
from mso_jax.problems.arms import arm_pose

KEY, UNSEEN = jax.random.key(0), jax.random.key(1)


def unseen_tasks(family, count):
    return jax.vmap(family.sample_task)(jax.random.split(UNSEEN, count))


def recall(points, truth, near, period=None):
    """The share of the true solutions with a point that is near in every coordinate. Both have NaN in spare rows."""
    points, truth = (np.reshape(x, (*np.shape(x)[:2], -1)) for x in (points, truth))
    offsets = points[:, :, None] - truth[:, None]
    offsets = offsets if period is None else (offsets + period / 2) % period - period / 2
    gaps = np.nan_to_num(np.abs(offsets).max(axis=-1), nan=np.inf).min(axis=1)
    return np.mean(gaps[np.isfinite(truth[..., 0])] < near)


def arm(count=500):
    family, targets = mso.problems.arm(), tasks.random_poses(count)
    training, prox = timed(lambda: mso.train_prox(family, KEY))
    poses, starts = targets[:, :3].transpose(0, 2, 1).astype("f4"), family.domain.sample(UNSEEN, 64)
    ends = jax.vmap(prox.rollout, (None, 0))(starts, poses)
    gaps = [np.angle(np.exp(1j * (own[:, None] - tasks.closed_form(t)))) for own, t in zip(np.asarray(ends), targets)]
    near = np.mean(np.concatenate([np.abs(gap).max(axis=2).min(axis=0) < 0.1 for gap in gaps]))
    found = jax.jit(jax.vmap(lambda pose: prox.find_minima(pose, KEY, size=8)))(poses)
    exact = tasks.score(np.where(found.values[..., None] < 1e-8, found.points, np.nan), targets)[0]
    table(f"UR5, {count} unseen poses, 64 starts", "training", "within 0.1 rad", "exact once polished", "evals a pose")
    row(duration(training), f"{near:.1%}", f"{exact:.1%}", round(float(found.evals.mean())))


def puma(count=500):
    """An arm that nothing was tuned on. Its solutions are those that `find_roots` lists."""
    joints = (0, 0, 90), (0, 0.4318, 0), (0.15005, 0.0203, -90), (0.4318, 0, 90), (0, 0, -90), (0, 0, 0)
    family = mso.problems.arm(joints)
    (training, prox), poses = timed(lambda: mso.train_prox(family, KEY)), unseen_tasks(family, count)
    miss = lambda angles, pose: arm_pose(angles, joints) - pose
    truth = mso.find_roots(miss, family.domain, UNSEEN, (poses,), args_axes=0, size=8)
    ends = jax.vmap(prox.rollout, (None, 0))(family.domain.sample(UNSEEN, 64), poses)
    found = jax.jit(jax.vmap(lambda pose: prox.find_minima(pose, KEY, size=8)))(poses)
    exact = np.where(found.values[..., None] < 1e-8, found.points, np.nan)
    shares = (f"{recall(points, truth.points, near, 2 * np.pi):.1%}" for points, near in ((ends, 0.1), (exact, 0.01)))
    header = "solutions a pose", "training", "within 0.1 rad", "exact once polished", "evals a pose"
    table(f"PUMA 560, {count} unseen poses, 64 starts", *header)
    row(float(truth.count.mean()), duration(training), *shares, round(float(found.evals.mean())))


def miss_at_the_far_end(slope, task, steps):
    """Duffing's u'' = push - load u - u^3 with u(0) = u(1) = 0, by shooting with Runge-Kutta steps."""
    rate = lambda y: jnp.stack([y[1], task[1] - task[0] * y[0] - y[0] ** 3])

    def step(_, y, h=1 / steps):
        a = rate(y)
        b = rate(y + h / 2 * a)
        c = rate(y + h / 2 * b)
        return y + h / 6 * (a + 2 * b + 2 * c + rate(y + h * c))

    return jax.lax.fori_loop(0, steps, step, jnp.stack([0 * slope, slope]))[0]


def shooting():
    for steps in (400, 4000):
        shooting_with(steps)


def shooting_with(steps, count=512):
    """Each search gets the fewest starts, of a rising series, that reach 98% of the solutions."""
    draw = lambda key: jax.random.uniform(key, (2,), minval=jnp.array([0, -5]), maxval=jnp.array([8, 5]))
    family = mso.Family(
        mso.least_squares(functools.partial(miss_at_the_far_end, steps=steps)), mso.Box(-120, 120), draw
    )
    (training, prox), unseen = timed(lambda: mso.train_prox(family, KEY)), unseen_tasks(family, count)
    search = lambda **options: mso.find_minima(family.objective, family.domain, KEY, (unseen,), args_axes=0, **options)
    zeros = lambda found: np.where(found.values < 1e-6, found.points, np.nan)
    truth = zeros(search(size=8, starts=np.linspace(-120, 120, 256), explore=False))
    learned = jax.jit(jax.vmap(lambda task: prox.find_minima(task, KEY, size=8)))
    from_grid = lambda starts: search(size=8, starts=np.linspace(-120, 120, starts), explore=False)
    starts = next(n for n in (8, 12, 16, 24, 32, 64, 256) if recall(zeros(from_grid(n)), truth, 0.05) >= 0.98)
    calls = {
        "learned and polished": lambda: learned(unseen),
        "the default search": lambda: search(size=8),
        f"the search from a grid of {starts}": lambda: from_grid(starts),
    }
    timings = side_by_side(*calls.values(), least=1)
    header = "method", "solutions found", "evals a task", "time a task", "tasks that repay training"
    table(f"A boundary-value problem by shooting in {steps:,} steps; training takes {duration(training)}", *header)
    for name, (_, seconds, found) in zip(calls, timings):
        saved = (seconds - timings[0].run) / count
        share, repaid = recall(zeros(found), truth, 0.05), f"{training / saved:,.0f}" if saved > 0 else ""
        row(name, f"{share:.1%}", round(float(found.evals.mean())), duration(seconds / count), repaid)


def games(count=500):
    """Two players who choose between two actions, or between three, with random payoffs and a bonus for matching."""
    table("Bimatrix games, against support enumeration", "size", "equilibria a game", "found", "training")
    for size in (2, 3):
        family = mso.Family.of_game(
            lambda z, payoffs: tasks.bimatrix_operator(z, *payoffs),
            (mso.Simplex(size),) * 2,
            lambda key, size=size: jax.random.uniform(key, (2, size, size)) + 0.5 * jnp.eye(size),
        )
        training, prox = timed(lambda family=family: mso.train_prox(family, KEY))
        unseen = np.asarray(unseen_tasks(family, count))
        points = jax.jit(jax.vmap(lambda game, prox=prox: prox.find_equilibria(game, KEY, size=8).points))(unseen)
        *_, found, total = np.sum([tasks.judge(own, *game) for own, game in zip(zip(*points), unseen)], axis=0)
        row(f"{size}x{size}", total / count, f"{found / total:.1%}", duration(training))


def ripples(count=200):
    """A bowl with ripples, as Rastrigin's, whose phase and depth are the task. Its outer minima are shallow."""

    def f(x, task):
        return jnp.sum(x**2 - task[2] * jnp.cos(2 * jnp.pi * (x - task[:2])))

    draw = lambda key: jax.random.uniform(key, (3,)) * jnp.array([1, 1, 4]) + jnp.array([0, 0, 1])
    family = mso.Family(f, mso.Box([-2.5, -2.5], 2.5), draw)
    (training, prox), unseen = timed(lambda: mso.train_prox(family, KEY)), unseen_tasks(family, count)
    grid = np.stack(np.meshgrid(*[np.linspace(-2.5, 2.5, 32)] * 2), axis=-1).reshape(-1, 2)
    truth = mso.find_minima(f, family.domain, KEY, (unseen,), args_axes=0, size=48, starts=grid, explore=False).points
    ends = jax.vmap(prox.rollout, (None, 0))(family.domain.sample(KEY, 1000), unseen)
    found = jax.jit(jax.vmap(lambda task: prox.find_minima(task, KEY, size=48).points))(unseen)
    table("A Rastrigin-like family", "minima a task", "within 0.1 after the rollout", "exact once polished", "training")
    shares = (f"{recall(points, truth, near):.1%}" for points, near in ((ends, 0.1), (found, 1e-3)))
    row(float(np.isfinite(truth[..., 0]).sum() / count), *shares, duration(training))
