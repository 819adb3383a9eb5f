"""The commands, each in a new process, and the functions that have no plain alternative."""

import pathlib
import subprocess
import sys
import tempfile

import jax

import mso_jax as mso
from benchmarks.timing import data_folder, duration, row, side_by_side, table, timed


def _functions(folder):
    key, problem, family = jax.random.key(0), mso.problems.forsaken(), mso.problems.conic()
    train = lambda: mso.train_prox(family, key, steps=100, progress=False)
    yield "train_prox, 100 steps", train
    yield "train_gol, 100 steps", lambda: mso.train_gol(family, key, 1e-3, steps=100, progress=False)
    prox = train()
    yield "prox.find_minima", lambda: prox.find_minima(family.sample_task(key), key).values
    yield "prox.save", lambda: prox.save(folder / "conic.mso")
    yield "load_prox", lambda: mso.load_prox(folder / "conic.mso", family)
    yield "diagnose", lambda: mso.diagnose(problem.operator, problem.solutions[0], problem.box, key).rho
    yield "n_step_sizes, rho L = -0.62", lambda: mso.n_step_sizes(-0.62)


def _commands(folder):
    yield "--help", []
    yield "demo", ["--out", folder / "demo.png"]
    if (cells := data_folder("bccd")) is not None:
        model, images = folder / "cells.mso", sorted(cells.glob("JPEGImages/*"))
        yield "detect train", [cells, "--out", model]
        yield "detect predict", [model, images[0]]
        yield "detect predict", [model, *images[:100]]
        yield "detect evaluate", [model, cells]


def sweep():
    with tempfile.TemporaryDirectory() as name:
        table("Functions with no plain alternative", "function", "first call", "later calls")
        for label, call in _functions(pathlib.Path(name)):
            (timing,) = side_by_side(call, seconds=0.1, least=1)
            row(label, duration(timing.first), duration(timing.run))
        table("Commands, start-up and compilation included", "command", "time", "last line")
        for label, arguments in _commands(pathlib.Path(name)):
            command = [pathlib.Path(sys.executable).with_name("mso"), *label.split(), *arguments]
            seconds, output = timed(lambda command=command: subprocess.check_output(command, text=True))
            files = f", {len(arguments) - 1} image{'s' * (len(arguments) > 2)}" if "predict" in label else ""
            row(f"`mso {label}`{files}", duration(seconds), output.splitlines()[-1] if "evaluate" in label else "")
