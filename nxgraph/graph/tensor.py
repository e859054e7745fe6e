"""Tensor, the traced array that model code works with."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np
import numpy.typing as npt

from nxgraph.errors import Error
from nxgraph.graph import advice, dtypes, primitives
from nxgraph.graph.dtypes import Array, DType
from nxgraph.graph.node import Node, Shape, Spec, ordered, with_size
from nxgraph.graph.sharding import Sharding
from nxgraph.graph.trace import current, mistake, tracing

Axes: TypeAlias = int | Sequence[int] | None


@functools.cache
def _ops() -> dict[str, Callable[..., Tensor]]:
    """Return the operations by name, for Tensor's operators and methods."""
    # This is the only import from `ops` in `graph`. The operations are built on Tensor, so it has to be
    # late: it runs when a method is first called, after every module has loaded.
    from nxgraph.ops import contraction, elementwise, indexing, reduction, shapes, special

    modules = (elementwise, shapes, indexing, reduction, contraction, special)
    return {name: value for module in modules for name, value in vars(module).items() if callable(value)}


def _operator(name: str, *, reflected: bool = False) -> Callable[[Tensor, Operand], Tensor]:
    def apply(self: Tensor, other: Operand) -> Tensor:
        return _ops()[name](other, self) if reflected else _ops()[name](self, other)

    return apply


def _reduction(name: str) -> Callable[..., Tensor]:
    def apply(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return _ops()[name](self, *args, **kwargs)

    apply.__doc__ = f"Apply nx's `{name}` to this tensor."
    return apply


def add_terms(a: Node | None, b: Node | None) -> Node | None:
    """Add two terms in float32. If one is None, return the other unchanged."""
    if not (a and b):
        return a or b
    return primitives.elementwise("add", *(primitives.convert(x, dtypes.float32) for x in (a, b)))


class Tensor:
    """An array that is being traced: a `shape`, a `dtype` and a `sharding`, but no values.

    It is immutable, and has numpy's operators and indexing. Its `shape` is that of all devices together.
    """

    # A contraction over a split axis leaves each device with a `partial` sum. The all-reduce waits until
    # the value is needed, so that partial sums that are added together share one. Rounding to 16 bits waits
    # too. Until then the value is `reduced + all_reduce(partial)`, where either term may be None.
    __slots__ = ("dtype", "partial", "reduced", "shape", "sharding", "trace")

    def __init__(self, node: Node, sharding: Sharding | None = None, *, partial: bool = False) -> None:
        self.trace = current()
        self.dtype: DType = node.dtype
        self.shape: Shape = node.shape
        self.sharding = sharding
        if sharding:
            self.shape = with_size(node.shape, sharding.axis, sharding.partition.size)
        self.partial: Node | None = node if partial else None
        self.reduced: Node | None = None if partial else node

    @property
    def node(self) -> Node:
        """The node of each device's shard. Reading it emits the pending all-reduce, if there is one."""
        if self.partial:
            total = primitives.all_reduce(self.partial)
            self.reduced = primitives.convert(add_terms(self.reduced, total) or total, self.dtype)
            self.partial = None
        assert self.reduced
        return self.reduced

    @property
    def local(self) -> Tensor:
        """Each device's shard, padding included, as a tensor with no sharding."""
        return Tensor(self.node) if self.sharding else self

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of entries, over all devices."""
        return math.prod(self.shape)

    @property
    def T(self) -> Tensor:
        """The tensor with its axes reversed."""
        return _ops()["transpose"](self)

    def __repr__(self) -> str:
        placement = self.sharding or ("partial sum" if self.partial else "replicated")
        sizes = ", ".join(self.trace.symbols.get(size, str(size)) for size in self.shape)
        return f"Tensor({self.dtype}[{sizes}]{f', {placement}' if self.trace.tp > 1 else ''})"

    def _repr_html_(self) -> str:
        from nxgraph.display.tensor import html

        return html(self)

    def __len__(self) -> int:
        if not self.shape:
            raise mistake(f"{self} has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> NoReturn:
        raise mistake(f"{self} has no value while tracing, so Python's `if` cannot test it: use nx.where")

    def _no_value(self, *_: object, **__: object) -> NoReturn:
        raise mistake(f"{self} has no value while tracing: use nx's operations on it, or nx.tap to read it")

    __array__ = __int__ = __float__ = __index__ = item = tolist = _no_value

    def __array_function__(self, function: Callable[..., Any], *_: object) -> NoReturn:
        name = function.__name__
        raise advice.missing(f"{self} has no value while tracing, so numpy's {name} cannot take it", name)

    if not TYPE_CHECKING:  # Type checkers must still flag a misspelt name.

        def __getattr__(self, name: str) -> NoReturn:
            if name.startswith("_"):
                raise AttributeError(f"'Tensor' object has no attribute {name!r}")
            raise advice.missing(f"a tensor has no .{name}", name, dir(Tensor))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Operand, **options: Any) -> Tensor:
        """numpy calls this for `array + tensor`, and for `np.exp(tensor)`."""
        name = "abs" if ufunc is np.absolute else ufunc.__name__
        function = _ops().get(name)
        if not function:
            self.__array_function__(ufunc)
        if method != "__call__" or options:
            self._no_value()
        return function(*operands)

    def __getitem__(self, key: Any) -> Tensor:
        return _ops()["getitem"](self, key)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise mistake(f"{self} is immutable: build a new tensor with nx.where, nx.scatter or nx.concatenate")

    def astype(self, dtype: npt.DTypeLike) -> Tensor:
        """Apply nx's `astype` to this tensor."""
        return _ops()["astype"](self, dtype)

    def reshape(self, *shape: Any) -> Tensor:
        """Apply nx's `reshape` to this tensor."""
        return _ops()["reshape"](self, shape[0] if len(shape) == 1 else shape)

    def flatten(self, start: int = 0) -> Tensor:
        """Merge the axes from `start` on."""
        return _ops()["reshape"](self, (*self.shape[:start], math.prod(self.shape[start:])))

    def transpose(self, *axes: Any) -> Tensor:
        """Apply nx's `transpose` to this tensor."""
        return _ops()["transpose"](self, (axes[0] if len(axes) == 1 else axes) if axes else None)

    def swapaxes(self, axis1: int, axis2: int) -> Tensor:
        """Apply nx's `swapaxes` to this tensor."""
        return _ops()["swapaxes"](self, axis1, axis2)

    def squeeze(self, axis: Axes = None) -> Tensor:
        """Apply nx's `squeeze` to this tensor."""
        return _ops()["squeeze"](self, axis)

    def clip(self, min: Operand | None = None, max: Operand | None = None) -> Tensor:
        """Apply nx's `clip` to this tensor."""
        return _ops()["clip"](self, min, max)

    def round(self, decimals: int = 0) -> Tensor:
        """Apply nx's `round` to this tensor."""
        return _ops()["round"](self, decimals)

    __round__ = round

    def __pos__(self) -> Tensor:
        return self

    def __neg__(self) -> Tensor:
        return _ops()["negative"](self)

    def __abs__(self) -> Tensor:
        return _ops()["abs"](self)

    def __invert__(self) -> Tensor:
        return _ops()["invert"](self)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", reflected=True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", reflected=True)
    __pow__, __rpow__ = _operator("power"), _operator("power", reflected=True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", reflected=True)
    __lshift__, __rlshift__ = _operator("left_shift"), _operator("left_shift", reflected=True)
    __rshift__, __rrshift__ = _operator("right_shift"), _operator("right_shift", reflected=True)
    __and__ = __rand__ = _operator("bitwise_and")
    __or__ = __ror__ = _operator("bitwise_or")
    __xor__ = __rxor__ = _operator("bitwise_xor")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__
    sum, mean, var, prod = _reduction("sum"), _reduction("mean"), _reduction("var"), _reduction("prod")
    max, min, any, all = _reduction("max"), _reduction("min"), _reduction("any"), _reduction("all")
    argmax, argmin = _reduction("argmax"), _reduction("argmin")
    std, cumsum, cumprod = _reduction("std"), _reduction("cumsum"), _reduction("cumprod")


Operand: TypeAlias = Tensor | Array | float


def tensor(value: Any, dtype: DType | None = None) -> Tensor:
    """Return `value` if it is a tensor of this trace. Anything else becomes a constant of `dtype`."""
    if not isinstance(value, Tensor):
        return Tensor(primitives.constant(value, dtype))
    if value.trace is not tracing() and not _depends_only_on_weights(value):
        raise Error(escaped(value))
    return value


def _depends_only_on_weights(x: Tensor) -> bool:
    """Whether a tensor is the same in every trace, so that the separately traced LM head may use it."""
    operations = {node.op for node in ordered([x.node])}
    return "weight" in operations and "input" not in operations and x.trace.tp == current().tp


def escaped(x: Tensor) -> str:
    return f"{x} escaped from another trace: pass it as an argument, or return it"


def placeholder(spec: Spec) -> Tensor:
    """Create an input of the program."""
    return Tensor(primitives.parameter(spec))


def as_shape(shape: int | Sequence[int], min_size: int = 0) -> Shape:
    sizes = shape if isinstance(shape, Sequence) else [shape]
    if not all(isinstance(size, int | np.integer) and size >= min_size for size in sizes):
        raise Error(f"{shape} is not a shape")
    return tuple(int(size) for size in sizes)


def axis_of(x: Tensor, axis: int, extra: int = 0) -> int:
    """Check `axis` and make it non-negative, for a tensor with `extra` more axes than `x`."""
    rank = x.ndim + extra
    if not isinstance(axis, int | np.integer) or not -rank <= axis < rank:
        raise Error(f"{x} has no axis {axis!r}")
    return int(axis) % rank


def axes_of(x: Tensor, axes: Axes) -> list[int]:
    if axes is None:
        return list(range(x.ndim))
    found = [axis_of(x, axis) for axis in (axes if isinstance(axes, Sequence) else [axes])]
    if len(set(found)) < len(found):
        raise Error(f"axes {axes} of {x} repeat")
    return found
