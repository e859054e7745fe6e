"""`nx.jit`: compiling a pure function of arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar, overload

import numpy as np

from nxgraph import backends
from nxgraph.api.options import BackendName, DeviceOptions
from nxgraph.backends.host_call import HostCall
from nxgraph.backends.protocol import Backend, Bucketing, Executable
from nxgraph.errors import Error
from nxgraph.graph import dtypes
from nxgraph.graph.node import Node, Spec, transform
from nxgraph.graph.recipes import Stored
from nxgraph.graph.tensor import Tensor, escaped, placeholder
from nxgraph.graph.trace import Trace, mistake, set_eager_runner, tracing
from nxgraph.hlo import Module, lower
from nxgraph.ops import collectives
from nxgraph.runner.weights import WeightStore
from nxgraph.util import keywords, tree
from nxgraph.util.forking import ForkGuard
from nxgraph.util.validation import whole_number

T = TypeVar("T")
_Options: TypeAlias = tuple[str, int, bool]  # backend, tp, kernels

_PROGRAMS_KEPT = 128
_USUAL_TYPES = frozenset(dtypes.FLOATS + dtypes.INTEGERS)


class _LruCache(Generic[T]):
    """`functools.lru_cache` for values that are built from more than their key, such as a call's arrays.

    Threads that miss at the same time each build their own value.
    """

    def __init__(self) -> None:
        # There is no lock, because a forked child could find it held.
        self._slot: Callable[[Hashable], list[T]] = functools.lru_cache(_PROGRAMS_KEPT)(lambda _: [])

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        slot = self._slot(key)
        if not slot:
            slot.append(build())
        return slot[0]


_executables: _LruCache[Executable] = _LruCache()


@dataclass(frozen=True)
class _Output:
    number: int


@dataclass(frozen=True, eq=False)
class Lowered:
    """A function as the HLO that runs, for arguments of certain shapes."""

    module: Module

    def text(self, *, source: bool = False) -> str:
        """The HLO as XLA prints it. With `source`, each instruction names the line that made it."""
        from nxgraph.backends.pjrt import hlo_text

        return hlo_text(self.module.parsed().SerializeToString() if source else self.module.proto)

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
    if type(leaf) is np.ndarray and leaf.dtype in _USUAL_TYPES:
        return leaf
    if isinstance(leaf, Tensor):
        raise mistake(escaped(leaf))
    return dtypes.as_array(leaf) if _is_array(leaf) else leaf


def _traced(leaf: Any) -> Any:
    return placeholder(Spec(leaf.shape, leaf.dtype)) if isinstance(leaf, np.ndarray) else leaf


def _describe_static(leaf: Any) -> tuple[Any, Any]:
    try:
        hash(leaf)
    except TypeError:
        raise mistake(
            f"nx.jit takes arrays, hashable values, and tuples, lists and dicts of them, not {leaf!r}"
        ) from None
    # 0.0 equals -0.0, and NaN equals nothing.
    return type(leaf), leaf.hex() if isinstance(leaf, float) else leaf


def _no_checkpoint(stored: Stored) -> dtypes.Array:
    raise Error(f"{stored.name} belongs to a model, and a jitted function has no checkpoint")


def _extract_outputs(result: Any) -> tuple[list[Node], Any]:
    """The tensors in a traced function's result, and the result with an `_Output` in place of each."""
    outputs = []

    def extract(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor | np.ndarray):
            return leaf
        outputs.append(collectives.replicate(leaf).node)
        return _Output(len(outputs) - 1)

    return outputs, tree.map_leaves(extract, result)


class _Compiler:
    """Opens a backend on first use. The backend closes once this and its programs are dropped."""

    def __init__(self, *options: *_Options) -> None:
        self._options, self._guard = options, ForkGuard("a function that nxgraph has compiled")
        self._backend: Backend | None = None

    @property
    def backend(self) -> Backend:
        self._guard.check()
        if not self._backend:
            name, tp, kernels = self._options
            self._backend = backends.create(name, tp, kernels=kernels)
        return self._backend

    def program(self, module: Module, result: Any) -> Callable[[list[dtypes.Array]], Any]:
        """A function from the module's inputs to `result`, filled in."""
        backend, guard = self.backend, self._guard
        if backend.platform.bucketing is Bucketing.AHEAD_OF_TIME:
            # These executables hold the backend's cores, so they must not outlive it in the shared cache.
            (executable,) = backend.compile([module])
        else:
            key = (self._options, module.fingerprint)
            executable = _executables.get(key, lambda: backend.compile([module], keep=False)[0])
        ranks = WeightStore(backend, _no_checkpoint).place(module.weights)
        call = HostCall(backend, executable, module.inputs, ranks)

        def run(inputs: list[dtypes.Array]) -> Any:
            guard.check()
            arrays = call(inputs)
            if type(result) is _Output:
                return arrays[0]
            return tree.map_leaves(
                lambda leaf: arrays[leaf.number] if type(leaf) is _Output else leaf, result
            )

        return run


_eager = _Compiler("cpu", 1, False)


class Jitted:
    """A compiled function. Array arguments are traced. Others are static: a new value compiles again."""

    def __init__(self, function: Callable[..., Any], backend: str, tp: int, kernels: bool) -> None:
        functools.update_wrapper(self, function)
        self._function, self._compiler = function, _Compiler(backend, tp, kernels)
        self._programs: _LruCache[Callable[[list[dtypes.Array]], Any]] = _LruCache()

    def lower(self, *args: Any, **kwargs: Any) -> Lowered:
        """The HLO for arguments of these shapes and types. Nothing is compiled."""
        return Lowered(self._trace(args, kwargs)[0])

    def trace(self, *args: Any, **kwargs: Any) -> Any:
        """The result as tensors, which show their shape, type and sharding. Nothing is compiled."""
        arguments = tree.map_leaves(_to_numpy, (args, kwargs))
        with Trace(self._compiler.backend.platform.target.tp):
            args, kwargs = tree.map_leaves(_traced, arguments)
            return self._function(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if tracing():
            return self._function(*args, **kwargs)
        arrays: list[dtypes.Array] = []

        def describe(leaf: Any) -> tuple[Any, Any]:
            if not isinstance(leaf := _to_numpy(leaf), np.ndarray):
                return _describe_static(leaf)
            arrays.append(leaf)
            return leaf.shape, leaf.dtype

        key = tree.signature(describe, args), tree.signature(describe, kwargs) if kwargs else None
        return self._programs.get(key, lambda: self._compiler.program(*self._trace(args, kwargs)))(arrays)

    def _trace(self, args: Any, kwargs: Any) -> tuple[Module, Any]:
        arguments = tree.map_leaves(_to_numpy, (args, kwargs))
        target = self._compiler.backend.platform.target
        with Trace(target.tp):
            args, kwargs = traced = tree.map_leaves(_traced, arguments)
            inputs = [leaf.node for leaf in tree.leaves(traced) if isinstance(leaf, Tensor)]
            outputs, result = _extract_outputs(self._function(*args, **kwargs))
        return lower("main", inputs, outputs, target), result


@overload
def jit(
    function: Callable[..., Any], *, backend: BackendName = "cpu", tp: int = 1, kernels: bool = True
) -> Jitted: ...
@overload
def jit(
    *, backend: BackendName = "cpu", tp: int = 1, kernels: bool = True
) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(
    function: Callable[..., Any] | None = None,
    *,
    backend: BackendName = "cpu",
    tp: int = 1,
    kernels: bool = True,
) -> Jitted | Callable[[Callable[..., Any]], Jitted]:
    """Compile a pure function of arrays, which may be nested in tuples, lists and dicts. It returns numpy.

    Use it as `@nx.jit`, or with options as `@nx.jit(tp=2)`. They mean the same as in `nx.load`.
    """
    keywords.checked(DeviceOptions, {"backend": backend, "kernels": kernels})
    whole_number("tp", tp, 1, backends.MAX_TP)
    if function is None:
        return functools.partial(jit, backend=backend, tp=tp, kernels=kernels)
    if not callable(function):
        raise Error(f"nx.jit takes a function, not {function!r}")
    return Jitted(function, backend, tp, kernels)


def _run_at_once(operation: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Trace on constants, so that indices are checked; then make them inputs, to reuse the program."""
    with Trace():
        outputs, result = _extract_outputs(operation(*args, **kwargs))
    inputs: dict[Node, dtypes.Array] = {}

    def lift(node: Node) -> Node | None:
        if node.op != "constant" or not node.shape:
            return None
        inputs[lifted := Node("input", (), node.spec)] = node.attrs["value"]
        return lifted

    outputs = transform(outputs, lift)
    module = lower("main", list(inputs), outputs, _eager.backend.platform.target)
    return _eager.program(module, result)(list(inputs.values()))


set_eager_runner(_run_at_once)
