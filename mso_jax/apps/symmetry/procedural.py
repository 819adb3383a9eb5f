"""Random shapes for training: convex pieces, repeated by a random symmetry group."""

import numpy as np
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation

_MIRROR_Y, _MIRROR_Z = np.diag([1.0, -1, 1]), np.diag([1.0, 1, -1])


def _frustum(random: np.random.Generator, sides: int | np.integer, radius: float, height: float) -> np.ndarray:
    angles = 2 * np.pi * np.arange(int(sides)) / sides
    ring, taper = (
        np.column_stack([np.cos(angles), np.sin(angles), 0 * angles]),
        random.choice([1, 1, random.random()]),
    )
    return np.vstack([radius * ring - [0, 0, height], taper * radius * ring + [0, 0, height]])


def _piece(random: np.random.Generator) -> np.ndarray:
    """The corners of a box, prism, cylinder or irregular lump, somewhere off the origin."""
    if random.random() < 0.25:
        corners = random.normal(size=(12, 3)) / 2
    else:
        corners = _frustum(random, random.choice([4, 4, 6, 16]), 1, 1)[:, random.permutation(3)]
    return corners * 10 ** random.uniform(-1.2, 0, 3) + random.uniform(-0.8, 0.8, 3) * (random.random(3) < 0.6)


def _with_mirror(group: np.ndarray, mirror: np.ndarray) -> np.ndarray:
    return np.concatenate([group, group @ mirror])


def random_shape(random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The vertices and faces of a shape with no, some or many mirror planes, in a random pose."""
    kind = random.choice(["lump", "mirrored", "turned", "polyhedron"], p=[0.05, 0.35, 0.42, 0.18])
    group, pieces = np.eye(3)[None], [_piece(random) for _ in range(random.integers(1, 5))]
    body = []
    if kind == "polyhedron":
        rotations = Rotation.create_group(random.choice(["T", "O", "I", "I"]))
        axis = random.choice(rotations.as_rotvec()[rotations.magnitude() > 0.1])
        body, pieces = [np.unique(rotations.apply(axis).round(9) + 0.0, axis=0)], []
    elif kind == "turned":
        order = random.choice([3, 4, 4, 5, 6, 6, 6, 8, 10, 12])
        group, length = Rotation.create_group(f"C{order}").as_matrix(), 10 ** random.uniform(-1, 0.4)
        for _ in range(random.integers(1, 4)):
            section = _frustum(
                random, random.choice([order, 24]), random.uniform(0.2, 1), length * random.uniform(0.2, 1)
            )
            body.append(section + np.array([0, 0, length * random.uniform(-1, 1)]))
        pieces = [0.6 * piece * [1, 1, length] for piece in pieces[: random.integers(0, 3)]]
    elif kind == "mirrored" and random.random() < 0.4:
        group = _with_mirror(group, np.diag([-1.0, 1, 1]))
    if kind != "lump":
        group = _with_mirror(group, _MIRROR_Y)
    hulls = [(corners, ConvexHull(corners).simplices) for corners in body]
    hulls += [
        (corners @ move, faces) for corners in pieces for faces in [ConvexHull(corners).simplices] for move in group
    ]
    if kind in ("mirrored", "turned") and random.random() < 0.35:
        hulls += [(corners @ _MIRROR_Z, faces) for corners, faces in hulls]
    firsts = np.cumsum([0] + [len(corners) for corners, _ in hulls])
    vertices = Rotation.random(rng=random).apply(np.vstack([corners for corners, _ in hulls]))
    return vertices, np.vstack([faces + first for (_, faces), first in zip(hulls, firsts)])
