"""What all the commands share."""

import os
import pathlib
import subprocess
import sys

import pytest
import trimesh
from PIL import Image

from mso_jax import cli
from mso_jax.commands.pictures import save_picture


def test_a_picture_replaces_only_an_earlier_one_of_the_same_input(tmp_path):
    Image.new("L", (1, 1), 7).save(tmp_path / "part.boxes.png")
    for level, source in enumerate(["a/part.jpg", "b/part.jpg", "part (2).jpg", "a/part.jpg"]):
        save_picture(Image.new("L", (1, 1), level), pathlib.Path(source), tmp_path, "boxes")
    levels = {path.name.removesuffix(".boxes.png"): Image.open(path).tobytes()[0] for path in tmp_path.iterdir()}
    assert levels == {"part": 7, "part (2)": 3, "part (3)": 1, "part (2) (2)": 2}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems ignore XDG_CACHE_HOME")
def test_a_second_run_compiles_nothing(tmp_path):
    trimesh.creation.box((1, 2, 3)).export(tmp_path / "box.stl")
    environment = {name: value for name, value in os.environ.items() if "COMPILATION_CACHE" not in name}
    command = [sys.executable, "-c", "from mso_jax.cli import main; main()", "symmetry", tmp_path / "box.stl"]

    def run():
        ran = subprocess.run(command, env={**environment, "XDG_CACHE_HOME": str(tmp_path)}, capture_output=True)
        return ran.stdout, ran.stderr, sorted(tmp_path.glob("mso_jax/*-cache"))

    output, errors, kept = first = run()
    assert b"3 mirror planes" in output and not errors and kept and run() == first


def test_out_never_overwrites_another_file(tmp_path, capsys):
    (other := tmp_path / "holiday.png").write_bytes(b"mine")
    assert cli.main(["demo", "--out", str(other)]) == 1
    assert "choose another --out" in capsys.readouterr().err and other.read_bytes() == b"mine"
