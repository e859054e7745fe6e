"""Tensors, primitives and tracing.

A Tensor has the logical type that users see. Behind it stands a Node of the per-device graph, so
sharding is settled while tracing and lowering only writes the nodes down.
"""

from nxgraph.graph import tensor as tensor  # first, as it and the operations import each other
