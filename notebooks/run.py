"""Runs the notebooks' code: `python -m notebooks.run [--quick] [--pictures FOLDER] [NOTEBOOK ...]`."""

import argparse
import json
import os
import pathlib
import time

NOTEBOOKS = sorted(pathlib.Path(__file__).parent.glob("*.ipynb"))


def run(notebook, pictures=None):
    """Runs every code cell in one namespace, and gives the number of figures drawn."""
    import matplotlib.pyplot as plt

    plt.switch_backend("agg")
    namespace, drawn = {}, 0
    for cell in json.loads(notebook.read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec(compile("".join(cell["source"]), notebook.name, "exec"), namespace)
            for figure in map(plt.figure, plt.get_fignums()):
                drawn += 1
                figure.savefig(pictures / f"{notebook.stem}.{drawn}.png", dpi=60) if pictures else figure.canvas.draw()
            plt.close("all")
    return drawn


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=pathlib.Path, default=NOTEBOOKS)
    parser.add_argument("--quick", action="store_true", help="at reduced size")
    parser.add_argument("--pictures", type=pathlib.Path, help="a folder to save the figures in")
    options = parser.parse_args()
    if options.quick:
        os.environ["MSO_JAX_QUICK"] = "1"
    for notebook in options.notebooks:
        began = time.perf_counter()
        print(f"{notebook.name}: {run(notebook, options.pictures)} figures in {time.perf_counter() - began:.0f} s")
