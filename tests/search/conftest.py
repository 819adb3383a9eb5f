from tests.helpers import quick_compiling  # noqa: F401
