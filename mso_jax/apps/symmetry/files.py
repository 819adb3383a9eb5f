"""Reading shapes."""

import io
import os
import pathlib
import re

import numpy as np

from mso_jax._core.extras import require

MAX_FILE_BYTES = 1024**3
SUFFIXES = (".stl", ".obj", ".ply", ".off", ".glb", ".gltf", ".xyz")


def _without_header(text: str) -> io.StringIO:
    """Scanners and point-cloud editors put column names, comments or a count above the points."""
    first = re.search(r"^\ufeff?[ \t]*(?:[-+]?[\d.][-+\d.eE]*[ \t,;]+){2}[-+]?[\d.]", text, re.MULTILINE)
    return io.StringIO(text[first.start() :].lstrip("\ufeff") if first else text, newline=None)


def load_shape(path: str | os.PathLike[str]) -> tuple[np.ndarray, np.ndarray | None]:
    """The vertices and triangles of a whole file, with its node transforms applied. Points have no triangles."""
    trimesh, path = require("trimesh", "symmetry"), pathlib.Path(path)
    if not path.is_file():
        raise FileNotFoundError("is a folder, not a file" if path.is_dir() else "no such file")
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"the suffix {path.suffix!r} is none of {', '.join(SUFFIXES)}")
    if not 0 < (size := path.stat().st_size) <= MAX_FILE_BYTES:
        raise ValueError(f"the file is over the limit of {MAX_FILE_BYTES >> 20} MiB" if size else "the file is empty")
    try:
        kind = path.suffix.lower()[1:]
        source = _without_header(trimesh.util.decode_text(path.read_bytes())) if kind == "xyz" else path
        scene = trimesh.load_scene(source, kind, process=False, skip_materials=True)
        placed = [(scene.geometry[name], move) for move, name in map(scene.graph.get, scene.graph.nodes_geometry)]
    except Exception as error:  # trimesh raises whatever its parser happens to hit
        raise ValueError(f"the file is damaged or not {path.suffix} ({type(error).__name__}: {error})") from None
    meshes = [(part, move) for part, move in placed if len(getattr(part, "faces", ()))]
    parts = meshes or [(part, move) for part, move in placed if np.shape(part.vertices)[1:] == (3,)]
    vertices = [part.vertices @ move[:3, :3].T + move[:3, 3] for part, move in parts]
    if not sum(map(len, vertices)):
        raise ValueError("the file holds no triangles or points; it may be truncated")
    firsts = np.cumsum([0, *map(len, vertices)])
    faces = [part.faces + first for (part, _), first in zip(meshes, firsts)]
    return np.concatenate(vertices), np.concatenate(faces) if faces else None
