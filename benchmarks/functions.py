"""Each public function other than the solves, beside a plain JAX or library form of the same job.

A job yields `(name, alternative, theirs, ours)`; both calls give a number that shows their accuracy.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import mso_jax as mso
from benchmarks import plain_jax, truths
from benchmarks.batches import HEADER, cells, dense_game, warm_up
from benchmarks.niching import rastrigin
from benchmarks.plain_jax import over_starts
from benchmarks.sweep import field
from benchmarks.timing import row, side_by_side, table
from mso_jax.apps import max_cut, sparse_recovery
from mso_jax.apps.sparse import sparse_objective

KEY = jax.random.key(0)


def optax_loops():
    forms = optax.contrib.sam(optax.sgd(0.3), optax.sgd(-0.3)), mso.extragradient(0.3)
    for size, leaves in ((2, 1), (10**6, 1), (10**6, 100)):
        z = list(jnp.full((leaves, size // leaves), 20.0))
        loops = [jax.jit(lambda z, tx=tx: sum(map(jnp.mean, plain_jax.scanned(field, tx, 50)(z)))) for tx in forms]
        yield (
            f"50 updates of extragradient, {leaves} x {size // leaves:,} variables",
            "optax's SAM, set to equal it",
            *(functools.partial(loop, z) for loop in loops),
        )


def gradients():
    method = mso.extragradient(0.5)
    for size in (10, 1000):
        game, shift = dense_game(size), jnp.ones(size)
        F = lambda z, shift, game=game: game(z) + 0.1 * jnp.tanh(z) - shift

        def by_hand(shift, F=F):
            z, _ = plain_jax.optax_loop(lambda z: F(z, shift), method, 1e-3, 5000)(0 * shift)
            return jnp.linalg.solve(jax.jacfwd(F)(z, shift).T, jnp.ones_like(z)).sum()

        total = lambda shift, F=F: mso.solve(F, 0 * shift, method, (shift,), tol=1e-3).value.sum()
        calls = by_hand, lambda shift, total=total: jax.grad(total)(shift).sum()
        name = f"grad of solve, {size:,} variables"
        yield name, "a loop and a dense solve", *(functools.partial(jax.jit(call), shift) for call in calls)


def himmelblau(x):
    return (x[0] ** 2 + x[1] - 11) ** 2 + (x[0] + x[1] ** 2 - 7) ** 2


def chained_wells(x):
    return jnp.sum((x[:2] ** 2 - 1) ** 2) + jnp.sum((x[2:] - jnp.sin(x[1:-1]) / 2) ** 2)


def searches():
    """The alternative gets as many starts as the search used, and verifies nothing."""
    wells = mso.problems.wells()
    jobs = [
        (mso.find_minima, "Himmelblau", himmelblau, 2, 5, 1e-4),
        (mso.find_minima, "Rastrigin", rastrigin, 2, 5.12, 1e-3),
        (mso.find_minima, "four wells", chained_wells, 12, 2, 1e-5),
        (mso.find_minima, "four wells", chained_wells, 1000, 2, 1e-5),
        (mso.find_equilibria, "wells", wells.operator, 2, 2, 1e-5),
        (mso.find_equilibria, "four wells", jax.grad(chained_wells), 12, 1.5, 1e-5),
    ]
    for search, name, function, size, side, tol in jobs:
        box = mso.Box(np.full(size, -side), side)
        minimising = search is mso.find_minima
        plain = over_starts((plain_jax.lbfgs if minimising else plain_jax.newton)(function, tol))
        starts = box.sample(KEY, search(lambda x, function=function: function(x), box, KEY).starts)

        def theirs(plain=plain, starts=starts, side=side):
            points, solved = jax.device_get(plain(starts))
            return len(np.unique(points[solved & (np.abs(points).max(1) <= side)][:, :2].round(1) + 0, axis=0))

        ours = lambda search=search, function=function, box=box: len(search(function, box, KEY))
        alternative = "vmap of optax's L-BFGS" if minimising else "vmap of Newton's method"
        yield f"{search.__name__}, {name}, {size:,} variables", alternative, theirs, ours


def sparse():
    random = np.random.default_rng(0)
    task = truths.random_sparse_task(random)
    best = lambda task: sparse_recovery(*task, KEY).values[0]
    yield (
        "sparse_recovery, 4x8",
        "SciPy on each support",
        lambda: truths.sparse_global_minimum(*task),
        lambda: best(task),
    )
    A = random.normal(size=(64, 256)) / 8
    large = A, A[:, :16].sum(axis=1), 1e-2, 0.5
    starts = random.normal(size=(sparse_recovery(*large, KEY).starts, 256))
    jax.clear_caches()

    @jax.jit
    def plain(starts):
        ends = jax.lax.map(functools.partial(plain_jax.reweighted_least_squares, *large), starts)
        return jax.vmap(lambda x: sparse_objective(jnp.where(jnp.abs(x) < 1e-4, 0, x), *large))(ends).min()

    yield (
        "sparse_recovery, 64x256",
        "reweighted least squares, as many starts",
        lambda: plain(starts),
        lambda: best(large),
    )


def cuts():
    """Greedy flips get up to 2^16 starts, and stop at the first batch that reaches the same cut."""
    for size in (14, 40, 300):
        upper = np.triu(np.random.default_rng(size).normal(size=(size, size)), 1)
        weights = upper + upper.T
        target, flips = max_cut(weights, KEY).values[0], functools.partial(plain_jax.greedy_flips, jnp.asarray(weights))
        jax.clear_caches()
        batch = jax.jit(lambda seed, flips=flips, size=size: jax.vmap(flips)(random_signs(seed, size)).max())

        def theirs(batch=batch, target=target):
            best = -np.inf
            for seed in range(64):
                if (best := max(best, float(batch(seed)))) > target - 1e-3:
                    break
            return best

        ours = lambda weights=weights: max_cut(weights, KEY).values[0]
        yield f"max_cut, {size} vertices", "vmap of greedy flips", theirs, ours


def random_signs(seed, size):
    return jax.random.rademacher(jax.random.key(seed), (1024, size), float)


def particles():
    plain = over_starts(plain_jax.scanned(jax.grad(himmelblau), optax.adam(1e-2), 200))
    mean = jax.jit(lambda points: jax.vmap(himmelblau)(points).mean())
    for count in (100, 100_000):
        x = mso.Box([-5, -5], [5, 5]).sample(KEY, count)
        calls = lambda x=x: mean(plain(x)), lambda x=x: mean(mso.particle_descent(himmelblau, x, 200))
        yield f"particle_descent, {count:,} starts", "vmap of a scan of Adam", *calls


def learned():
    family, task = mso.problems.conic(), jnp.ones(6)
    prox = mso.train_prox(family, KEY, steps=20, progress=False)

    @jax.jit
    def plain(prox, x, task):
        network = prox.network()
        code = network.encode(task)
        return jax.lax.scan(lambda x, _: (network(family, x, code).clip(-5, 5), None), x, length=5)[0]

    for count in (1, 1000, 100_000):
        x = family.domain.sample(KEY, count)
        calls = lambda x=x: np.asarray(plain(prox, x, task))[0, 0], lambda x=x: np.asarray(prox.rollout(x, task))[0, 0]
        yield f"rollout, {count:,} starts", "a scan of the same network", *calls
        if count > 1:
            rounded = lambda x=x: np.asarray(prox.rollout(x, task, bfloat16=True))[0, 0]
            yield f"rollout in bfloat16, {count:,} starts", "rollout in float32", calls[1], rounded


def witnesses():
    box = mso.Box([-5, -5], [5, 5])

    @jax.jit
    def plain(first, second):
        def nearest(points, among):
            squares = sum((points[:, None, axis] - among[:, axis]) ** 2 for axis in range(2))
            return among[squares.argmin(1)], jnp.sqrt(squares.min(1))

        probes = box.sample(KEY, 1024)
        return sum(nearest(nearest(probes, a)[0], b)[1].mean() for a, b in ((first, second), (second, first))) / 2

    for count in (1000, 100_000):
        sets = [box.sample(key, count) for key in jax.random.split(KEY)]
        ours = lambda sets=sets: mso.witness_metrics(*sets, box, KEY).divergence
        yield f"witness_metrics, {count:,} points", "all distances", functools.partial(plain, *sets), ours


JOBS = optax_loops, gradients, searches, sparse, cuts, particles, learned, witnesses


def sweep():
    warm_up()
    table("Other functions", "job", "alternative", *HEADER, "its answer", "our answer")
    for job in JOBS:
        for name, alternative, *calls in job():
            timings = side_by_side(*calls, seconds=1.0, least=1)
            row(name, alternative, *cells(*timings), *(float(timing.result) for timing in timings))
