"""The `mso` command."""

from collections.abc import Sequence

import tyro

from mso_jax._core.extras import MissingExtra
from mso_jax.commands import detect, symmetry
from mso_jax.commands.common import complain
from mso_jax.commands.demo import demo


def _application() -> tyro.extras.SubcommandApp:
    top, detection = tyro.extras.SubcommandApp(), tyro.extras.SubcommandApp()
    top.command(demo)
    top.command(symmetry.symmetry)
    top.command(symmetry.train_symmetry)
    detection.command(detect.train)
    detection.command(detect.predict)
    detection.command(detect.evaluate)
    top.command(detection, name="detect", help="Train, run and score an object detector.")
    return top


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        config = (tyro.conf.FlagCreatePairsOff,)
        return _application().cli(prog="mso", args=arguments, config=config) or 0
    except (MissingExtra, OSError, ValueError, FloatingPointError) as error:
        complain(error)
        return 1
    except KeyboardInterrupt:
        return 130
