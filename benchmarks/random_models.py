"""Checkpoints of real shapes with random bfloat16 weights, and for each a Llama that does as much work."""

import json
import math
import zlib
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
import transformers
from safetensors.numpy import save_file

from benchmarks.common import cached
from nxgraph.graph.dtypes import Array, bfloat16
from nxgraph.graph.node import Shape

Settings: TypeAlias = dict[str, Any]

_MLP_MULTIPLE = 64
_DELTA_RULE_OPERATIONS = 7  # for each entry of the state: it decays, and is read, updated and read again


def _config(settings: Settings) -> Any:
    no_special_tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
    return transformers.AutoConfig.for_model(
        **settings, **no_special_tokens, max_position_embeddings=4096, dtype="bfloat16"
    )


def _shapes(config: Any) -> dict[str, Shape]:
    """The tensors of transformers' model. A tied head is left out."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    return {name: tuple(tensor.shape) for name, tensor in model.named_parameters()}


def _head_dim(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


class Work(NamedTuple):
    """The bytes of weights that a decode step reads, and the arithmetic for each token of a prefill."""

    active_bytes: int
    operations: int


def work(settings: Settings, prompt: int) -> Work:
    """Count a multiplication and an addition as two operations. Only a prompt's last token needs the head."""
    config, layers, head = _config(settings), 0, settings["vocab_size"] * settings["hidden_size"]
    for name, shape in _shapes(config).items():
        share = config.num_experts_per_tok / config.num_experts if ".experts." in name else 1
        layers += round(math.prod(shape) * share) if ".layers." in name else 0
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    mixing = kinds.count("full_attention") * 4 * config.num_attention_heads * _head_dim(config) * prompt // 2
    if recurrent := kinds.count("linear_attention"):
        state = config.linear_num_value_heads * config.linear_key_head_dim * config.linear_value_head_dim
        mixing += recurrent * _DELTA_RULE_OPERATIONS * state
    return Work(bfloat16.itemsize * (layers + head), 2 * layers + mixing + 2 * head // prompt)


def matching_llama(settings: Settings) -> Settings:
    """A Llama of the same depth, width, heads and vocabulary, with an MLP that makes up the same bytes."""
    kept = (
        "vocab_size hidden_size num_hidden_layers num_attention_heads num_key_value_heads tie_word_embeddings"
    )
    llama = {name: settings[name] for name in kept.split()}
    llama |= {"model_type": "llama", "head_dim": _head_dim(_config(settings))}
    one, two = (work(llama | {"intermediate_size": n * _MLP_MULTIPLE}, 1).active_bytes for n in (1, 2))
    multiples = 1 + round((work(settings, 1).active_bytes - one) / (two - one))
    return llama | {"intermediate_size": multiples * _MLP_MULTIPLE}


def _random_tensor(name: str, shape: Shape, config: Any) -> Array:
    noise = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
    if name.endswith("dt_bias"):  # A trained state decays slowly.
        return noise - 4
    if len(shape) == 1:
        is_offset = config.model_type == "qwen3_5_text" and "linear_attn" not in name
        return noise / 10 + (not is_offset)
    # Random attention makes all tokens alike, and they would then all choose the same experts. Large
    # embeddings and a weak attention keep them apart.
    if "embed_tokens" in name and not config.tie_word_embeddings:
        return noise
    return noise * ((0.25 if "o_proj" in name else 1) / math.sqrt(shape[-1]))


def checkpoint(name: str, settings: Settings) -> Path:
    def write(folder: Path) -> None:
        config = _config(settings)
        config.save_pretrained(folder)
        tensors = {
            x: _random_tensor(x, shape, config).astype(bfloat16) for x, shape in _shapes(config).items()
        }
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})

    return cached(f"{name}-{zlib.crc32(json.dumps(settings, sort_keys=True).encode()):08x}", write)


class Reference(NamedTuple):
    """transformers' logits, and the tokens of the busiest expert over the mean, in the worst layer."""

    logits: Array
    imbalance: float | None


def reference(folder: Path, tokens: list[int]) -> Reference:
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    config, inputs = model.config, torch.tensor([tokens])
    with torch.no_grad():
        if not hasattr(config, "num_experts"):
            return Reference(model(inputs).logits[0].numpy(), None)
        output = model(inputs, output_router_logits=True)
    chosen = [scores.topk(config.num_experts_per_tok).indices.ravel() for scores in output.router_logits]
    busiest = max(int(each.bincount().max()) for each in chosen)
    return Reference(output.logits[0].numpy(), busiest * config.num_experts / len(chosen[0]))
