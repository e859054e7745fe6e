"""Whether a model fits a Neuron instance, and how fast it could decode there. All of it is arithmetic."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from nxgraph import quant
from nxgraph.backends.neuron.hardware import Instance
from nxgraph.backends.neuron.memory import WORKING_BYTES, DoesNotFit, Footprint, readable
from nxgraph.errors import Error
from nxgraph.hlo import Module
from nxgraph.programs.programs import Programs

# The same model's programs, with some of `nx.load`'s options changed.
Replan: TypeAlias = Callable[..., Programs]


@dataclass(frozen=True, repr=False)
class Estimate:
    """Sizes are in bytes, on each core. Nothing here is measured."""

    instance: str
    tp: int
    dtype: str
    memory: int
    weights: int
    working: int
    cache: int
    kv_tokens: int
    room: int  # for the KV cache
    room_tokens: int
    decode_bound: float  # tokens a second for one sequence, if a step did nothing but read its weights
    advice: str = ""  # what would fit, if this does not

    @property
    def fits(self) -> bool:
        return self.cache <= self.room

    def __repr__(self) -> str:
        rows = {
            "memory": readable(self.memory),
            "weights": readable(self.weights),
            "working space": f"{readable(self.working)} (an allowance)",
            "room for KV": f"{readable(max(self.room, 0))}, or {self.room_tokens:,} tokens",
            "KV cache": f"{readable(self.cache)}, for {self.kv_tokens:,} tokens",
            "fits": "yes" if self.fits else f"no. {self.advice}",
            "decode": f"at most {self.decode_bound:,.0f} tokens/s a sequence, by memory bandwidth",
        }
        title = f"Estimate, not a measurement, for each core of {self.instance}, tp={self.tp}, {self.dtype}:"
        return "\n".join([title, *(f"  {name:<14} {value}" for name, value in rows.items())])


def _bytes_read(module: Module) -> float:
    """Of its weights, in one run. A weight that is only indexed, as an embedding is, is read only in part."""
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


def _tokens_in(room: int, programs: Programs) -> int:
    """Whole pages, less the scratch page."""
    return (
        max(0, room // max(1, programs.pools.token_bytes * programs.pools.page_size) - 1)
        * programs.pools.page_size
    )


def estimate(programs: Programs, instance: Instance, replan: Replan) -> Estimate:
    modules, chip = programs.for_decoding(), instance.chip
    footprint = Footprint.of(modules)
    room = chip.memory - footprint.weights - WORKING_BYTES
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
        room_tokens=_tokens_in(room, programs),
        decode_bound=chip.bandwidth / max(1, sum(map(_bytes_read, modules))),
        advice="" if footprint.cache <= room else _advice(replan, instance, chip.memory),
    )


def require_fit(programs: Programs, instance: Instance) -> None:
    if (footprint := Footprint.of(programs.for_decoding())).total > instance.chip.memory:
        raise DoesNotFit(footprint, instance, instance.chip.memory)


@contextlib.contextmanager
def advising(replan: Replan, remark: Callable[[], str] = str) -> Iterator[None]:
    """Add what would fit, and a remark, to the error of a model that does not."""
    try:
        yield
    except DoesNotFit as error:
        raise Error(f"{error}. {_advice(replan, error.instance, error.free)}{remark()}") from None


def _advice(replan: Replan, instance: Instance, free: int) -> str:
    """Each suggestion has been planned, and fits."""

    def fitting(**change: Any) -> dict[str, Any] | None:
        programs = replan(**change)
        if (footprint := Footprint.of(programs.for_decoding())).total <= free:
            return change
        tokens = _tokens_in(free - footprint.weights - WORKING_BYTES, programs)
        shorter = {"max_length": tokens} if tokens < programs.limits.max_length else {}
        return change | {"kv_tokens": tokens} | shorter if tokens else None

    given = replan().model
    wider, narrower = [tp for tp in instance.degrees if tp > given.tp], list[dict[str, Any]]()
    if given.manifest.dtype.itemsize > 2:
        narrower.append({"dtype": "bfloat16"})
    if not given.manifest.format:
        narrower += [{"quantize": name} for name in quant.names()]
    least_tp = next(filter(None, (fitting(tp=tp) for tp in wider)), None)
    found = [change for change in (least_tp, fitting(), *(fitting(**c) for c in narrower)) if change]
    together = {name: value for change in narrower for name, value in change.items()}
    if not found and (change := fitting(**{"tp": wider[-1]} if wider else {}, **together)):
        found = [change]
    spelt = [" with ".join(f"{k}={v!r}".replace("'", '"') for k, v in change.items()) for change in found]
    return f"It would fit with {', or '.join(spelt)}" if found else "It needs an instance with more memory"
