"""Running batches. This package owns the weights, the pools and the compiled programs."""

from nxgraph.runner.compiled import MissingProgram
from nxgraph.runner.runner import Runner

__all__ = ["MissingProgram", "Runner"]
