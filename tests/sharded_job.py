"""One of each job that takes a mesh. Run as a module, it uses every device of one or two processes."""

import contextlib
import pathlib
import sys

import jax
import numpy as np
from jax.experimental import multihost_utils

import mso_jax as mso
from mso_jax.apps import max_cut, sparse_recovery


def job(mesh, folder):
    key, problem, family = jax.random.key(0), mso.problems.wells(), mso.problems.conic()
    starts = np.random.default_rng(0).uniform(-2, 2, (1001, 2))
    small = {"loss": "proximal", "steps": 6, "width": 16, "blocks": 1, "rollout_steps": 2, "progress": False}
    prox = mso.train_prox(family, key, mesh=mesh, checkpoint=folder / "model", **small)
    minima = mso.find_minima(
        lambda x: ((x**2 - 1) ** 2 + 0.1 * x * np.array([1, 2])).sum(), problem.box, key, mesh=mesh
    )
    results = {
        "solve": mso.solve_batch(problem.operator, starts, mso.mdeg(0.02), tol=1e-4, mesh=mesh).value,
        "rollout": prox.rollout(starts, np.ones(6), mesh=mesh),
        "minima": minima.points,
        "equilibria": mso.find_equilibria(problem.operator, problem.box, key, mesh=mesh).points,
        "sparse": sparse_recovery(starts[:4].T, [1, 2], 0.1, 0.5, key, max_starts=1, mesh=mesh).points[0],
        "cuts": max_cut(1 - np.eye(4), key, max_starts=1, mesh=mesh).points,
    }
    with jax.set_mesh(mesh) if mesh else contextlib.nullcontext():
        results["in context"] = mso.solve_batch(problem.operator, starts, mso.gda(0.02), tol=1e-4, mesh=mesh).value
    placed = jax.device_put(starts[:1000].astype("f4"), mesh and jax.NamedSharding(mesh, jax.P("host")))
    results["already sharded"] = mso.solve_batch(problem.operator, placed, mso.gda(0.02)).value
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
