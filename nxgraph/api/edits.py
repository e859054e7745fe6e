"""Checking the taps that a request records, steers and patches."""

import difflib
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from nxgraph.errors import Error
from nxgraph.graph import dtypes
from nxgraph.graph.dtypes import Array, float32
from nxgraph.graph.node import Shape
from nxgraph.programs.edits import Edits
from nxgraph.programs.traced_model import TracedModel
from nxgraph.programs.tracing import LOGITS


def floats(what: str, value: Any) -> Array:
    """A float32 copy of an array, a torch tensor or numbers, all of which must be finite."""
    if hasattr(value, "detach"):  # numpy takes no torch tensor that is bfloat16 or has a gradient.
        value = value.detach().cpu().float()
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise Error(f"{what} must be an array of numbers: {error}") from None
    if array.dtype.kind not in "iuf" and array.dtype not in dtypes.FLOATS:
        raise Error(f"{what} must be an array of numbers, not {value!r:.80}")
    with np.errstate(over="ignore"):
        array = array.astype(float32)
    if not np.isfinite(array).all():
        raise Error(f"{what} holds NaN or an infinity")
    return array


def tap_names(model: TracedModel, names: Any) -> list[str]:
    """One name or several, each of which is "logits" or one of the model's taps."""
    names = [names] if isinstance(names, str) else names
    if not isinstance(names, Iterable):
        raise Error(f"taps are given by a name or a list of names, not {names!r:.80}")
    for name in (names := list(names)):
        if not isinstance(name, str) or (name != LOGITS and name not in model.tap_names):
            raise Error(f"the model has no tap {name!r:.80}: {_known(model.tap_names, str(name))}")
    return list(dict.fromkeys(names))


def _known(names: Sequence[str], wrong: str) -> str:
    if len(names) <= 12:
        return f"it has {', '.join(names) or 'none'}"
    return f"the nearest in model.tap_names are {', '.join(difflib.get_close_matches(wrong, names, 4, 0))}"


def _arrays(model: TracedModel, setting: str, given: Any) -> dict[str, Array]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise Error(f"{setting} is a dict from the names of taps to arrays, not {given!r:.80}")
    for name in tap_names(model, list(given)):
        if name == LOGITS:
            raise Error(f"cannot {setting} the logits: use logit_bias or logits_processor")
        if name not in model.editable:
            raise Error(
                f"cannot {setting} {name!r}: a tap must hold floats that follow from the tokens, and that "
                "the model goes on to use"
            )
    return {name: floats(f"{setting}[{name!r}]", value) for name, value in given.items()}


def _without_batch(array: Array, shape: Shape) -> Array:
    """Drop the axis that torch has for a batch of one."""
    return array[0] if array.ndim == len(shape) + 1 and len(array) == 1 else array


def of(model: TracedModel, steer: Any, patch: Any, length: int, embeddings: Array | None) -> Edits | None:
    """The edits of a prompt of `length` tokens. Its `embeddings` are a patch of the first tap."""
    steered, patched = _arrays(model, "steer", steer), _arrays(model, "patch", patch)
    if embeddings is not None and model.embedding_tap:
        patched.setdefault(model.embedding_tap, embeddings)
    for name, vector in steered.items():
        shape = model.taps[name].shape_for(1)
        try:
            steered[name] = model.taps[name].split(np.broadcast_to(_without_batch(vector, shape), shape))
        except ValueError:
            raise Error(
                f"steer[{name!r}] has shape {list(vector.shape)}, but one token of the tap has {list(shape)}"
            ) from None
    for name, array in patched.items():
        shape = model.taps[name].shape_for(length)
        if _without_batch(array, shape).shape != shape:
            raise Error(
                f"patch[{name!r}] has shape {list(array.shape)}, but for this prompt of {length} tokens "
                f"the tap has {list(shape)}"
            )
        patched[name] = model.taps[name].split(array.reshape(shape))
    return Edits(steered, patched, length) if steered or patched else None


def digest(edits: Edits) -> bytes:
    """Equal only for equal edits."""
    state = hashlib.sha256()
    for kind, arrays in (("steer", edits.steer), ("patch", edits.patch)):
        for name in sorted(arrays):
            state.update(repr((kind, name, arrays[name].shape)).encode())
            state.update(np.ascontiguousarray(arrays[name]).data)
    return state.digest()


def checked_embeddings(model: TracedModel, prompt: Any) -> Array:
    if not model.embedding_tap:
        raise Error(
            "this model takes no embeddings as a prompt: its first tap must be the embedding, and nothing "
            "else may read the token ids"
        )
    array, width = floats("a prompt of embeddings", prompt), model.taps[model.embedding_tap].entries
    if array.ndim != 2 or not len(array) or array.shape[1] != width:
        raise Error(f"a prompt of embeddings has shape [tokens, {width}], not {list(array.shape)}")
    return array
