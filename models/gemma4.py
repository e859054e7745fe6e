"""Gemma 4: layers that reuse earlier keys and values, an embedding for each layer, and optional experts."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from .common import Attended, Layer, decoder, gated, rms_norm, rotary, text_model, windows
from .gemma2 import head


def is_shared(cfg: Config, n: int) -> bool:
    return bool(n >= cfg.num_hidden_layers - cfg.num_kv_shared_layers)


def mlp(cfg: Config, w: Weights, x: Tensor, n: int) -> Tensor:
    factor = 2 if cfg.use_double_wide_mlp and is_shared(cfg, n) else 1
    return gated(w, x, factor * cfg.intermediate_size, cfg.hidden_activation)


def experts(layer: Layer, x: Tensor) -> Tensor:
    cfg, router, count = layer.cfg, layer.w["router"], layer.cfg.num_experts
    gain = router.tensor("scale", [cfg.hidden_size], init="ones") * cfg.hidden_size**-0.5
    logits = nn.router(router["proj"], nn.rms_norm(None, x, cfg.rms_norm_eps) * gain, count)
    shares, chosen = nn.route(logits, cfg.top_k_experts)
    shares *= router.tensor("per_expert_scale", [count], init="ones")[chosen]
    x, width = layer.norm("pre_feedforward_layernorm_2", x), cfg.moe_intermediate_size
    return nn.experts(layer.w["experts"], x, chosen, shares, count, width, activation=cfg.hidden_activation)


def layer_inputs(cfg: Config, w: Weights, ids: Tensor, x: Tensor) -> list[Tensor]:
    """Each layer's own input, from the tokens' ids and their embeddings `x`."""
    layers, width = cfg.num_hidden_layers, cfg.hidden_size_per_layer_input
    rows = nx.split(cfg.vocab_size_per_layer_input)
    own = nn.embedding(w["embed_tokens_per_layer"], ids, rows, layers * width) * width**0.5
    projected = nn.linear(w["per_layer_model_projection"], x, (layers, width)) * cfg.hidden_size**-0.5
    both = rms_norm(cfg, w["per_layer_projection_norm"], projected).flatten(1) + own
    return nx.chunk(both * 0.5**0.5, layers)


@nx.architecture("gemma4_text")
def gemma4_text(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    inputs: list[Tensor] = []
    latest: dict[str, nn.Cache] = {}  # the cache that the last unshared layer of each kind returned

    def prepare(x: Tensor) -> Tensor:
        inputs.extend(layer_inputs(cfg, w["model"], ids, x) if cfg.hidden_size_per_layer_input else [])
        return x

    def attention(cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, n: int) -> Attended:
        kind, window, bias = cfg.layer_types[n], windows(cfg)[n], cfg.attention_bias
        rope, width = cfg.rope_parameters[kind], cfg.per_layer_config[n].head_dim
        rotate = (nn.rotary if rope.get("rope_type") == "proportional" else rotary)(cfg, cache, width, rope)
        heads, kv_heads = nx.heads(cfg.num_attention_heads, cfg.per_layer_config[n].num_key_value_heads)
        q = rotate(rms_norm(cfg, w["q_norm"], nn.linear(w["q_proj"], x, (heads, width), bias=bias)))
        if not is_shared(cfg, n):
            k = v = nn.linear(w["k_proj"], x, (kv_heads, width), bias=bias)
            if window or not cfg.attention_k_eq_v:
                v = nn.linear(w["v_proj"], x, (kv_heads, width), bias=bias)
            k, v = rotate(rms_norm(cfg, w["k_norm"], k)), nn.rms_norm(None, v, cfg.rms_norm_eps)
            out, cache = cache.attend(q, k, v, scale=1, window=window)
            latest[kind] = cache
        elif kind in latest:
            w.ignore("k_proj", "v_proj", "k_norm", "v_norm")
            out, cache = cache.attend(q, reuse=latest[kind], scale=1, window=window)
        else:
            raise nx.Error(f"num_kv_shared_layers leaves no {kind} layer for layer {n} to reuse")
        return nn.linear(w["o_proj"], out.flatten(1), cfg.hidden_size, bias=bias), cache

    def block(layer: Layer, x: Tensor, cache: nn.Cache) -> Attended:
        out, cache = layer.attention(layer.norm("input_layernorm", x), cache)
        x = x + layer.norm("post_attention_layernorm", out)
        out = layer.mlp(layer.norm("pre_feedforward_layernorm", x))
        if cfg.enable_moe_block:
            out = layer.norm("post_feedforward_layernorm_1", out)
            out = out + layer.norm("post_feedforward_layernorm_2", experts(layer, x))
        x = x + layer.norm("post_feedforward_layernorm", out)
        if inputs:
            gate = nn.linear(layer.w["per_layer_input_gate"], x, cfg.hidden_size_per_layer_input)
            own = nn.activation(cfg.hidden_activation, gate) * inputs[layer.n]
            own = nn.linear(layer.w["per_layer_projection"], own, cfg.hidden_size)
            x = x + layer.norm("post_per_layer_input_norm", own)
        return x * layer.w.tensor("layer_scalar", [1], init="ones"), cache

    scale = cfg.hidden_size**0.5
    return decoder(
        cfg, w, ids, cache, attention, mlp, block=block, head=head, embedding_scale=scale, prepare=prepare
    )


@nx.architecture("gemma4")
def gemma4(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    return gemma4_text(*text_model(cfg, w, cache), ids, cache)
