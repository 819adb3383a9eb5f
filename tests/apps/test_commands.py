"""What all the commands share."""

import pathlib

from PIL import Image

from mso_jax import cli
from mso_jax.commands.pictures import save_picture


def test_a_picture_replaces_only_an_earlier_one_of_the_same_input(tmp_path):
    Image.new("L", (1, 1), 7).save(tmp_path / "part.boxes.png")
    for level, source in enumerate(["a/part.jpg", "b/part.jpg", "part (2).jpg", "a/part.jpg"]):
        save_picture(Image.new("L", (1, 1), level), pathlib.Path(source), tmp_path, "boxes")
    levels = {path.name.removesuffix(".boxes.png"): Image.open(path).tobytes()[0] for path in tmp_path.iterdir()}
    assert levels == {"part": 7, "part (2)": 3, "part (3)": 1, "part (2) (2)": 2}


def test_out_never_overwrites_another_file(tmp_path, capsys):
    (other := tmp_path / "holiday.png").write_bytes(b"mine")
    assert cli.main(["demo", "--out", str(other)]) == 1
    assert "choose another --out" in capsys.readouterr().err and other.read_bytes() == b"mine"
