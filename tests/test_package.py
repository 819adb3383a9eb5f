"""The package as a whole: imports, figures, the command and the documentation's examples."""

import ast
import graphlib
import inspect
import json
import pathlib
import re
import subprocess
import sys

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest

import mso_jax as mso
from mso_jax import apps, cli, plot
from mso_jax.apps import detection, symmetry
from tests.helpers import rotation

ROOT = pathlib.Path(__file__).parents[1]
LAYERS = ["cli", "commands", "plot", "apps", "problems", "learned", "search", "solving", "minmax"]
LAYERS += ["engine", "domains", "_core"]


def test_imports_point_down():
    for path in (ROOT / "mso_jax").rglob("*.py"):
        own = path.relative_to(ROOT / "mso_jax").parts[0].removesuffix(".py")
        if own == "__init__":
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("mso_jax"):
                for layer in {f"{node.module}.{alias.name}".split(".")[1] for alias in node.names} & set(LAYERS):
                    assert own in LAYERS and LAYERS.index(own) <= LAYERS.index(layer), f"{path} imports {layer}"


def test_import_is_light_and_changes_no_setting():
    script = """
import sys, jax, optax
settings, modules = dict(jax.config.values), set(sys.modules)
import mso_jax
assert settings.items() <= jax.config.values.items()
assert {name.split(".")[0] for name in set(sys.modules) - modules} - sys.stdlib_module_names <= {"mso_jax", "jax"}
assert not jax._src.xla_bridge.backends_are_initialized()
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)


def _definition(public):
    tree = ast.parse(inspect.getsource(public))
    return tree if inspect.ismodule(public) else tree.body[0]


def test_no_imports_form_a_circle():
    def imported(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("mso_jax"):
                for alias in node.names:
                    inner = f"{node.module}.{alias.name}"
                    yield inner if inner in paths else node.module

    name_of = lambda path: ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    paths = {name_of(path): path for path in (ROOT / "mso_jax").rglob("*.py")}
    assert list(graphlib.TopologicalSorter({name: set(imported(path)) for name, path in paths.items()}).static_order())


def test_every_public_name_resolves_and_is_documented():
    for name in mso.__all__:  # not `__doc__`, which dataclasses and named tuples write for themselves
        assert ast.get_docstring(_definition(getattr(mso, name))), name


def test_a_missing_extra_names_its_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert cli.main(["demo"]) == 1
    assert 'pip install ".[plot]"' in capsys.readouterr().err


@pytest.mark.slow
def test_demo(tmp_path, capsys):
    assert cli.main(["demo", "--out", str(tmp_path / "demo.png"), "--starts", "100", "--steps", "20"]) == 0
    output = capsys.readouterr().out
    assert re.search(r"\nmdeg( +100% +\(\d+\)){3}", output) and re.search(r"\nn_step_eg +100%", output)
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


def test_plots_draw_their_data_and_keep_labels_as_text(key, tmp_path):
    figure, axes = plot.figure(1, 3)
    solved = mso.solve_batch(rotation, jnp.eye(2), mso.mdeg(0.5), max_evals=50, history=True)
    found = mso.find_minima(jnp.sin, mso.Box(10, 30), key)
    np.testing.assert_allclose(
        plot.landscape(jnp.sin, mso.Box(10, 30), found, ax=axes[0, 0]).collections[0].get_offsets()[:, 1], -1
    )
    np.testing.assert_array_equal(
        plot.residuals({r"_$\bad{$": solved}, axes[0, 1]).lines[1].get_ydata(), solved.history.residuals[1]
    )
    assert axes[0, 1].get_legend().get_texts()[0].get_text() == r"_$\bad{$"
    assert len(plot.trajectories(rotation, mso.Box([-1, -1], [1, 1]), solved, ax=axes[0, 2]).lines) == 2
    figure.savefig(tmp_path / "plots.png")
    with pytest.raises(ValueError, match="history=True"):
        plot.residuals(mso.solve(rotation, [1, 1]))


@pytest.mark.slow
@pytest.mark.optimised
def test_gan_example_trains(key):
    from examples import gan

    train = gan.trainer(gan.METHODS["ExtraAdam"], 1000)
    radius = lambda rate: np.linalg.norm(train(key, rate), axis=1).mean()
    assert abs(radius(3e-3) - 2) < 0.5 < abs(radius(1e-9) - 2)


@pytest.mark.slow_for("learning.md", "methods.md", "scaling.md", "applications.md")
@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_documented_examples_run(page, tmp_path, monkeypatch):
    """A page's `python` blocks run in order, with their own assertions. Blocks marked `py` need files or hosts."""
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(block, namespace)
    for target in re.findall(r"\]\((?!http)([^)# ]+)[)#]", text):
        assert (page.parent / target).exists(), target


def test_the_api_reference_lists_every_public_name():
    listed = set((ROOT / "docs" / "api.md").read_text().split())
    for module in (mso, mso.problems, apps, symmetry, detection, plot):
        names = [name for name in module.__all__ if not inspect.ismodule(getattr(module, name))]
        assert {f"{module.__name__}.{name}" for name in names} <= listed


SMALL_SIZES = {"STARTS": 16, "STEPS": 50, "IMAGES": 3, "RESOLUTION": 32, "POSES": 4}


@pytest.mark.slow
@pytest.mark.parametrize("notebook", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebooks_at_reduced_size(notebook, request):
    """They draw as many figures as they have saved."""
    if "detection" in notebook.stem:
        request.getfixturevalue("data")  # it downloads weights, so it runs only with the other real-data tests
    plt.switch_backend("agg")
    namespace = {}
    for cell in json.loads(notebook.read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec(compile("".join(cell["source"]), notebook.name, "exec"), namespace)
            namespace |= SMALL_SIZES
            assert len(plt.get_fignums()) == sum("image/png" in output.get("data", ()) for output in cell["outputs"])
            plt.close("all")
