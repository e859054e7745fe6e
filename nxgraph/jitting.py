"""`nx.jit`: compiling a pure function of arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from nxgraph import backends, tree
from nxgraph.backends.protocol import Backend, Executable
from nxgraph.errors import Error
from nxgraph.graph import devices, dtypes
from nxgraph.graph.node import Spec
from nxgraph.graph.sources import Stored
from nxgraph.graph.tensor import Tensor, placeholder, tensor
from nxgraph.graph.trace import Trace, tracing
from nxgraph.hlo import Module, lower
from nxgraph.weights.shards import shards

_PROGRAMS_KEPT = 128


@dataclass(frozen=True)
class _Output:
    number: int


@dataclass(frozen=True, eq=False)
class Lowered:
    """A function as the HLO that runs, for arguments of certain shapes."""

    module: Module

    def text(self) -> str:
        from nxgraph.backends.pjrt import hlo_text

        return hlo_text(self.module.parsed().SerializeToString())

    def _repr_html_(self) -> str:
        from nxgraph.display.lowered import html

        return html(self.module)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, specs)) for specs in (self.module.inputs, self.module.outputs))
        return f"<Lowered {self.module.name}({inputs}) -> ({outputs})>"


def _is_array(leaf: Any) -> bool:
    # np.float64 is a Python float, as np.sqrt(2) shows, and a dtype has __array__ only as a class.
    return hasattr(leaf, "__array__") and not isinstance(leaf, type | float)


def _to_numpy(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        tensor(leaf)  # raises, as no trace is under way
    return dtypes.as_array(leaf) if _is_array(leaf) else leaf


def _traced(leaf: Any) -> Any:
    return placeholder(Spec(leaf.shape, leaf.dtype)) if isinstance(leaf, np.ndarray) else leaf


def _describe(leaf: Any) -> Hashable:
    if isinstance(leaf, np.ndarray):
        return leaf.shape, leaf.dtype
    if isinstance(leaf, Hashable):
        return type(leaf), leaf
    raise Error(
        f"a jitted function takes arrays, hashable values, and tuples, lists and dicts of them, not {leaf!r}"
    )


def _no_checkpoint(stored: Stored) -> dtypes.Array:
    raise Error(f"{stored.name} belongs to a model, and a jitted function has no checkpoint")


@functools.cache
def _backend(name: str, tp: int, kernels: bool) -> Backend:
    return backends.create(name, tp, kernels=kernels)


class Jitted:
    """Arrays among the arguments are traced. Other values are fixed, and a new one compiles a new program."""

    def __init__(self, function: Callable[..., Any], backend: str, tp: int, kernels: bool) -> None:
        functools.update_wrapper(self, function)
        self._function, self._options = function, (backend, tp, kernels)
        self._programs: dict[Hashable, Callable[[list[dtypes.Array]], Any]] = {}

    def lower(self, *args: Any, **kwargs: Any) -> Lowered:
        return Lowered(self._trace(tree.map_leaves(_to_numpy, (args, kwargs)))[0])

    def trace(self, *args: Any, **kwargs: Any) -> Any:
        """The result as tensors, which show their shape, type and sharding. Nothing is compiled."""
        with Trace(_backend(*self._options).platform.target.tp):
            args, kwargs = tree.map_leaves(_traced, tree.map_leaves(_to_numpy, (args, kwargs)))
            return self._function(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if tracing():
            return self._function(*args, **kwargs)
        arguments = tree.map_leaves(_to_numpy, (args, kwargs))
        key = tree.signature(_describe, arguments)
        program = self._programs.get(key) or self._build(arguments)
        _remember(self._programs, key, program)
        return program(_arrays(arguments))

    def _trace(self, arguments: Any) -> tuple[Module, Callable[[list[Any]], Any]]:
        """The module, and the function that arranges its outputs as the traced function did."""
        target, outputs = _backend(*self._options).platform.target, []

        def set_aside(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor | np.ndarray):
                return leaf
            outputs.append(devices.replicate(leaf).node)
            return _Output(len(outputs) - 1)

        with Trace(target.tp):
            args, kwargs = traced = tree.map_leaves(_traced, arguments)
            inputs = [leaf.node for leaf in tree.leaves(traced) if isinstance(leaf, Tensor)]
            result = tree.map_leaves(set_aside, self._function(*args, **kwargs))
        return lower("main", inputs, outputs, target), functools.partial(_arrange, result)

    def _build(self, arguments: Any) -> Callable[[list[dtypes.Array]], Any]:
        backend = _backend(*self._options)
        module, arrange = self._trace(arguments)
        key = (self._options, module.fingerprint)
        executable = (
            _executables.get(key) or backend.compile([module], keep=backend.platform.ahead_of_time)[0]
        )
        _remember(_executables, key, executable)
        ranks = [backend.put(shards(source, _no_checkpoint, module.tp)) for source in module.weights]
        return lambda arrays: arrange([np.array(backend.get(out)) for out in executable(arrays + ranks)])


_executables: dict[Hashable, Executable] = {}


def _remember(recent: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    recent.pop(key, None)
    recent[key] = value
    if len(recent) > _PROGRAMS_KEPT:
        recent.pop(next(iter(recent)), None)


def _arrays(arguments: Any) -> list[dtypes.Array]:
    return [
        np.array(leaf, order="C", copy=None)
        for leaf in tree.leaves(arguments)
        if isinstance(leaf, np.ndarray)
    ]


def _arrange(result: Any, arrays: list[Any]) -> Any:
    return tree.map_leaves(lambda leaf: arrays[leaf.number] if isinstance(leaf, _Output) else leaf, result)


def jit(
    function: Callable[..., Any] | None = None, *, backend: str = "cpu", tp: int = 1, kernels: bool = True
) -> Any:
    """Compile a pure function of arrays, which may be nested in tuples, lists and dicts. It returns numpy."""
    if function is None:
        return functools.partial(jit, backend=backend, tp=tp, kernels=kernels)
    return Jitted(function, backend, tp, kernels)


def _run_at_once(operation: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    # Integer arrays stay constants where they index, so that one out of range is an error.
    indexes = operation.__name__ in ("take", "take_along_axis", "scatter", "embedding") and len(args) > 1
    if indexes:
        constant, args = args[1], (args[0], *args[2:])
        return _run_at_once(
            lambda x, *rest, **options: operation(x, constant, *rest, **options), args, kwargs
        )
    arguments = tree.map_leaves(_to_numpy, (args, kwargs))
    return Jitted(operation, "cpu", 1, kernels=False)._build(arguments)(_arrays(arguments))


Trace.run_at_once = _run_at_once
