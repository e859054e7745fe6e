"""Limits on a config's sizes. transformers and tracing both take time and memory in proportion to them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from nxgraph.errors import Error
from nxgraph.util.validation import whole_number

MAX_LAYERS = 1024
MAX_HEADS = 4096
MAX_EXPERTS = 1024
MAX_EXPERTS_IN_ALL = 2**16
MAX_WIDTH = 2**22
MAX_STATE_WIDTH = 2**14  # each side of a head's recurrent state
MAX_CONVOLUTION = 256  # tokens
MAX_EXPANSION = 256
MAX_POSITIONS = 2**25
MAX_WINDOW = 2**31 - 1


def _table(*rows: tuple[int, str]) -> dict[str, int]:
    return {name: limit for limit, names in rows for name in names.split()}


# These names mean the same in any config.
_COMMON = _table(
    (MAX_LAYERS, "num_hidden_layers num_layers n_layer n_layers"),
    (MAX_HEADS, "num_attention_heads num_key_value_heads num_heads n_head n_heads"),
    (MAX_EXPERTS, "num_local_experts num_experts num_experts_per_tok"),
    (MAX_WIDTH, "vocab_size hidden_size intermediate_size head_dim num_labels"),
    (MAX_WIDTH, "n_embd n_embed n_inner ffn_dim word_embed_proj_dim query_pre_attn_scalar"),
    (MAX_POSITIONS, "max_position_embeddings original_max_position_embeddings n_positions"),
)
# The others count only where a config's class declares them. transformers has then resolved their aliases.
LIMITS = _COMMON | _table(
    (MAX_LAYERS, "first_k_dense_replace num_dense_layers num_kv_shared_layers max_window_layers"),
    (MAX_LAYERS, "decoder_sparse_step interleave_moe_layer_step no_rope_layer_interval"),
    (MAX_LAYERS, "num_mtp_layers num_nextn_predict_layers"),
    (MAX_HEADS, "num_kv_heads linear_num_heads linear_num_key_heads linear_num_value_heads"),
    (MAX_HEADS, "mamba_n_heads mamba_num_heads mamba_n_groups n_groups"),
    (MAX_EXPERTS, "n_routed_experts n_shared_experts top_k_experts n_group topk_group"),
    (MAX_WIDTH, "d_model ffn_hidden_size intermediate_size_mlp block_multiple_of rotary_dim"),
    (MAX_WIDTH, "moe_intermediate_size moe_latent_size moe_shared_expert_intermediate_size"),
    (MAX_WIDTH, "shared_expert_intermediate_size shared_intermediate_size"),
    (MAX_WIDTH, "hidden_size_per_layer_input vocab_size_per_layer_input"),
    (MAX_WIDTH, "kv_lora_rank q_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim time_step_rank"),
    (MAX_STATE_WIDTH, "linear_head_dim linear_key_head_dim linear_value_head_dim"),
    (MAX_STATE_WIDTH, "state_size ssm_state_size mamba_d_state mamba_d_head mamba_head_dim"),
    (MAX_CONVOLUTION, "conv_L_cache conv_kernel linear_conv_kernel_dim mamba_d_conv"),
    (MAX_EXPANSION, "expand mamba_expand expansion_ratio"),
    (MAX_POSITIONS, "max_seq_len"),
    (MAX_WINDOW, "sliding_window attention_chunk_size floor_scale chunk_size mamba_chunk_size"),
)
LAYER_LISTS = {"layer_types", "layers_block_type", "mtp_layers_block_type", "mlp_layer_types"}
LAYER_LISTS |= {"full_attn_idxs", "no_rope_layers", "mlp_only_layers", "moe_layers"}
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")
_MAY_BE_ZERO = {*_EXPERTS, "num_experts_per_tok", "n_shared_experts", "num_labels", "sliding_window"}
_MAY_BE_ZERO |= {"first_k_dense_replace", "num_dense_layers", "num_kv_shared_layers", "max_window_layers"}
_MAY_BE_ZERO |= {"num_mtp_layers", "num_nextn_predict_layers", "hidden_size_per_layer_input"}
_MAY_BE_ZERO |= {"shared_expert_intermediate_size", "shared_intermediate_size", "vocab_size_per_layer_input"}


def check_values(values: Mapping[str, Any], path: str = "") -> None:
    """Check the common sizes, here and in nested configs, before transformers parses them."""
    for name, value in values.items():
        if isinstance(value, Mapping) and (
            str(name).endswith("_config") or path.endswith("per_layer_config.")
        ):
            check_values(value, f"{path}{name}.")
        elif name in _COMMON:
            _check(path, name, value)
    _check_experts(values.get("num_hidden_layers"), values)


def check_config(config: Any, path: str = "") -> None:
    """Check every size that the class of a parsed config declares, and those of its text model."""
    names = (field.name for field in dataclasses.fields(config))
    values = {name: vars(config).get(config.attribute_map.get(name, name)) for name in names}
    for name, value in values.items():
        if name in LIMITS:
            _check(path, name, value)
        elif name in LAYER_LISTS and value and len(value) > MAX_LAYERS:
            raise Error(
                f"the config's {path}{name} has {len(value)} layers, more than the limit of {MAX_LAYERS}"
            )
    layers = getattr(config, "num_hidden_layers", None)
    for name in ("mlp_layer_types", "no_rope_layers"):  # transformers checks only `layer_types`.
        if values.get(name) and layers and len(values[name]) < layers:
            raise Error(f"the config's {path}{name} needs an entry for each of the {layers} layers")
    _check_experts(layers, values)
    if config.is_heterogeneous:
        for n, layer in enumerate(config.per_layer_config):
            check_config(layer, f"{path}per_layer_config.{n}.")
    if dataclasses.is_dataclass(values.get("text_config")):
        check_config(config.text_config, f"{path}text_config.")


def _check(path: str, name: str, value: Any) -> None:
    if value is not None:
        for size in value if isinstance(value, list | tuple) else [value]:  # A list has one per layer.
            whole_number(f"the config's {path}{name}", size, int(name not in _MAY_BE_ZERO), LIMITS[name])


def _check_experts(layers: Any, values: Mapping[str, Any]) -> None:
    experts = next((values[name] for name in _EXPERTS if values.get(name)), None)
    if isinstance(layers, int) and isinstance(experts, int) and layers * experts > MAX_EXPERTS_IN_ALL:
        raise Error(
            f"the config has {layers * experts} experts in all, more than the limit of {MAX_EXPERTS_IN_ALL}"
        )
