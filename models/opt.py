"""OPT. The 350m model norms after each block, and has embeddings narrower than its layers."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

FIRST_POSITION = 2


def norm(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    return nn.layer_norm(w if cfg.layer_norm_elementwise_affine else None, x)


def attention(cfg: Config, w: Weights, x: Tensor, cache: nn.Cache) -> tuple[Tensor, nn.Cache]:
    shape = (nx.split(cfg.num_attention_heads), cfg.hidden_size // cfg.num_attention_heads)
    q, k, v = (nn.linear(w[name], x, shape, bias=cfg.enable_bias) for name in ("q_proj", "k_proj", "v_proj"))
    out, cache = cache.attend(q, k, v)
    return nn.linear(w["out_proj"], out.flatten(1), cfg.hidden_size, bias=cfg.enable_bias), cache


def mlp(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    wide = nn.linear(w["fc1"], x, nx.split(cfg.ffn_dim), bias=cfg.enable_bias)
    return nn.linear(
        w["fc2"], nn.activation(cfg.activation_function, wide), x.shape[-1], bias=cfg.enable_bias
    )


def block(cfg: Config, w: Weights, x: Tensor, cache: nn.Cache) -> tuple[Tensor, nn.Cache]:
    if cfg.do_layer_norm_before:
        out, cache = attention(cfg, w["self_attn"], norm(cfg, w["self_attn_layer_norm"], x), cache)
        x = x + out
        return x + mlp(cfg, w, norm(cfg, w["final_layer_norm"], x)), cache
    out, cache = attention(cfg, w["self_attn"], x, cache)
    x = norm(cfg, w["self_attn_layer_norm"], x + out)
    return norm(cfg, w["final_layer_norm"], x + mlp(cfg, w, x)), cache


@nx.architecture("opt")
def opt(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    table, head = w.tied("model.decoder.embed_tokens", "lm_head", cfg.tie_word_embeddings)
    w, projects = w["model.decoder"], cfg.word_embed_proj_dim != cfg.hidden_size
    x = nn.embedding(table, ids, nx.split(cfg.vocab_size), cfg.word_embed_proj_dim)
    if projects:
        x = nn.linear(w["project_in"], x, cfg.hidden_size)
    places = nx.split(FIRST_POSITION + cfg.max_position_embeddings)
    x = x + nn.embedding(w["embed_positions"], FIRST_POSITION + cache.positions, places, cfg.hidden_size)
    for n in range(cfg.num_hidden_layers):
        x, cache = block(cfg, w["layers"][n], x, cache)
        nx.tap(w["layers"][n].path, x)
    if cfg.do_layer_norm_before and not cfg._remove_final_layer_norm:
        x = norm(cfg, w["final_layer_norm"], x)
    if projects:
        x = nn.linear(w["project_out"], x, cfg.word_embed_proj_dim)
    return x, lambda x: nn.head(head, x, cfg.vocab_size), cache
