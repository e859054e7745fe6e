"""GLM-4.5: grouped attention that rotates part of each head, and DeepSeek-V3's mixture of experts."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from . import moe
from .common import Attended, decoder, gated, head_dim, qkv, rms_norm


def attention(cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, n: int) -> Attended:
    (q, k, v), rotate = qkv(cfg, w, x, cfg.attention_bias), nn.rotary(cfg, cache, head_dim(cfg))
    if cfg.use_qk_norm:
        q, k = rms_norm(cfg, w["q_norm"], q), rms_norm(cfg, w["k_norm"], k)
    out, cache = cache.attend(rotate(q), rotate(k), v)
    return nn.linear(w["o_proj"], out.flatten(1), cfg.hidden_size), cache


def mlp(cfg: Config, w: Weights, x: Tensor, n: int) -> Tensor:
    if n < cfg.first_k_dense_replace:
        return gated(w, x, cfg.intermediate_size, cfg.hidden_act)
    return moe.deepseek(cfg, w, x)


@nx.architecture("glm4_moe")
def glm4_moe(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    return decoder(cfg, w, ids, cache, attention, mlp)
