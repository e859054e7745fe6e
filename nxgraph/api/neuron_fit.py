"""How much KV cache fits on a Neuron core, and which options would make a model fit."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeAlias

from nxgraph import quant
from nxgraph.backends.neuron.hardware import Instance
from nxgraph.backends.neuron.memory import DoesNotFit, Footprint
from nxgraph.errors import Error
from nxgraph.programs.limits import MAX_KV_TOKENS
from nxgraph.programs.programs import Programs

# Returns the same model's programs, with the given options of `nx.load` changed.
ProgramsWith: TypeAlias = Callable[..., Programs]


def max_kv_tokens(programs: Programs, room: int) -> int:
    """The largest `kv_tokens` whose pools take at most `room` bytes per core."""
    largest = replace(programs.limits, kv_tokens=MAX_KV_TOKENS)
    sizes = programs.pools.full_sizes(largest, programs.buckets.most_tokens)
    return programs.pools.tokens_within(room, sizes, MAX_KV_TOKENS)


@contextlib.contextmanager
def advising(programs_with: ProgramsWith, remark: Callable[[], str] = str) -> Iterator[None]:
    """If the block raises `DoesNotFit`, add the options that would fit and then `remark()` to the error."""
    try:
        yield
    except DoesNotFit as error:
        raise Error(f"{error}. {advice(programs_with, error.instance, error.free)}{remark()}") from None


def advice(programs_with: ProgramsWith, instance: Instance, free: int) -> str:
    """A sentence that lists changes of options, each of which makes the model fit in `free` bytes."""

    def fitting(**change: Any) -> dict[str, Any] | None:
        """`change`, with a smaller KV cache if it needs one, or None if that is not enough."""
        programs = programs_with(**change)
        footprint = Footprint.of(programs.for_decoding())
        if footprint.fits(free):
            return change
        tokens = max_kv_tokens(programs, footprint.cache_room(free))
        shorter = {"max_length": tokens} if tokens < programs.limits.max_length else {}
        return change | {"kv_tokens": tokens} | shorter if tokens else None

    programs = programs_with()
    model = programs.model
    larger_tps = [tp for tp in instance.allowed_tps if tp > model.tp]
    smaller_weights: list[tuple[str, Any]] = []
    if model.manifest.dtype.itemsize > 2:
        smaller_weights.append(("dtype", "bfloat16"))
    if not model.manifest.format:
        smaller_weights += [("quantize", name) for name in quant.names()]
    # The slots of recurrent state grow with `max_batch`.
    batch = programs.limits.max_batch
    batches = [batch >> n for n in range(1, batch.bit_length()) if model.cache_spec.is_recurrent]
    changes = [
        next(filter(None, (fitting(tp=tp) for tp in larger_tps)), None),
        fitting(),
        next(filter(None, (fitting(max_batch=size) for size in batches)), None),
        *(fitting(**{name: value}) for name, value in smaller_weights),
    ]
    if not any(changes):  # No single change is enough, so try them all together.
        extremes = [*(("tp", tp) for tp in larger_tps[-1:]), *(("max_batch", size) for size in batches[-1:])]
        changes = [fitting(**dict(extremes + smaller_weights))]
    if not any(changes):
        return "It needs an instance with more memory"
    return f"It would fit with {', or '.join(_as_keywords(change) for change in changes if change)}"


def _as_keywords(options: dict[str, Any]) -> str:
    return " with ".join(f"{name}={value!r}".replace("'", '"') for name, value in options.items())
