"""gpt-oss: attention with sinks, and biased experts with a clamped SwiGLU."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from .common import Attended, decoder, qkv, rotary, windows


def attention(cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, n: int) -> Attended:
    (q, k, v), rotate = qkv(cfg, w, x, cfg.attention_bias), rotary(cfg, cache)
    heads, _ = nx.heads(cfg.num_attention_heads, cfg.num_key_value_heads)
    sinks = w.tensor("sinks", [heads], dtype=nx.float32)
    out, cache = cache.attend(rotate(q), rotate(k), v, window=windows(cfg)[n], sinks=sinks)
    return nn.linear(w["o_proj"], out.flatten(1), cfg.hidden_size, bias=cfg.attention_bias), cache


def mlp(cfg: Config, w: Weights, x: Tensor, n: int) -> Tensor:
    shares, chosen = nn.route(
        nn.router(w["router"], x, cfg.num_local_experts, bias=True), cfg.num_experts_per_tok
    )
    return nn.experts(
        w["experts"],
        x,
        chosen,
        shares,
        cfg.num_local_experts,
        cfg.intermediate_size,
        clamp=(cfg.swiglu_limit, cfg.swiglu_alpha),
        bias=True,
        transposed=True,
        interleaved=True,
    )


@nx.architecture("gpt_oss")
def gpt_oss(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    return decoder(cfg, w, ids, cache, attention, mlp)
