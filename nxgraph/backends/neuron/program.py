"""A NEFF, loaded on every rank."""

import contextlib
import weakref
from collections.abc import Sequence
from ctypes import c_void_p

import numpy as np

from nxgraph.backends.neuron import nrt
from nxgraph.backends.neuron.cores import Cores
from nxgraph.backends.neuron.tensors import Buffer, Tensors, TensorSets
from nxgraph.errors import Error
from nxgraph.graph.dtypes import Array
from nxgraph.graph.node import Spec
from nxgraph.hlo import Module

_ALIAS_SUFFIX = ".must_alias_input"  # the compiler may add it to the name of an aliased input
_ANY_COUNT = -1  # for a deprecated argument


def _has_collectives(module: Module) -> bool:
    return any(instruction.replica_groups for instruction in module.parsed().computations[-1].instructions)


class Program:
    def __init__(self, cores: Cores, module: Module, neff: bytes, owner: object) -> None:
        self._cores, self._name, self._aliases = cores, module.name, module.aliases
        self._owner = owner  # This keeps the backend alive, as its finalizer closes the cores.
        self._input_specs, self._output_specs = [*module.inputs, *module.weights.values()], module.outputs
        self._collective = collective = module.tp > 1 and _has_collectives(module)
        self._models = models = [c_void_p() for _ in cores.ids]
        self._sets = sets = TensorSets(cores), TensorSets(cores)
        self._staging: dict[int, Tensors] = {}  # for the inputs that come from the host
        self._results: list[dict[Tensors, weakref.ref[Buffer]]] = [{} for _ in module.outputs]

        def load(rank: int) -> None:
            ranks = (rank, cores.tp) if collective else ()
            function = cores.nrt.nrt_load_collectives if collective else cores.nrt.nrt_load
            function(neff, len(neff), cores.ids[rank], _ANY_COUNT, *ranks, models[rank])

        def unload() -> None:
            for named in sets:
                named.destroy()
            for model in filter(None, models):
                cores.nrt.nrt_unload(model)

        cores.own(self, unload)
        with self._collective_lock():
            cores.each(module.name, load)
        sizes = nrt.tensor_sizes(cores.nrt, models[0])
        self._inputs = self._indices(sizes, nrt.INPUT, "input", self._input_specs)
        self._outputs = self._indices(sizes, nrt.OUTPUT, "output", self._output_specs)
        if missing := set(range(len(module.outputs))) - {*self._outputs.values(), *module.aliases}:
            raise Error(f"the NEFF of {self._name} lacks output{min(missing)}")

    def _indices(
        self, sizes: dict[tuple[int, str], int], usage: int, prefix: str, specs: Sequence[Spec]
    ) -> dict[bytes, int]:
        """The index in `specs` of each tensor that the NEFF names. A NEFF may leave out an unused input."""
        by_name, indices = {f"{prefix}{n}": n for n in range(len(specs))}, {}
        for name in [name for kind, name in sizes if kind == usage]:
            n = by_name.get(name.removesuffix(_ALIAS_SUFFIX))
            if n is None or sizes[usage, name] != specs[n].nbytes:
                expected = "no such tensor" if n is None else f"{specs[n]}"
                raise Error(
                    f"the NEFF of {self._name} has an {prefix} {name!r} of {sizes[usage, name]} bytes, "
                    f"where its module has {expected}"
                )
            indices[name.encode()] = n
        return indices

    def _collective_lock(self) -> contextlib.AbstractContextManager[object]:
        return self._cores.runtime.collective_lock if self._collective else contextlib.nullcontext()

    def _input(self, n: int, argument: Buffer | Array) -> Buffer:
        if isinstance(argument, Buffer):
            return argument
        if n in self._aliases.values():  # It becomes an output, so it cannot be a staging tensor.
            return Buffer(Tensors(self._cores, self._input_specs[n]))
        if n not in self._staging:
            self._staging[n] = Tensors(self._cores, self._input_specs[n])
        return Buffer(self._staging[n])

    def _output(self, n: int) -> Buffer:
        idle = (tensors for tensors, holder in self._results[n].items() if holder() is None)
        buffer = Buffer(next(idle, None) or Tensors(self._cores, self._output_specs[n]))
        self._results[n][buffer.tensors] = weakref.ref(buffer)
        return buffer

    def __call__(self, arguments: Sequence[Buffer | Array]) -> list[Buffer]:
        cores = self._cores
        with cores.held():
            cores.runtime.require_healthy()
            inputs = [self._input(n, argument) for n, argument in enumerate(arguments)]
            outputs = [
                inputs[self._aliases[n]] if n in self._aliases else self._output(n)
                for n in range(len(self._output_specs))
            ]
            fed = [(inputs[n].tensors, x) for n, x in enumerate(arguments) if isinstance(x, np.ndarray)]
            reads = self._sets[0].bind({name: inputs[n].tensors for name, n in self._inputs.items()})
            writes = self._sets[1].bind({name: outputs[n].tensors for name, n in self._outputs.items()})

            def feed(rank: int) -> None:
                for tensors, array in fed:
                    tensors.write(rank, array)

            # Feed every rank first, so that none waits in a collective for a rank whose write failed.
            cores.each(self._name, feed)
            with self._collective_lock():
                execute = cores.nrt.nrt_execute
                cores.each(self._name, lambda rank: execute(self._models[rank], reads[rank], writes[rank]))
            return outputs
