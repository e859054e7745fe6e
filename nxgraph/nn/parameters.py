"""A layer takes its parameters from a checkpoint's `Weights`, or from a plain dict of arrays."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from nxgraph.errors import Error
from nxgraph.graph import recipes
from nxgraph.graph.dtypes import DType
from nxgraph.graph.node import Shape
from nxgraph.graph.recipes import Init
from nxgraph.graph.sharding import Sharding
from nxgraph.graph.tensor import Tensor, tensor
from nxgraph.graph.weights import Weights, placed
from nxgraph.ops import collectives

Parameters: TypeAlias = Weights | Mapping[str, Any]


def given(w: Mapping[str, Any], name: str, shape: Shape) -> Tensor:
    if not isinstance(w, Mapping) or name not in w:
        raise Error(f"a layer's first argument is the model's weights, or a dict with {name!r}")
    if (value := tensor(w[name])).shape != shape:
        raise Error(f"{name!r} is {value}, but the layer needs the shape {list(shape)}")
    return value


def parameter(
    w: Parameters, name: str, shape: Shape, sharding: Sharding | None, dtype: DType, init: Init
) -> Tensor:
    """A parameter whose first axis is split as `sharding` splits its axis."""
    sharding = sharding and sharding.at(0)
    if isinstance(w, Weights):
        return placed(w.declare(name, shape, init), shape, sharding, dtype)
    value = given(w, name, shape).astype(dtype)
    return collectives.resharded(value, sharding) if sharding else value


def window(source: recipes.Source, axis: int, span: range, whole: int) -> recipes.Source:
    """One part of a fused tensor."""
    return source if len(span) == whole else recipes.Derived(_cut, (source,), (axis, span.start, span.stop))


def _cut(array: Any, axis: int, start: int, stop: int) -> Any:
    return array[(slice(None),) * axis + (slice(start, stop),)]


def spans(sizes: Sequence[int]) -> list[range]:
    return [range(sum(sizes[:n]), sum(sizes[: n + 1])) for n in range(len(sizes))]
