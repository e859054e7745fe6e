"""`nx.load` and `nx.from_config`: from files, or from a config alone, to a model on its devices."""

import difflib
import functools
import inspect
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from nxgraph import backends, quant, registry
from nxgraph.api.model import Model
from nxgraph.api.options import check_options
from nxgraph.backends.neuron.backend import NeuronBackend
from nxgraph.backends.neuron.bundle import Bundle
from nxgraph.backends.protocol import Backend, Platform
from nxgraph.checkpoint.audit import audit
from nxgraph.checkpoint.config import parse_config
from nxgraph.checkpoint.folder import Folder, read_json
from nxgraph.checkpoint.generation_config import from_model_config, load_generation_config
from nxgraph.checkpoint.random import random_tensor
from nxgraph.checkpoint.shards import Reader
from nxgraph.checkpoint.tensors import Checkpoint
from nxgraph.checkpoint.tokenizer import load_tokenizer, require_same_tokens
from nxgraph.engine.core import EngineCore
from nxgraph.engine.engine import Engine
from nxgraph.engine.scheduler import Drafter
from nxgraph.engine.speculation import DraftModel, Lookup
from nxgraph.errors import Error
from nxgraph.graph import dtypes
from nxgraph.graph.dtypes import Array
from nxgraph.graph.recipes import Stored
from nxgraph.graph.weights import Index, Manifest
from nxgraph.neuron import planner
from nxgraph.programs import memory
from nxgraph.programs.programs import Programs
from nxgraph.programs.traced_model import TracedModel
from nxgraph.runner import Runner
from nxgraph.util.progress import progress_bar
from nxgraph.util.validation import folder_path, whole_number

Source: TypeAlias = str | os.PathLike[str]
_QUIET_SECONDS = 1
_MOST_PADDING = 0.1  # of a vocabulary, where no tokenizer says which ids are padding


class _Draft(NamedTuple):
    folder: Folder
    config: Any
    same_tokens: bool  # whether its tokenizer has been compared with the model's


def load(
    source: Source,
    *,
    backend: str = "auto",
    tp: int | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
    draft: Source | None = None,
    max_length: int | None = None,
    max_batch: int | None = None,
    buckets: Sequence[int] | None = None,
    kv_tokens: int | None = None,
    compiled: Source | None = None,
    revision: str | None = None,
    kernels: bool = True,
    prefix_reuse: bool = True,
) -> Model:
    """Load a Hub id or a folder. docs/generation.md explains the options."""
    options: dict[str, Any] = dict(
        backend=backend,
        tp=tp,
        dtype=dtype,
        quantize=quantize,
        compiled=compiled,
        kernels=kernels,
        prefix_reuse=prefix_reuse,
        max_length=max_length,
        max_batch=max_batch,
        buckets=buckets,
        kv_tokens=kv_tokens,
    )
    folder = Folder.find(source, revision)
    check_options(options | {"draft": draft})
    config = parse_config(folder.config())
    tokenizer = load_tokenizer(folder, config)
    defaults = load_generation_config(folder, config, tokenizer)
    engine = _start(config, folder, draft=_find_draft(draft, tokenizer), **options)
    memory.loaded[engine] = str(source)
    return Model(str(source), engine, tokenizer, defaults)


def from_config(config: Any, *, seed: int = 0, **options: Any) -> Model:
    """A model with random weights. `config` is a dict, a transformers config, a folder or a Hub id.

    The options are those of `load`.
    """
    known = list(inspect.signature(load).parameters)[1:]
    for name in options.keys() - known:
        close = difflib.get_close_matches(name, known, 1)
        hint = f"did you mean {close[0]}?" if close else "settings of the model itself belong in its config"
        raise Error(f"from_config has no option {name!r}: {hint}")
    check_options(options)
    config = read_config(config, options.pop("revision", None))
    draft = _find_draft(options.pop("draft", None), None)
    engine = _start(config, whole_number("seed", seed, 0), draft=draft, **options)
    memory.loaded[engine] = name = f"random {config.model_type}"
    return Model(name, engine, None, from_model_config(config))


def read_config(source: Any, revision: str | None = None) -> Any:
    """`source` is a dict, a transformers config, a JSON file, a folder or a Hub id."""
    if revision is not None and (not isinstance(source, str | os.PathLike) or os.path.isfile(source)):
        raise Error(f"only a Hub id has a revision: leave out revision={revision!r:.80}")
    if isinstance(source, str | os.PathLike):
        file = os.path.expanduser(source)
        source = read_json(Path(file)) if os.path.isfile(file) else Folder.find(source, revision).config()
    elif hasattr(source, "to_dict"):  # which leaves out a model type that transformers does not know
        source = source.to_dict() | {"model_type": getattr(source, "model_type", None)}
    if not isinstance(source, Mapping):
        raise Error(f"a config is a dict, a transformers config, a folder or a Hub id, not {source!r:.80}")
    return parse_config(source)


def plan(
    config: Any,
    platform: Platform,
    *,
    index: Index | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
    **limits: Any,
) -> Programs:
    """A model's programs for a platform, which needs no weights and no device."""
    if dtype is None:
        stored = str(getattr(config, "dtype", None)).removeprefix("torch.")
        dtype = stored if stored in ("bfloat16", "float16") and not platform.on_host else "float32"
    manifest = Manifest(
        dtypes.canonical(dtype), index, narrow_matrices=platform.on_host, format=quant.find(quantize)
    )
    definition = TracedModel(registry.lookup(config.model_type), config, manifest, platform.target.tp)
    return Programs(definition, platform, **limits)


def _runner(
    config: Any,
    weights: Folder | int,
    *,
    backend: str = "auto",
    tp: int | None = None,
    kernels: bool = True,
    compiled: Path | None = None,
    cap: int | None = None,
    **options: Any,
) -> Runner:
    """`weights` is their folder, or the seed of random ones. `cap` is a draft's target's `max_length`."""
    asked = _asked_cache(options)
    device = backends.create(backend, 1 if tp is None else tp, kernels=kernels, compiled=compiled)

    def replan(tp: int = device.platform.target.tp, **changes: Any) -> Programs:
        platform = replace(device.platform, target=replace(device.platform.target, tp=tp))
        return plan(config, platform, **options | changes)

    def planned(checkpoint: Checkpoint | None, *, lower_bound: bool = False) -> Programs:
        if device.platform.on_host and device.platform.target.tp > 1:
            # First whole, as a sharded trace itself takes memory in proportion to the model's widths.
            _require_memory(replan(1, index=checkpoint), None, lower_bound)
        programs = plan(config, device.platform, index=checkpoint, **options)
        if checkpoint:
            audit(programs.model.manifest, checkpoint, config)
        if device.platform.on_host:
            _require_memory(programs, asked, lower_bound)
        if lower_bound and isinstance(device, NeuronBackend):  # which itself checks only before compiling
            planner.require_fit(programs, device.instance)
        return programs

    try:
        if cap:
            options["max_length"] = min(cap, replan(1).context or cap)
        with planner.advising(replan, memory.open_models):
            if isinstance(weights, int):
                return _placed(planned(None), device, functools.partial(random_tensor, weights))
            if weights.to_download(weights.weight_files()):
                planned(None, lower_bound=True)  # so that a mistake costs no download
            checkpoint = Checkpoint(weights)
            runner = _placed(planned(checkpoint), device, checkpoint.read)
        checkpoint.finish_reading()
        return runner
    except BaseException:
        device.close()
        raise


def _placed(programs: Programs, device: Backend, read: Reader) -> Runner:
    """Puts the weights on the devices, with a bar if that takes a while."""
    unread = set(programs.model.manifest.declared)

    def counting(stored: Stored) -> Array:
        bar.update(stored.name in unread)
        unread.discard(stored.name)
        return read(stored)

    with progress_bar("Loading weights", len(unread), "tensor", delay=_QUIET_SECONDS) as bar:
        return Runner(programs, device, counting)


def _asked_cache(options: Mapping[str, Any]) -> tuple[str, int] | None:
    """The option that asks for a KV cache of some size, with its tokens. A default shrinks to fit instead."""
    name = next((name for name in ("kv_tokens", "max_length") if options.get(name)), None)
    return (f"{name}={options[name]}", options[name]) if name else None


def _require_memory(programs: Programs, asked: tuple[str, int] | None, lower_bound: bool) -> None:
    weights = memory.weight_bytes(programs.model, lower_bound=lower_bound)
    memory.require(weights, programs.cache_bytes(asked[1]) if asked else 0, asked[0] if asked else "")


def _start(
    config: Any,
    weights: Folder | int,
    *,
    draft: _Draft | Literal["lookup"] | None = None,
    prefix_reuse: bool = True,
    **options: Any,
) -> Engine:
    if options.get("compiled") is not None:
        if isinstance(draft, _Draft):
            raise Error('a draft model would need compiling: with compiled=, use draft="lookup"')
        options["compiled"] = folder = folder_path("compiled", options["compiled"])
        options |= Bundle(folder).options(config.model_type, options)
    runner, drafter = _runner(config, weights, **options), None
    try:
        drafter = _drafter(draft, runner.programs, options, prefix_reuse)
        if (room := _cache_room(runner)) is not None and (asked := _asked_cache(options)):
            # Checked again, as the weights' size was a lower bound and a draft has taken its share.
            memory.require_cache(runner.programs.cache_bytes(asked[1]), room, asked[0])
        return Engine(EngineCore(runner, drafter, reuse=prefix_reuse, memory=room))
    except BaseException:
        if drafter:
            drafter.close()
        runner.close()
        raise


def _cache_room(runner: Runner) -> int | None:
    return memory.cache_room(memory.available()) if runner.programs.platform.on_host else None


def _find_draft(draft: Source | None, tokenizer: Any) -> _Draft | Literal["lookup"] | None:
    if draft is None or draft == "lookup":
        return "lookup" if draft else None
    folder = Folder.find(draft)
    config = parse_config(folder.config())
    own = None if tokenizer is None else load_tokenizer(folder, config)
    if own is not None:
        require_same_tokens(own, tokenizer)
    return _Draft(folder, config, own is not None)


def _drafter(
    draft: _Draft | Literal["lookup"] | None, target: Programs, options: Mapping[str, Any], reuse: bool
) -> Drafter | None:
    if not isinstance(draft, _Draft):
        return Lookup() if draft else None
    folder, config, same_tokens = draft
    shared = {
        name: options[name]
        for name in ("backend", "tp", "kernels", "dtype", "quantize", "max_batch", "kv_tokens")
        if name in options
    }
    runner = _runner(config, folder, cap=target.limits.max_length, **shared)
    own, wanted = runner.programs.model.vocab_size, target.model.vocab_size
    if not same_tokens and abs(own - wanted) > _MOST_PADDING * max(own, wanted):
        runner.close()
        raise Error(
            f"the draft model has {own} token ids and the model {wanted}: they must agree but for padding"
        )
    return DraftModel(EngineCore(runner, reuse=reuse, memory=_cache_room(runner)), wanted)
