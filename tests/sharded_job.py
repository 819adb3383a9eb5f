"""One of each job that takes a mesh. Run as a module, it uses every device of one or two processes."""

import pathlib
import sys

import jax
import numpy as np
from jax.experimental import multihost_utils

import mso_jax as mso


def job(mesh, folder):
    key, problem, family = jax.random.key(0), mso.problems.wells(), mso.problems.conic()
    starts = np.random.default_rng(0).uniform(-2, 2, (1001, 2))
    small = {"steps": 6, "width": 16, "blocks": 1, "rollout_steps": 2, "progress": False}
    prox = mso.train_prox(family, key, mesh=mesh, checkpoint=folder / "model", **small)
    minima = mso.find_minima(
        lambda x: ((x**2 - 1) ** 2 + 0.1 * x * np.array([1, 2])).sum(), problem.box, key, mesh=mesh
    )
    results = {
        "solve": mso.solve_batch(problem.operator, starts, mso.mdeg(0.02), mesh=mesh).value,
        "rollout": prox.rollout(starts, np.ones(6), mesh=mesh),
        "minima": minima.points,
        "equilibria": mso.find_equilibria(problem.operator, problem.box, key, mesh=mesh).points,
    }
    return {
        name: multihost_utils.process_allgather(value, tiled=True) if isinstance(value, jax.Array) else value
        for name, value in results.items()
    }


if __name__ == "__main__":
    folder, *cluster = sys.argv[1:]
    pathlib.Path(folder).mkdir()
    if cluster:
        jax.distributed.initialize(
            cluster[0], num_processes=2, process_id=int(cluster[1]), coordinator_bind_address=cluster[0]
        )
    np.savez(f"{folder}/results.npz", **job(jax.make_mesh((2, 2), ("host", "chip")), pathlib.Path(folder)))
