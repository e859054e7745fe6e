"""Gemma 3: Gemma 2 with normed queries and keys, and a rotation for each kind of layer."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from .common import Attended, Rotate, qkv, rotary
from .gemma2 import decoder, norm


def attention(
    cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, rotate: Rotate, window: int | None
) -> Attended:
    q, k, v = qkv(cfg, w, x, cfg.attention_bias)
    q, k = rotate(norm(cfg, w["q_norm"], q)), rotate(norm(cfg, w["k_norm"], k))
    out, cache = cache.attend(q, k, v, scale=cfg.query_pre_attn_scalar**-0.5, window=window)
    return nn.linear(w["o_proj"], out.flatten(1), cfg.hidden_size, bias=cfg.attention_bias), cache


def text_model(
    cfg: Config, body: Weights, table: Weights, head: Weights, ids: Tensor, cache: nn.Cache, module: str
) -> nx.Forward:
    if cfg.attn_logit_softcapping is not None:
        raise nx.Error("attn_logit_softcapping is not supported in Gemma 3, where transformers ignores it")
    kinds = dict.fromkeys(cfg.layer_types)
    rotate = {kind: rotary(cfg, cache, cfg.head_dim, cfg.rope_parameters.get(kind)) for kind in kinds}
    x = nn.embedding(table, ids, nx.split(cfg.vocab_size), cfg.hidden_size)
    x, cache = decoder(cfg, body, x, cache, attention, [rotate[kind] for kind in cfg.layer_types], module)
    return x, lambda x: nn.head(head, x, cfg.vocab_size, cap=cfg.final_logit_softcapping), cache


@nx.architecture("gemma3_text")
def gemma3_text(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    table, head = w.tied("model.embed_tokens", "lm_head", cfg.tie_word_embeddings)
    return text_model(cfg, w["model"], table, head, ids, cache, "model")


@nx.architecture("gemma3")
def gemma3(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    """The text model of a multimodal checkpoint, under the published names or transformers' own."""
    if cfg.text_config.final_logit_softcapping is not None:
        raise nx.Error("final_logit_softcapping is not supported in gemma3, where transformers ignores it")
    if getattr(cfg.text_config, "is_causal", None) is False:
        raise nx.Error("is_causal=false is not supported: nxgraph runs causal models")
    w.ignore("vision_tower", "multi_modal_projector", "model.vision_tower", "model.multi_modal_projector")
    cache.extend_context(cfg.text_config.max_position_embeddings)
    module = "model.language_model"
    body, output = (
        (module, "lm_head")
        if f"{module}.norm.weight" in w
        else ("language_model.model", "language_model.lm_head")
    )
    table, head = w.tied(f"{body}.embed_tokens", output, cfg.tie_word_embeddings)
    return text_model(cfg.text_config, w[body], table, head, ids, cache, module)
