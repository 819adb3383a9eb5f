import json

import jax
import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation

from benchmarks import symmetry as benchmark
from mso_jax import cli
from mso_jax.apps.symmetry import files, find_symmetry, load_shape, symmetry_family
from mso_jax.apps.symmetry.family import misfit, task_of
from mso_jax.apps.symmetry.shape import Shape

TURN, SHIFT = Rotation.random(rng=0).as_matrix(), np.array([3.0, -40, 7])
BOX = trimesh.creation.box((1, 2, 3))


def posed(mesh, **options):
    return find_symmetry(mesh.vertices @ TURN.T + SHIFT, mesh.faces, **options)


def assert_box_planes(found, turn=TURN, center=SHIFT, atol=1e-5):
    normals = np.array([plane.normal for plane in found.planes])
    assert len(normals) == 3 and not found.axes
    np.testing.assert_allclose(np.abs(normals @ turn).max(axis=0), 1, atol=atol)
    np.testing.assert_allclose([plane.offset for plane in found.planes], normals @ center, rtol=0, atol=10 * atol)


SHAPES = {
    "cube": (trimesh.creation.box(), 9, 0),
    "tetrahedron": (trimesh.convex.convex_hull([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]]), 6, 0),
    "icosahedron": (trimesh.creation.icosahedron(), 15, 0),
    "cylinder": (trimesh.creation.cylinder(1, 3, sections=96), 1, 1),
    "cylinder with equal moments": (trimesh.creation.cylinder(1, 3**0.5, sections=96), 1, 1),
    "cone": (trimesh.creation.cone(1, 2, sections=96), 0, 1),
    "coarse cylinder": (trimesh.creation.cylinder(1, 3, sections=11), 12, 0),
    "gear": (benchmark.gear(36), 37, 0),
    "flat rectangle": (trimesh.Trimesh([[0, 0, 0], [2, 0, 0], [2, 1, 0], [0, 1, 0]], [[0, 1, 2], [0, 2, 3]]), 3, 0),
    "lump": (trimesh.convex.convex_hull(np.random.default_rng(0).normal(size=(12, 3))), 0, 0),
}


@pytest.mark.parametrize("method", ["search", "learned"])
@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.optimised
def test_counts(name, method):
    mesh, planes, axes = SHAPES[name]
    found = posed(mesh, method=method)
    assert (len(found.planes), len(found.axes), found.sphere) == (planes, axes, None)
    assert (
        max(benchmark.independent_misses(mesh.vertices @ TURN.T + SHIFT, mesh.faces, found.planes[:3], 500), default=0)
        == 0
    )
    for point, direction in found.axes:
        assert abs(direction @ TURN[:, 2]) > 1 - 1e-6 and np.linalg.norm(np.cross(point - SHIFT, direction)) < 1e-3


def test_a_sphere_says_so():
    found = posed(trimesh.creation.icosphere(4))
    np.testing.assert_allclose(found.sphere, SHIFT, atol=1e-6)
    assert not found.planes and not found.axes


def test_far_coordinates_zero_area_faces_and_stray_vertices():
    vertices = np.vstack([BOX.vertices @ TURN.T + 5e6, [0, 0, 0]])
    found = find_symmetry(vertices, np.vstack([BOX.faces, [0, 0, 1], [2, 2, 2]]))
    assert_box_planes(found, center=np.full(3, 5e6))
    assert found.size == pytest.approx(14**0.5) and found.tolerance == 0.003


def test_a_point_cloud_sets_its_own_tolerance():
    sparse, dense = (
        find_symmetry(trimesh.sample.sample_surface(BOX, count, seed=0)[0] @ TURN.T + SHIFT) for count in (3000, 48_000)
    )
    assert_box_planes(sparse, atol=3e-3)
    assert_box_planes(dense, atol=1e-3)
    assert sparse.tolerance == pytest.approx(4 * dense.tolerance, rel=0.1)
    with pytest.raises(ValueError, match="8 points are too few"):
        find_symmetry(BOX.vertices)
    assert_box_planes(find_symmetry(BOX.vertices @ TURN.T + SHIFT, tolerance=0.003))


def test_a_looser_tolerance_finds_approximate_symmetry():
    dented = BOX.copy()
    dented.vertices[0] += 0.06
    assert not posed(dented).planes
    assert [0.003 < plane.error <= 0.03 for plane in posed(dented, tolerance=0.03).planes] == [True] * 3


def test_strays_and_holes_in_a_scan():
    random = np.random.default_rng(0)
    vertices = BOX.vertices @ TURN.T + SHIFT
    whole = benchmark.scan_of(vertices, BOX.faces, random, 6000, noise=0, hole=0)
    found = find_symmetry(np.vstack([whole, SHIFT + 900]))
    assert_box_planes(found, atol=3e-3)
    assert 20 < found.strays < 120 and found.size == pytest.approx(14**0.5, rel=0.1) and found.nearest is None
    holed = benchmark.scan_of(vertices, BOX.faces, random, 6000)
    assert_box_planes(find_symmetry(holed, share=0.85), atol=0.01)
    strict = find_symmetry(holed)
    assert len(strict.planes) < 3 and 0.8 < strict.nearest.share < 0.998
    assert len(find_symmetry(holed, share=strict.nearest.share).planes) > len(strict.planes)


def test_a_scan_of_uneven_density_keeps_its_sparse_half():
    points = trimesh.sample.sample_surface(BOX, 16_000, seed=0)[0]
    found = find_symmetry(points[(points[:, 2] < 0) | (np.arange(len(points)) % 5 == 0)] @ TURN.T + SHIFT)
    assert_box_planes(found, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("sides", "planes", "axes"), [(96, 0, 1), (6, 6, 0)])
def test_a_loose_test_tells_a_scanned_hexagon_from_a_circle(sides, planes, axes):
    head = trimesh.creation.cylinder(1.2, 0.6, sections=sides).apply_translation([0, 0, 4])
    bolt = trimesh.util.concatenate([trimesh.creation.cylinder(0.8, 8, sections=96), head])
    found = find_symmetry(benchmark.scan_of(bolt.vertices, bolt.faces, np.random.default_rng(0)), share=0.85)
    assert (len(found.planes), len(found.axes)) == (planes, axes)


def test_the_flags_of_the_nearest_miss_accept_it(tmp_path, capsys):
    dented = BOX.subdivide()
    dented.vertices[0] += 0.1
    dented.export(file := str(tmp_path / "dented.stl"))
    assert cli.main(["symmetry", file, "--json"]) == cli.main(["symmetry", file]) == 0
    answer, *text = capsys.readouterr().out.splitlines()
    nearest = json.loads(answer)["nearest"]
    assert not json.loads(answer)["planes"] and f"--tolerance {nearest['tolerance']} or --share" in text[1]
    for flag in ("tolerance", "share"):
        assert cli.main(["symmetry", file, "--json", f"--{flag}", str(nearest[flag])]) == 0
        normals = [plane["normal"] for plane in json.loads(capsys.readouterr().out)["planes"]]
        assert benchmark.recalled(np.array([nearest["normal"]]), normals, 2).all()
    assert cli.main(["symmetry", file, "--share", "85"]) == 1 and "--share must" in capsys.readouterr().err
    assert_box_planes(posed(BOX, share=1))


def test_the_koala_misses_narrowly(data):
    koala = load_shape(data / "meshes/organic/koala_low_resolution.obj")
    found = find_symmetry(*koala)
    assert not found.planes and 0.003 < found.nearest.tolerance < 0.005
    assert len(find_symmetry(*koala, tolerance=found.nearest.tolerance).planes) == 1


def test_the_objective_differentiates_and_other_sizes_do_not_recompile(caplog):
    task = task_of(Shape(BOX.vertices, BOX.faces))
    tilted = {"normal": np.float32([0.995, 0.0998, 0]), "offset": np.float32(0.05)}
    slope = jax.jit(jax.grad(misfit))(tilted, task)
    assert slope["normal"][1] > 0 and slope["offset"] > 0 and symmetry_family().objective is misfit
    posed(BOX)
    with jax.log_compiles():
        posed(trimesh.creation.capsule())
    assert "Compiling" not in caplog.text


def test_command_reads_formats_and_survives_bad_files(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    scene = trimesh.Scene()
    for side in (-1, 1):
        scene.add_geometry(
            BOX, transform=trimesh.transformations.translation_matrix([5 + 2 * side, 0, 0]), geom_name="one"
        )
    scene.export("scene.glb")
    (tmp_path / "BOX$^$.STL").write_bytes(BOX.export(file_type="stl"))
    (tmp_path / "windows.obj").write_bytes(
        b"# caf\xe9\r\n" + BOX.export(file_type="obj").replace("\n", "\r\n").encode()
    )
    bad = {"empty.stl": b"", "cut.stl": BOX.export(file_type="stl")[:300], "junk.ply": b"junk", "notes.txt": b"x"}
    bad |= {"nan.obj": b"v nan 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 3\n", "line.obj": b"v 0 0 0\nv 1 0 0\nv 2 0 0\nf 1 2 3\n"}
    for name, content in bad.items():
        (tmp_path / name).write_bytes(content)
    assert cli.main(["symmetry", *bad, "absent.stl", "scene.glb", "BOX$^$.STL", "windows.obj", "--json", "--plot"]) == 1
    out, err = capsys.readouterr()
    assert [line.split(":")[1].strip() for line in err.splitlines()] == [*bad, "absent.stl"]
    answers = [json.loads(line) for line in out.splitlines()]
    assert [len(answer["planes"]) for answer in answers] == [3, 3, 3]
    assert max(plane["offset"] for plane in answers[0]["planes"]) == pytest.approx(5, abs=1e-4)
    assert (tmp_path / "BOX$^$.symmetry.png").stat().st_size > 5000
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 100)
    assert cli.main(["symmetry", "scene.glb"]) == 1 and "over the limit" in capsys.readouterr().err


@pytest.mark.slow
def test_training_on_a_folder(tmp_path, capsys):
    BOX.export(tmp_path / "box.stl")
    model = str(tmp_path / "model")
    assert cli.main(["train-symmetry", "--out", model, "--meshes", str(tmp_path), "--steps", "30"]) == 0
    assert cli.main(["symmetry", str(tmp_path / "box.stl"), "--model", model]) == 0
    assert "3 mirror planes at tolerance 0.003" in capsys.readouterr().out


@pytest.mark.optimised
@pytest.mark.slow
def test_real_meshes(data):
    hits = []
    for name, vertices, faces, listed, axis in benchmark.clear_cut(data / "meshes", seed=1):
        found = find_symmetry(vertices, faces)
        hits += list(benchmark.recalled(listed, [plane.normal for plane in found.planes], 1))
        assert len(found.axes) == (axis is not None), name
        if name.startswith(("platonic", "gears")):
            assert len(found.planes) == len(listed), name
    assert np.mean(hits) >= 0.97


def principal_mirrors(vertices, faces):
    """With three different moments, every mirror plane is a principal one. Counts those by trimesh's own search."""
    mesh = trimesh.Trimesh(vertices, faces, process=False)
    centered = mesh.triangles - mesh.centroid
    midpoints = (centered + np.roll(centered, 1, axis=1)) / 2  # they integrate a quadratic over a triangle exactly
    moments, normals = np.linalg.eigh(np.einsum("t,tpi,tpj->ij", mesh.area_faces, midpoints, midpoints))
    assert np.diff(moments).min() > 1e-3 * moments[2]
    planes = [(normal, normal @ mesh.centroid, 0) for normal in normals.T]
    return sum(misses <= 0.002 for misses in benchmark.independent_misses(vertices, faces, planes, 3000))


@pytest.mark.optimised
@pytest.mark.slow
def test_real_formats(data):
    # Shapes with equal moments: cubes, a cube with a corner piece, two cubes in a row, a ball, and a chiral knot.
    counts = dict.fromkeys(["box.obj", "cube.glb", "comments.off", "negative_indices.obj"], 9)
    counts |= {"two_objects.obj": 3, "two_objects_mixed_case_names.stl": 5, "ballA.off": 0, "quadknot.obj": 0}
    counts["pins.glb"] = 0  # in a scan of 720 angles with SciPy, about 1% of the surface misses at the best
    counts["plate_holes.STL"] = 1  # by trimesh, 0.21% of 9,000 points miss a second, which fewer cannot show
    clouds = {"points_agisoft.xyz": 100, "points_emptyface.ply": 1024}
    for path in (path for path in (data / "mesh_formats").iterdir() if path.suffix.lower() in files.SUFFIXES):
        vertices, faces = load_shape(path)
        if path.name == "points_ascii.ply":
            with pytest.raises(ValueError, match="too few"):
                find_symmetry(vertices)
        elif path.name in clouds:
            assert faces is None and len(vertices) == clouds[path.name] and find_symmetry(vertices).tolerance < 0.1
        else:
            planes = find_symmetry(vertices, faces).planes
            assert len(planes) == (counts[path.name] if path.name in counts else principal_mirrors(vertices, faces)), (
                path
            )
            assert max(benchmark.independent_misses(vertices, faces, planes[:2], 1000), default=0) <= 0.002
