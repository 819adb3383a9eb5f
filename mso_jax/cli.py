"""The `mso` command."""

from collections.abc import Sequence
from typing import Any

import tyro

from mso_jax._extras import MissingExtra
from mso_jax.commands import detect, symmetry
from mso_jax.commands.common import complain
from mso_jax.commands.demo import demo

_COMMANDS: dict[str, Any] = {
    "demo": demo,
    "symmetry": symmetry.symmetry,
    "train-symmetry": symmetry.train_symmetry,
    "detect": {"train": detect.train, "predict": detect.predict, "evaluate": detect.evaluate},
}


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        config = (tyro.conf.FlagCreatePairsOff,)
        return tyro.extras.subcommand_cli_from_dict(_COMMANDS, prog="mso", args=arguments, config=config) or 0
    except (MissingExtra, OSError, ValueError, FloatingPointError) as error:
        complain(error)
        return 1
    except KeyboardInterrupt:
        return 130
