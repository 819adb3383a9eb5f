"""`python polygons.py MESH OUT` reads an OBJ or PLY file with Lagrange, and saves its triangles as arrays.

It is a program of its own because the parsers are native code, which a damaged file can crash or lead to
allocate without bound. It imports nothing of mso_jax, so it starts in a tenth of a second.
"""

import contextlib
import os
import sys
from typing import Any

import numpy as np

_BASE_MEMORY, _MEMORY_PER_BYTE = 2 * 1024**3, 40


def _cap_memory(limit: int) -> None:
    with contextlib.suppress(ImportError, ValueError):  # Windows has no such cap, and a lower one may be set
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def convert(source: str, target: str) -> None:
    import lagrange

    _cap_memory(_BASE_MEMORY + _MEMORY_PER_BYTE * os.path.getsize(source))
    unused = ("normals", "uvs", "weights", "materials", "vertex_colors", "object_ids", "images")
    options: dict[str, Any] = {f"load_{name}": False for name in unused}
    mesh = lagrange.io.load_mesh(source, quiet=True, **options)
    faces = np.zeros((0, 3), int)
    if mesh.num_facets:
        if mesh.attribute(mesh.attr_name_corner_to_vertex).data.max() >= mesh.num_vertices:
            raise ValueError("a face names a vertex that the file does not have")
        lagrange.triangulate_polygonal_facets(mesh)
        faces = mesh.facets
    np.savez(target, vertices=mesh.vertices, faces=faces)


if __name__ == "__main__":
    try:
        convert(*sys.argv[1:])
    except MemoryError:
        sys.exit("it declares more data than it holds")
    except Exception as error:
        sys.exit(str(error).splitlines()[0].replace(sys.argv[1], "it"))
