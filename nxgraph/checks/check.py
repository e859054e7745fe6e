"""`nx.check`: opening the model, and choosing the prompts and configs to compare on."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from nxgraph import backends
from nxgraph.api import loading
from nxgraph.api.model import Model
from nxgraph.api.options import LoadOptions
from nxgraph.checkpoint import in_memory, save
from nxgraph.checks import references, thresholds, twins
from nxgraph.checks.comparing import Checker
from nxgraph.checks.prompts import Prompts
from nxgraph.checks.report import Report
from nxgraph.errors import Error
from nxgraph.util import keywords
from nxgraph.util.validation import whole_number


@keywords.documented(LoadOptions)
def check(
    source_or_model: Any, *, reference: Any = None, prompt: Any = None, tp: int = 2, **load_options: Any
) -> Report:
    """Find where a model goes wrong: a Hub id, a folder, a `Model`, or a config.

    It is compared with transformers, or with `reference`, a torch module whose submodules are named as the
    taps are. A config takes the weights of `reference`, or random ones. `tp=1` leaves sharding unchecked.
    The function is judged in float32, and `dtype`, `kv_dtype` and `quantize` are then compared with that.
    The other options are those of `nx.load`.
    """
    tp = whole_number("tp", tp, 1, backends.MAX_TP)
    if reference is not None:
        references.torch_side().require_module(reference)
    with (
        tempfile.TemporaryDirectory() as scratch,
        _opened(source_or_model, reference, load_options, Path(scratch)) as (model, folder),
    ):
        report = Report(model.name, [], [], [], model.tp if model.tp > 1 else tp)
        if report.tp == 1:
            report.notes.append("sharding was not checked, as tp=1")
        build = references.builder(model, reference, folder, Path(scratch), report)
        checker = Checker(model, Prompts(model, prompt), report)
        _check_function(checker, build, can_shrink=reference is None)
        is_twin = model.backend == "cpu" and twins.rounding(model) == twins.FLOAT32_ROUNDING
        if not is_twin and report.first_departure is None:
            checker.compare_loaded(build(model.config))
        return report


@contextlib.contextmanager
def _opened(
    source: Any, reference: Any, options: Mapping[str, Any], scratch: Path
) -> Iterator[tuple[Model, Path | None]]:
    """The model, and its folder if that is known. A model that the caller loaded stays open."""
    if isinstance(source, Model):
        if options:
            raise Error(f"the model is already loaded, so {', '.join(options)} cannot apply")
        twins.require_same_function(source)
        yield source, None
    elif isinstance(source, str | os.PathLike) or in_memory.is_module(source):
        model, folder = loading.load_with_folder(source, options)
        with model:
            yield model, folder
    elif reference is None:
        with loading.from_config(source, **options) as model:
            yield model, None
    else:
        config = loading.read_config(source)
        save.write_config(scratch, config)
        references.torch_side().write_weights(scratch, reference)
        with loading.load(scratch, **options) as model:
            model.name = config.model_type
            yield model, scratch


def _check_function(checker: Checker, build: references.Builder, *, can_shrink: bool) -> None:
    """Compare in float32 until every threshold is passed or something departs.

    A near threshold is passed with a longer prompt, and a far one with a smaller config if it can be.
    """
    model, prompts, report = checker.model, checker.prompts, checker.report
    config = model.config
    traced, reference = twins.trace(model, config), build(config)
    context = twins.context(traced)
    found = [t for t in thresholds.find(traced, reference, prompts.first(3)) if t.tokens < context]
    near = [t for t in found if t.tokens <= max(thresholds.NEAR, prompts.length - thresholds.OVERSHOOT)]
    far = [t for t in found if t not in near]
    checker.compare(config, reference, thresholds.lengths(near, prompts.length, context))
    del reference  # The next one needs its memory.
    if report.first_departure is None and can_shrink:
        far = _check_smaller_config(checker, build, far)
    if report.first_departure is not None:
        return
    if reachable := [t for t in far if t.tokens <= thresholds.farthest(traced)]:
        checker.compare(config, build(config), thresholds.lengths(reachable, 0, context))
    if unreached := [t for t in far if t not in reachable]:
        last = max(unreached, key=lambda t: t.tokens)
        report.doubt(
            f"{last.name} takes effect past {last.tokens} tokens, which is out of reach: pass a prompt of "
            f"{last.tokens + thresholds.OVERSHOOT} tokens, or check a config in which it is smaller"
        )


def _check_smaller_config(
    checker: Checker, build: references.Builder, far: list[thresholds.Threshold]
) -> list[thresholds.Threshold]:
    """Compare with the config's far thresholds and its caps lowered. Returns the thresholds that are left."""
    model, prompts = checker.model, checker.prompts
    values, changes = thresholds.shrink(model.config, {t.tokens for t in far})
    if not changes:
        return far
    try:
        config = loading.read_config(values)
        traced, reference = twins.trace(model, config), build(config)
    except Error:  # A weight's shape may depend on the threshold, for example.
        return far
    context = twins.context(traced)
    found = thresholds.find(traced, reference, prompts.first(3))
    lowered = [t for t in far if any(abs(t.tokens - change.old) <= 1 for change in changes)]
    if {t.tokens for t in lowered} & {t.tokens for t in found}:
        return far  # One side has the number in its code, so the two would differ for no fault.
    if any(change.new >= context for change in changes):
        return far
    near = [t for t in found if t.tokens <= thresholds.NEAR and t.tokens < context]
    described = ", ".join(dict.fromkeys(f"{name} lowered from {old} to {new}" for name, old, new in changes))
    checker.compare(config, reference, thresholds.lengths(near, prompts.length, context), described)
    return [t for t in far if t not in lowered]
