"""GPT-2. Its matrices are stored as [in, out]."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn


def attention(cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, depth: int) -> tuple[Tensor, nn.Cache]:
    head_dim = cfg.n_embd // cfg.n_head
    q, k, v = nn.linear(w["c_attn"], x, [(nx.split(cfg.n_head), head_dim)] * 3, bias=True, transposed=True)
    scale = head_dim**-0.5 if cfg.scale_attn_weights else 1
    out, cache = cache.attend(q, k, v, scale=scale / depth if cfg.scale_attn_by_inverse_layer_idx else scale)
    return nn.linear(w["c_proj"], out.flatten(1), cfg.n_embd, bias=True, transposed=True), cache


def mlp(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    wide = nn.linear(w["c_fc"], x, nx.split(cfg.n_inner or 4 * cfg.n_embd), bias=True, transposed=True)
    return nn.linear(
        w["c_proj"], nn.activation(cfg.activation_function, wide), x.shape[-1], bias=True, transposed=True
    )


@nx.architecture("gpt2")
def gpt2(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    if cfg.add_cross_attention:
        raise nx.Error("add_cross_attention is not supported: there is no encoder to attend to")
    table, head = w.tied("transformer.wte", "lm_head", cfg.tie_word_embeddings)
    x = nn.embedding(table, ids, nx.split(cfg.vocab_size), cfg.n_embd)
    x = x + nn.embedding(w["transformer.wpe"], cache.positions, nx.split(cfg.n_positions), cfg.n_embd)
    for n in range(cfg.n_layer):
        layer = w["transformer.h"][n]
        normed = nn.layer_norm(layer["ln_1"], x, cfg.layer_norm_epsilon)
        out, cache = attention(cfg, layer["attn"], normed, cache, n + 1)
        x = x + out
        x = x + mlp(cfg, layer["mlp"], nn.layer_norm(layer["ln_2"], x, cfg.layer_norm_epsilon))
        nx.tap(layer.path, x)
    x = nn.layer_norm(w["transformer.ln_f"], x, cfg.layer_norm_epsilon)
    return x, lambda x: nn.head(head, x, cfg.vocab_size), cache
