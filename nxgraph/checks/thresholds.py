"""The lengths past which a model computes differently: windows, chunks and changes of rotation."""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from nxgraph.checks import references
from nxgraph.programs.traced_model import TracedModel

NEAR = 256  # A prompt of this length is cheap for any model.
OVERSHOOT = 32  # how far a prompt goes past a threshold
_FARTHEST = 8192
# These bound a prompt that the user did not ask for: tokens times parameters, and the floats in one tensor.
_MOST_WORK, _MOST_SCORES, _MOST_LOGITS = 10**12, 6 * 10**8, 2**28

_WINDOW = re.compile(r"(window|chunk)(_size|_len|_length)?s?$|^(floor_scale|index_topk)$|_n_floor$")
_CAP = re.compile(r"soft_?cap(ping)?$|^(clip_qkv|swiglu_limit)$")
_OTHER_MODALITY = re.compile(r"(vision|audio|speech|video)_config$")
_SMALLEST, _SPACING, _CAP_DIVISOR = 24, 8, 64


class Threshold(NamedTuple):
    name: str
    tokens: int
    rope: bool = False  # whether passing it may change earlier tokens too


class Change(NamedTuple):
    name: str
    old: float
    new: float


def find(traced: TracedModel, reference: Any, probe: Sequence[int]) -> list[Threshold]:
    """The thresholds of the config, the function and the reference, which is run on `probe`."""
    spec = traced.cache_spec
    found = _in_settings(traced.config.to_dict())
    found += [Threshold("the function's window", p.window) for p in spec.policies if p.window]
    found += [
        Threshold("the function's rotation", n, True) for n in sorted(spec.rope.recompute | spec.rope.rescale)
    ]
    if reference is not None:
        torch_side = references.torch_side()
        for settings in torch_side.settings(reference):
            found += _in_settings(settings)
        constants = torch_side.observe(reference, probe).constants - {traced.vocab_size}
        found += [Threshold("a number in the reference's code", n) for n in sorted(constants)]
    return list(dict.fromkeys(found))


def lengths(thresholds: Collection[Threshold], least: int, context: int) -> list[int]:
    """The prompt lengths that pass all the thresholds, and lie just on each side of a change of rotation."""
    longest = max([least, *(t.tokens + OVERSHOOT for t in thresholds)])
    edges = {t.tokens + past for t in thresholds if t.rope for past in (0, 1)}
    return sorted({min(length, context) for length in (longest, *edges)})


def dynamic_context(config: Any) -> int:
    """A length past the start of the config's dynamic rope scaling, or 0 if it has none."""
    starts = [t.tokens for t in _in_settings(config.to_dict()) if t.name == "max_position_embeddings"]
    return max(starts) + OVERSHOOT if starts else 0


def farthest(traced: TracedModel) -> int:
    """The greatest threshold that a check passes with a prompt of its own."""
    parameters = sum(math.prod(stored.shape) for stored in traced.manifest.declared.values())
    heads = getattr(traced.config.get_text_config(), "num_attention_heads", None)
    by_scores = math.isqrt(_MOST_SCORES // (heads if isinstance(heads, int) else 8))
    by_work, by_logits = _MOST_WORK // max(parameters, 1), _MOST_LOGITS // traced.vocab_size
    return max(NEAR, min(_FARTHEST, by_work, by_scores, by_logits))


def shrink(config: Any, sizes: Collection[int]) -> tuple[dict[str, Any], list[Change]]:
    """The config with the thresholds of these sizes lowered, in their order, and what changed.

    Soft caps and clips are lowered too, since a prompt's activations may stay far below them.
    """
    values, changes = config.to_dict() | {"model_type": config.model_type}, list[Change]()
    own = sorted({t.tokens for t in _in_settings(values)} & set(sizes))

    def lower(name: str, value: Any, threshold: Threshold | None) -> Any:
        if threshold and value in own:
            changes.append(Change(name, value, _SMALLEST + _SPACING * own.index(value)))
        elif _CAP.search(name) and 0 < value < math.inf:
            changes.append(Change(name, value, value / _CAP_DIVISOR))
        else:
            return value
        return changes[-1].new

    return _map_numbers(values, lower), changes


def _in_settings(values: Mapping[str, Any]) -> list[Threshold]:
    found: list[Threshold | None] = []
    _map_numbers(values, lambda name, value, threshold: found.append(threshold))
    return [threshold for threshold in found if threshold]


def _map_numbers(
    values: Mapping[str, Any], function: Callable[[str, Any, Threshold | None], Any]
) -> dict[str, Any]:
    """Replace each number in nested settings by `function(name, number, the threshold that it sets)`."""
    rope_names = {"original_max_position_embeddings"}
    if _is_dynamic(values.get("rope_parameters")):
        rope_names.add("max_position_embeddings")

    def visit(name: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return value if _OTHER_MODALITY.search(name) else _map_numbers(value, function)
        if type(value) in (list, tuple):
            return [visit(name, item) for item in value]
        if type(value) not in (int, float):
            return value
        counts_tokens = isinstance(value, int) and value > 0 and (name in rope_names or _WINDOW.search(name))
        return function(name, value, Threshold(name, value, name in rope_names) if counts_tokens else None)

    return {name: visit(str(name), value) for name, value in values.items()}


def _is_dynamic(rope: Any) -> bool:
    """Whether these rope parameters, or those of any kind of layer within them, use dynamic scaling."""
    return isinstance(rope, Mapping) and (
        rope.get("rope_type") == "dynamic" or any(_is_dynamic(part) for part in rope.values())
    )
