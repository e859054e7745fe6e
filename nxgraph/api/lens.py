"""Reading a model's weights, and applying its head."""

import difflib
import functools
from typing import Any

import numpy as np

from nxgraph.api import edits
from nxgraph.engine.engine import Engine
from nxgraph.errors import Error
from nxgraph.graph.dtypes import FLOATS, Array, float32
from nxgraph.programs import memory


def weight(engine: Engine, name: str) -> Array:
    manifest = engine.programs.model.manifest
    if engine.closed:
        raise Error("the model is closed")
    if not isinstance(name, str) or not (stored := manifest.declared.get(manifest.tied.get(name, name))):
        nearest = difflib.get_close_matches(str(name), manifest.declared, 4, 0)
        raise Error(f"the model has no weight {name!r:.80}: the nearest are {', '.join(nearest)}")
    array = engine.read_weight(stored)
    array = array.astype(float32 if array.dtype in FLOATS else array.dtype)
    if manifest.index:
        manifest.index.finish_reading()
    return array


def head(engine: Engine, states: Any, adapter: int, *, norm: bool) -> Array:
    model = engine.programs.model
    if norm and not model.last_tap:
        raise Error("norm=True needs a tap on the output of the model's last layer")
    x = edits.floats("the head's input", states)
    width = model.taps[model.last_tap].entries if norm and model.last_tap else model.hidden_size
    if x.shape[-1:] != (width,):
        raise Error(f"the head takes an array whose last size is {width}, not one of shape {list(x.shape)}")
    rows, size = x.reshape(-1, width), engine.programs.buckets.head_sizes[-1]
    memory.require_results([float32.itemsize * model.vocab_size * len(rows)])
    logits = np.empty((len(rows), model.vocab_size), float32)
    for at in range(0, len(rows), size):  # Other requests take a step between the parts.
        project = functools.partial(
            engine.core.runner.heads.project, rows[at : at + size], adapter, norm=norm
        )
        logits[at : at + size] = engine.call(project).result()
    return logits.reshape(*x.shape[:-1], model.vocab_size)
