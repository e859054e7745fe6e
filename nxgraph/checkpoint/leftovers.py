"""Finds the unused tensors of a checkpoint that do not affect the logits.

transformers skips every tensor that its model lacks. Here most are errors, as they show that a model
function forgot something, so these rules err towards reporting a tensor.
"""

import re
from collections.abc import Collection, Iterable
from typing import Any

# Masks and tables that old checkpoints hold, and that we compute. `c_attn.bias` is not one of them.
_BUFFER = re.compile(
    r"(^|\.)((attn|attention)\.((masked_)?bias|causal_mask|embed_positions)|decoder\.version"
    r"|(original_)?inv_freq|(cos|sin)_cached|position_ids|_extra_state)$"
)
_ADAPTER = re.compile(r"lora_|ia3_|adapter|prompt_encoder")
# These patterns match module names.
_MULTI_TOKEN_PREDICTION = re.compile(r"mtp(_\w+)?")
_AFFECTS_LOGITS = re.compile(r"lm_head|head|output\w*|\w*(embed|norm|bias|logit|scale)\w*|ln(_\w+)?")
_TASK_HEAD = re.compile(r"\w+_heads?|score|classifier|qa_outputs|pooler")

_LAYER = re.compile(r"\.(\d{1,9})\.")


def leftovers(unused: Iterable[str], used: Collection[str], wrapper: str, config: Any) -> set[str]:
    """Find old buffers, and heads and layers that only training used. `wrapper` is every key's prefix."""
    paths = [key.removeprefix(wrapper).split(".") for key in used]
    modules = {tuple(path[:n]) for path in paths for n in range(1, len(path))}
    # If layers are named like `model.layers.0`, every module outside `model` is a head on top of it.
    stacks = {key[len(wrapper) : layer.start()] for key in used if (layer := _LAYER.search(key))}
    has_base = bool(stacks) and all("." in stack for stack in stacks)
    extra_layers = tuple(f"{wrapper}{stack}.{n}." for stack in stacks for n in _prediction_layers(config))

    def is_leftover(key: str) -> bool:
        if _BUFFER.search(key) or key.startswith(extra_layers):
            return True
        path = key.removeprefix(wrapper).split(".")
        depth = next((n for n in range(len(path) - 1) if tuple(path[: n + 1]) not in modules), None)
        if depth is None or _ADAPTER.search(key):
            return False
        name = path[depth]  # the outermost module of which the model uses nothing
        if _MULTI_TOKEN_PREDICTION.fullmatch(name):
            return True
        if depth > 0 or _AFFECTS_LOGITS.fullmatch(name):
            return False
        return has_base or bool(_TASK_HEAD.fullmatch(name))

    return set(filter(is_leftover, unused))


def _prediction_layers(config: Any) -> range:
    """The layers for multi-token prediction that some families store after the model's own."""
    layers, extra = (getattr(config, name, 0) for name in ("num_hidden_layers", "num_nextn_predict_layers"))
    if not (isinstance(layers, int) and isinstance(extra, int)):
        return range(0)
    return range(layers, layers + min(extra, layers))
