"""GPT-2. Its matrices are stored as [in, out]."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from .common import Attended, Names, decoder

NAMES = Names("transformer.wte", "transformer.h", "transformer.ln_f", "lm_head", "ln_1", "attn", "ln_2")


def norm(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    return nn.layer_norm(w, x, cfg.layer_norm_epsilon)


def attention(cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, n: int) -> Attended:
    head_dim = cfg.n_embd // cfg.n_head
    q, k, v = nn.linear(w["c_attn"], x, [(nx.split(cfg.n_head), head_dim)] * 3, bias=True, transposed=True)
    scale = head_dim**-0.5 if cfg.scale_attn_weights else 1
    depth = n + 1 if cfg.scale_attn_by_inverse_layer_idx else 1
    out, cache = cache.attend(q, k, v, scale=scale / depth)
    return nn.linear(w["c_proj"], out.flatten(1), cfg.n_embd, bias=True, transposed=True), cache


def mlp(cfg: Config, w: Weights, x: Tensor, n: int) -> Tensor:
    wide = nn.linear(w["c_fc"], x, nx.split(cfg.n_inner or 4 * cfg.n_embd), bias=True, transposed=True)
    wide = nn.activation(cfg.activation_function, wide)
    return nn.linear(w["c_proj"], wide, x.shape[-1], bias=True, transposed=True)


@nx.architecture("gpt2")
def gpt2(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    if cfg.add_cross_attention:
        raise nx.Error("add_cross_attention is not supported: there is no encoder to attend to")

    def add_positions(x: Tensor) -> Tensor:
        return x + nn.embedding(w["transformer.wpe"], cache.positions, nx.split(cfg.n_positions), cfg.n_embd)

    return decoder(cfg, w, ids, cache, attention, mlp, norm=norm, names=NAMES, prepare=add_positions)
