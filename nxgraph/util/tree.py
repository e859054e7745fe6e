"""Nested tuples, lists and dicts.

Unlike `jax.tree_util`, this keeps a dict's order, walks any mapping, has None as a leaf and needs no JAX.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

_SEQUENCES = (tuple, list)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, value) for key, value in tree.items()}
    if isinstance(tree, _SEQUENCES):
        items = [map_leaves(function, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return function(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def signature(describe: Callable[[Any], Hashable], tree: Any) -> Hashable:
    """A key that is equal for trees of one structure whose leaves are described alike."""
    if isinstance(tree, Mapping):
        return dict, *[(key, signature(describe, value)) for key, value in tree.items()]
    if isinstance(tree, _SEQUENCES):
        return type(tree), *[signature(describe, item) for item in tree]
    return describe(tree)
