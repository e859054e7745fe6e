"""Multi-head latent attention (MLA), in which all heads share one cached vector per token.

`kv_b_proj` would expand that latent into each head's key and value. Its key half is applied to the queries
instead, and its value half to the attention's result, which gives the same sums.
"""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from .common import Attended, Rotate

EPS = 1e-6  # of the two inner norms, whatever the config's `rms_norm_eps`


def queries(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    shape = (nx.heads(cfg.num_attention_heads, 1)[0], cfg.qk_nope_head_dim + cfg.qk_rope_head_dim)
    if cfg.q_lora_rank is None:
        return nn.linear(w["q_proj"], x, shape)
    low_rank = nn.linear(w["q_a_proj"], x, cfg.q_lora_rank, bias=cfg.attention_bias)
    return nn.linear(w["q_b_proj"], nn.rms_norm(w["q_a_layernorm"], low_rank, EPS), shape)


def mla(
    cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, rotate: Rotate = lambda x: x, gain: float = 1
) -> Attended:
    """`rotate` turns the leading `qk_rope_head_dim` channels of a head, and `gain` multiplies the scores."""
    rank, nope, rope = cfg.kv_lora_rank, cfg.qk_nope_head_dim, cfg.qk_rope_head_dim
    kv, k_rope = nn.linear(w["kv_a_proj_with_mqa"], x, [(1, rank), (1, rope)], bias=cfg.attention_bias)
    latent = nx.concatenate([k_rope, nn.rms_norm(w["kv_a_layernorm"], kv, EPS)], -1)

    q, block = queries(cfg, w, x), (nope + cfg.v_head_dim, rank)
    absorbed = nn.per_head_linear(w["kv_b_proj"], q[..., :nope], block, rows=slice(nope), transposed=True)
    q = nx.concatenate([q[..., nope:], absorbed], -1)

    scale = gain * (nope + rope) ** -0.5
    out, cache = cache.attend(rotate(q), rotate(latent), v=slice(rope, None), scale=scale)
    out = nn.per_head_linear(w["kv_b_proj"], out, block, rows=slice(nope, None))
    return nn.linear(w["o_proj"], out.flatten(1), cfg.hidden_size, bias=cfg.attention_bias), cache
