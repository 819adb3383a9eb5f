"""What the commands share."""

import pathlib
import sys
from collections.abc import Callable, Sequence
from typing import Annotated

import tyro

Files = Annotated[list[pathlib.Path], tyro.conf.arg(metavar="FILE...")]
Model = Annotated[pathlib.Path, tyro.conf.arg(metavar="MODEL")]
Data = Annotated[pathlib.Path, tyro.conf.arg(metavar="DATA")]


def complain(message: object) -> None:
    """Prints one line, whatever the message holds."""
    print("mso:", " ".join(str(message).split()), file=sys.stderr)


def for_each(files: Sequence[pathlib.Path], work: Callable[[pathlib.Path], None]) -> int:
    """Runs `work` on every file, whichever of them fail, and gives the exit status."""
    if not files:
        raise ValueError("name at least one file")
    status = 0
    for file in files:
        try:
            work(file)
        except (OSError, ValueError) as error:
            complain(error if str(error).startswith(str(file)) else f"{file}: {error}")
            status = 1
    return status
