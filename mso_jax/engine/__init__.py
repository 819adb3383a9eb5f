"""Runs lane programs: blocks, refills and sharding. It knows nothing of solving or searching."""

from mso_jax.engine.program import LaneProgram, Pace
from mso_jax.engine.running import run

__all__ = ["LaneProgram", "Pace", "run"]
