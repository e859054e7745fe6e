"""Phi-3 and Phi-4: Llama with fused projections."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from .common import Attended, decoder, head_dim


def attention(cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, n: int) -> Attended:
    heads, kv_heads = nx.heads(cfg.num_attention_heads, cfg.num_key_value_heads)
    q, k, v = nn.linear(w["qkv_proj"], x, [(count, head_dim(cfg)) for count in (heads, kv_heads, kv_heads)])
    rotate = nn.rotary(cfg, cache, head_dim(cfg))
    out, cache = cache.attend(rotate(q), rotate(k), v, window=cfg.sliding_window)
    return nn.linear(w["o_proj"], out.flatten(1), cfg.hidden_size), cache


def mlp(cfg: Config, w: Weights, x: Tensor, n: int) -> Tensor:
    gate, up = nn.linear(w["gate_up_proj"], x, [nx.split(cfg.intermediate_size)] * 2)
    return nn.linear(w["down_proj"], nn.activation(cfg.hidden_act, gate) * up, x.shape[-1])


@nx.architecture("phi3")
def phi3(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    return decoder(cfg, w, ids, cache, attention, mlp)
