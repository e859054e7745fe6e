"""Elementwise operations, with numpy's broadcasting."""

import copy
import math
from collections.abc import Callable
from typing import Literal, ParamSpec, TypeAlias

import numpy as np
import numpy.typing as npt

from nxgraph.errors import Error
from nxgraph.graph import dtypes, primitives
from nxgraph.graph.dtypes import FLOATS
from nxgraph.graph.node import Node
from nxgraph.graph.sharding import Sharding
from nxgraph.graph.tensor import Operand, Tensor, add_terms, tensor
from nxgraph.graph.trace import current, op
from nxgraph.ops import collectives
from nxgraph.ops.broadcasting import broadcast_to, common_shape

P = ParamSpec("P")
_Kind: TypeAlias = Literal["floats", "numbers", "integers", "bits"]

_PYTHON_NUMBERS = {bool: dtypes.bool_, int: dtypes.int32, float: dtypes.float32, np.float64: dtypes.float32}


@op
def astype(x: Operand, dtype: npt.DTypeLike) -> Tensor:
    """Convert `x` to another type."""
    x = tensor(x)
    dtype = x.dtype if dtype is x.dtype else dtypes.canonical(dtype)  # A pool's uint16 is not canonical.
    if x.dtype == dtype:
        return x
    if x.partial and x.dtype == dtypes.float32 and dtype in FLOATS:
        narrow = copy.copy(x)
        narrow.dtype = dtype  # The conversion happens after the all-reduce.
        return narrow
    return Tensor(primitives.convert(x.node, dtype), x.sharding)


def promoted(*operands: Operand) -> list[Tensor]:
    """Convert the operands to tensors of one type. Python numbers are weakly typed, as in JAX."""
    values = [x if type(x) in _PYTHON_NUMBERS else tensor(x) for x in operands]
    dtype = dtypes.bool_
    for x in values:
        if isinstance(x, Tensor):
            common = dtypes.promote(dtype, x.dtype)
            if common is None:
                raise Error(f"{values} have no common type: convert one with .astype")
            dtype = common
    for x in values:
        if (
            not isinstance(x, Tensor)
            and dtype not in FLOATS
            and (dtype == dtypes.bool_ or isinstance(x, float))
        ):
            dtype = _PYTHON_NUMBERS[type(x)]
    return [astype(tensor(x, dtype), dtype) for x in values]


def _broadcast(operands: list[Tensor]) -> tuple[list[Node], Sharding | None]:
    """Give the operands one shape and one sharding, and return their nodes."""
    shape = common_shape(*operands)
    operands, sharding = collectives.aligned([broadcast_to(x, shape) for x in operands])
    return [x.node for x in operands], sharding


def _apply(opcode: str, operands: list[Tensor]) -> Tensor:
    nodes, sharding = _broadcast(operands)
    return Tensor(primitives.elementwise(opcode, *nodes), sharding)


def typed(name: str, takes: _Kind, *operands: Operand) -> list[Tensor]:
    """Promote the operands to one type of the kind that the operation `name` takes."""
    tensors = promoted(*operands)
    dtype = tensors[0].dtype
    if takes == "floats" and dtype not in FLOATS:
        return [astype(x, dtypes.float32) for x in tensors]
    if (takes in ("numbers", "integers") and dtype == dtypes.bool_) or (
        takes in ("bits", "integers") and dtype in FLOATS
    ):
        raise Error(f"{name} is not defined for {' and '.join(map(str, tensors))}: convert with .astype")
    return tensors


def _named_op(name: str, function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Apply numpy's `{name}` to each entry."
    return op(function)


def _unary(name: str, opcode: str, takes: _Kind = "floats") -> Callable[[Operand], Tensor]:
    def function(x: Operand) -> Tensor:
        return _apply(opcode, typed(name, takes, x))

    return _named_op(name, function)


def _binary(name: str, opcode: str, takes: _Kind) -> Callable[[Operand, Operand], Tensor]:
    def function(a: Operand, b: Operand) -> Tensor:
        return _apply(opcode, typed(name, takes, a, b))

    return _named_op(name, function)


def _comparison(name: str, direction: str) -> Callable[[Operand, Operand], Tensor]:
    def function(a: Operand, b: Operand) -> Tensor:
        nodes, sharding = _broadcast(promoted(a, b))
        return Tensor(primitives.compare(direction, *nodes), sharding)

    return _named_op(name, function)


exp = _unary("exp", "exponential")
log = _unary("log", "log")
sqrt = _unary("sqrt", "sqrt")
rsqrt = _unary("rsqrt", "rsqrt")
tanh = _unary("tanh", "tanh")
sigmoid = _unary("sigmoid", "logistic")
erf = _unary("erf", "erf")
sin = _unary("sin", "sine")
cos = _unary("cos", "cosine")
negative = _unary("negative", "negate", "numbers")
invert = _unary("invert", "not", "bits")
_floor = _unary("floor", "floor")
_ceil = _unary("ceil", "ceil")
_abs = _unary("abs", "abs", "numbers")
_sign = _unary("sign", "sign", "numbers")
rsqrt.__doc__ = "Compute 1 / sqrt(x)."
sigmoid.__doc__ = "Compute 1 / (1 + exp(-x))."
erf.__doc__ = "Apply the error function to each entry."

subtract = _binary("subtract", "subtract", "numbers")
multiply = _binary("multiply", "multiply", "numbers")
divide = _binary("divide", "divide", "floats")
maximum = _binary("maximum", "maximum", "numbers")
minimum = _binary("minimum", "minimum", "numbers")
bitwise_and = _binary("bitwise_and", "and", "bits")
bitwise_or = _binary("bitwise_or", "or", "bits")
bitwise_xor = _binary("bitwise_xor", "xor", "bits")
equal = _comparison("equal", "EQ")
not_equal = _comparison("not_equal", "NE")
less = _comparison("less", "LT")
less_equal = _comparison("less_equal", "LE")
greater = _comparison("greater", "GT")
greater_equal = _comparison("greater_equal", "GE")


@op
def abs(x: Operand) -> Tensor:
    """Apply numpy's `abs` to each entry."""
    x = tensor(x)
    return x if x.dtype.kind == "u" else _abs(x)


@op
def sign(x: Operand) -> Tensor:
    """Apply numpy's `sign` to each entry."""
    x = tensor(x)
    return minimum(x, 1) if x.dtype.kind == "u" else _sign(x)


@op
def floor(x: Operand) -> Tensor:
    """Apply numpy's `floor` to each entry."""
    x = tensor(x)
    return _floor(x) if x.dtype in FLOATS else x


@op
def ceil(x: Operand) -> Tensor:
    """Apply numpy's `ceil` to each entry."""
    x = tensor(x)
    return _ceil(x) if x.dtype in FLOATS else x


def _round_half_to_even(x: Tensor) -> Tensor:
    magnitude = abs(x)
    below = floor(magnitude)
    fraction, is_odd = magnitude - below, floor(below / 2) * 2 != below
    return sign(x) * where((fraction > 0.5) | ((fraction == 0.5) & is_odd), below + 1, below)


@op
def round(x: Operand, decimals: int = 0) -> Tensor:
    """Round to the nearest multiple of 10 ** -decimals. A tie goes to the even one."""
    x = tensor(x)
    if not isinstance(decimals, int | np.integer) or not -38 <= decimals <= 38:
        raise Error(f"decimals is a Python integer from -38 to 38, not {decimals!r}")
    if x.dtype not in FLOATS:
        if decimals < 0:
            raise Error(f"cannot round {x} to {decimals} decimals: convert it to floats with .astype")
        return x
    wide, scale = x.astype(dtypes.float32), 10.0 ** math.fabs(decimals)
    if not decimals:
        return _round_half_to_even(wide).astype(x.dtype)
    whole = _round_half_to_even(wide * scale if decimals > 0 else wide / scale)
    rounded = whole / scale if decimals > 0 else whole * scale
    return where(isfinite(whole), rounded, wide).astype(x.dtype)


@op
def log1p(x: Operand) -> Tensor:
    """Compute log(1 + x) without cancellation near 0."""
    # Neuron has no such operation, so near 0 it is the series of 2 atanh(x / (2 + x)).
    (x,) = typed("log1p", "floats", x)
    wide = x.astype(dtypes.float32)
    s = wide / (2 + wide)
    series = 2 * s * (1 + s**2 * (1 / 3 + s**2 * (1 / 5 + s**2 / 7)))
    return where(abs(wide) < 0.25, series, log(1 + wide)).astype(x.dtype)


@op
def expm1(x: Operand) -> Tensor:
    """Compute exp(x) - 1 without cancellation near 0."""
    (x,) = typed("expm1", "floats", x)
    wide = x.astype(dtypes.float32)
    return (tanh(wide / 2) * (exp(wide) + 1)).astype(x.dtype)


@op
def logical_and(a: Operand, b: Operand) -> Tensor:
    """Apply numpy's `logical_and` to each entry."""
    return astype(a, bool) & astype(b, bool)


@op
def logical_or(a: Operand, b: Operand) -> Tensor:
    """Apply numpy's `logical_or` to each entry."""
    return astype(a, bool) | astype(b, bool)


@op
def logical_not(x: Operand) -> Tensor:
    """Apply numpy's `logical_not` to each entry."""
    return ~astype(x, bool)


@op
def add(a: Operand, b: Operand) -> Tensor:
    """Apply numpy's `add` to each entry."""
    a, b = typed("add", "numbers", a, b)
    if not (a.partial or b.partial) or a.sharding or b.sharding:
        return _apply("add", [a, b])
    shape = common_shape(a, b)
    a, b = broadcast_to(a, shape), broadcast_to(b, shape)
    if not (a.partial or b.partial):  # Broadcasting has all-reduced them.
        return _apply("add", [a, b])
    total = copy.copy(a)
    total.trace = current()
    total.partial, total.reduced = add_terms(a.partial, b.partial), add_terms(a.reduced, b.reduced)
    return total


def _signs_differ(remainder: Tensor, divisor: Tensor) -> Tensor:
    return (remainder != 0) & ((remainder < 0) != (divisor < 0))


def _zero_where_undefined(result: Tensor, divisor: Operand) -> Tensor:
    """numpy's integer quotient and remainder by 0 are both 0, where XLA's are -1 and the dividend."""
    if result.dtype in FLOATS or (isinstance(divisor, int | np.integer) and divisor):
        return result
    return where(equal(divisor, 0), 0, result)


@op
def remainder(a: Operand, b: Operand) -> Tensor:
    """Compute `a % b`, which has the sign of `b`. For integers, a divisor of 0 gives 0."""
    x, y = typed("remainder", "numbers", a, b)
    truncated = _apply("remainder", [x, y])  # XLA's has the sign of x, and numpy's that of y.
    return _zero_where_undefined(where(_signs_differ(truncated, y), truncated + y, truncated), b)


@op
def floor_divide(a: Operand, b: Operand) -> Tensor:
    """Compute `a // b`, which rounds down. For integers, a divisor of 0 gives 0."""
    x, y = typed("floor_divide", "numbers", a, b)
    truncated = _apply("remainder", [x, y])
    quotient = _apply("divide", [x - truncated, y])
    if x.dtype in FLOATS:
        quotient = floor(quotient + 0.5)
        return where(y == 0, x / y, where(_signs_differ(truncated, y), quotient - 1, quotient))
    return _zero_where_undefined(where(_signs_differ(truncated, y), quotient - 1, quotient), b)


def _integer_power(base: Tensor, exponent: Tensor, bits: int) -> Tensor:
    """Square and multiply over the exponent's low `bits`. XLA's own power reads only six of them."""
    result, squared = where((exponent & 1) != 0, base, 1), base
    for bit in range(1, bits):
        squared = squared * squared
        result = result * where((exponent & (1 << bit)) != 0, squared, 1)
    return where((exponent < 0) & (abs(base) != 1), 0, result)


@op
def power(a: Operand, b: Operand) -> Tensor:
    """Compute `a ** b`. For a negative power of an integer, convert it to a float first."""
    if type(b) is int and b in (2, 3):
        return square(a) * a if b == 3 else square(a)
    base, exponent = typed("power", "numbers", a, b)
    if base.dtype in FLOATS:
        return _apply("power", [base, exponent])
    largest = int(b if isinstance(b, int | np.integer) else dtypes.limits(base.dtype)[1])
    if largest < 0:
        raise Error(f"{base} has no negative power, as it holds integers: convert with .astype")
    common_shape(base, exponent)  # This raises if they do not broadcast.
    return _integer_power(base, exponent, largest.bit_length())


def _shift_factor(shift: Operand, dtype: dtypes.DType, limit: int) -> tuple[Tensor, Tensor]:
    """Return whether `shift` is in `range(limit)`, and a factor: 2 ** shift where it is, and else 1."""
    if isinstance(shift, int | np.integer):
        fits = 0 <= shift < limit
        return tensor(fits), tensor(np.array(1 << int(shift) if fits else 1).astype(dtype))
    count = astype(shift, dtype)
    is_in_range = (count >= 0) & (count < limit)
    return is_in_range, _integer_power(
        tensor(2, dtype), where(is_in_range, count, 0), (limit - 1).bit_length()
    )


@op
def left_shift(a: Operand, b: Operand) -> Tensor:
    """Compute `a << b` by multiplying, as Neuron is not known to shift. A shift out of range gives 0."""
    x, y = typed("left_shift", "integers", a, b)
    common_shape(x, y)  # This raises if they do not broadcast.
    is_in_range, factor = _shift_factor(b, x.dtype, 8 * x.dtype.itemsize)
    return where(is_in_range, x * factor, 0)


@op
def right_shift(a: Operand, b: Operand) -> Tensor:
    """Compute `a >> b` by dividing. A shift out of range leaves only the sign: 0 or -1."""
    x, y = typed("right_shift", "integers", a, b)
    common_shape(x, y)
    is_in_range, factor = _shift_factor(b, x.dtype, dtypes.limits(x.dtype)[1].bit_length())
    # Inverting a negative number before and after makes the division round down, and not towards 0.
    sign_bits = minimum(sign(x), 0)
    bits = x ^ sign_bits
    # Neuron may divide in float32, which holds each half of the bits exactly.
    low = bits & (2 ** (4 * x.dtype.itemsize) - 1)
    shifted = _apply("divide", [bits ^ low, factor]) | _apply("divide", [low, factor])
    return where(is_in_range, shifted, 0) ^ sign_bits


@op
def square(x: Operand) -> Tensor:
    """Apply numpy's `square` to each entry."""
    return multiply(x, x)


@op
def clip(x: Operand, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Limit each entry to the range from `min` to `max`. A bound that is None does not apply."""
    x = tensor(x) if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


@op
def isfinite(x: Operand) -> Tensor:
    """Apply numpy's `isfinite` to each entry."""
    (x,) = typed("isfinite", "floats", x)
    return less_equal(abs(x), dtypes.limits(x.dtype)[1])


@op
def isnan(x: Operand) -> Tensor:
    """Apply numpy's `isnan` to each entry."""
    return not_equal(x, x)


@op
def where(condition: Operand, a: Operand, b: Operand) -> Tensor:
    """Take each entry from `a` where the bool `condition` is true, and from `b` elsewhere."""
    condition = tensor(condition)
    if condition.dtype != dtypes.bool_:
        raise Error(f"where needs a bool condition, not {condition}")
    a, b = promoted(a, b)
    return _apply("select", [condition, a, b])
