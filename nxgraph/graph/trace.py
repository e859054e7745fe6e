"""The current trace, and the decorator that makes a function an operation."""

from __future__ import annotations

import copy
import functools
import os
import sys
from collections.abc import Callable, Hashable, Mapping
from contextvars import ContextVar
from types import FrameType, TracebackType
from typing import Any, ParamSpec, TypeAlias, TypeVar, cast

from nxgraph.errors import Error
from nxgraph.graph.node import Body, Location, Lookup, Node, Spec
from nxgraph.util.progress import ipython

P = ParamSpec("P")
R = TypeVar("R")
EagerRunner: TypeAlias = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MODELS = _PACKAGE + "models" + os.sep
_current: ContextVar[Trace | None] = ContextVar("trace", default=None)
_eager_runner: EagerRunner | None = None


class Trace:
    """One run of a function on tensors, for `tp` devices. Use it in a `with` block.

    `symbols` names the sizes that stand for any size, such as a model's number of tokens.
    """

    def __init__(self, tp: int = 1, symbols: Mapping[int, str] | None = None) -> None:
        self.tp, self.symbols = tp, symbols or {}
        self.lookups: list[Lookup] = []
        self.location: Location | None = None
        self.taps: dict[str, Any] = {}  # The values are Tensors, which are built on this module.
        self.is_model = False  # whether this is a model's body or head
        self.attention: list[Any] = []  # for each call of `cache.attend`, what its weights follow from
        self.bodies: dict[Hashable, Body] = {}
        self.angles: dict[Hashable, Any] = {}  # the cosines and sines that `nn.rotary` has computed
        self.adapters: Any = None  # each token's adapter, in a model that has some to choose from

    def __enter__(self) -> Trace:
        self._token = _current.set(self)
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        _current.reset(self._token)
        if traceback and ipython():
            from nxgraph.display.tracebacks import hide_callers

            hide_callers(traceback)


def set_eager_runner(runner: EagerRunner) -> None:
    """Register `runner(operation, args, kwargs)`, which computes an operation called outside any trace.

    It takes a backend, which this package knows nothing of, so `api/jit.py` provides it.
    """
    global _eager_runner
    _eager_runner = runner


def tracing() -> Trace | None:
    return _current.get()


def current() -> Trace:
    trace = _current.get()
    if trace is None:
        raise Error("tensors exist only inside a function that nx.jit or a model is tracing")
    return trace


def emit(op: str, operands: tuple[Node, ...], type: Spec | list[Spec], **attrs: Any) -> Node:
    """Create a node that records the user's current line."""
    trace = _current.get()
    return Node(op, operands, type, attrs, trace.location if trace else None)


def is_users(frame: FrameType) -> bool:
    """Whether a frame runs the user's code. The built-in models count as that."""
    file = frame.f_code.co_filename
    return not file.startswith(_PACKAGE) or file.startswith(_MODELS)


def _users_line() -> Location | None:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if is_users(frame):
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return None


def place(location: Location) -> str:
    """Format a source location for a message."""
    file, line = location
    name = os.path.basename(file)
    in_cell = name.startswith("<") or name.removesuffix(".py").isdigit()  # Jupyter names a cell by a hash
    return f"line {line}" if in_cell else f"{name}:{line}"


def mistake(message: str) -> Error:
    """Create an error that names the user's current line."""
    return error_at(_users_line(), message)


def error_at(location: Location | None, message: str) -> Error:
    error = Error(f"{message} ({place(location)})" if location else message)
    error.location = location
    return error


def call_back(function: Callable[..., R], *args: Any) -> R:
    """Run a user's function from inside an operation, so that its nodes and errors get its own lines."""
    trace = current()
    outer, trace.location = trace.location, None
    try:
        return function(*args)
    finally:
        trace.location = outer


def op(function: Callable[P, R]) -> Callable[P, R]:
    """Make `function` an operation: it adds nodes inside a trace, and runs eagerly outside one."""

    @functools.wraps(function)
    def operation(*args: P.args, **kwargs: P.kwargs) -> R:
        trace = _current.get()
        if trace is None:
            assert _eager_runner, "importing nxgraph registers it"
            return cast(R, _eager_runner(operation, args, kwargs))
        if trace.location:
            return function(*args, **kwargs)
        trace.location = _users_line()
        try:
            result = function(*args, **kwargs)
            # A tap marks one object, so an operation that changes nothing must not return its operand.
            is_operand = trace.is_model and any(result is x for x in (*args, *kwargs.values()))
            return copy.copy(result) if is_operand else result
        except Error as error:
            if error.location:
                raise
            # Raise a new error, so that the traceback ends at the user's line and not deep in here.
            raise mistake(str(error)) from None
        finally:
            trace.location = None

    return operation
