"""Writing a graph as the HloModuleProto that each device of a target runs."""

from nxgraph.hlo.module import Module, Target, lower

__all__ = ["Module", "Target", "lower"]
