"""Problems for comparing methods. The tests use them too."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import mso_jax as mso


class Case(NamedTuple):
    name: str
    operator: object
    args: tuple
    starts: np.ndarray
    lipschitz: float
    rho: float
    tol: float


def rotation(random, size):
    return np.linalg.qr(random.normal(size=(size, size)))[0]


def moved_operator(z, F, turn, shift, stretch, gain):
    return gain * turn @ F(turn.T @ (z - shift) / stretch)


def planar_cases(count):
    """The test problems, each also shifted, rotated and rescaled."""
    random = np.random.default_rng(0)
    problems = [mso.problems.quadratic(c) for c in (-(3**-0.5), -0.8, -0.95)]
    problems += [mso.problems.polar(), mso.problems.forsaken(), mso.problems.global_forsaken(), mso.problems.wells()]
    for problem in problems:
        name = f"quadratic {problem.rho:.3g}" if problem.name == "quadratic" else problem.name
        for suffix, stretch, gain in (
            ("", 1.0, 1.0),
            (", moved", 10 ** random.uniform(-3, 3), 10 ** random.uniform(-3, 3)),
        ):
            turn, shift = (
                (rotation(random, 2), 3 * stretch * random.normal(size=2)) if suffix else (np.eye(2), np.zeros(2))
            )
            starts = shift + stretch * random.uniform(problem.box.lower, problem.box.upper, (count, 2)) @ turn.T
            args, unit = (problem.operator, turn, shift, stretch, gain), gain / stretch
            yield Case(
                name + suffix,
                moved_operator,
                args,
                starts,
                problem.lipschitz * unit,
                (problem.rho or 0) / unit,
                1e-6 * gain,
            )


def linear_operator(z, matrix, solution):
    return jnp.matmul(matrix, z - solution)


def linear_cases(count, conditions=(2, 10, 100), size=100):
    random, half = np.random.default_rng(1), size // 2
    for condition in conditions:
        spectrum = np.geomspace(1 / condition, 1, half)
        coupling, zero = rotation(random, half) * spectrum @ rotation(random, half), np.zeros((half, half))
        own = [(turn := rotation(random, half)) * spectrum @ turn.T for _ in range(2)]
        real, turn = -0.4 * spectrum**2, rotation(random, size)
        real, imaginary = np.diag(real), np.diag(np.sqrt(spectrum**2 - real**2))
        bilinear = np.block([[zero, coupling], [-coupling.T, zero]])
        matrices = {
            "bilinear": (bilinear, 0),
            "strongly monotone": (bilinear + np.block([[own[0], zero], [zero, own[1]]]), 0),
            "shifted bilinear": (bilinear + np.eye(size) / condition, 0),
            "weak Minty": (turn @ np.block([[real, imaginary], [-imaginary, real]]) @ turn.T, -0.4),
        }
        for name, (matrix, rho) in matrices.items():
            args, starts = (matrix, random.normal(size=size)), random.normal(size=(count, size))
            yield Case(
                f"{name}, condition {condition}", linear_operator, args, starts, np.linalg.norm(matrix, 2), rho, 1e-6
            )
