"""Reading shapes, as people and their tools write them."""

import json
import struct

import numpy as np
import pytest
import trimesh

from mso_jax.apps.symmetry import load_shape

BOX = trimesh.creation.box((1, 2, 3))
FAR = 5e6 + 0.123  # float32 would round these vertices together

# A U-channel whose ends are concave 8-gons. Its area is 13 x 5 + 2 x 3.
OUTLINE = [[0, 0], [3, 0], [3, 2], [2.5, 2], [2.5, 0.5], [0.5, 0.5], [0.5, 2], [0, 2]]
CHANNEL = np.array([[x, y, z] for z in (0, 5) for x, y in OUTLINE]) + FAR
POLYGONS = [[*range(7, -1, -1)], [*range(8, 16)], *([i, (i + 1) % 8, (i + 1) % 8 + 8, i + 8] for i in range(8))]


def lines(rows, prefix=""):
    return "".join(prefix + " ".join(map(repr, row)) + "\n" for row in rows)


def encoded(kind, vertices=CHANNEL, polygons=POLYGONS):
    """The file's suffix and content."""
    points, counted = lines(vertices.tolist()), lines([len(face), *face] for face in polygons)
    header = (
        f"ply\nformat {kind} 1.0\nelement vertex {len(vertices)}\n"
        + "".join(f"property double {axis}\n" for axis in "xyz")
        + f"element face {len(polygons)}\nproperty list uchar int vertex_indices\nend_header\n"
    )
    if kind == "obj":
        return "obj", (lines(vertices.tolist(), "v ") + lines(([i + 1 for i in f] for f in polygons), "f ")).encode()
    if kind == "off":
        return "off", f"OFF\n# a comment\n{len(vertices)} {len(polygons)} 0\n{points}{counted}".encode()
    if kind == "ascii":
        return "ply", (header + points + counted).encode()
    packed = b"".join(struct.pack(f"<B{len(face)}i", len(face), *face) for face in polygons)
    return "ply", header.encode() + vertices.astype("<f8").tobytes() + packed


@pytest.fixture
def load(tmp_path):
    def load(suffix, content):
        (path := tmp_path / f"shape.{suffix}").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_shape(path)

    return load


def area(vertices, faces):
    return trimesh.Trimesh(vertices - vertices[0], faces, process=False).area


KINDS = ["obj", "off", "ascii", "binary_little_endian"]


@pytest.mark.parametrize("kind", KINDS)
def test_concave_polygons_far_from_the_origin(kind, load):
    vertices, faces = load(*encoded(kind))
    assert area(vertices, faces) == pytest.approx(71)
    np.testing.assert_allclose(np.unique(vertices, axis=0), np.unique(CHANNEL, axis=0), rtol=0, atol=1e-7)
    dart = np.array([[0, 0, 0], [2, 1, 0], [0, 2, 0], [1.9, 1, 0], [0, 0, 1]]) * [1, 9, 1]
    for first in range(2):
        mixed = [np.roll(range(4), first).tolist(), [0, 2, 4]]
        assert area(*load(*encoded(kind, dart, mixed))) == pytest.approx(0.9 + 9)


@pytest.mark.parametrize("kind", KINDS)
def test_points_with_no_faces(kind, load):
    vertices, faces = load(*encoded(kind, polygons=[]))
    assert faces is None
    np.testing.assert_allclose(vertices, CHANNEL, rtol=0, atol=1e-7)


def test_parts_with_negative_indices_and_loose_edges(load):
    relative = lines((BOX.faces - 8).tolist(), "f ") + "l -1 -2\n"
    parts = [f"o part{i}\n" + lines((BOX.vertices * i + 9 * i).tolist(), "v ") + relative for i in (1, 2, 3)]
    assert area(*load("obj", "".join(parts))) == pytest.approx(22 * (1 + 4 + 9))


@pytest.mark.parametrize(("ending", "encoding"), [("\r", "ascii"), ("\r\n", "utf-8-sig"), ("\r\n", "utf-16")])
def test_line_ends_and_encodings(ending, encoding, load):
    files = [encoded(kind, BOX.vertices, BOX.faces.tolist()) for kind in KINDS[:3]]
    for suffix, content in [*files, ("stl", BOX.export(file_type="stl_ascii").encode())]:
        assert area(*load(suffix, content.decode().replace("\n", ending).encode(encoding))) == pytest.approx(22), suffix


@pytest.mark.parametrize(("kind", "polygons"), [*((kind, POLYGONS) for kind in KINDS[1:]), (KINDS[3], [])])
def test_a_truncated_file_is_refused(kind, polygons, load):
    suffix, content = encoded(kind, polygons=polygons)
    with pytest.raises(ValueError, match="damaged"):
        load(suffix, content[:-45])


@pytest.mark.parametrize("header", ["", "//X Y Z\n8\n", "X,Y,Z\r\n", "\ufeff# 8 points\n\n", "\ufeff"])
@pytest.mark.parametrize("separator", [" ", ",", "\t"])
def test_point_files_with_headers(header, separator, load):
    rows = [separator.join(map(str, [*point, 255])) for point in BOX.vertices]
    np.testing.assert_array_equal(load("xyz", header + "\n".join(rows))[0], BOX.vertices)


@pytest.mark.parametrize(
    "text",
    [
        "1,5 2,25 -3\n4 5,5 6\n",
        "1,5;2,25;-3\r;;\r4;5,5;6\r",
        "1.5; 2.25; -3;\n4; 5.5; 6;\n",
        "1,5\t2,25\t-3\tv1.2\n4\t5,5\t6\t\n",
        "1.5 2.25 -3 ground\n4 5.5 6 low wall\n",
        '"1,5","2,25",-3\n4,"5,5",6\n',
        "Survey 12\nname,Z (m),X (m),Y (m)\nfirst peg,-3,1.5,2.25\nsecond,6,4,5.5\n",
    ],
)
def test_point_tables(text, load):
    assert load("xyz", text)[0].tolist() == [[1.5, 2.25, -3], [4, 5.5, 6]]


@pytest.mark.parametrize(
    ("suffix", "text", "cause"),
    [
        ("xyz", "1,5,2,5,3,5\n4,0,5,5,6,1\n", "may part columns or mark decimals"),
        ("xyz", "1,234 2.5 3\n", "decimals or thousands"),
        ("xyz", "1 2 3\n4 five 6\n", "five"),
        ("xyz", "x,y,z\n#N/A,2,3\n4,5,6\n", "N/A"),
        ("xyz", "1 2\n3 4\n", "three numbers"),
        ("obj", "v 1,5 0 0\nv 0 1 0\nv 0 0 1\nf 1 2 3\n", "v 1,5 0 0"),
        ("obj", "v 1 0 0\nv 0 1 0\nv 0 0 1\nf 1 2 4\n", "does not have"),
        ("gltf", json.dumps({"extensionsRequired": ["KHR_draco_mesh_compression"]}), "KHR_draco_mesh_compression"),
        ("gltf", json.dumps({"accessors": [{"count": 10**10}]}), "over the limit"),
        ("off", "OFF\n2000000000 9 0\n", "over the limit"),
        ("ply", "ply\nformat ascii 1.0\nelement vertex 2000000000\nend_header\n", "over the limit"),
    ],
)
def test_refusals_name_their_cause(suffix, text, cause, load):
    with pytest.raises(ValueError, match=cause):
        load(suffix, text)


def test_gltf_extensions(load, tmp_path):
    def requiring(name):
        return lambda tree: tree.update(extensionsRequired=[name], extensionsUsed=[name])

    with pytest.raises(ValueError, match="EXT_mesh_gpu_instancing"):
        load("glb", BOX.export(file_type="glb", tree_postprocessor=requiring("EXT_mesh_gpu_instancing")))
    parts = trimesh.exchange.gltf.export_gltf(BOX.scene(), tree_postprocessor=requiring("KHR_materials_unlit"))
    for name, content in parts.items():
        (tmp_path / name).write_bytes(content)
    assert area(*load_shape(tmp_path / "model.gltf")) == pytest.approx(22)


def test_oversized_shapes_are_refused_before_they_are_built(load, tmp_path):
    with (tmp_path / "large.stl").open("wb") as file:
        file.write(bytes(80) + struct.pack("<I", 12_000_000))
        file.truncate(84 + 50 * 12_000_000)
    with pytest.raises(ValueError, match="12,000,000 triangles"):
        load_shape(tmp_path / "large.stl")
    scene = trimesh.Scene({"ball": trimesh.creation.icosphere(5)})
    for copy in range(600):
        scene.graph.update(f"copy {copy}", geometry="ball")
    with pytest.raises(ValueError, match="over the limit"):
        load("glb", scene.export(file_type="glb"))
