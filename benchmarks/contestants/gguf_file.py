"""A checkpoint's real weights as an F16 GGUF file, with no tokenizer. A tied head is stored once."""

import re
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
}
_BUFFERS = re.compile(r"\.(attn|attention)\.(masked_)?bias$|inv_freq$")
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
    writer.add_head_count_kv(config.get("num_key_value_heads", heads))
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    if config["model_type"] == "llama":
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        writer.add_rope_freq_base(config["rope_theta"])
    else:
        writer.add_layer_norm_eps(config["layer_norm_eps"])
    if config["model_type"] == "gpt_neox":
        writer.add_rope_dimension_count(int(config["rotary_pct"] * width // heads))
        writer.add_parallel_residual(config["use_parallel_residual"])


def _in_llama_cpp_order(name: str, tensor: Array, config: dict[str, Any]) -> Array:
    heads = config["num_attention_heads"]
    if re.search(r"\.(c_attn|c_proj|c_fc)\.weight", name):  # stored as [in, out]
        return tensor.T
    if re.search(r"\.[qk]_proj\.", name):  # it rotates neighbours, not halves
        pairs = config["hidden_size"] // heads // 2
        return tensor.reshape(-1, 2, pairs, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
    if ".query_key_value." in name:  # all of q, then k, then v, not head by head
        return tensor.reshape(heads, 3, -1).swapaxes(0, 1).reshape(tensor.shape)
    return tensor


def write(config: dict[str, Any], weights: Path, path: Path) -> None:
    if config["model_type"] == "gpt2":
        config = config | {common: config[own] for common, own in _GPT2_NAMES.items()}
    architecture = _ARCHITECTURES[config["model_type"]]
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    _describe(writer, config)
    with safe_open(weights, "numpy") as file:
        for name in (name for name in file.offset_keys() if not _BUFFERS.search(name)):
            tensor = _in_llama_cpp_order(name, file.get_tensor(name), config)
            target = names.get_name(name, try_suffixes=(".weight", ".bias"))
            assert target, f"llama.cpp has no place for {name}"
            narrow = tensor.ndim == 2 and target != "position_embd.weight"
            writer.add_tensor(target, np.ascontiguousarray(tensor, np.float16 if narrow else np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
