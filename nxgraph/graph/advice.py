"""What to write in place of a name that numpy, JAX or PyTorch has and the DSL lacks."""

import difflib
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

import numpy as np

from nxgraph.errors import Error
from nxgraph.graph.trace import mistake

_ADVICE = {
    name: advice
    for names, advice in {
        # Making tensors
        "array tensor as_tensor from_numpy asanyarray": "write nx.asarray(x)",
        "ndarray Array": "the type is nx.Tensor",
        "empty empty_like new_zeros new_ones new_full": "write nx.zeros, nx.zeros_like or nx.full",
        "linspace logspace geomspace tri indices finfo iinfo e": "write np.{name}, which mixes with tensors",
        "identity": "write nx.eye(n)",
        "meshgrid": "broadcast instead, as in a[:, None] + b",
        "random rand randn dropout": "a traced function is pure, so draw with numpy and pass the array in",
        # Types
        "float64 double float_": "Neuron has no 64-bit types, so use nx.float32",
        "int64 uint64 int16 uint16 long intp": "the integer for indices and counts is nx.int32",
        "int8 uint8 uint32 bool bool_": 'name the type as a string, as in x.astype("{name}")',
        "to type type_as float half int cast": 'write x.astype(dtype), as in x.astype("float32")',
        "complex64 complex128 real imag conj polar fft": "tensors are real, so keep the two parts apart",
        # Shapes
        "view view_as unflatten": "write x.reshape(shape)",
        "ravel": "write x.flatten()",
        "unsqueeze": "write x[:, None] or nx.expand_dims(x, axis)",
        "permute permute_dims": "write x.transpose(axes)",
        "t mT matrix_transpose": "write x.swapaxes(-1, -2)",
        "movedim": "write nx.moveaxis(x, source, destination)",
        "expand expand_as": "write nx.broadcast_to(x, shape)",
        "repeat_interleave": "write nx.repeat(x, repeats, axis)",
        "repeat": "write nx.repeat(x, repeats, axis), or nx.tile(x, reps) for PyTorch's repeat",
        "cat concat hstack vstack append": "write nx.concatenate(tensors, axis)",
        "split array_split hsplit vsplit": "write nx.chunk(x, parts, axis), or slice it",
        "unbind unstack": "write list(nx.moveaxis(x, axis, 0))",
        "dim": "write x.ndim",
        "numel": "write x.size",
        "contiguous clone copy detach cpu cuda device": "leave it out, as tensors are immutable",
        "numpy": "a tensor has no value while tracing, so return it, or read it with nx.tap",
        # Indexing
        "gather": "write nx.take_along_axis(x, indices, axis)",
        "index_select": "write nx.take(x, indices, axis)",
        "at put put_along_axis index_put scatter_": "write nx.scatter(x, indices, values), or nx.where",
        "masked_fill masked_fill_ select": "write nx.where(mask, value, x)",
        "nonzero argwhere unique masked_select": "shapes are static, so mask with nx.where",
        "diag diagonal trace": 'write nx.einsum("ii->i", x) for a diagonal, or nx.eye(n) * v to make one',
        "diff": "write x[1:] - x[:-1]",
        # Ordering and counting
        "sort argsort partition argpartition": "Neuron cannot sort, so use nx.top_k(x, k), which gives "
        "the greatest values in order and their indices",
        "topk": "write nx.top_k(x, k)",
        "amax amin": "write x.max(axis) or x.min(axis)",
        "searchsorted digitize bucketize": "write (edges < x[..., None]).sum(-1)",
        "bincount": "write nx.one_hot(x, n).sum(0)",
        "count_nonzero": "write (x != 0).sum(axis)",
        # Arithmetic
        "dot mm bmm": "write a @ b",
        "inner vdot vecdot tensordot": 'write nx.einsum, as in nx.einsum("...i,...i->...", a, b)',
        "linalg norm solve inv": "there are nx.solve_triangular and nx.einsum, and a norm is "
        "nx.sqrt((x * x).sum(axis))",
        "convolve conv1d": "over tokens write nn.causal_conv, and elsewhere add up shifted slices",
        "absolute fabs": "write abs(x)",
        "mul sub div neg mod pow true_divide reciprocal": "use the operators + - * / % and **",
        "clamp clamp_min clamp_max": "write x.clip(min, max)",
        "rint around": "write nx.round(x)",
        "trunc fix": "write nx.sign(x) * nx.floor(abs(x))",
        "exp2": "write 2.0 ** x",
        "log2 log10": "write nx.log(x) / math.log(base)",
        "tan": "write nx.sin(x) / nx.cos(x)",
        "expit": "write nx.sigmoid(x)",
        "log_sigmoid logsigmoid": "write -nx.softplus(-x)",
        "isinf": "write abs(x) == nx.inf",
        "nan_to_num": "write nx.where(nx.isnan(x), 0, x)",
        "logical_xor": "write a ^ b",
        # Control flow
        "cond switch": "there is no branch on a value, so compute both sides and choose with nx.where",
        "scan while_loop fori_loop": "write a Python `for`, or cache.scan for a recurrence over tokens",
        "vmap vectorize": "operations broadcast, so add a leading axis",
    }.items()
    for name in names.split()
}
_GENERAL = "docs/dsl.md lists the operations to build it from"


class MissingName(Error, AttributeError):
    """A name that the DSL lacks. As an AttributeError, it lets `hasattr`, `copy` and `pickle` work."""


def _exported(module: str) -> Sequence[str]:
    """The names of a package that is built on this one, or none while it is being imported."""
    return getattr(sys.modules.get(module), "__all__", ())


def _advice(name: str, known: Sequence[str]) -> str:
    """Say what to write for `name`. It may be a misspelling of one of the `known` names."""
    if name in _ADVICE:
        return _ADVICE[name].format(name=name)
    for prefix, module in ("nx", "nxgraph"), ("nn", "nxgraph.nn"):
        if name in _exported(module):
            return f"write {prefix}.{name}"
    if name in vars(np):
        return f"{_GENERAL}, and numpy can compute what depends on no tensor"
    similar = difflib.get_close_matches(name, known, 1)
    return f"did you mean {similar[0]}?" if similar else _GENERAL


def missing(problem: str, name: str, known: Sequence[str] = ()) -> MissingName:
    """Create the error for a missing name, with advice and the user's current line."""
    located = mistake(f"{problem}: {_advice(name, known)}")
    error = MissingName(*located.args)
    error.location = located.location
    return error


def module_getattr(module: str, prefix: str) -> Callable[[str], NoReturn]:
    """Make the `__getattr__` of a module that users call `prefix`."""

    def __getattr__(name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        raise missing(f"there is no {prefix}.{name}", name, _exported(module))

    return __getattr__
