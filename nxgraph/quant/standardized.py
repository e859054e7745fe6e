"""Formats that quantise a matrix after standardising its columns."""

from abc import abstractmethod

from nxgraph.graph.dtypes import DType, float32
from nxgraph.graph.tensor import Tensor
from nxgraph.ops.contraction import einsum
from nxgraph.quant.format import OnlineFormat, Tensors


class Standardized(OnlineFormat):
    """A matrix is `means + deviations * standardized`, with a mean and a deviation per input."""

    per_input = ("means", "deviations")

    @abstractmethod
    def standardized(self, tensors: Tensors, inputs: int, dtype: DType) -> Tensor:
        """The matrix before its columns are scaled and shifted."""

    def dequantize(self, tensors: Tensors, inputs: int, dtype: DType) -> Tensor:
        means, deviations = (tensors[name][..., None, :] for name in self.per_input)
        return (means + deviations * self.standardized(tensors, inputs, float32)).astype(dtype)

    def multiply(self, x: Tensor, tensors: Tensors) -> Tensor:
        wide, matrix = x.astype(float32), self.standardized(tensors, x.shape[1], x.dtype)
        y = einsum("tk,nk->tn", (wide * tensors["deviations"]).astype(x.dtype), matrix, dtype=float32)
        return y + (wide * tensors["means"]).sum(-1, keepdims=True)
