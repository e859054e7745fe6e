"""GPT-NeoX and Pythia."""

from collections.abc import Callable

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn


def attention(
    cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, rotate: Callable[[Tensor], Tensor]
) -> tuple[Tensor, nn.Cache]:
    heads, head_dim = nx.split(cfg.num_attention_heads), cfg.hidden_size // cfg.num_attention_heads
    q, k, v = nx.chunk(nn.linear(w["query_key_value"], x, (heads, 3 * head_dim), bias=cfg.attention_bias), 3)
    out, cache = cache.attend(rotate(q), rotate(k), v)
    return nn.linear(w["dense"], out.flatten(1), cfg.hidden_size, bias=cfg.attention_bias), cache


def mlp(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    wide = nn.linear(w["dense_h_to_4h"], x, nx.split(cfg.intermediate_size), bias=True)
    return nn.linear(w["dense_4h_to_h"], nn.activation(cfg.hidden_act, wide), x.shape[-1], bias=True)


@nx.architecture("gpt_neox")
def gpt_neox(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    output = "lm_head" if "lm_head.weight" in w else "embed_out"  # checkpoints use either name
    table, head = w.tied("gpt_neox.embed_in", output, cfg.tie_word_embeddings)
    x = nn.embedding(table, ids, nx.split(cfg.vocab_size), cfg.hidden_size)
    rotate = nn.rotary(cfg, cache, cfg.hidden_size // cfg.num_attention_heads)
    for n in range(cfg.num_hidden_layers):
        layer = w["gpt_neox.layers"][n]
        normed = nn.layer_norm(layer["input_layernorm"], x, cfg.layer_norm_eps)
        out, cache = attention(cfg, layer["attention"], normed, cache, rotate)
        before, x = x, x + out
        normed = nn.layer_norm(
            layer["post_attention_layernorm"], before if cfg.use_parallel_residual else x, cfg.layer_norm_eps
        )
        x = nx.tap(layer.path, x + mlp(cfg, layer["mlp"], normed))
    x = nn.layer_norm(w["gpt_neox.final_layer_norm"], x, cfg.layer_norm_eps)
    return x, lambda x: nn.head(head, x, cfg.vocab_size), cache
