"""`find_minima` on NIST's nonlinear regressions, whose answers are certified."""

import contextlib
import itertools
import re
import sys
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

import mso_jax as mso
from benchmarks.timing import data_folder, duration, row, table


def _rational(b, x, xp):
    return (b[0] + b[1] * x + b[2] * x**2 + b[3] * x**3) / (1 + b[4] * x + b[5] * x**2 + b[6] * x**3)


def _exponentials(b, x, xp):
    return sum(b[i] * xp.exp(-b[i + 1] * x) for i in (0, 2, 4))


def _saturation(b, x, xp):
    return b[0] * (1 - xp.exp(-b[1] * x))


MODELS = {
    "Bennett5": lambda b, x, xp: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": _saturation,
    "Chwirut2": lambda b, x, xp: xp.exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x, xp: b[0] * x ** b[1],
    "Eckerle4": lambda b, x, xp: b[0] / b[1] * xp.exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss1": lambda b, x, xp: (
        b[0] * xp.exp(-b[1] * x) + sum(b[i] * xp.exp(-((x - b[i + 1]) ** 2) / b[i + 2] ** 2) for i in (2, 5))
    ),
    "Hahn1": _rational,
    "Lanczos1": _exponentials,
    "Lanczos3": _exponentials,
    "MGH09": lambda b, x, xp: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x, xp: b[0] * xp.exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x, xp: b[0] + b[1] * xp.exp(-x * b[3]) + b[2] * xp.exp(-x * b[4]),
    "Misra1a": _saturation,
    "Misra1b": lambda b, x, xp: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Nelson": lambda b, x, xp: b[0] - b[1] * x[0] * xp.exp(-b[2] * x[1]),
    "Rat43": lambda b, x, xp: b[0] / (1 + xp.exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Thurber": _rational,
}


class Regression(NamedTuple):
    model: Any
    x: np.ndarray
    y: np.ndarray
    starts: np.ndarray
    answer: np.ndarray
    least: float

    @classmethod
    def read(cls, folder, name):
        text = (folder / f"{name}.dat").read_text()
        *starts, answer, _ = np.array([line.split() for line in re.findall(r"^ +b\d += (.*)", text, re.M)], float).T
        y, *x = np.loadtxt(folder / f"{name}.dat", skiprows=60).T
        least = float(re.search(r"Residual Sum of Squares: +(\S+)", text)[1])
        return cls(MODELS[name], np.squeeze(x), np.log(y) if name == "Nelson" else y, np.array(starts), answer, least)

    def residuals(self, b, xp=jnp):
        return self.model(b, self.x, xp) - self.y

    def box(self, times):
        return mso.Box(np.minimum(0, times * self.answer), np.maximum(0, times * self.answer))

    def is_certified(self, value):
        """Lanczos1's certified sum is rounding noise."""
        return bool(value <= self.least * (1 + 1e-6) + 1e-22)

    def by_scipy(self, start, bounds=(-np.inf, np.inf), **options):
        with np.errstate(all="ignore"):
            return optimize.least_squares(self.residuals, start, bounds=bounds, args=(np,), x_scale="jac", **options)

    def descends_from(self, point, box):
        """Whether SciPy, in float64, gets lower by more than 0.1% and more than the rounding of the point's dtype."""
        start = np.clip(point.astype(float), box.lower, box.upper)

        def total(b):
            with np.errstate(all="ignore"):
                return np.sum(self.residuals(b, np) ** 2)

        unit = np.where(start != 0, np.abs(start), 1e-6 * np.abs(self.answer))
        bounds = np.column_stack(box.bounds()) / unit[:, None]
        ends = [optimize.minimize(lambda u: total(u * unit), start / unit, method="L-BFGS-B", bounds=bounds).x * unit]
        # SciPy's first step is as long as the point, and would leap out of a true but small basin.
        shifted = Regression(lambda u, x, xp: self.model(start + u * unit / 1000, x, xp), *self[1:])
        ends.append(start + shifted.by_scipy(0 * start, (bounds.T - start / unit) * 1000, max_nfev=200).x * unit / 1000)
        noise = 16 * np.finfo(point.dtype).eps * np.linalg.norm(self.y)
        return bool(np.nanmin([total(end) for end in ends]) ** 0.5 < (0.999 * total(start)) ** 0.5 - noise)


def regressions(names=MODELS):
    folder = data_folder("nist")
    return [] if folder is None else [(name, Regression.read(folder, name)) for name in names]


def fits():
    """In a box from 0 to 100 times the answer, and with no bounds beside multi-start SciPy."""
    table(
        "NIST regressions, float64",
        "set",
        "box: certified first",
        "evals",
        "unbounded",
        "evals",
        "time",
        "SciPy, 100 starts",
        "time",
    )
    with jax.enable_x64():
        for name, problem in regressions():
            size, cells = len(problem.answer), []
            for box in (problem.box(100), mso.Box(np.full(size, -np.inf), np.inf)):
                began = time.perf_counter()
                found = mso.find_minima(mso.least_squares(problem.residuals), box, jax.random.key(0))
                cells += [problem.is_certified(found.values.min(initial=np.inf)), found.evals]
            ours, random, least = time.perf_counter() - began, np.random.default_rng(0), np.inf
            for start in random.choice([-1, 1], (100, size)) * 10 ** random.uniform(-3, 3, (100, size)):
                with np.errstate(all="ignore"), contextlib.suppress(ValueError, np.linalg.LinAlgError):
                    least = min(least, 2 * problem.by_scipy(start).cost)
            row(name, *cells, duration(ours), problem.is_certified(least), duration(time.perf_counter() - began - ours))


def soundness(names=MODELS, widths=(2, 10, 100), dtypes=("float32", "float64")):
    """Every listed minimum is handed to SciPy. A list that misses the certified fit should not be complete."""
    table(
        "NIST: listed minima from which SciPy descends",
        "objective",
        "dtype",
        "searches",
        "minima",
        "false",
        "certified first",
        "complete without it",
    )
    for dtype, as_fit in itertools.product(dtypes, (True, False)):
        counts = np.zeros(5, int)
        for (name, problem), times in itertools.product(regressions(names), widths):
            fit, box = mso.least_squares(problem.residuals), problem.box(times)
            with jax.enable_x64(dtype == "float64"):
                found = mso.find_minima(fit if as_fit else fit.__call__, box, jax.random.key(times), max_evals=300_000)
            best = min((2 * problem.by_scipy(point.astype(float)).cost for point in found.points[:1]), default=np.inf)
            false, certified = (
                sum(problem.descends_from(point, box) for point in found.points),
                problem.is_certified(best),
            )
            if false or (found.complete and not certified):
                print(f"{name} in a box of {times} times the answer: {false} false; {found}", file=sys.stderr)
            counts += [1, len(found), false, certified, found.complete and not certified]
        row("least_squares" if as_fit else "plain", dtype, *counts)
