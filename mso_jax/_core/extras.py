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
        raise MissingExtra(
            f'{error.name} is not installed. Run pip install ".[{extra}]" in a clone, or '
            f'pip install "mso_jax[{extra}]" if you installed mso_jax from a wheel or a git URL.'
        ) from None
