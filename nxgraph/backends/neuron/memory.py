"""How much of each core's memory a model takes, and whether it fits."""

from collections.abc import Sequence
from typing import NamedTuple

from nxgraph.backends.neuron.hardware import GIB, Instance
from nxgraph.errors import Error
from nxgraph.graph.node import total_bytes
from nxgraph.graph.recipes import weight_bytes
from nxgraph.hlo import Module
from nxgraph.util.units import format_bytes

# An allowance for code, scratch space and the runtime. Only the compiler knows the true figure.
WORKING_BYTES = GIB


def format_size(count: int) -> str:
    """Format a size in binary units, as AWS states Neuron's memory."""
    return format_bytes(count, binary=True)


class Footprint(NamedTuple):
    """The bytes that a model takes per core."""

    weights: int
    cache: int

    @staticmethod
    def of(modules: Sequence[Module]) -> "Footprint":
        """Measure a model's programs. They share their weights and their aliased inputs, the KV cache."""
        caches = (total_bytes(m.inputs[n] for n in m.aliases.values()) for m in modules)
        return Footprint(weight_bytes(*(m.weights for m in modules)), max(caches, default=0))

    @property
    def total(self) -> int:
        return self.weights + self.cache + WORKING_BYTES

    def cache_room(self, free: int) -> int:
        """How many of `free` bytes are left for the KV cache. This is negative if the weights do not fit."""
        return free - self.weights - WORKING_BYTES

    def fits(self, free: int) -> bool:
        return self.total <= free

    def require_fit(self, instance: Instance, used: int = 0) -> None:
        """Raise unless this fits beside other models that take `used` bytes per core."""
        free = instance.chip.memory - used
        if not self.fits(free):
            raise DoesNotFit(self, instance, free)


class DoesNotFit(Error):
    """The model is too large. A caller that has its config uses `instance` and `free` to add advice."""

    def __init__(self, footprint: Footprint, instance: Instance, free: int) -> None:
        others = " that other models leave free" if free < instance.chip.memory else ""
        super().__init__(
            f"the model does not fit {instance.name}: each core needs {format_size(footprint.weights)} for "
            f"weights, {format_size(footprint.cache)} for the KV cache and {format_size(WORKING_BYTES)} of "
            f"working space, and has {format_size(free)}{others}"
        )
        self.instance, self.free = instance, free
