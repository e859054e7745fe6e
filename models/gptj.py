"""GPT-J. Attention and the MLP run side by side, and rotation pairs neighbouring channels."""

from collections.abc import Callable

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn


def attention(
    cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, rotate: Callable[[Tensor], Tensor]
) -> tuple[Tensor, nn.Cache]:
    shape = (nx.split(cfg.n_head), cfg.n_embd // cfg.n_head)
    q, k, v = (nn.linear(w[name], x, shape) for name in ("q_proj", "k_proj", "v_proj"))
    out, cache = cache.attend(rotate(q), rotate(k), v)
    return nn.linear(w["out_proj"], out.flatten(1), cfg.n_embd), cache


def mlp(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    wide = nn.linear(w["fc_in"], x, nx.split(cfg.n_inner or 4 * cfg.n_embd), bias=True)
    return nn.linear(w["fc_out"], nn.activation(cfg.activation_function, wide), x.shape[-1], bias=True)


@nx.architecture("gptj")
def gptj(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    table, head = w.tied("transformer.wte", "lm_head", cfg.tie_word_embeddings)
    x = nn.embedding(table, ids, nx.split(cfg.vocab_size), cfg.n_embd)
    rope = {"rope_theta": 10000, "rotary_dim": cfg.rotary_dim}
    rotate = nn.rotary(cfg, cache, cfg.n_embd // cfg.n_head, rope, interleaved=True)
    for n in range(cfg.n_layer):
        layer = w["transformer.h"][n]
        normed = nn.layer_norm(layer["ln_1"], x, cfg.layer_norm_epsilon)
        out, cache = attention(cfg, layer["attn"], normed, cache, rotate)
        x = nx.tap(layer.path, x + out + mlp(cfg, layer["mlp"], normed))
    x = nn.layer_norm(w["transformer.ln_f"], x, cfg.layer_norm_epsilon)

    def logits(x: Tensor) -> Tensor:  # the bias keeps its own name when the matrix is tied
        bias = w["lm_head"].tensor("bias", [nx.split(cfg.vocab_size)], init="zeros", dtype=nx.float32)
        return nn.head(head, x, cfg.vocab_size) + bias

    return x, logits, cache
