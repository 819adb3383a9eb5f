"""Timing and printing, shared by the benchmarks."""

import os
import pathlib
import platform
import time
from typing import Any, NamedTuple

import jax


class Timing(NamedTuple):
    first: float  # seconds, compile time included
    run: float  # seconds, the best of the later calls
    result: Any


def timed(call):
    began = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - began, result


def side_by_side(*calls, seconds=1.0, least=3):
    """Times the calls in turns, so that a slow spell of the machine falls on all of them."""
    firsts = [timed(call) for call in calls]
    runs, began = [], time.perf_counter()
    while len(runs) < least or (time.perf_counter() - began < seconds and len(runs) < 200):
        runs.append([timed(call)[0] for call in calls])
    return [Timing(first, min(later), result) for (first, result), later in zip(firsts, zip(*runs))]


def duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1e3 * seconds:.3g} ms"


def table(title, *header):
    print(f"\n### {title}\n")
    row(*header)
    row(*["---"] * len(header))


def row(*cells):
    print(
        "| " + " | ".join(f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )


def data_folder(name):
    """A folder of real data under MSO_JAX_DATA, or None with a notice."""
    folder = pathlib.Path(os.environ.get("MSO_JAX_DATA", "data")) / name
    if folder.is_dir():
        return folder
    print(f"\nSkipped: set MSO_JAX_DATA to a folder that holds {name}/.")
    return None


def machine():
    device = jax.devices()[0].device_kind
    return f"jax {jax.__version__}, Python {platform.python_version()}, {device}, {os.cpu_count()} cores"
