"""`nx.load` and `nx.from_config`: from files, or from a config alone, to a model on its devices."""

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from nxgraph import backends, registry
from nxgraph.backends.protocol import Platform
from nxgraph.engine.definition import Definition
from nxgraph.engine.drafts import DraftModel, Lookup
from nxgraph.engine.programs import Programs
from nxgraph.engine.runner import Runner
from nxgraph.engine.scheduler import Drafter, Scheduler
from nxgraph.engine.worker import Engine
from nxgraph.errors import Error
from nxgraph.graph import dtypes
from nxgraph.graph.weights import Index, Manifest
from nxgraph.interactive import release_leftovers
from nxgraph.model import Model
from nxgraph.weights import folder as files
from nxgraph.weights.audit import audit
from nxgraph.weights.checkpoint import Checkpoint
from nxgraph.weights.random import random_tensor

Source: TypeAlias = str | os.PathLike[str]


def load(
    source: Source,
    *,
    backend: str = "auto",
    tp: int = 1,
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
    folder = files.locate(source, revision)
    config = files.parse_config(files.read_json(folder / "config.json"))
    registry.lookup(config.model_type)
    tokenizer, defaults = files.tokenizer(folder), files.generation_config(folder, config)
    engine = _start(
        config,
        Checkpoint(folder),
        backend=backend,
        tp=tp,
        dtype=dtype,
        quantize=quantize,
        draft=draft,
        compiled=compiled,
        kernels=kernels,
        prefix_reuse=prefix_reuse,
        max_length=max_length,
        max_batch=max_batch,
        buckets=buckets,
        kv_tokens=kv_tokens,
    )
    return Model(str(source), engine, tokenizer, defaults)


def from_config(config: Any, *, seed: int = 0, **options: Any) -> Model:
    """A model with random weights. `config` is a dict, a transformers config, a folder or a Hub id.

    The options are those of `load`.
    """
    config = read_config(config, options.pop("revision", None))
    engine = _start(config, seed, **options)
    return Model(
        f"random {config.model_type}", engine, None, {"eos_token_id": getattr(config, "eos_token_id", None)}
    )


def read_config(source: Any, revision: str | None = None) -> Any:
    if isinstance(source, str | os.PathLike):
        source = files.read_json(files.locate(source, revision, weights=False) / "config.json")
    return files.parse_config(source if isinstance(source, Mapping) else source.to_dict())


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
    if quantize not in (None, "int8"):
        raise Error(f'quantize is "int8" or None, not {quantize!r}')
    if dtype is None:
        stored = str(getattr(config, "dtype", None)).removeprefix("torch.")
        dtype = stored if stored in ("bfloat16", "float16") and not platform.float32 else "float32"
    if str(dtype) not in ("float32", "bfloat16", "float16"):
        raise Error(f'dtype is "float32", "bfloat16" or "float16", not {dtype!r}')
    manifest = Manifest(dtypes.canonical(dtype), index, narrow_matrices=platform.float32, quantize=quantize)
    definition = Definition(registry.lookup(config.model_type), config, manifest, platform.target.tp)
    return Programs(definition, platform, **limits)


def _runner(
    config: Any,
    weights: Checkpoint | int,
    *,
    backend: str = "auto",
    tp: int = 1,
    kernels: bool = True,
    compiled: Source | None = None,
    **options: Any,
) -> Runner:
    """`weights` is a checkpoint, or the seed of random ones."""
    device = backends.create(
        backend, tp, kernels=kernels, compiled=None if compiled is None else Path(compiled)
    )
    try:
        if isinstance(weights, int):
            return Runner(
                plan(config, device.platform, **options), device, functools.partial(random_tensor, weights)
            )
        programs = plan(config, device.platform, index=weights, **options)
        audit(programs.definition.manifest, weights)
        return Runner(programs, device, weights.read)
    except BaseException:
        device.close()
        raise


def _start(
    config: Any,
    weights: Checkpoint | int,
    *,
    draft: Source | None = None,
    prefix_reuse: bool = True,
    **options: Any,
) -> Engine:
    release_leftovers()
    runner = _runner(config, weights, **options)
    try:
        return Engine(Scheduler(runner, _drafter(draft, runner.programs, options), reuse=prefix_reuse))
    except BaseException:
        runner.close()
        raise


def _drafter(draft: Source | None, target: Programs, options: Mapping[str, Any]) -> Drafter | None:
    if draft is None or draft == "lookup":
        return Lookup() if draft else None
    folder = files.locate(draft, None)
    shared = {
        name: options[name]
        for name in ("backend", "tp", "kernels", "dtype", "quantize", "max_batch")
        if name in options
    }
    config = read_config(folder)
    length = min(
        target.limits.max_length, getattr(config, "max_position_embeddings", None) or target.limits.max_length
    )
    runner = _runner(config, Checkpoint(folder), max_length=length, **shared)
    if (own := runner.programs.definition.vocabulary) != target.definition.vocabulary:
        runner.close()
        raise Error(
            f"the draft model has {own} token ids and the model {target.definition.vocabulary}: they must agree"
        )
    return DraftModel(Scheduler(runner))
