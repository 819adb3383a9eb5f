"""Mirror planes of real meshes, each randomly rotated, moved and scaled."""

import csv
import functools
import json
import os
import subprocess
import sys
import tempfile

import jax
import numpy as np
import optax
from scipy.spatial.transform import Rotation

import mso_jax as mso
from benchmarks.timing import data_folder, duration, row, table, timed
from mso_jax.apps.symmetry import find_symmetry, load_shape, proposals, symmetry_family
from mso_jax.apps.symmetry.family import as_row, shipped_operator, task_of
from mso_jax.apps.symmetry.shape import Shape, spread_directions


def clear_cut(folder, seed=0):
    """Each clear-cut mesh in a random pose: its name, vertices, faces, listed normals, and axis or None."""
    listed, random = json.loads((folder / "measured_planes.json").read_text()), np.random.default_rng(seed)
    with (folder / "index.csv").open() as file:
        names = [entry["file"] for entry in csv.DictReader(file) if entry["clear_cut"] == "1"]
    for name in names:
        (vertices, faces), turn = load_shape(folder / name), Rotation.random(rng=random).as_matrix()
        moved = 10 ** random.uniform(-2, 2) * (vertices @ turn.T + 100 * random.normal(size=3))
        axis = listed[name]["axis_of_revolution"]
        yield name, moved, faces, np.reshape(listed[name]["normals"], (-1, 3)) @ turn.T, axis and turn @ axis


def gear(teeth, depth=0.06):
    """A spur gear, with a mirror plane for each tooth and one across."""
    import trimesh

    angles, radii = np.arange(4 * teeth) * np.pi / (2 * teeth), np.tile([1, 1, 1 - depth, 1 - depth], teeth)
    outline = np.vstack([np.column_stack([radii * np.cos(angles), radii * np.sin(angles)]), [0, 0]])
    fan = [(i, (i + 1) % (4 * teeth), 4 * teeth) for i in range(4 * teeth)]
    return trimesh.creation.extrude_triangulation(outline, np.array(fan), 0.4)


def pinned_disc(pins):
    """A round disc whose only features are a few small pins, with a mirror plane for each."""
    import trimesh

    angles, pin = 2 * np.pi * np.arange(pins) / pins, trimesh.creation.cylinder(0.05, 0.12, sections=24)
    placed = [pin.copy().apply_translation([0.7 * np.cos(angle), 0.7 * np.sin(angle), 0.16]) for angle in angles]
    return trimesh.util.concatenate([trimesh.creation.cylinder(1, 0.2, sections=120), *placed])


def fine_features(poses=4):
    table(
        f"Generated shapes with fine features: poses of {poses} with the exact count",
        "shape",
        "planes",
        "search",
        "learned",
    )
    shapes = [(f"gear, {teeth} teeth", gear(teeth), teeth + 1) for teeth in (20, 60)]
    shapes += [(f"disc, {pins} pins", pinned_disc(pins), pins) for pins in (2, 3, 5)]
    for name, mesh, count in shapes:
        posed = [Rotation.random(rng=seed).apply(np.array(mesh.vertices)) for seed in range(poses)]
        exact = lambda method, mesh=mesh, count=count, posed=posed: sum(
            len(find_symmetry(vertices, mesh.faces, method=method).planes) == count for vertices in posed
        )
        row(name, count, exact("search"), exact("learned"))


def recalled(listed, normals, degrees):
    cosines = np.abs(listed @ np.reshape(normals, (-1, 3)).T) / np.linalg.norm(listed, axis=1, keepdims=True)
    return cosines.max(axis=1, initial=0) > np.cos(np.radians(degrees))


def independent_misses(vertices, faces, planes, count=4000):
    """For each plane, the share of the surface that misses the tolerance, by trimesh's own R-tree search."""
    import trimesh

    mesh = trimesh.Trimesh(vertices, faces, process=False)
    size, center = np.linalg.norm(mesh.bounding_box_oriented.primitive.extents), mesh.centroid
    mesh = trimesh.Trimesh((vertices - center) * 1000 / size, faces, process=False)
    points = trimesh.sample.sample_surface(mesh, count, seed=0)[0]
    for normal, offset, _ in planes:
        mirrored = points - 2 * (points @ normal - (offset - normal @ center) * 1000 / size)[:, None] * normal
        rows, near = mesh.triangles_tree.intersection_v(mirrored - 3, mirrored + 3)
        owners, distances = np.repeat(np.arange(count), near.astype(int)), np.full(count, np.inf)
        closest = trimesh.triangles.closest_point(mesh.triangles[rows], mirrored[owners])
        np.fmin.at(distances, owners, np.linalg.norm(closest - mirrored[owners], axis=1))
        yield np.mean(distances > 3)


def planes(methods=("search", "learned"), check=True):
    if (folder := data_folder("meshes")) is None:
        return
    header = (
        "method",
        "recall within 1 degree",
        "axes right",
        "planes reported",
        "of which fail",
        "median time",
        "slowest",
    )
    table("Clear-cut meshes", *header)
    for method in methods:
        hits, axes, misses, seconds, wrong = [], [], [], [], []
        for name, vertices, faces, listed, axis in clear_cut(folder):
            elapsed, found = timed(lambda v=vertices, f=faces, m=method: find_symmetry(v, f, method=m))
            seconds.append(elapsed)
            hits += list(mine := recalled(listed, [plane.normal for plane in found.planes], 1))
            directions = [found_axis.direction for found_axis in found.axes]
            axes.append(not directions if axis is None else recalled(axis[None], directions, 1)[0])
            misses += independent_misses(vertices, faces, found.planes) if check else [0] * len(found.planes)
            if not (mine.all() and axes[-1] and len(found.planes) == len(listed)):
                wrong.append(
                    f"{name}: {mine.sum()} of {len(listed)}, {len(found.planes)} reported, {len(directions)} axes"
                )
        shares = f"{np.mean(hits):.3f} ({sum(hits)} of {len(hits)})", f"{sum(axes)} of {len(axes)}"
        row(
            method,
            *shares,
            len(misses),
            sum(np.array(misses) > 0.002),
            duration(np.median(seconds)),
            duration(max(seconds[1:])),
        )
        print(*wrong, sep="\n", file=sys.stderr)


def scan_of(vertices, faces, random, count=20_000, noise=0.003, strays=0.01, hole=0.1):
    """Surface points with Gaussian noise as a share of the size, one round hole, and strays all through the box."""
    import trimesh

    mesh = trimesh.Trimesh(vertices, faces, process=False)
    points = trimesh.sample.sample_surface(mesh, count, seed=int(random.integers(2**31)))[0]
    points = points[np.argsort(np.linalg.norm(points - points[0], axis=1))[int(hole * count) :]]
    size = np.linalg.norm(mesh.bounding_box_oriented.primitive.extents)
    stray = random.uniform(*mesh.bounds, (int(strays * count), 3))
    return np.vstack([points + noise * size * random.normal(size=points.shape), stray])


def scans(seed=0):
    if (folder := data_folder("meshes")) is None:
        return
    header = "recall within 1 degree", "axes right", "planes reported", "median time"
    table("Scans of the clear-cut meshes at a share of 0.85", *header)
    hits, axes, reported, seconds = [], [], 0, []
    for number, (_, vertices, faces, listed, axis) in enumerate(clear_cut(folder, seed)):
        points = scan_of(vertices, faces, np.random.default_rng(1000 * seed + number))
        elapsed, found = timed(functools.partial(find_symmetry, points, share=0.85))
        hits += list(recalled(listed, [plane.normal for plane in found.planes], 1))
        axes.append(len(found.axes) == (axis is not None))
        reported, seconds = reported + len(found.planes), [*seconds, elapsed]
    row(f"{sum(hits)} of {len(hits)}", f"{sum(axes)} of {len(axes)}", reported, duration(np.median(seconds)))


def rollout():
    if (folder := data_folder("meshes")) is None:
        return
    family, cases = symmetry_family(), []
    for _, vertices, faces, listed, _ in clear_cut(folder):
        if len(listed):
            shape = Shape(vertices, faces)
            cases.append((jax.device_put(task_of(shape)), listed @ shape.to_file(np.eye(3))))

    def score(propose):
        propose(cases[0][0])
        runs = [timed(lambda task=task: propose(task)) for task, _ in cases]
        centred = [planes[np.abs(planes[:, 3]) < 0.05, :3] for _, planes in runs]
        hits = np.concatenate([recalled(listed, normals, 5) for (_, listed), normals in zip(cases, centred)])
        return hits.mean(), np.median([seconds for seconds, _ in runs])

    def particles(steps, rate):
        starts = family.space.unflatten(proposals.through_centroid(spread_directions(proposals.STARTS)).astype("f4"))
        schedule = optax.cosine_decay_schedule(rate, steps, 0.2)
        descend = jax.jit(
            lambda task: as_row(mso.particle_descent(family.objective, starts, steps, schedule, (task,), family.domain))
        )
        return score(lambda task: np.asarray(descend(task)))

    table(
        f"Proposals from {proposals.STARTS} starts, with no polish", "method", "recall within 5 degrees", "time a mesh"
    )
    row(
        "the starts themselves",
        f"{score(lambda task: proposals.by_rollout(task, shipped_operator(), steps=0))[0]:.3f}",
        "",
    )
    recall, seconds = score(lambda task: proposals.by_rollout(task, shipped_operator()))
    row(f"learned, {proposals.ROLLOUT_STEPS} steps", f"{recall:.3f}", duration(seconds))
    for steps in (3, 5, 10, 20, 40):
        reached, elapsed = max(particles(steps, rate) for rate in (0.02, 0.05, 0.1))
        row(f"particle descent, {steps} steps, best rate", f"{reached:.3f}", duration(elapsed))
        if reached >= recall:
            break


def command():
    import trimesh

    table("The whole command", "mesh", "first run", "second run", "peak memory", "planes")
    script = "import resource, sys; from mso_jax.cli import main; main(); print(resource.getrusage(0).ru_maxrss)"
    block = trimesh.creation.box((1, 2, 3))
    with tempfile.TemporaryDirectory() as folder:
        for mesh in (
            block,
            trimesh.util.concatenate([block.subdivide(iterations=8), trimesh.creation.icosphere(7, 0.7)]),
        ):
            mesh.export(f"{folder}/mesh.stl")
            arguments = [sys.executable, "-c", script, "symmetry", f"{folder}/mesh.stl", "--json"]
            fresh = {**os.environ, "XDG_CACHE_HOME": f"{folder}/{len(mesh.faces)}"}
            runs = [timed(functools.partial(subprocess.check_output, arguments, text=True, env=fresh)) for _ in "12"]
            answer, kilobytes = runs[0][1].splitlines()
            times = (duration(seconds) for seconds, _ in runs)
            cells = *times, f"{int(kilobytes) / 1e6:.2f} GB", len(json.loads(answer)["planes"])
            row(f"{len(mesh.faces):,} triangles", *cells)
