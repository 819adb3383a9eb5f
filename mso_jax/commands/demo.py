"""`mso demo`: both halves of the package in a minute or two."""

import pathlib
import time
from typing import Any

import jax
import numpy as np

import mso_jax as mso
from mso_jax import plot
from mso_jax.commands.pictures import is_free
from mso_jax.problems import Problem
from mso_jax.problems.conics import conic_test_tasks

_DRAWN = ("extragradient", "mdeg", "auto_eg")
_TITLE = "Drawn by mso demo"
_TABLE_STARTS, _BUDGET = 512, 30_000


def _methods(problem: Problem) -> dict[str, Any]:
    """Each method with steps from the true L, and the true rho as far as its guarantee reaches."""
    step, rho = 1 / problem.lipschitz, problem.rho or 0.0
    return {
        "gda": mso.gda(0.5 * step),
        "extragradient": mso.extragradient(0.9 * step),
        "eg_plus": mso.eg_plus(0.9 * step, 0.1 * step),
        "adaptive_eg_plus": mso.adaptive_eg_plus(0.9 * step, max(rho, -0.58 * step)),
        "n_step_eg": mso.n_step_eg(mso.n_step_sizes(-0.58 * step, problem.lipschitz), max(rho, -0.58 * step)),
        "proximal_eg": mso.proximal_eg(0.95 * step, max(rho, -0.9 * step)),
        "mdeg": mso.mdeg(0.5 * step, max(rho, -0.58 * step)),
        "auto_eg": mso.auto_eg(),
    }


def _table(problems: list[Problem]) -> None:
    print(f"Share of {_TABLE_STARTS} uniform starts solved within {_BUDGET:,} evaluations (median evaluations)\n")
    print(f"{'':18}" + "".join(f"{problem.name:>17}" for problem in problems))
    for name in _methods(problems[0]):
        print(f"{name:18}", end="")
        for problem in problems:
            starts = problem.box.sample(jax.random.key(0), _TABLE_STARTS)
            solved = mso.solve_batch(problem.operator, starts, _methods(problem)[name], tol=1e-4, max_evals=_BUDGET)
            evals = np.asarray(solved.evals)[np.asarray(solved.converged)]
            median = f"({np.median(evals):.0f})" if len(evals) else ""
            print(f"{len(evals) / _TABLE_STARTS:>9.0%} {median:>7}", end="", flush=True)
        print()


def _many_starts(problem: Problem, count: int) -> None:
    starts, seconds = problem.box.sample(jax.random.key(0), count), []
    for _ in range(2):
        began = time.perf_counter()
        solved = np.asarray(mso.solve_batch(problem.operator, starts).converged)
        seconds.append(time.perf_counter() - began)
    timing = f"{1e3 * seconds[1]:.0f} ms ({seconds[0]:.1f} s with compilation)"
    print(f"\n{problem.name} with the defaults: {solved.sum():,} of {count:,} starts solved in {timing}")


def _paths(problem: Problem, start: list[float], evals: int, ax: Any) -> None:
    methods = _methods(problem)
    paths = {name: mso.solve(problem.operator, start, methods[name], max_evals=evals, history=True) for name in _DRAWN}
    plot.trajectories(problem.operator, mso.Box([-1.8, -1.8], [1.8, 1.8]), paths, ax=ax)
    ax.scatter(*problem.solutions.T, marker="*", s=120, color="black", zorder=4)
    ax.set_title(problem.name)


def _learned(axes: Any, steps: int) -> None:
    family, began = mso.problems.conic(), time.perf_counter()
    print(f"\nTraining a proximal operator on random conics, {steps} steps", flush=True)
    prox = mso.train_prox(family, jax.random.key(0), loss="proximal", steps=steps, width=48, batch_points=4)
    starts, tasks = family.domain.sample(jax.random.key(1), 1024), conic_test_tasks()
    ends = jax.vmap(prox.rollout, (None, 0))(starts, tasks)
    near = jax.vmap(jax.vmap(family.objective, (0, None)))(ends, tasks) < 0.1
    print(f"After {time.perf_counter() - began:.0f} s, {near.mean():.0%} of starts land on unseen conics in 5 steps")
    a, b, c = tasks[:, :3].T
    ellipse = int(np.argmax((b**2 < 3 * a * c) & np.asarray(ends.std(axis=1).min(axis=1) > 1)))
    for number, ax in zip((0, 1, ellipse), axes):
        plot.landscape(family.objective, family.domain, ends[number], args=(tasks[number],), ax=ax)
        ax.set_title("learned operator on an unseen conic")


def demo(out: pathlib.Path = pathlib.Path("mso_demo.png"), starts: int = 65_536, steps: int = 3000) -> None:
    """Solve three hard min-max problems with each method, train a small operator, and draw both.

    Args:
        out: Where to write the figure: a PNG, PDF or SVG file.
        starts: Starts for the timed batch.
        steps: Training steps.
    """
    figure, axes = plot.figure(2, 3)
    if not out.parent.is_dir():
        raise FileNotFoundError(f"--out is in a folder that does not exist: {out.parent}")
    if out.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise ValueError(f"--out must end in .png, .pdf or .svg, got {out}")
    if not is_free(out, _TITLE):
        raise FileExistsError(f"{out} exists and is not the demo's figure; choose another --out")
    quadratic, polar, forsaken = problems = [mso.problems.quadratic(), mso.problems.polar(), mso.problems.forsaken()]
    _table(problems)
    _many_starts(forsaken, starts)
    _paths(quadratic, [0.4, -0.4], 100, axes[0, 0])
    _paths(polar, [0.9, 0.9], 1500, axes[0, 1])
    _paths(forsaken, [1.2, -1.2], 1500, axes[0, 2])
    _learned(axes[1], steps)
    figure.savefig(out, dpi=100, metadata={"Title": _TITLE})
    print(f"Wrote {out}")
