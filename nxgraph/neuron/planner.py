"""Estimates of a model's memory, costs and decoding speed on a Neuron instance, by arithmetic alone."""

import textwrap
from dataclasses import dataclass

from nxgraph.api.neuron_fit import Largest, ProgramsWith, advice, max_kv_tokens
from nxgraph.backends.neuron.audit import audit
from nxgraph.backends.neuron.cost import ASSUMPTIONS
from nxgraph.backends.neuron.hardware import Instance
from nxgraph.backends.neuron.memory import Footprint, format_size
from nxgraph.errors import Error
from nxgraph.neuron.program_costs import TITLE, ProgramCost, cost_table, typical_costs
from nxgraph.nn.state import SNAPSHOTS

_WIDTH = 110  # of a line of text


@dataclass(frozen=True, repr=False)
class Estimate:
    """What a model would need on a Neuron instance. Sizes are in bytes per core. Nothing here is measured."""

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
    num_programs: int = 0
    costs: tuple[ProgramCost, ...] = ()  # of one sequence's decode step, then the largest of each kind
    refusal: str = ""  # why the audit would refuse one of the largest programs, if it would

    @property
    def fits(self) -> bool:
        """Whether the weights, the cache and the working space fit in a core's memory."""
        return Footprint(self.weights, self.cache, self.working).fits(self.memory)

    @property
    def _subject(self) -> str:
        return f"for each core of {self.instance}, tp={self.tp}, {self.dtype}"

    def _rows(self) -> dict[str, str]:
        return {
            "memory": format_size(self.memory),
            "weights": format_size(self.weights),
            "working space": f"{format_size(self.working)} (an allowance for {self.num_programs} programs)",
            "room for KV": f"{format_size(max(self.room, 0))}, or {self.room_tokens:,} tokens",
            "KV cache": f"{format_size(self.cache - self.state)}, for {self.kv_tokens:,} tokens",
            **({"state": f"{format_size(self.state)} in recurrent slots"} if self.state else {}),
            "fits": "yes" if self.fits else f"no. {self.advice}",
            **({"refused": self.refusal} if self.refusal else {}),
            "decode": f"at most {self.decode_bound:,.0f} tokens/s per sequence, by memory bandwidth",
        }

    def __repr__(self) -> str:
        lines = [f"Estimate, not a measurement, {self._subject}:"]
        lines += [f"  {name:<14} {value}" for name, value in self._rows().items()]
        if self.costs:
            lines += ["", f"{TITLE}:", *_aligned(cost_table(self.costs)), "", "Assumptions:"]
            lines += [
                textwrap.fill(text, _WIDTH, initial_indent="  - ", subsequent_indent="    ")
                for text in ASSUMPTIONS
            ]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        from nxgraph.display.neuron import html

        return html(self._subject, self._rows(), self.costs)


def _aligned(rows: list[list[str]]) -> list[str]:
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [f"  {label:<{first}}  " + "  ".join(map(str.rjust, cells, others)) for label, *cells in rows]


def _refusal(largest: Largest) -> str:
    try:
        for bucket in largest.buckets:
            audit(largest.module(bucket))
    except Error as error:
        return str(error)
    return ""


def estimate(programs_with: ProgramsWith, instance: Instance) -> Estimate:
    programs, chip = programs_with(), instance.chip
    largest = Largest(programs)
    footprint, costs = largest.footprint, typical_costs(largest)
    room, fits = footprint.cache_room(chip.memory), footprint.fits(chip.memory)
    return Estimate(
        instance=instance.name,
        tp=programs.model.tp,
        dtype=programs.model.manifest.dtype.name,
        memory=chip.memory,
        weights=footprint.weights,
        working=footprint.working,
        cache=footprint.cache,
        kv_tokens=programs.limits.kv_tokens,
        room=room,
        room_tokens=max_kv_tokens(programs, room),
        decode_bound=chip.bandwidth / max(1, costs[0].minimum.weights),
        advice="" if fits else advice(programs_with, largest, instance, chip.memory),
        state=programs.pools.slot_bytes * programs.pool_sizes.get(SNAPSHOTS, 0),
        num_programs=largest.num_programs,
        costs=costs,
        refusal=_refusal(largest) if fits else "",
    )
