"""The `mso` command."""

import sys
from collections.abc import Sequence

import tyro

from mso_jax._extras import MissingExtra
from mso_jax.demo import demo


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return tyro.extras.subcommand_cli_from_dict({"demo": demo}, prog="mso", args=arguments) or 0
    except (MissingExtra, OSError, ValueError, FloatingPointError) as error:
        print(f"mso: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
