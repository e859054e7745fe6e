"""Requests that generate nothing, and read a prompt's logits, hidden states, taps or attention weights."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from nxgraph.api import edits
from nxgraph.api.requests import tap_bytes
from nxgraph.api.running import require_success, run_all
from nxgraph.api.text.prompts import to_python
from nxgraph.engine.engine import Engine
from nxgraph.engine.request import Request
from nxgraph.errors import Error
from nxgraph.graph.dtypes import Array, float32
from nxgraph.nn.attention import attention_weights
from nxgraph.programs import memory
from nxgraph.programs.taps import Tap
from nxgraph.programs.tracing import LOGITS

Readout: TypeAlias = Literal["hidden", "logits"]


def read(engine: Engine, requests: Sequence[Request], what: Readout) -> list[Array]:
    model = engine.programs.model
    width = model.vocab_size if what == "logits" else model.hidden_size
    memory.require_results([float32.itemsize * width * len(request.tokens) for request in requests])
    for request in requests:
        request.reads = what
    return require_success(run_all(engine, requests, lambda n: requests[n].take_result()))


def read_taps(engine: Engine, request: Request, names: Any) -> dict[str, Array]:
    """The named taps, or all of them, and the logits."""
    model = engine.programs.model
    names = [
        name for name in edits.tap_names(model, model.tap_names if names is None else names) if name != LOGITS
    ]
    request.taps, request.allows_nan = {name: (model.taps[name], []) for name in names}, True
    memory.require_results([*tap_bytes(request), float32.itemsize * model.vocab_size * len(request.tokens)])
    (logits,) = read(engine, [request], "logits")
    return _joined(request) | {LOGITS: logits}


def _joined(request: Request) -> dict[str, Array]:
    """The recorded taps. Each one's parts are freed once it is whole."""
    return {name: Tap.joined(*request.taps.pop(name)) for name in list(request.taps)}


def read_attention(engine: Engine, request: Request, layers: Any) -> list[Array]:
    """The weights follow from each layer's queries and keys, so the kernels never have to store them."""
    model = engine.programs.model
    chosen = [model.attention[n] for n in _layer_numbers(layers, len(model.attention))]
    request.taps = {name: (model.taps[name], []) for layer in chosen for name in layer.taps.values()}
    heads = [model.taps[layer.taps.get("q") or layer.taps["scores"]].shape[1] for layer in chosen]
    sizes = [float32.itemsize * count * len(request.tokens) ** 2 for count in heads]
    memory.require_results([*tap_bytes(request), *sizes, 2 * max(sizes)])
    require_success(run_all(engine, [request], lambda _: request.join()))
    arrays = _joined(request)
    return [
        np.asarray(attention_weights({part: arrays[name] for part, name in taps.items()}, **options))
        for taps, options in chosen
    ]


def _layer_numbers(layers: Any, count: int) -> Sequence[int]:
    if not count:
        raise Error("the model has no attention layers")
    numbers = range(count) if layers is None else to_python(layers)
    is_list = isinstance(numbers, list | tuple | range) and len(numbers) > 0
    if not (is_list and all(isinstance(n, int | np.integer) and -count <= n < count for n in numbers)):
        raise Error(
            f"layers is a list of numbers from 0 to {count - 1}, one per attention layer, not {layers!r:.80}"
        )
    return list(map(int, numbers))
