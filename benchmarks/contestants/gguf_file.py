"""A checkpoint's weights as an F16 GGUF file, with no tokenizer. A tied head is stored once."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401 (teaches numpy bfloat16)
import numpy as np
from safetensors import safe_open

from nxgraph.graph.dtypes import Array

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "gpt2": gguf.MODEL_ARCH.GPT2,
    "gpt_neox": gguf.MODEL_ARCH.GPTNEOX,
    "lfm2": gguf.MODEL_ARCH.LFM2,
    "qwen3_5_text": gguf.MODEL_ARCH.QWEN35,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
}
_BUFFERS = re.compile(r"\.(attn|attention)\.(masked_)?bias$|inv_freq$")
_FLOAT32 = re.compile(
    r"position_embd|ffn_gate_inp|ssm_conv1d|shortconv\.conv\."
)  # as llama.cpp's converter has them
# Its converter joins these pairs of Qwen3.5's matrices, which read the same input.
_JOINED = {"in_proj_qkv": ("in_proj_z", "attn_qkv_gate"), "in_proj_b": ("in_proj_a", "ssm_beta_alpha")}
_GPT2_NAMES = {
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
    "max_position_embeddings": "n_positions",
    "layer_norm_eps": "layer_norm_epsilon",
}


def _describe(writer: Any, config: dict[str, Any]) -> None:
    width, heads = config["hidden_size"], config["num_attention_heads"]
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(width)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config.get("intermediate_size", 4 * width))
    writer.add_head_count(heads)
    kv_heads = config.get("num_key_value_heads", heads)
    if config["model_type"] == "lfm2":
        kv_heads = [0 if kind == "conv" else kv_heads for kind in config["layer_types"]]
    writer.add_head_count_kv(kv_heads)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    if "layer_norm_eps" in config:
        writer.add_layer_norm_eps(config["layer_norm_eps"])
    else:
        writer.add_layer_norm_rms_eps(config.get("rms_norm_eps") or config["norm_eps"])
        writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    if head_dim := config.get("head_dim"):
        writer.add_key_length(head_dim)
        writer.add_value_length(head_dim)
    match config["model_type"]:
        case "gpt_neox":
            writer.add_rope_dimension_count(int(config["rotary_pct"] * width // heads))
            writer.add_parallel_residual(config["use_parallel_residual"])
        case "lfm2":
            assert not config["block_auto_adjust_ff_dim"], "intermediate_size must be the MLP's width"
            writer.add_shortconv_l_cache(config["conv_L_cache"])
        case "qwen3_moe":
            writer.add_expert_count(config.get("num_experts") or config["num_local_experts"])
            writer.add_expert_used_count(config["num_experts_per_tok"])
            writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
        case "qwen3_5_text":
            _describe_delta_rule(writer, config)


def _describe_delta_rule(writer: Any, config: dict[str, Any]) -> None:
    heads = config["linear_num_value_heads"]
    assert heads == config["linear_num_key_heads"], "llama.cpp keeps grouped heads in another order"
    assert config["layer_types"] == (["linear_attention"] * 3 + ["full_attention"]) * (
        config["num_hidden_layers"] // 4
    )
    writer.add_rope_dimension_count(
        int(config["head_dim"] * config["rope_parameters"]["partial_rotary_factor"])
    )
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_inner_size(heads * config["linear_value_head_dim"])
    writer.add_ssm_group_count(heads)
    writer.add_ssm_time_step_rank(heads)


def _in_llama_cpp_order(name: str, tensor: Array, config: dict[str, Any]) -> Array:
    heads = config["num_attention_heads"]
    if re.search(r"\.(c_attn|c_proj|c_fc)\.weight", name):  # stored as [in, out]
        return tensor.T
    if config["model_type"] == "llama" and re.search(
        r"\.[qk]_proj\.", name
    ):  # it rotates neighbours, not halves
        pairs = config["hidden_size"] // heads // 2
        return tensor.reshape(-1, 2, pairs, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
    if ".query_key_value." in name:  # all of q, then k, then v, not head by head
        return tensor.reshape(heads, 3, -1).swapaxes(0, 1).reshape(tensor.shape)
    if re.search(r"\.conv(1d)?\.weight", name):
        return tensor.squeeze(1)
    if name.endswith(".A_log"):
        return -np.exp(tensor.astype(np.float32))
    if config["model_type"] == "qwen3_5_text" and name.endswith("norm.weight") and "linear_attn" not in name:
        return tensor.astype(np.float32) + 1
    return tensor


def _tensors(file: Any, config: dict[str, Any]) -> Iterator[tuple[str, Array]]:
    """The checkpoint's tensors under llama.cpp's names."""
    names = gguf.get_tensor_name_map(_ARCHITECTURES[config["model_type"]], config["num_hidden_layers"])
    for name in (name for name in file.offset_keys() if not _BUFFERS.search(name)):
        tensor, parts = _in_llama_cpp_order(name, file.get_tensor(name), config), name.split(".")
        if parts[-2] in _JOINED:
            second, target = _JOINED[parts[-2]]
            joined = np.concatenate([tensor, file.get_tensor(name.replace(parts[-2], second))])
            yield f"blk.{parts[2]}.{target}.weight", joined
        elif parts[-2] == "experts":
            kinds = parts[-1].split("_")[:-1]  # gate_up_proj holds two matrices.
            for kind, each in zip(kinds, np.split(tensor, len(kinds), 1), strict=True):
                yield f"blk.{parts[2]}.ffn_{kind}_exps.weight", each
        elif parts[-2] not in (second for second, _ in _JOINED.values()):
            target = names.get_name(
                name.replace("dt_bias", "dt_proj.bias"), try_suffixes=(".weight", ".bias")
            )
            assert target, f"llama.cpp has no place for {name}"
            yield target, tensor


def write(config: dict[str, Any], weights: Path, path: Path) -> None:
    if config["model_type"] == "gpt2":
        config = config | {common: config[own] for common, own in _GPT2_NAMES.items()}
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[_ARCHITECTURES[config["model_type"]]])
    _describe(writer, config)
    with safe_open(weights, "numpy") as file:
        for name, tensor in _tensors(file, config):
            narrow = tensor.ndim > 1 and not _FLOAT32.search(name)
            writer.add_tensor(name, np.ascontiguousarray(tensor, np.float16 if narrow else np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
