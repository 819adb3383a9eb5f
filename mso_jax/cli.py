"""The `mso` command."""

import atexit
import contextlib
import gc
import os
from collections.abc import Sequence

import jax
import platformdirs
import tyro

from mso_jax._core.extras import MissingExtra
from mso_jax.commands import detect, symmetry
from mso_jax.commands.common import complain
from mso_jax.commands.demo import demo

_CACHE_BYTES = 256 * 1024**2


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


def _keep_compiled_code() -> None:
    """Turns on JAX's cache between runs, unless the user has set one up, or there is no place for it."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        with contextlib.suppress(OSError):
            folder = platformdirs.user_cache_path("mso_jax")
            folder.mkdir(0o700, parents=True, exist_ok=True)  # what it holds gets run
            if os.access(folder, os.W_OK):
                jax.config.update("jax_compilation_cache_dir", str(folder))
                jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
                jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:  # the process is ours, and not a program that calls us
        _keep_compiled_code()
        # Imports and tracing make many objects and little garbage; searching them took a fifth of a short run.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    try:
        config = (tyro.conf.FlagCreatePairsOff,)
        return _application().cli(prog="mso", args=arguments, config=config) or 0
    except (MissingExtra, OSError, ValueError, FloatingPointError) as error:
        complain(error)
        return 1
    except KeyboardInterrupt:
        return 130
