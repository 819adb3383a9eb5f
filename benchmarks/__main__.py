"""`python -m benchmarks [NAME ...]` prints Markdown tables. With no name it runs the headline ones."""

import argparse
import importlib

from benchmarks.timing import machine

HEADLINE = ["default_solver.real", "default_solver.batches", "batches.headline"]
OTHERS = [
    "default_solver.matrix_games",
    "default_solver.units",
    "honesty.solves",
    "constrained.many_small",
    "constrained.denoising",
    "batches.sizes",
    "engine.tricks",
    "engine.memory",
    "learning.conic",
    "evaluations.auto_eg",
    "peers.libraries",
    "peers.noise",
    "peers.gan",
    "fairness.fairness",
    "searches.minima",
    "tasks.arm",
    "tasks.games",
    "regressions.fits",
    "regressions.soundness",
    "black_boxes.successes",
    "constrained_minima.cec_2006",
    "niching.simple",
    "niching.compositions",
    "applications.exactness",
    "applications.recovery",
    "applications.gset",
    "applications.real_sizes",
    "symmetry.scans",
    "learning.families",
    "learning.max_cut",
    "learned_solutions.arm",
    "learned_solutions.puma",
    "learned_solutions.shooting",
    "learned_solutions.games",
    "learned_solutions.ripples",
    "symmetry.planes",
    "symmetry.fine_features",
    "symmetry.rollout",
    "symmetry.command",
    "detection.designs",
    "detection.backbone",
    "scaling.yardstick",
    "scaling.uneven",
    "scaling.growth",
    "scaling.updates",
    "scaling.pytorch",
    "sweep.solves",
    "functions.sweep",
    "commands.sweep",
    "constrained.hock_schittkowski",  # last, as sif2jax turns float64 on for good
]

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"all, or any of: {', '.join(HEADLINE + OTHERS)}")
names = parser.parse_args().names or HEADLINE
if unknown := set(names) - {"all", *HEADLINE, *OTHERS}:
    parser.error(f"unknown benchmark: {', '.join(unknown)}")
print(machine())
for name in HEADLINE + OTHERS if "all" in names else names:
    module, function = name.split(".")
    getattr(importlib.import_module(f"benchmarks.{module}"), function)()
