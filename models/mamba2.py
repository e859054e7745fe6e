"""Mamba2, and its layer, which the hybrid families share."""

from collections.abc import Sequence
from dataclasses import dataclass

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from .common import Attended, Attention, Names, decoder, mixer_only, require

NAMES = Names(
    "backbone.embeddings", "backbone.layers", "backbone.norm_f", attention_norm="norm", attention="mixer"
)


@dataclass(frozen=True)
class Mamba:
    """The layer's sizes and switches, which each family's config spells in its own way."""

    heads: int
    head_dim: int
    groups: int
    state_size: int
    conv_size: int
    bias: bool
    conv_bias: bool
    activation: str
    eps: float
    dt_limit: Sequence[float] | None

    def __call__(self, w: Weights, x: Tensor, cache: nn.Cache) -> Attended:
        (heads, groups), width = nx.heads(self.heads, self.groups), x.shape[-1]
        inner, states = (heads, self.head_dim), (groups, self.state_size)
        gate, *parts, dt = nn.linear(w["in_proj"], x, [inner, inner, states, states, heads], bias=self.bias)
        (x, b, c), cache = nn.causal_conv(
            w["conv1d"], parts, cache, size=self.conv_size, bias=self.conv_bias, activation=self.activation
        )
        rate, shift, skip = (w.tensor(name, [heads], dtype=nx.float32) for name in ("A_log", "dt_bias", "D"))
        dt = nx.clip(nx.softplus(dt + shift), *(self.dt_limit or (0, nx.inf)))
        y, cache = nn.ssm(x, dt, -nx.exp(rate), b, c, cache)
        y = (y + skip[:, None] * x) * nn.silu(gate)
        y = nn.group_rms_norm(w["norm"], y.flatten(1), self.groups, self.eps).astype(x.dtype)
        return nn.linear(w["out_proj"], y, width, bias=self.bias), cache


def norm(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    return nn.rms_norm(w, x, cfg.layer_norm_epsilon).astype(w.dtype)


def mixers(
    cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache, mixer: Attention, names: Names
) -> nx.Forward:
    """Run a model whose layers each have one norm and one mixer."""

    def widen(x: Tensor) -> Tensor:
        return x.astype(nx.float32) if cfg.residual_in_fp32 else x

    return decoder(cfg, w, ids, cache, mixer, block=mixer_only, norm=norm, names=names, prepare=widen)


def mixer(cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, n: int) -> Attended:
    sizes = (cfg.num_heads, cfg.head_dim, cfg.n_groups, cfg.state_size, cfg.conv_kernel)
    layer = Mamba(
        *sizes, cfg.use_bias, cfg.use_conv_bias, cfg.hidden_act, cfg.layer_norm_epsilon, cfg.time_step_limit
    )
    return layer(w, x, cache)


@nx.architecture("mamba2")
def mamba2(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    require(cfg, rms_norm=True)
    return mixers(cfg, w.renamed("embeddings", "embeddings", "embedding"), ids, cache, mixer, NAMES)
