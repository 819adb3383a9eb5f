"""Reading shapes: Lagrange for the formats with polygons, trimesh for STL and glTF, NumPy for tables."""

import io
import json
import os
import pathlib
import re
import subprocess
import sys
import tempfile

import numpy as np

from mso_jax._core.extras import require
from mso_jax.apps.symmetry import polygons
from mso_jax.apps.symmetry.shape import check_count
from mso_jax.apps.symmetry.tables import read_points

MAX_FILE_BYTES = 1024**3
SUFFIXES = (".stl", ".obj", ".ply", ".off", ".glb", ".gltf", ".xyz")

Mesh = tuple[np.ndarray, np.ndarray | None]

_HEADER_BYTES = 2**16
_PATIENCE, _SLOWEST_BYTES_PER_SECOND = 60, 2**20  # a parser that takes longer is stuck
_HARMLESS_EXTENSION = re.compile("material|texture|light")  # these leave a glTF file's geometry alone
_PLY_HEADER = (
    "ply\nformat ascii 1.0\nelement vertex {}\nproperty double x\nproperty double y\nproperty double z\n"
    "element face {}\nproperty list int int vertex_indices\nend_header\n"
)
_BAD_OBJ_VERTEX = re.compile(r"^[ \t]*v[ \t](?![ \t]*(?:[-+]?[\d.]+(?:[eE][-+]?\d+)?(?:[ \t]+|$|(?=#))){3}).*", re.M)


def load_shape(path: str | os.PathLike[str]) -> Mesh:
    """The vertices and triangles of a whole file, with its node transforms applied. Points have no triangles."""
    path = pathlib.Path(path)
    if not path.is_file():
        raise FileNotFoundError("is a folder, not a file" if path.is_dir() else "no such file")
    if (suffix := path.suffix.lower()) not in SUFFIXES:
        raise ValueError(f"the suffix {path.suffix!r} is none of {', '.join(SUFFIXES)}")
    if not 0 < (size := path.stat().st_size) <= MAX_FILE_BYTES:
        raise ValueError(f"the file is over the limit of {MAX_FILE_BYTES >> 20} MiB" if size else "the file is empty")
    readers = {".stl": _stl, ".obj": _obj, ".ply": _ply, ".off": _off, ".glb": _gltf, ".gltf": _gltf, ".xyz": _xyz}
    vertices, faces = readers[suffix](path)
    if not len(vertices):
        raise ValueError("the file holds no triangles or points; it may be truncated")
    return vertices, faces


def _text(path: pathlib.Path) -> str:
    text = require("trimesh", "symmetry").util.decode_text(path.read_bytes()).lstrip("\ufeff")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _head(path: pathlib.Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEADER_BYTES)


def _occurrences(path: pathlib.Path, word: bytes) -> int:
    """Counts without holding the file, so that one with too many elements is refused before it is parsed."""
    with path.open("rb") as file:
        return sum(block.count(word) for block in iter(lambda: file.read(2**24), b""))


def _damaged(path: pathlib.Path, cause: object) -> ValueError:
    return ValueError(f"the file is damaged or not {path.suffix} ({cause})")


def _xyz(path: pathlib.Path) -> Mesh:
    check_count(_occurrences(path, b"\n") - 1)
    return read_points(_text(path)), None


def _obj(path: pathlib.Path) -> Mesh:
    check_count(_occurrences(path, b"\nv "), _occurrences(path, b"\nf "))
    text = _text(path).replace("\\\n", " ")
    if bad := _BAD_OBJ_VERTEX.search(text):  # the parser would read 1,5 as 1 and nan as 0
        raise ValueError(f"the vertex {bad[0][:80]!r} is not three finite numbers with decimal points")
    return _with_lagrange(path, text.encode(), ".obj")


def _off(path: pathlib.Path) -> Mesh:
    """Lagrange reads OFF in float32 only. But below its counts, an OFF file is the body of a text PLY file."""
    if declared := re.search(rb"OFF\s*(\d+)\s+(\d+)", _head(path)):
        check_count(int(declared[1]), int(declared[2]))
    text = _tidied(re.sub("#.*", "", _text(path)))
    if not (counts := re.match(r"(?:ST)?C?N?OFF\s*(\d+) +(\d+).*\n", text)):
        raise _damaged(path, "it does not start with OFF and its counts")
    return _with_lagrange(path, (_PLY_HEADER.format(*counts.groups()) + text[counts.end() :]).encode(), ".ply")


def _tidied(text: str) -> str:
    """Without the tabs, indents and blank lines that the PLY parser trips on."""
    return re.sub(r"\n\s+", "\n", text.replace("\t", " ").lstrip())


def _ply(path: pathlib.Path) -> Mesh:
    head = _head(path)
    declared = {name: int(count) for name, count in re.findall(rb"element\s+(vertex|face)\s+(\d+)", head)}
    check_count(declared.get(b"vertex", 0), declared.get(b"face", 0))
    if re.search(rb"format\s+binary", head):
        # The parser takes what a truncated file lacks for zeros. These bytes make it NaN.
        return _with_lagrange(path, path.read_bytes() + b"\xff" * 1024, ".ply")
    return _with_lagrange(path, _tidied(_text(path)).encode(), ".ply")


def _with_lagrange(path: pathlib.Path, content: bytes, suffix: str) -> Mesh:
    require("lagrange", "symmetry")
    with tempfile.TemporaryDirectory() as folder:
        source, target = pathlib.Path(folder, f"mesh{suffix}"), pathlib.Path(folder, "mesh.npz")
        source.write_bytes(content)
        try:
            subprocess.run(
                [sys.executable, "-P", polygons.__file__, source, target],
                capture_output=True,
                check=True,
                timeout=_PATIENCE + len(content) / _SLOWEST_BYTES_PER_SECOND,
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
            )
        except subprocess.SubprocessError as error:
            said = (getattr(error, "stderr", None) or b"").decode(errors="replace").splitlines()
            raise _damaged(path, said[-1] if said else "it may be truncated") from None
        with np.load(target) as arrays:
            vertices, faces = arrays["vertices"], arrays["faces"].astype(int)
    if np.isnan(vertices).any():
        raise _damaged(path, "it holds NaN, or is truncated")
    return vertices, faces if len(faces) else None


def _stl(path: pathlib.Path) -> Mesh:
    declared = int.from_bytes(_head(path)[80:84], "little")
    if is_binary := path.stat().st_size == 84 + 50 * declared:
        check_count(0, declared)
    else:
        check_count(0, _occurrences(path, b"endfacet"))
    return _with_trimesh(path, path if is_binary else io.BytesIO(_text(path).encode()))


def _gltf(path: pathlib.Path) -> Mesh:
    is_binary = (head := _head(path)).startswith(b"glTF")
    try:
        with path.open("rb") as file:
            file.seek(20 * is_binary)
            header = json.loads(file.read(int.from_bytes(head[12:16], "little") if is_binary else -1))
        needed = {*header.get("extensionsRequired", ())}
        needed |= {"EXT_mesh_gpu_instancing"} & {*header.get("extensionsUsed", ())}
        unsupported = sorted(name for name in needed if not _HARMLESS_EXTENSION.search(name))
        largest = max((int(accessor["count"]) for accessor in header.get("accessors", ())), default=0)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise _damaged(path, error) from None
    if unsupported:
        raise ValueError(f"it needs the glTF extension {', '.join(unsupported)}; export it again without")
    check_count(0, largest // 3)
    return _with_trimesh(path, path if is_binary else io.BytesIO(json.dumps(header).encode()), is_binary)


def _with_trimesh(path: pathlib.Path, source: pathlib.Path | io.BytesIO, glb: bool = False) -> Mesh:
    trimesh = require("trimesh", "symmetry")
    kind, beside = "glb" if glb else path.suffix.lower()[1:], trimesh.resolvers.FilePathResolver(str(path))
    try:
        scene = trimesh.load_scene(source, kind, beside, process=False, skip_materials=True)
        placed = [(scene.geometry[name], move) for move, name in map(scene.graph.get, scene.graph.nodes_geometry)]
    except Exception as error:  # trimesh raises whatever its parser happens to hit
        raise _damaged(path, f"{type(error).__name__}: {error}") from None
    meshes = [(part, move) for part, move in placed if len(getattr(part, "faces", ()))]
    parts = meshes or [(part, move) for part, move in placed if np.shape(part.vertices)[1:] == (3,)]
    # A small scene can place one part very many times.
    check_count(sum(len(part.vertices) for part, _ in parts), sum(len(part.faces) for part, _ in meshes))
    vertices = [part.vertices @ move[:3, :3].T + move[:3, 3] for part, move in parts]
    firsts = np.cumsum([0, *map(len, vertices)])
    faces = [part.faces + first for (part, _), first in zip(meshes, firsts)]
    return np.concatenate([np.zeros((0, 3)), *vertices]), np.concatenate(faces) if faces else None
