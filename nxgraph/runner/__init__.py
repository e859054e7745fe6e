"""Running batches. This package owns the weights, the pools and the compiled programs."""

from nxgraph.runner.runner import Runner

__all__ = ["Runner"]
