"""Values nested in tuples, lists and dicts."""

from collections.abc import Callable, Iterable
from typing import Any


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: tree_map(function, each) for key, each in tree.items()}
    if isinstance(tree, tuple | list):
        mapped = [tree_map(function, each) for each in tree]
        return getattr(tree, "_make", type(tree))(mapped)
    return function(tree)


def tree_leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    tree_map(found.append, tree)
    return found


def tree_like(tree: Any, leaves: Iterable[Any]) -> Any:
    remaining = iter(leaves)
    return tree_map(lambda _: next(remaining), tree)
