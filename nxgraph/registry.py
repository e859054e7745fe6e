"""Which function is the model for each `model_type`."""

import importlib
import importlib.metadata
import pkgutil
import sys
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from nxgraph.errors import Error
from nxgraph.graph.tensor import Tensor
from nxgraph.graph.weights import Weights
from nxgraph.nn import Cache

Config: TypeAlias = Any  # a transformers config
# The hidden states after the last norm; the function that turns some of them into logits; the cache.
Forward: TypeAlias = tuple[Tensor, Callable[[Tensor], Tensor], Cache]
Architecture: TypeAlias = Callable[[Config, Weights, Tensor, Cache], Forward]
A = TypeVar("A", bound=Architecture)

ENTRY_POINTS = "nxgraph.architectures"
_BUILT_IN = "nxgraph.models"
# The two tables are kept apart, so that importing a built-in family never replaces a user's function.
_built_in: dict[str, Architecture] = {}
_users: dict[str, Architecture] = {}


def architecture(*model_types: str) -> Callable[[A], A]:
    """Register `function(cfg, w, ids, cache) -> (hidden, head, cache)` for these values of `model_type`."""
    if not model_types or not all(isinstance(name, str) for name in model_types):
        raise Error('name the model type: write @nx.architecture("name")')
    # The caller decides, as a user may register a built-in function for another model type.
    is_built_in = str(sys._getframe(1).f_globals.get("__name__")).startswith(f"{_BUILT_IN}.")

    def register(function: A) -> A:
        for name in model_types:
            (_built_in if is_built_in else _users)[name] = function
        return function

    return register


def _import_built_in() -> None:
    for module in pkgutil.iter_modules(importlib.import_module(_BUILT_IN).__path__):
        importlib.import_module(f"{_BUILT_IN}.{module.name}")


def built_in() -> list[str]:
    _import_built_in()
    return sorted(_built_in)


def registered() -> list[str]:
    _import_built_in()
    return sorted({*_built_in, *_users, *importlib.metadata.entry_points(group=ENTRY_POINTS).names})


def _load(entry_point: importlib.metadata.EntryPoint) -> None:
    """An entry point names a module that registers the model type, or the function itself."""
    name, earlier = f"the entry point {entry_point.name} = {entry_point.value}", dict(_users)
    try:
        loaded = entry_point.load()
    except Exception as error:
        raise Error(f"{name} cannot be imported: {error!r}") from error
    finally:
        _users.update(earlier)  # Our import must not replace what the user has registered.
    if callable(loaded):
        _users[entry_point.name] = loaded
    elif entry_point.name not in _users:
        raise Error(f"{name} registers nothing as {entry_point.name!r}")


def lookup(model_type: str) -> Architecture:
    _import_built_in()
    if model_type not in _users:
        for entry_point in importlib.metadata.entry_points(group=ENTRY_POINTS, name=model_type):
            _load(entry_point)
    if function := _users.get(model_type) or _built_in.get(model_type):
        return function
    raise Error(
        f"unknown model type {model_type!r}: nxgraph has {', '.join(registered())}. To add it, register a "
        f"function with @nx.architecture({model_type!r}), as docs/writing-a-model.md shows"
    )
