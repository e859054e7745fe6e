"""Running batches. This package owns the weights, the pools and the compiled programs."""

from nxgraph.runner.runner import MissingProgram, Runner

__all__ = ["MissingProgram", "Runner"]
