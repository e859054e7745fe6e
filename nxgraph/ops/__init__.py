"""The numpy-like operations on tensors, which check their arguments and propagate shardings.

They are built on `graph.primitives`. Each module uses only those before it in this order, whether by an
import or through a Tensor's methods: collectives, broadcasting, elementwise, shapes, indexing, reduction,
contraction, linalg, special.
"""
