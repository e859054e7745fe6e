"""Weights that are not quantised."""

from nxgraph.graph.dtypes import DType
from nxgraph.graph.node import Spec
from nxgraph.graph.tensor import Tensor
from nxgraph.quant.format import Format, Matrix, Tensors
from nxgraph.quant.source import MatrixSource


class Floats(Format):
    """One tensor, in the compute type or in the checkpoint's 16-bit type."""

    name = "float"
    rounding = 0.0

    def specs(self, matrix: Spec) -> dict[str, Spec]:
        return {"weight": matrix}

    def load(self, source: MatrixSource) -> Matrix:
        return self.wrap(source.floats())

    def wrap(self, weight: Tensor) -> Matrix:
        return Matrix(self, {"weight": weight})

    def dequantize(self, tensors: Tensors, inputs: int, dtype: DType) -> Tensor:
        return tensors["weight"].astype(dtype)


FLOATS = Floats()
