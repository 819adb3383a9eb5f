"""Optional dependencies."""

import importlib
from types import ModuleType


class MissingExtra(ImportError):
    pass


def require(module: str, extra: str) -> ModuleType:
    """Imports `module`, or says how to install the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        command = f'pip install ".[{extra}]"'
        raise MissingExtra(f"{error.name} is not installed. In the mso_jax source folder, run: {command}") from None
