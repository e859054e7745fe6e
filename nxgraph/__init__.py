"""Language models as pure functions over XLA HLO."""

from nxgraph import nn
from nxgraph.errors import Error
from nxgraph.jitting import jit
from nxgraph.loading import from_config, load
from nxgraph.model import Model
from nxgraph.registry import Config, Forward, architecture
from nxgraph.completion import Completion, Generation
from nxgraph.graph.contraction import einsum, matmul
from nxgraph.graph.devices import replicate, shard
from nxgraph.graph.dtypes import bfloat16, float16, float32, int32
from nxgraph.graph.elementwise import abs, add, astype, bitwise_and, bitwise_or, bitwise_xor, ceil, clip, cos, divide, equal, erf, exp, floor, floor_divide, greater, greater_equal, invert, isfinite, isnan, less, less_equal, log, maximum, minimum, multiply, negative, not_equal, power, remainder, rsqrt, sigmoid, sign, sin, sqrt, square, subtract, tanh, where
from nxgraph.graph.indexing import scatter, take, take_along_axis
from nxgraph.graph.reduction import all, any, argmax, argmin, cumsum, max, mean, min, prod, sum, top_k, var
from nxgraph.graph.shapes import arange, asarray, broadcast_to, chunk, concatenate, expand_dims, flip, full, ones, pad, repeat, reshape, squeeze, stack, swapaxes, transpose, zeros
from nxgraph.graph.sharding import heads, split
from nxgraph.graph.tensor import Tensor, tap
from nxgraph.graph.weights import Weights

# fmt: off
__all__ = [
    "Completion", "Config", "Error", "Forward", "Generation", "from_config", "Model", "Tensor", "Weights", "abs", "add", "all", "any",
    "arange", "architecture", "argmax", "argmin", "asarray", "astype", "bfloat16", "bitwise_and",
    "bitwise_or", "bitwise_xor", "broadcast_to", "ceil", "chunk", "clip", "concatenate", "cos", "cumsum",
    "divide", "einsum", "equal", "erf", "exp", "expand_dims", "flip", "float16", "float32", "floor",
    "floor_divide", "full", "greater", "greater_equal", "heads", "int32", "invert", "isfinite", "isnan",
    "jit", "less", "less_equal", "load", "log", "matmul", "max", "maximum", "mean", "min", "minimum",
    "multiply", "negative", "nn", "not_equal", "ones", "pad", "power", "prod", "remainder", "repeat",
    "replicate", "reshape", "rsqrt", "scatter", "shard", "sigmoid", "sign", "sin", "split", "sqrt",
    "square", "squeeze", "stack", "subtract", "sum", "swapaxes", "take", "take_along_axis", "tanh", "tap",
    "top_k", "transpose", "var", "where", "zeros",
]
# fmt: on
