"""Lining up what users say about each part of a point (its domain, its penalty, who maximises it) with that point.

They may name the parts with plain dicts, tuples and lists, whatever containers the point uses, or pick them by
NNX filters.
"""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import optax

from mso_jax._core.trees import Tree

Path = tuple[Any, ...]


def is_filter(value: Any) -> bool:
    """Whether `value` is an NNX filter: a type of variable, a function of `(path, variable)`, or a tuple of them."""
    if isinstance(value, tuple | list):
        return bool(value) and all(map(is_filter, value))
    if isinstance(value, type) or value is ...:
        return True
    if not callable(value) or not jax.tree_util.all_leaves([value]):
        return False
    named = (p for p in inspect.signature(value).parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD)
    return sum(parameter.default is parameter.empty for parameter in named) == 2


def filtered_entries(spec: Any) -> list[Any]:
    """The values of a dict whose keys are NNX filters. Empty for anything else."""
    return list(spec.values()) if isinstance(spec, dict) and any(map(is_filter, spec)) else []


def _is_variable(node: Any) -> bool:
    return hasattr(node, "get_metadata")  # asking `isinstance` would load Flax


def _is_absent(node: Any) -> bool:
    return node is None or isinstance(node, optax.MaskedNode)


def _by_path(tree: Tree, is_leaf: Callable[[Any], bool]) -> tuple[dict[Path, Any], Any]:
    def bare(key: Any) -> Any:
        return next(getattr(key, name) for name in ("key", "name", "idx") if hasattr(key, name))

    pairs, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda node: _is_variable(node) or is_leaf(node))
    return {tuple(map(bare, path)): node for path, node in pairs}, structure


class Matcher:
    """Arranges `spec`, a tree of entries or a dict from NNX filters to entries, as a prefix of a point."""

    def __init__(self, spec: Any, name: str, default: Any, is_entry: Callable[[Any], bool] = lambda _: False) -> None:
        self.spec, self._name, self._default, self._is_entry = spec, name, default, is_entry
        # `nnx.Optimizer` shows the types of its variables to `init` only, so filters' choices are remembered.
        self._chosen: dict[Path, int | None] = {}

    def __call__(self, point: Tree) -> Tree:
        filtered = filtered_entries(self.spec)
        if not filtered and self._is_prefix(point):
            return self.spec
        nodes, structure = _by_path(point, _is_absent)
        present = {path: node for path, node in nodes.items() if not _is_absent(node)}
        entries = self._by_filter(present) if filtered else self._by_name(nodes)
        return structure.unflatten(entries[path] if path in present else node for path, node in nodes.items())

    def _is_prefix(self, point: Tree) -> bool:
        try:
            jax.tree.map(lambda *_: None, self.spec, point, is_leaf=self._is_entry)
        except ValueError:
            return False
        return True

    def _by_name(self, nodes: dict[Path, Any]) -> dict[Path, Any]:
        named = _by_path(self.spec, self._is_entry)[0]
        owners = {path: [path[:n] for n in range(len(path) + 1) if path[:n] in named] for path in nodes}
        absent = {path for path, node in nodes.items() if _is_absent(node)}
        unused = named.keys() - {owner for found in owners.values() for owner in found}
        stray = [path for path in unused if not any(path[:n] in absent for n in range(len(path) + 1))]
        missing = [path for path, found in owners.items() if not found and path not in absent]
        if missing or stray:
            fault = f"it has no entry for {list(missing[0])}" if missing else f"the point has no {list(stray[0])}"
            raise ValueError(f"{self._name} does not match the point: {fault}")
        entries = {path: named[found[0]] for path, found in owners.items() if found}
        return {path: jax.tree.leaves(entry, is_leaf=self._is_entry)[0] for path, entry in entries.items()}

    def _by_filter(self, nodes: dict[Path, Any]) -> dict[Path, Any]:
        from flax.nnx import filterlib

        filters, entries = list(self.spec), list(self.spec.values())
        tests = [filterlib.to_predicate(choice) for choice in filters]
        for path, node in nodes.items():
            if _is_variable(node) or path not in self._chosen:
                self._chosen[path] = next((number for number, test in enumerate(tests) if test(path, node)), None)
        chosen = {path: self._chosen[path] for path in nodes}
        for number, choice in enumerate(filters):
            if nodes and choice is not ... and number not in chosen.values():
                raise ValueError(f"{self._name} has the filter {choice}, which picks no parameter")
        return {path: self._default if number is None else entries[number] for path, number in chosen.items()}
