"""The interface of a weight format. A new format is one subclass, and one entry in `quant.FORMATS`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from nxgraph.graph.dtypes import Array, DType
from nxgraph.graph.node import Spec, total_bytes
from nxgraph.graph.recipes import derive_many
from nxgraph.graph.tensor import Tensor
from nxgraph.quant.source import MatrixSource

Tensors: TypeAlias = Mapping[str, Tensor]
# Gathers the wanted rows of a tensor, and converts them to a type.
LookUp: TypeAlias = Callable[[Tensor, DType], Tensor]


@dataclass(frozen=True)
class Format(ABC):
    """How a matrix of shape [outputs, inputs] is held on the devices, as one or more named tensors.

    One tensor is named "weight" and has a row per output. With experts, every tensor has them as its first
    axis. The names become operands of the linear composites, and the format becomes their `format`
    attribute. A backend uses a kernel only for a format that it knows, and otherwise runs `dequantize`.
    """

    name: ClassVar[str]
    rounding: ClassVar[float]  # the step between neighbouring values, relative to the largest in a group

    @abstractmethod
    def specs(self, matrix: Spec) -> dict[str, Spec]:
        """The tensors that hold a matrix of this shape and float type."""

    @abstractmethod
    def load(self, source: MatrixSource) -> Matrix:
        """Declare a matrix's tensors in the checkpoint, and shard them.

        The result may have another format, as for a layer that a checkpoint leaves unquantised.
        """

    @abstractmethod
    def dequantize(self, tensors: Tensors, inputs: int, dtype: DType) -> Tensor:
        """The matrix as [..., outputs, inputs], computed with portable operations."""

    def load_table(self, source: MatrixSource) -> Matrix:
        """Like `load`, for an embedding or a head. Tied ones share their buffers."""
        return self.load(source)

    def nbytes(self, matrix: Spec) -> int:
        """The bytes that a matrix takes in this format."""
        return total_bytes(self.specs(matrix).values())


class OnlineFormat(Format):
    """A format that loading makes from a float checkpoint, which the `quantize` option can name.

    Each device's shard is quantised on its own, so any split is allowed.
    """

    @abstractmethod
    def quantize(self, matrix: Array) -> tuple[Array, ...]:
        """Compute the tensors of [..., outputs, inputs] on the host, in the order of `specs`."""

    def load(self, source: MatrixSource) -> Matrix:
        floats = source.floats()
        return Matrix(self, derived(floats, self.quantize, self.specs(floats.node.spec)))


def derived(
    weight: Tensor, function: Callable[[Array], tuple[Array, ...]], specs: Mapping[str, Spec]
) -> dict[str, Tensor]:
    """The weights that one call of `function` makes from `weight` while loading."""
    return dict(zip(specs, map(Tensor, derive_many(weight.node, function, specs.values())), strict=True))


@dataclass(frozen=True, eq=False)
class Matrix:
    """Each device's part of a layer's matrix, in some format."""

    format: Format
    tensors: Tensors

    def multiply(self, x: Tensor, product: Callable[[Tensor], Tensor]) -> Tensor:
        """Compute a dense `x @ matrix.T`. `product` multiplies its argument by the dequantised tensors."""
        return product(x)

    def rows(self, look_up: LookUp, inputs: int, dtype: DType) -> Tensor:
        """Dequantise only the rows that `look_up` gathers. This needs a row per output in every tensor."""
        gathered = {name: look_up(tensor, tensor.dtype) for name, tensor in self.tensors.items()}
        return self.format.dequantize(gathered, inputs, dtype)
