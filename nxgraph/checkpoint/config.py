"""Parses a model's config, and checks it before anything is built from it."""

import copy
import dataclasses
import importlib
import math
from collections.abc import Mapping
from typing import Any

from nxgraph import quant, registry
from nxgraph.errors import Error
from nxgraph.util.importing import import_transformers
from nxgraph.util.validation import whole_number

MAX_LAYERS = 1024
MAX_HEADS = 4096
MAX_EXPERTS = 1024
MAX_EXPERTS_IN_ALL = 2**16
MAX_WIDTH = 2**22
MAX_POSITIONS = 2**25
# transformers and tracing both take time and memory in proportion to these sizes.
_LIMITS = {
    name: limit
    for limit, names in [
        (MAX_LAYERS, "num_hidden_layers num_layers n_layer n_layers"),
        (MAX_HEADS, "num_attention_heads num_key_value_heads num_heads n_head n_heads"),
        (MAX_EXPERTS, "num_local_experts num_experts num_experts_per_tok"),
        (MAX_WIDTH, "vocab_size hidden_size intermediate_size head_dim num_labels"),
        (MAX_WIDTH, "n_embd n_embed n_inner ffn_dim word_embed_proj_dim query_pre_attn_scalar"),
        (MAX_POSITIONS, "max_position_embeddings original_max_position_embeddings n_positions"),
    ]
    for name in names.split()
}
_MAY_BE_ZERO = ("num_local_experts", "num_experts", "num_experts_per_tok", "num_labels")


def parse_config(values: Mapping[str, Any]) -> Any:
    """Build a transformers config, which fills in defaults and reads old key names. No code is fetched."""
    model_type = values.get("model_type")
    if not model_type or not isinstance(model_type, str):
        raise Error(f'the config must name its "model_type", not {model_type!r:.80}')
    _refuse_quantised(values)
    if values.get("per_layer_config") and model_type in registry.built_in():
        raise Error(f"per_layer_config is not supported for {model_type}")
    _check_sizes(values)
    _require_architecture(model_type, values)
    transformers = import_transformers()
    known = transformers.CONFIG_MAPPING  # It is lazy, so its `get` finds nothing.
    config_class = known[model_type] if model_type in known else transformers.PreTrainedConfig  # noqa: SIM401
    try:
        config = config_class.from_dict(copy.deepcopy(dict(values)))
    except Exception as error:  # A config's own checks can raise any exception.
        raise Error(f"the {model_type} config is not valid: {' '.join(str(error).split())}") from None
    # transformers drops keys with the names of generation settings, but a new model type may need them.
    for name in values if model_type not in known else ():
        if not hasattr(config, name):
            setattr(config, name, values[name])
    # Training leaves other keys, such as a best loss, that no model reads.
    used = [field.name for field in dataclasses.fields(config)] if model_type in known else values
    for name in used:
        _require_finite(name, vars(config).get(name))
    return config


def _require_finite(path: str, value: Any) -> None:
    """Refuse NaN and infinity. Only a limit, such as Mamba2's time_step_limit, may be infinite."""
    if isinstance(value, import_transformers().PreTrainedConfig):
        value = vars(value)
    if isinstance(value, Mapping) and value.get("__float__") in ("NaN", "Infinity", "-Infinity"):
        value = float(value["__float__"])  # transformers writes these this way to keep the JSON valid.
    if isinstance(value, Mapping):
        for name, item in value.items():
            _require_finite(f"{path}.{name}", item)
    elif isinstance(value, list | tuple):
        for item in value:
            _require_finite(path, item)
    elif isinstance(value, float) and (
        math.isnan(value) or (math.isinf(value) and not path.endswith("limit"))
    ):
        raise Error(f"the config's {path} must be a finite number, not {value}")


def _refuse_quantised(values: Mapping[str, Any]) -> None:
    if found := values.get("quantization_config") or values.get("quantization"):  # MLX uses the second.
        method = found.get("quant_method") if isinstance(found, Mapping) else None
        raise Error(
            f"the checkpoint is quantised{f' with {method}' if method else ''}, a format that nxgraph does "
            f"not read: load the unquantised model, with {quant.advice()} if it must be smaller"
        )


def _check_sizes(values: Mapping[str, Any], path: str = "") -> None:
    for name, value in values.items():
        if isinstance(value, Mapping) and str(name).endswith("_config"):
            _check_sizes(value, f"{path}{name}.")
        elif name in _LIMITS and value is not None:
            for size in value if isinstance(value, list | tuple) else [value]:  # A list has one per layer.
                whole_number(f"the config's {path}{name}", size, int(name not in _MAY_BE_ZERO), _LIMITS[name])
    layers, experts = (
        values.get("num_hidden_layers"),
        values.get("num_local_experts") or values.get("num_experts"),
    )
    if isinstance(layers, int) and isinstance(experts, int) and layers * experts > MAX_EXPERTS_IN_ALL:
        raise Error(
            f"the config has {layers * experts} experts in all, more than the limit of {MAX_EXPERTS_IN_ALL}"
        )


def _require_architecture(model_type: str, values: Mapping[str, Any]) -> None:
    try:
        registry.lookup(model_type)
    except Error:
        import_transformers()
        # As an attribute of its package, this module is a stub if torch is not installed.
        auto = importlib.import_module("transformers.models.auto.modeling_auto")
        is_seq2seq = (
            values.get("is_encoder_decoder")
            or model_type in auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
        )
        if is_seq2seq or model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
            raise Error(
                f"{model_type!r} is an {'encoder-decoder' if is_seq2seq else 'encoder'} model, and nxgraph "
                "runs only decoder-only language models"
            ) from None
        raise
