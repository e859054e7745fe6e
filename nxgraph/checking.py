"""`nx.check`: a model against torch layer by layer, cached against uncached, and sharded against whole."""

import contextlib
import dataclasses
import importlib
import math
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nxgraph import backends, loading, saving
from nxgraph.engine.definition import Definition
from nxgraph.engine.programs import Programs
from nxgraph.engine.request import Request
from nxgraph.engine.runner import Runner
from nxgraph.engine.scheduler import Scheduler
from nxgraph.engine.worker import Engine
from nxgraph.errors import Error
from nxgraph.graph.dtypes import Array
from nxgraph.model import Model
from nxgraph.report import Comparison, Report
from nxgraph.validation import whole_number
from nxgraph.weights.folder import Folder

_TEXT = (
    "In 1843 Ada Lovelace published a table of operations for an engine that was never built. She saw that "
    "it might weave patterns of symbols, just as a loom weaves flowers and leaves."
)
_RANDOM_TOKENS = 40
_DECODED_TOKENS = 24
# No fixed bound fits both a tiny model, where the wrong GELU errs by 1e-4, and pythia-70m, where rounding
# alone errs by more. So a tolerance is this many times what jitter of rounding's size does to the reference.
_MARGIN = 16
_JITTERED_RUNS = 2
_UNMEASURED_TOLERANCE = 1e-3
_INT8_ROUNDING = 2**-8


def check(
    source_or_model: Any, *, reference: Any = None, prompt: Any = None, tp: int = 2, **load_options: Any
) -> Report:
    """Find where a model goes wrong: a Hub id, a folder, a `Model`, or a config.

    It is compared with transformers, or with `reference`, a torch module whose submodules are named as the
    taps are. A config takes the weights of `reference`, or random ones. `tp=1` leaves sharding unchecked.
    """
    tp = whole_number("tp", tp, 1, backends.MAX_TP)
    if reference is not None:
        _torch_side().require_module(reference)
    with _opened(source_or_model, reference, load_options) as (model, folder):
        tokens = _default_prompt(model) if prompt is None else model.encode(prompt)
        whole, notes = model.taps(tokens), list[str]()
        layers = _against_reference(model, folder, reference, tokens, whole, notes)
        loosest = max((c.tolerance for c in layers), default=_UNMEASURED_TOLERANCE)
        tolerances = dict.fromkeys(whole, max(loosest, _MARGIN * _rounding(model)))
        tolerances |= {c.name: c.tolerance for c in layers}
        cached = _compare({"logits": _cached_logits(model, tokens, notes)}, whole, tolerances)
        tp, sharded = model.tp if model.tp > 1 else tp, []
        if tp > 1:
            sharded = _compare(_resharded(model, 1 if model.tp > 1 else tp, tokens, notes), whole, tolerances)
        else:
            notes.append("sharding was not checked, as tp=1")
        needs = model.programs.definition.needs
        edges = {layer.window or 0 for layer in needs.layers} | needs.restarts | needs.drifts
        if unreached := [edge for edge in edges if len(tokens) <= edge < model.max_length]:
            notes.append(f"a window or a rotation changes past {max(unreached)} tokens: pass a longer prompt")
        return Report(model.name, layers, cached, sharded, tp, notes)


def _torch_side() -> Any:
    try:
        return importlib.import_module("nxgraph.reference")
    except ImportError as error:
        raise Error(f'nx.check needs torch: pip install "nxgraph[torch]" ({error})') from error


@contextlib.contextmanager
def _opened(source: Any, reference: Any, options: Mapping[str, Any]) -> Iterator[tuple[Model, Path | None]]:
    """The model, and its folder if that is known. A model that the caller loaded stays open."""
    if isinstance(source, Model):
        if options:
            raise Error(f"the model is already loaded, so {', '.join(options)} cannot apply")
        yield source, None
    elif isinstance(source, str | os.PathLike):
        with loading.load(source, **options) as model:
            yield model, Folder.find(source, options.get("revision")).path
    elif reference is None:
        with loading.from_config(source, **options) as model:
            yield model, None
    else:
        config = loading.read_config(source)
        with tempfile.TemporaryDirectory() as folder:
            saving.write_config(Path(folder), config)
            _torch_side().write_weights(Path(folder), reference)
            with loading.load(folder, **options) as model:
                model.name = config.model_type
                yield model, None


def _default_prompt(model: Model) -> list[int]:
    if model.tokenizer is not None:
        return model.encode(model.tokenizer.encode(_TEXT)[: model.max_length])
    count = min(_RANDOM_TOKENS, model.max_length)
    return [int(token) for token in np.random.default_rng(0).integers(model.vocab_size, size=count)]


def _rounding(model: Model) -> float:
    manifest = model.programs.definition.manifest
    step = float(np.spacing(manifest.dtype.type(1)))
    return max(step, _INT8_ROUNDING if manifest.quantize else 0)


def _error(ours: Array | None, theirs: Array) -> float:
    if (
        ours is None
        or ours.size != theirs.size
        or not (np.isfinite(ours).all() and np.isfinite(theirs).all())
    ):
        return math.inf
    rows = len(ours) if ours.ndim else 1
    a, b = (x.astype(np.float64).reshape(rows, -1) for x in (ours, theirs))
    sizes = np.linalg.norm(b, axis=1)
    return float((np.linalg.norm(a - b, axis=1) / np.maximum(sizes, 1e-3 * np.median(sizes) + 1e-30)).max())


def _compare(
    ours: Mapping[str, Array | None], theirs: Mapping[str, Array], tolerances: Mapping[str, float]
) -> list[Comparison]:
    return [Comparison(name, _error(x, theirs[name]), tolerances[name]) for name, x in ours.items()]


def _and_more(names: Sequence[str]) -> str:
    return f"{names[0]} and {len(names) - 1} more" if names[1:] else names[0]


def _from_transformers(model: Model, folder: Path, notes: list[str]) -> Any:
    reference, missing = _torch_side().from_folder(folder)
    manifest = model.programs.definition.manifest
    if manifest.index is None:  # with no checkpoint to audit, a forgotten bias would be zero on both sides
        ignored = tuple(f"{name}." for name in manifest.ignored)
        missing = {name for name in missing if not f"{name}.".startswith(ignored)}
        if forgotten := _torch_side().randomise(reference, missing):
            notes.append(f"the model does not declare the reference's {_and_more(forgotten)}")
    return reference


def _against_reference(
    model: Model,
    folder: Path | None,
    reference: Any,
    tokens: Sequence[int],
    whole: Mapping[str, Array],
    notes: list[str],
) -> list[Comparison]:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    if reference is None and model.config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        notes.append(
            f"nothing was the reference, as transformers has no {model.config.model_type!r}: pass one"
        )
        return []
    torch_side, rounding = _torch_side(), _rounding(model)
    with tempfile.TemporaryDirectory() as scratch:
        if reference is None:
            if folder is None:
                model.save(scratch)
            reference = _from_transformers(model, folder or Path(scratch), notes)
        theirs = torch_side.run(reference, tokens, whole)
        jittered = [torch_side.run(reference, tokens, whole, rounding, n) for n in range(_JITTERED_RUNS)]
    if unmatched := [name for name in whole if name not in theirs]:
        notes.append(f"no module of the reference ran under the name of {_and_more(unmatched)}")
    ours, tolerances = {name: x for name, x in whole.items() if name in theirs}, {}
    for name, x in ours.items():
        if x.size != theirs[name].size:
            notes.append(f"{name} is {list(x.shape)}, but {list(theirs[name].shape)} in the reference")
            tolerances[name] = _MARGIN * rounding
            continue
        noise = max(_error(run[name].reshape(x.shape), theirs[name]) for run in jittered)
        tolerances[name] = _MARGIN * (max(noise, rounding) if math.isfinite(noise) else rounding)
    return _compare(ours, theirs, tolerances)


def _cached_logits(model: Model, tokens: list[int], notes: list[str]) -> Array | None:
    """Logits from a prefill and then one token a step, with another sequence in every step."""
    start = max(1, len(tokens) // 2, len(tokens) - _DECODED_TOKENS)
    requests: list[Request] = []
    parents: Sequence[Request | None] = [None, None]
    parts: list[Array] = []
    try:
        for end in range(start, len(tokens) + 1):
            step = [
                Request(sequence[:end], reads="logits", read_from=len(parts), parent=parent, keep=True)
                for sequence, parent in zip((tokens[::-1], tokens), parents, strict=True)
            ]
            for request in step:
                request.horizon = len(tokens)  # rotations that depend on length see the uncached pass's
            requests += step
            model.engine.submit(step)
            for request in step:
                request.done.result()
            model.engine.cancel([parent for parent in parents if parent])
            parents = step
            parts += list(np.concatenate(step[1].results))
    except Error as error:
        notes.append(f"the cached pass at tp={model.tp} failed: {error}")
        return None
    finally:
        model.engine.cancel(requests)
    return np.stack(parts)


def _resharded(model: Model, tp: int, tokens: list[int], notes: list[str]) -> Mapping[str, Array | None]:
    """The taps, and the cached logits, of the same function and weights on `tp` virtual CPU devices."""
    own = model.programs.definition
    with contextlib.closing(backends.create("cpu", tp, kernels=model.programs.platform.ragged)) as device:
        manifest = dataclasses.replace(own.manifest, narrow_matrices=True, declared={}, ignored=set())
        try:
            definition = Definition(own.function, own.config, manifest, tp)
            programs = Programs(definition, device.platform, max_length=len(tokens), max_batch=2)
            runner = Runner(programs, device, model.engine.scheduler.runner.read)
            with Model(model.name, Engine(Scheduler(runner)), None, {}) as twin:
                return {**twin.taps(tokens), "logits": _cached_logits(twin, tokens, notes)}
        except Error as error:
            notes.append(f"the model fails at tp={tp}: {error}")
            return {"logits": None}
