"""OPT. The 350m model norms after each block, and has embeddings narrower than its layers."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from .common import Attended, Layer, Names, layers, sequential, ungated

FIRST_POSITION = 2
NAMES = Names(layers="layers", attention_norm="self_attn_layer_norm", mlp_norm="final_layer_norm", mlp="")


def norm(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    return nn.layer_norm(w if cfg.layer_norm_elementwise_affine else None, x)


def attention(cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, n: int) -> Attended:
    shape = (nx.split(cfg.num_attention_heads), cfg.hidden_size // cfg.num_attention_heads)
    q, k, v = (nn.linear(w[name], x, shape, bias=cfg.enable_bias) for name in ("q_proj", "k_proj", "v_proj"))
    out, cache = cache.attend(q, k, v)
    return nn.linear(w["out_proj"], out.flatten(1), cfg.hidden_size, bias=cfg.enable_bias), cache


def mlp(cfg: Config, w: Weights, x: Tensor, n: int) -> Tensor:
    out = ungated(w["fc1"], w["fc2"], x, cfg.ffn_dim, cfg.activation_function, cfg.enable_bias)
    return nx.tap(w["fc2"].module, out)


def normed_after(layer: Layer, x: Tensor, cache: nn.Cache) -> Attended:
    out, cache = layer.attention(x, cache)
    x = layer.norm(NAMES.attention_norm, x + out)
    return layer.norm(NAMES.mlp_norm, x + layer.mlp(x)), cache


@nx.architecture("opt")
def opt(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    table, head = w.tied("model.decoder.embed_tokens", "lm_head", cfg.tie_word_embeddings)
    w, projects = w["model.decoder"], cfg.word_embed_proj_dim != cfg.hidden_size
    x = nn.embedding(table, ids, nx.split(cfg.vocab_size), cfg.word_embed_proj_dim)
    nx.tap(w["embed_tokens"].module, x)
    if projects:
        x = nn.linear(w["project_in"], x, cfg.hidden_size)
    places = nx.split(FIRST_POSITION + cfg.max_position_embeddings)
    x = x + nn.embedding(w["embed_positions"], FIRST_POSITION + cache.positions, places, cfg.hidden_size)
    block = sequential if cfg.do_layer_norm_before else normed_after
    x, cache = layers(cfg, w, x, cache, attention, mlp, block=block, norm=norm, names=NAMES)
    if cfg.do_layer_norm_before and not cfg._remove_final_layer_norm:
        x = norm(cfg, w["final_layer_norm"], x)
    if projects:
        x = nn.linear(w["project_out"], x, cfg.word_embed_proj_dim)
    return x, lambda x: nn.head(head, x, cfg.vocab_size), cache
