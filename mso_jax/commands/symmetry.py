"""`mso symmetry` and `mso train-symmetry`."""

import json as json_format
import pathlib
from typing import Any, Literal

import jax

import mso_jax as mso
from mso_jax import plot as figures
from mso_jax.commands.common import Files, for_each
from mso_jax.commands.pictures import rendered, save_picture


def _vector(values: Any, digits: int) -> str:
    return "(" + ", ".join(f"{value:.{digits}g}" for value in values) + ")"


def _report(file: pathlib.Path, found: Any) -> str:
    def place(point: Any) -> Any:
        return (point / found.size).round(7) * found.size + 0.0

    lines = [f"{file}: {len(found.planes)} mirror planes at tolerance {found.tolerance:.3g} of size {found.size:.6g}"]
    if found.sphere is not None:
        return f"{file}: a sphere; every plane through {_vector(place(found.sphere), 10)} is a mirror plane"
    for point, direction in found.axes:
        line = f"at {_vector(place(point), 10)} along {_vector(direction.round(6) + 0, 6)}"
        lines.append(f"  and every plane through the axis {line}")
    for normal, offset, error in found.planes:
        lines.append(f"  normal {_vector(normal.round(10) + 0, 10)}  offset {offset:.12g}  error {error:.2g}")
    if found.strays:
        lines.append(f"  {found.strays} stray points left out")
    if (miss := found.nearest) is not None:
        flags = [f"--{name} {value:g}" for name in ("tolerance", "share") if (value := getattr(miss, name))]
        plane = f"normal {_vector(miss.normal.round(6) + 0, 6)}  offset {miss.offset:.12g}"
        lines.append(f"  nearest miss: {plane}" + f"; {' or '.join(flags)} would accept it" * bool(flags))
    return "\n".join(lines)


def symmetry(
    files: Files,
    /,
    tolerance: float | None = None,
    share: float = 0.998,
    json: bool = False,
    plot: bool = False,
    method: Literal["search", "learned"] = "search",
    model: pathlib.Path | None = None,
) -> int:
    """Print every mirror plane of each mesh or point cloud, as normal . p = offset in the file's coordinates.

    Args:
        files: STL, OBJ, PLY, OFF, GLB, glTF or XYZ files.
        tolerance: How close the reflected surface must land, as a share of the shape's size. By
            default 0.003, or for a point cloud what the spacing of its points allows.
        share: How much of the reflected surface must land. For a scan that lacks a tenth, try 0.85.
        json: Print one line of JSON for each file.
        plot: Draw each shape with its planes, to NAME.symmetry.png in the current folder.
        method: Where proposals come from: descent, or the shipped learned operator.
        model: Take proposals from this operator, made by train-symmetry.
    """
    from mso_jax.apps.symmetry import find_symmetry, load_shape, symmetry_family
    from mso_jax.apps.symmetry.detect import check_test

    check_test(tolerance, share, "--")
    source = method if model is None else mso.load_prox(model, symmetry_family())

    def work(file: pathlib.Path) -> None:
        vertices, faces = load_shape(file)
        found = find_symmetry(vertices, faces, tolerance=tolerance, share=share, method=source)
        print(json_format.dumps({"file": str(file), **found.as_dict()}) if json else _report(file, found), flush=True)
        if plot:
            canvas, axes = figures.figure(1, 1, size=7, projection="3d")
            figures.mirror_planes(vertices, faces, found, axes[0, 0]).set_title(file.name, parse_math=False)
            save_picture(rendered(canvas), file, pathlib.Path(), "symmetry")

    return for_each(files, work)


def train_symmetry(out: pathlib.Path, meshes: pathlib.Path | None = None, steps: int = 6000, seed: int = 0) -> None:
    """Train an operator for symmetry --model. The defaults reproduce the shipped one; run it again to resume.

    Args:
        out: The model file.
        meshes: A folder of your own meshes, in place of generated shapes.
        steps: Training steps.
        seed: The random seed.
    """
    from mso_jax.apps import symmetry

    symmetry.train_symmetry(jax.random.key(seed), meshes, steps=steps, checkpoint=out).save(out)
    print(f"Wrote {out}")
