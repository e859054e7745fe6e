"""Plan, export and compile for Neuron on any machine, from a config alone. docs/neuron.md is the guide.

`source` is a Hub id, a folder or a config. `target` is inf2, trn1, trn1n, trn2 or trn3, or an instance type
such as inf2.xlarge. The options are `nx.load`'s: tp, dtype, kv_dtype, quantize, max_length, max_batch,
buckets, kv_tokens, expert_parallel and revision.
"""

import functools
import os
from pathlib import Path
from typing import Any

from nxgraph.api import adapters, building, loading
from nxgraph.api.neuron_fit import ProgramsWith, advising
from nxgraph.api.options import check_options
from nxgraph.backends.neuron import bundle, flags, hardware, lowering
from nxgraph.backends.neuron.audit import audit
from nxgraph.backends.neuron.compiler import Compiler
from nxgraph.backends.neuron.memory import Footprint
from nxgraph.backends.neuron.nrt import NeuronError
from nxgraph.checkpoint.source import ModelSource
from nxgraph.checkpoint.tensors import Checkpoint
from nxgraph.errors import Error
from nxgraph.neuron import planner
from nxgraph.neuron.planner import Estimate
from nxgraph.programs.programs import Programs
from nxgraph.util.validation import folder_path, whole_number

__all__ = ["Estimate", "NeuronError", "compile", "export", "plan"]


def plan(source: Any, target: str, **options: Any) -> Estimate:
    """Estimate the memory per core, the room left for the KV cache, and the top speed of decoding."""
    instance = _instance(target)
    return planner.estimate(_programs_with(source, instance, **options), instance)


def export(source: Any, target: str, out: str | os.PathLike[str], **options: Any) -> list[Path]:
    """Write each program as `NAME.hlo.pb` in `out`, with a manifest, and return the paths, with no SDK."""
    return _write(source, _instance(target), out, None, options)


def compile(source: Any, target: str, out: str | os.PathLike[str], **options: Any) -> list[Path]:
    """Export, build each `NAME.neff` for `nx.load(..., compiled=out)`, and return their paths."""
    instance = _instance(target)
    return _write(source, instance, out, Compiler(instance.chip), options)


def _instance(target: str) -> hardware.Instance:
    if not isinstance(target, str):
        raise Error(f'target is a name such as "inf2" or "inf2.xlarge", not {target!r:.80}')
    return hardware.named(target)


def _programs_with(
    source: Any,
    instance: hardware.Instance,
    *,
    tp: int | None = None,
    revision: str | None = None,
    **options: Any,
) -> ProgramsWith:
    if unknown := sorted(options.keys() - bundle.OPTIONS):
        raise Error(f"there is no option {unknown[0]!r}: choose from {', '.join(bundle.OPTIONS)}, revision")
    check_options(options)
    instance.require_tp(tp := whole_number("tp", 1 if tp is None else tp, 1))
    config = loading.read_config(source, revision)
    return functools.partial(_programs, config, tp=tp, index=_checkpoint(source, revision), **options)


def _checkpoint(source: Any, revision: str | None) -> Checkpoint | None:
    """What is known of the source's weights with no download, as a model may follow their layout."""
    if not isinstance(source, str | os.PathLike):
        return None
    if os.path.isfile(os.path.expanduser(source)):
        return None
    found = ModelSource.find(source, revision)
    adapters.require_fit(found)
    if found.adapter and found.is_quantised:  # The programs apply such an adapter, so they need it.
        return adapters.open_checkpoint(found, {}, on_host=False)
    try:
        return found.headers() if found.needs_download else adapters.open_checkpoint(found, {}, on_host=False)
    except Error:  # The config is enough.
        return None


def _programs(config: Any, *, tp: int, **options: Any) -> Programs:
    return building.build_programs(config, lowering.platform(tp), **options)


def _write(
    source: Any,
    instance: hardware.Instance,
    out: str | os.PathLike[str],
    compiler: Compiler | None,
    options: dict[str, Any],
) -> list[Path]:
    programs_with = _programs_with(source, instance, **options)
    folder, chip = folder_path("out", out), instance.chip
    programs = programs_with()
    modules = list(programs.for_generation().values())
    with advising(programs_with):
        Footprint.of(modules).require_fit(instance)
    for module in modules:
        audit(module)
    model, limits, kv_dtype = programs.model, programs.limits, programs.pools.kv_dtype
    parallel = model.manifest.expert_parallel
    about = {
        "model_type": model.config.model_type,
        "target": chip.target,
        "core_size": chip.core_size,
        "compiler": compiler
        and {
            "version": compiler.version,
            "flags": compiler.flags,
            "program_flags": {module.name: flags.for_module(module) for module in modules},
        },
        "options": {
            "tp": model.tp,
            "dtype": model.manifest.dtype.name,
            "quantize": options.get("quantize"),
            "max_length": limits.max_length,
            "max_batch": limits.max_batch,
            "buckets": programs.buckets.lengths,
            "kv_tokens": limits.kv_tokens,
            **({"kv_dtype": kv_dtype.name} if kv_dtype != model.manifest.dtype else {}),
            **({} if parallel is None else {"expert_parallel": parallel}),
        },
    }
    bundle.prepare(folder)
    bundle.write(folder, about, modules, compiler.build(modules) if compiler else [])
    return [folder / f"{module.name}.{'neff' if compiler else 'hlo.pb'}" for module in modules]
