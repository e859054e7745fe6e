"""Nodes, primitives, tensors and tracing.

A Tensor has the global shape and the sharding that users see. It wraps a Node of the per-device graph, so
tracing inserts the collectives, and lowering only writes the nodes as HLO.
"""
