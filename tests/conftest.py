import gc
import os
import pathlib

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # each test process has one core, and idle threads spin

import hypothesis
import jax
import pytest
from jax._src import compiler

from mso_jax.engine import cpu
from tests.helpers import QUICK_COMPILING, UNOPTIMISED

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
hypothesis.settings.load_profile("seeded")

# Tracing makes many objects and little garbage, and source locations only slow the compiler down.
gc.set_threshold(100_000)
jax.config.update("jax_include_full_tracebacks_in_locations", False)

_MAPS, _MOST_MAPS = pathlib.Path("/proc/self/maps"), 35_000


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(items):
    for item in items:
        if (mark := item.get_closest_marker("slow_for")) and any(part in item.callspec.id for part in mark.args):
            item.add_marker("slow")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Most tests spend their time compiling programs that run briefly, so those are left unoptimised."""
    usual = compiler.get_compile_options

    def quick(*args, env_options_overrides=None, **others):
        given = env_options_overrides or {}
        is_heavy = given == cpu.compiler_options()  # a network, on which the older emitters are slow
        options = given | (UNOPTIMISED if is_heavy else QUICK_COMPILING)
        return usual(*args, env_options_overrides=options, **others)

    with pytest.MonkeyPatch.context() as patch:
        if jax.default_backend() == "cpu" and not item.get_closest_marker("optimised"):
            patch.setattr(compiler, "get_compile_options", quick)
        return (yield)


@pytest.fixture(autouse=True)
def release_compiled_code():
    """Each compiled kernel takes memory mappings, and Linux allows a process only about 65,000."""
    yield
    if _MAPS.exists() and _MAPS.read_bytes().count(b"\n") > _MOST_MAPS:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    with jax.enable_x64(request.param == "float64"):
        yield request.param


@pytest.fixture
def key():
    return jax.random.key(0)


@pytest.fixture(scope="session")
def data():
    if "MSO_JAX_DATA" not in os.environ:
        pytest.skip("MSO_JAX_DATA does not name a folder of real data")
    return pathlib.Path(os.environ["MSO_JAX_DATA"])


@pytest.fixture
def compilations():
    """A list that gains an entry at each compilation."""
    seen = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
