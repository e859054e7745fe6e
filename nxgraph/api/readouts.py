"""Requests that generate nothing, and read a prompt's logits, hidden states, scores or taps."""

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias

from nxgraph.api.running import require_success, run_all
from nxgraph.engine.engine import Engine
from nxgraph.engine.request import Request
from nxgraph.errors import Error
from nxgraph.graph.dtypes import Array, float32
from nxgraph.programs import memory

Readout: TypeAlias = Literal["hidden", "logits", "score"]


def read(engine: Engine, requests: Sequence[Request], what: Readout) -> list[Array]:
    model = engine.programs.model
    width = {"logits": model.vocab_size, "hidden": model.hidden_size, "score": 1}[what]
    memory.require_results([float32.itemsize * width * len(request.tokens) for request in requests])
    for request in requests:
        request.reads = what
    return _run(engine, requests)


def read_taps(engine: Engine, request: Request, names: str | Sequence[str] | None) -> dict[str, Array]:
    """The named taps, or all of them, and the logits."""
    model = engine.programs.model
    taps, tokens = model.taps, request.tokens
    names = list(taps) if names is None else [names] if isinstance(names, str) else names
    if unknown := [name for name in names if name not in (*taps, "logits")]:
        raise Error(f"the model has no tap {unknown[0]!r}: it has {', '.join(taps) or 'none'}")
    chunks = {name: list[Array]() for name in names if name != "logits"}
    shapes = [*(taps[name].shape_for(len(tokens)) for name in chunks), (len(tokens), model.vocab_size)]
    memory.require_results([float32.itemsize * math.prod(shape) for shape in shapes])
    parts = {name: (taps[name], chunks[name]) for name in chunks}
    request.reads, request.taps = "logits", parts
    (logits,) = _run(engine, [request])
    return {name: taps[name].joined(chunks.pop(name), len(tokens)) for name in list(chunks)} | {
        "logits": logits
    }


def _run(engine: Engine, requests: Sequence[Request]) -> list[Array]:
    return require_success(run_all(engine, requests, lambda n: requests[n].take_result()))
