"""Llama 4: chunked attention, some layers with no rotation, and experts whose inputs are scaled."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from .common import Attended, Names, decoder, gated, layer_types, qkv, rotary, text_config


def attention(cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, n: int) -> Attended:
    q, k, v = qkv(cfg, w, x, cfg.attention_bias)
    if cfg.no_rope_layers[n]:  # Despite the name, a 1 marks a layer that rotates.
        rotate = rotary(cfg, cache, interleaved=True)
        q, k = rotate(q), rotate(k)
        if cfg.use_qk_norm:
            q, k = nn.rms_norm(None, q, cfg.rms_norm_eps), nn.rms_norm(None, k, cfg.rms_norm_eps)
    elif cfg.attn_temperature_tuning:
        gain = 1 + cfg.attn_scale * nx.log1p((cache.positions + 1) // cfg.floor_scale)
        q = (q * gain[:, None, None]).astype(q.dtype)
    chunk = cfg.attention_chunk_size if cfg.layer_types[n] == "chunked_attention" else None
    out, cache = cache.attend(q, k, v, chunk=chunk)
    return nn.linear(w["o_proj"], out.flatten(1), cfg.hidden_size, bias=cfg.attention_bias), cache


def mlp(cfg: Config, w: Weights, x: Tensor, n: int) -> Tensor:
    if n not in cfg.moe_layers:
        return gated(w, x, cfg.intermediate_size_mlp, cfg.hidden_act)
    count, width, activation = cfg.num_local_experts, cfg.intermediate_size, cfg.hidden_act
    logits = nn.router(w["router"], x, count)
    shares, chosen = nn.route(logits, cfg.num_experts_per_tok, scoring="sigmoid", renormalize=False)
    y = nn.experts(
        w["experts"],
        x,
        chosen,
        shares,
        count,
        width,
        activation=activation,
        transposed=True,
        scale_input=True,
    )
    return y + gated(w["shared_expert"], x, width, activation)


@nx.architecture("llama4_text")
def llama4_text(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    kinds = layer_types(cfg, "full_attention", "chunked_attention")
    if "chunked_attention" in kinds and cfg.attention_chunk_size is None:
        raise nx.Error("layer_types holds 'chunked_attention', but attention_chunk_size is unset")
    return decoder(cfg, w, ids, cache, attention, mlp, names=Names(mlp="feed_forward"))


@nx.architecture("llama4")
def llama4(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    return llama4_text(text_config(cfg, w, cache), w["language_model"], ids, cache)
