"""Searches over many tasks: the poses of a robot arm, and matrix games with scaled and shifted payoffs."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

import mso_jax as mso
from benchmarks.timing import duration, row, side_by_side, table

# The UR5's Denavit-Hartenberg parameters.
D, A = np.array([0.089159, 0, 0, 0.10915, 0.09465, 0.0823]), np.array([0, -0.425, -0.39225, 0, 0, 0])
TWIST_COS, TWIST_SIN = np.array([0, 1, 1, 0, 0, 1]), np.array([1, 0, 0, 1, -1, 0])
JOINTS = mso.Periodic(np.full(6, -np.pi), np.pi)


def link(i, angle, xp=np):
    c, s, ca, sa = xp.cos(angle), xp.sin(angle), float(TWIST_COS[i]), float(TWIST_SIN[i])
    return xp.array([[c, -s * ca, s * sa, A[i] * c], [s, c * ca, -c * sa, A[i] * s], [0, sa, ca, D[i]], [0, 0, 0, 1]])


def pose(angles, xp=np):
    frame = link(0, angles[0], xp)
    for i in range(1, 6):
        frame = frame @ link(i, angles[i], xp)
    return frame


def miss(angles, target):
    return (pose(angles, jnp) - target)[:3].ravel()


def closed_form(target):
    """Every set of joint angles that gives the pose: two shoulders, two wrists and two elbows, where they reach."""
    wrist, solutions = target[:2, 3] - D[5] * target[:2, 2], []
    for shoulder_side, wrist_side, elbow_side in itertools.product((1, -1), repeat=3):
        with np.errstate(invalid="ignore"):
            q1 = np.arctan2(wrist[1], wrist[0]) + shoulder_side * np.arccos(D[3] / np.hypot(*wrist)) + np.pi / 2
            across = np.sin(q1) * target[0] - np.cos(q1) * target[1]
            q5 = wrist_side * np.arccos(across[2])
            q6 = np.arctan2(-across[1] * wrist_side, across[0] * wrist_side)
            planar = np.linalg.inv(link(0, q1)) @ target @ np.linalg.inv(link(4, q5) @ link(5, q6))
            x, y = planar[:2, 3]
            q3 = elbow_side * np.arccos((x**2 + y**2 - A[1] ** 2 - A[2] ** 2) / (2 * A[1] * A[2]))
        q2 = np.arctan2(y, x) - np.arctan2(A[2] * np.sin(q3), A[1] + A[2] * np.cos(q3))
        solutions.append([q1, q2, q3, np.arctan2(planar[1, 0], planar[0, 0]) - q2 - q3, q5, q6])
    return np.array([q for q in solutions if np.isfinite(q).all()])


def random_poses(count, seed=0):
    return np.array([pose(q) for q in np.random.default_rng(seed).uniform(-np.pi, np.pi, (count, 6))])


def score(points, targets, near=0.01):
    """The share of the closed-form solutions that are listed, and how many points are false or doubled."""
    found = total = false = doubled = 0
    for listed, target in zip(np.asarray(points), targets):
        truth, listed = closed_form(target), listed[np.isfinite(listed).all(axis=1)]
        gaps = np.abs((listed[:, None] - truth + np.pi) % (2 * np.pi) - np.pi).max(axis=2)
        matched = gaps.argmin(axis=1)[gaps.min(axis=1) < near]
        found, total = found + len(set(matched)), total + len(truth)
        false, doubled = false + len(listed) - len(matched), doubled + len(matched) - len(set(matched))
    return found / total, false, doubled


@jax.jit
@jax.default_matmul_precision("highest")  # a GPU's default is too coarse for the threshold
def plain_gauss_newton(targets):
    """64 starts and 30 steps for each pose. It neither merges nor verifies, beyond a threshold on the residual."""

    def solve(angles, target):
        def step(angles, _):
            jacobian, residual = jax.jacfwd(lambda q: (miss(q, target),) * 2, has_aux=True)(angles)
            return angles - jnp.linalg.solve(jacobian.T @ jacobian + 1e-3 * jnp.eye(6), jacobian.T @ residual), None

        angles = jax.lax.scan(step, angles, length=30)[0]
        return jnp.where(jnp.linalg.norm(miss(angles, target)) < 1e-4, angles, jnp.nan)

    return jax.vmap(jax.vmap(solve, (0, None)), (None, 0))(JOINTS.sample(jax.random.key(0), 64), targets)


def solve_poses(targets):
    return mso.find_roots(miss, JOINTS, jax.random.key(0), (targets,), args_axes=0, size=8)


def arm():
    targets, more = random_poses(1000), random_poses(10_000, seed=1)
    plain, ours = side_by_side(lambda: plain_gauss_newton(targets), lambda: solve_poses(targets), least=1)
    (larger,) = side_by_side(lambda: solve_poses(more), least=1)
    table("UR5 inverse kinematics", "method", "poses", "solutions found", "false", "doubled", "time", "first call")
    row(
        "vmap of Gauss-Newton",
        1000,
        *score(plain.result, targets)[:2],
        "not merged",
        duration(plain.run),
        duration(plain.first),
    )
    for timing, poses in ((ours, targets), (larger, more)):
        row("find_roots", len(poses), *score(timing.result.points, poses), duration(timing.run), duration(timing.first))
    lists, complete = np.asarray(larger.result.points), np.flatnonzero(larger.result.complete)
    missing = sum(score(lists[[at]], more[[at]])[0] < 1 for at in complete)
    print(f"\nOf {len(more):,} poses, {len(complete):,} are complete, and {missing} of those miss a solution.")


def bimatrix_operator(z, A, B):
    return -A @ z[1], -z[0] @ B


def by_support_enumeration(A, B):
    def indifferent(payoffs, rows, columns):
        system = np.block([[payoffs[np.ix_(rows, columns)], -np.ones((len(rows), 1))], [np.ones(len(rows)), 0]])
        *weights, value = np.linalg.lstsq(system, np.eye(len(system))[-1])[0]
        mix = np.bincount(columns, weights, payoffs.shape[1])
        return mix if min(weights) > 0 and (payoffs @ mix).max() <= value + 1e-9 else None

    for size in range(1, min(A.shape) + 1):
        for rows, columns in itertools.product(*(itertools.combinations(range(n), size) for n in A.shape)):
            x, y = indifferent(B.T, columns, rows), indifferent(A, rows, columns)
            if x is not None and y is not None:
                yield np.append(x, y)


def random_games(count, shape, seed):
    """Each player's payoffs get their own unit, from 1e-6 to 1e6, and a constant of up to 10,000 units."""
    random = np.random.default_rng(seed)
    shift = random.choice([-1, 1], (2, count, 1, 1)) * 10 ** random.uniform(0, 4, (2, count, 1, 1))
    payoffs = (random.normal(size=(2, count, *shape)) + shift) * 10 ** random.uniform(-6, 6, shift.shape)
    return payoffs.astype(jnp.result_type(float))


def judge(points, A, B):
    """The largest regret, as a share of a player's range of payoffs; the equilibria listed; those that there are."""
    A, B = ((payoffs - payoffs.min()) / np.ptp(payoffs) for payoffs in (A.astype(float), B.astype(float)))
    x, y = (np.asarray(part, float)[np.isfinite(part).all(axis=1)] for part in points)
    regret = np.maximum(
        (y @ A.T).max(axis=1) - np.sum(x * (y @ A.T), axis=1), (x @ B).max(axis=1) - np.sum(y * (x @ B), axis=1)
    )
    truth = np.reshape(list(by_support_enumeration(A, B)), (-1, sum(A.shape)))
    gaps = np.abs(np.hstack([x, y])[:, None] - truth).max(axis=2)
    return regret.max(initial=0), len(x), np.sum(gaps.min(axis=0, initial=1) < 0.02), len(truth)


def games(count=125, shapes=((2, 2), (3, 3), (3, 4), (5, 5)), dtypes=("float32", "float64")):
    table(
        f"{count * len(shapes)} scaled and shifted games",
        "dtype",
        "search",
        "largest regret",
        "listed",
        "of them true",
        "there are",
    )
    for dtype, together in itertools.product(dtypes, (False, True)):
        scores = []
        for seed, shape in enumerate(shapes):
            with jax.enable_x64(dtype == "float64"):
                (A, B), domain, key = (
                    random_games(count, shape, seed),
                    tuple(map(mso.Simplex, shape)),
                    jax.random.key(seed),
                )
                if together:
                    lists = zip(
                        *mso.find_equilibria(bimatrix_operator, domain, key, (A, B), args_axes=0, size=16).points
                    )
                else:
                    lists = [mso.find_equilibria(bimatrix_operator, domain, key, game).points for game in zip(A, B)]
            scores += [judge(*game) for game in zip(lists, A, B)]
        row(
            dtype,
            "args_axes" if together else "one by one",
            np.max(scores, axis=0)[0],
            *np.sum(scores, axis=0)[1:].astype(int),
        )
