"""What a model's programs take of each core's memory."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from nxgraph.backends.neuron.hardware import GIB, Instance
from nxgraph.errors import Error
from nxgraph.graph.node import total_bytes
from nxgraph.graph.recipes import weight_bytes
from nxgraph.hlo import Module

# An allowance for code, scratch space and the runtime. Only the compiler knows the true figure.
WORKING_BYTES = GIB


def readable(count: float) -> str:
    unit = min(3, int(math.log(max(abs(count), 1), 1024)))
    return f"{count / 1024**unit:,.{2 if unit else 0}f} {('B', 'KiB', 'MiB', 'GiB')[unit]}"


class Footprint(NamedTuple):
    weights: int
    cache: int

    @staticmethod
    def of(modules: Sequence[Module]) -> "Footprint":
        """Programs share their weights, and their aliased inputs are the one KV cache."""
        caches = (total_bytes(m.inputs[n] for n in m.aliases.values()) for m in modules)
        return Footprint(weight_bytes(*(m.weights for m in modules)), max(caches, default=0))

    @property
    def total(self) -> int:
        return self.weights + self.cache + WORKING_BYTES


class DoesNotFit(Error):
    """Only a caller that has the model's config can tell what would fit, so this carries the room."""

    def __init__(self, footprint: Footprint, instance: Instance, free: int) -> None:
        others = " that other models leave free" if free < instance.chip.memory else ""
        super().__init__(
            f"the model does not fit {instance.name}: each core needs {readable(footprint.weights)} for "
            f"weights, {readable(footprint.cache)} for the KV cache and {readable(WORKING_BYTES)} to work "
            f"in, and has {readable(free)}{others}"
        )
        self.instance, self.free = instance, free
