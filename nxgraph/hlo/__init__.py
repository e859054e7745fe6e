"""From a graph and a target to one per-device HloModuleProto."""

from nxgraph.hlo.module import Module, Target, lower

__all__ = ["Module", "Target", "lower"]
