"""Writing pictures. Each has a title that says what drew it, so a command overwrites only its own."""

import hashlib
import io
import itertools
import os
import pathlib
from typing import Any

from mso_jax._core.extras import require
from mso_jax.commands.common import complain

_ENDS = 2**16  # a title lies within this many bytes of a file's start, or in a PDF of its end


def is_free(path: pathlib.Path, title: str) -> bool:
    """Whether nothing is at `path`, or only an earlier picture with this title."""
    if not path.is_file():
        return not os.path.lexists(path)
    with path.open("rb") as file:
        start = file.read(_ENDS)
        file.seek(max(0, path.stat().st_size - _ENDS))
        return title.encode() in start + file.read()


def rendered(figure: Any) -> Any:
    """A Matplotlib figure as a Pillow image."""
    figure.savefig(content := io.BytesIO(), format="png", dpi=100)
    return require("PIL.Image", "plot").open(content)


def save_picture(picture: Any, source: pathlib.Path, folder: pathlib.Path, kind: str) -> None:
    """Saves a Pillow image as `NAME.kind.png`, or under the next number if that name holds anything else."""
    title = f"Drawn by mso: {kind} of {hashlib.sha256(os.fsencode(source.resolve())).hexdigest()[:16]}"
    usual = folder / f"{source.stem}.{kind}.png"
    numbered = (folder / f"{source.stem} ({number}).{kind}.png" for number in itertools.count(2))
    path = next(path for path in itertools.chain([usual], numbered) if is_free(path, title))
    notes = require("PIL.PngImagePlugin", "plot").PngInfo()
    notes.add_text("Title", title)
    picture.save(path, pnginfo=notes)
    if path != usual:
        complain(f"{usual} is taken, so the picture of {source} is {path}")
