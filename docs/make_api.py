"""Writes api.md from the docstrings: `python docs/make_api.py`. A test checks that it is current."""

import dataclasses
import importlib
import inspect
import pathlib
import re

MODULES = [
    "mso_jax",
    "mso_jax.problems",
    "mso_jax.apps",
    "mso_jax.apps.symmetry",
    "mso_jax.apps.detection",
    "mso_jax.plot",
]


def entry(name, item, level):
    heading = name
    if inspect.isfunction(item) or (
        "__init__" in dir(item) and inspect.isfunction(item.__init__) and not is_result(item)
    ):
        parameters = [
            p.replace(annotation=p.empty) for p in inspect.signature(item).parameters.values() if p.name != "self"
        ]
        heading += re.sub(r"(\.\d{4})\d+", r"\1", str(inspect.Signature(parameters)))
    text = inspect.cleandoc(item.__doc__ or "")
    return f"{'#' * level} `{heading}`\n\n" + (f"```text\n{text}\n```\n\n" if text else "")


def is_result(item):
    return issubclass(item, BaseException | int) or (dataclasses.is_dataclass(item) and item.__name__ != "Family")


def reference():
    page = "# API reference\n\nMade from the docstrings by `python docs/make_api.py`.\n\n"
    for module in map(importlib.import_module, MODULES):
        page += f"## {module.__name__}\n\n"
        items = {name: getattr(module, name) for name in module.__all__}
        if module.__name__ == "mso_jax":
            items["learned.training.train"] = importlib.import_module("mso_jax.learned.training").train
            items["search.found.Found"] = module.Minima.__base__
            items["domains.Domain"] = module.Box.__base__
        for name, item in items.items():
            if not inspect.ismodule(item):
                page += entry(name, item, 3)
            for member, value in vars(item).items() if inspect.isclass(item) else ():
                if inspect.isfunction(value) and value.__doc__ and not member.startswith("_"):
                    page += entry(f"{item.__name__}.{member}", value, 4)
    return page.rstrip() + "\n"


if __name__ == "__main__":
    pathlib.Path(__file__).with_name("api.md").write_text(reference())
