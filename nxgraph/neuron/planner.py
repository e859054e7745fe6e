"""Estimates of a model's memory and decoding speed on a Neuron instance, by arithmetic alone."""

import math
from collections import defaultdict
from dataclasses import dataclass

from nxgraph.api.neuron_fit import ProgramsWith, advice, max_kv_tokens
from nxgraph.backends.neuron.hardware import Instance
from nxgraph.backends.neuron.memory import WORKING_BYTES, Footprint, format_size
from nxgraph.hlo import Module
from nxgraph.nn.state import SNAPSHOTS


@dataclass(frozen=True, repr=False)
class Estimate:
    """Sizes are in bytes per core. Nothing here is measured."""

    instance: str
    tp: int
    dtype: str
    memory: int
    weights: int
    working: int
    cache: int
    kv_tokens: int
    room: int  # for the KV cache
    room_tokens: int  # the largest `kv_tokens` that fits in `room`
    decode_bound: float  # tokens per second for one sequence, if a step did nothing but read its weights
    advice: str = ""  # what would fit, if this does not
    state: int = 0  # the part of `cache` that holds recurrent states

    @property
    def fits(self) -> bool:
        return Footprint(self.weights, self.cache).fits(self.memory)

    def __repr__(self) -> str:
        rows = {
            "memory": format_size(self.memory),
            "weights": format_size(self.weights),
            "working space": f"{format_size(self.working)} (an allowance)",
            "room for KV": f"{format_size(max(self.room, 0))}, or {self.room_tokens:,} tokens",
            "KV cache": f"{format_size(self.cache - self.state)}, for {self.kv_tokens:,} tokens",
            **({"state": f"{format_size(self.state)} in recurrent slots"} if self.state else {}),
            "fits": "yes" if self.fits else f"no. {self.advice}",
            "decode": f"at most {self.decode_bound:,.0f} tokens/s per sequence, by memory bandwidth",
        }
        title = f"Estimate, not a measurement, for each core of {self.instance}, tp={self.tp}, {self.dtype}:"
        return "\n".join([title, *(f"  {name:<14} {value}" for name, value in rows.items())])


def _bytes_read(module: Module) -> float:
    """The bytes of weights that one run reads. It reads only the gathered rows of an embedding."""
    instructions, users = module.parsed().computations[-1].instructions, defaultdict(list)
    for instruction in instructions:
        for operand in instruction.operand_ids:
            users[operand].append(instruction)
    parameters = [instruction for instruction in instructions if instruction.opcode == "parameter"]
    total = 0.0
    for parameter, spec in zip(parameters[len(module.inputs) :], module.weights.values(), strict=True):
        entries = math.prod(spec.shape)
        read = sum(
            math.prod(u.shape.dimensions) if u.opcode == "gather" else entries for u in users[parameter.id]
        )
        total += spec.nbytes * min(1, read / entries)
    return total


def estimate(programs_with: ProgramsWith, instance: Instance) -> Estimate:
    programs = programs_with()
    modules, chip = programs.for_decoding(), instance.chip
    footprint = Footprint.of(modules)
    room = footprint.cache_room(chip.memory)
    return Estimate(
        instance=instance.name,
        tp=programs.model.tp,
        dtype=programs.model.manifest.dtype.name,
        memory=chip.memory,
        weights=footprint.weights,
        working=WORKING_BYTES,
        cache=footprint.cache,
        kv_tokens=programs.limits.kv_tokens,
        room=room,
        room_tokens=max_kv_tokens(programs, room),
        decode_bound=chip.bandwidth / max(1, sum(map(_bytes_read, modules))),
        advice="" if footprint.fits(chip.memory) else advice(programs_with, instance, chip.memory),
        state=programs.pools.slot_bytes * programs.pool_sizes.get(SNAPSHOTS, 0),
    )
