"""Rotary position embeddings, with transformers' scaling schemes. Angles are always float32."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from nxgraph.errors import Error
from nxgraph.graph.composite import composite
from nxgraph.graph.dtypes import Array, float32
from nxgraph.graph.tensor import Operand, Tensor, tensor
from nxgraph.graph.trace import current, op
from nxgraph.nn.activations import floats
from nxgraph.nn.cache import Cache
from nxgraph.ops import collectives, elementwise
from nxgraph.ops.shapes import concatenate, stack

_SCHEMES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional")


class _RopeParameters(dict[str, Any]):
    def __getitem__(self, key: str) -> Any:
        """Return a required parameter, which must be a positive number or a list of them."""
        value = self.get(key)
        if np.asarray(value).dtype.kind not in "iuf" or not (np.asarray(value) > 0).all():
            scheme = self.get("rope_type", "default")
            raise Error(f"rotary scaling {scheme!r} needs {key!r} to be positive, not {value!r:.80}")
        return value


def _configured(cfg: Any) -> dict[str, Any]:
    """Merge `cfg.rope_parameters` with the config's top-level settings, with transformers' precedence."""

    def top_level(*names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(cfg, name, None)) is not None}

    nested = getattr(cfg, "rope_parameters", None) or {}
    return {
        **top_level("rope_theta", "partial_rotary_factor"),
        **nested,
        **top_level("original_max_position_embeddings"),
    }


def _llama3(frequencies: Array, p: _RopeParameters) -> Array:
    rotations = p["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low, high = p["low_freq_factor"], p["high_freq_factor"]
    kept = (
        (rotations > low).astype(float32) if high == low else np.clip((rotations - low) / (high - low), 0, 1)
    )
    blended: Array = frequencies * (kept + (1 - kept) / p["factor"])
    return blended


def _scaling_factor(p: _RopeParameters) -> float:
    return float(p.get("factor") or p["max_position_embeddings"] / p["original_max_position_embeddings"])


def _yarn(frequencies: Array, p: _RopeParameters) -> tuple[Array, float]:
    pairs, factor = len(frequencies), _scaling_factor(p)

    def correction_dim(rotations: float) -> float:
        wavelength = p["original_max_position_embeddings"] / rotations
        return pairs * math.log(wavelength / (2 * math.pi)) / math.log(p["rope_theta"])

    def mscale(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    low, high = correction_dim(p.get("beta_fast") or 32), correction_dim(p.get("beta_slow") or 1)
    if p.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    ramp = np.clip((np.arange(pairs) - low) / (high - low or 0.001), 0, 1)
    weighted = p.get("mscale") and p.get("mscale_all_dim")
    scale = mscale(p["mscale"]) / mscale(p["mscale_all_dim"]) if weighted else mscale(1)
    return frequencies * (1 - ramp + ramp / factor), p.get("attention_factor") or scale


def _longrope(frequencies: Array, p: _RopeParameters, lengths: Tensor) -> tuple[Tensor, float]:
    original = p["original_max_position_embeddings"]
    short, long = np.asarray(p["short_factor"]), np.asarray(p["long_factor"])
    if not short.shape == long.shape == frequencies.shape:
        raise Error(
            f"longrope needs {len(frequencies)} short and long factors, not {short.size} and {long.size}"
        )
    scale = p.get("attention_factor") or math.sqrt(
        1 + math.log(max(_scaling_factor(p), 1)) / math.log(original)
    )
    return elementwise.where(lengths[..., None] > original, frequencies / long, frequencies / short), scale


def _dynamic(frequencies: Array, p: _RopeParameters, lengths: Tensor) -> Tensor:
    original, width = p["max_position_embeddings"], 2 * len(frequencies)
    growth = elementwise.maximum(lengths[..., None] - original, 0) * (p["factor"] / original) + 1.0
    return elementwise.power(growth, -np.arange(0, width, 2) / (width - 2)) * frequencies


@op
def rotary_angles(
    positions: Operand, head_dim: int, parameters: Mapping[str, Any], lengths: Operand | None = None
) -> tuple[Tensor, Tensor]:
    """Return the cosines and sines, `[*positions.shape, rotated channels / 2]`.

    `parameters` are a transformers config's `rope_parameters`, and its `max_position_embeddings` where the
    scheme needs that. `lengths` is the length of each position's whole sequence.
    """
    positions, p = tensor(positions), _RopeParameters(parameters)
    scheme = p.setdefault("rope_type", p.get("type", "default"))
    if scheme not in _SCHEMES:
        raise Error(f"unknown rotary scaling {scheme!r}: choose from {', '.join(_SCHEMES)}")
    fraction = 1 if p.get("partial_rotary_factor") is None else parameters["partial_rotary_factor"]
    width = head_dim if scheme == "proportional" else p.get("rotary_dim") or int(head_dim * fraction)
    if not 0 < width + width % 2 <= head_dim:
        raise Error(f"cannot rotate {width} channels of a head of {head_dim} in pairs")
    # These are rounded as transformers rounds them, since an error here grows with the position.
    exponents = np.arange(0, width, 2, dtype=float32) / np.float32(width)
    unscaled: Array = 1 / (float(p["rope_theta"]) ** exponents.astype(np.float64)).astype(float32)
    if lengths is None:
        lengths = positions.max(-1, keepdims=True) + 1 if positions.size > 1 else positions + 1
    frequencies: Array | Tensor = unscaled
    scale = 1.0
    match scheme:
        case "linear":
            frequencies = unscaled / p["factor"]
        case "llama3":
            frequencies = _llama3(unscaled, p)
        case "yarn":
            frequencies, scale = _yarn(unscaled, p)
        case "longrope":
            frequencies, scale = _longrope(unscaled, p, tensor(lengths))
        case "dynamic":
            frequencies = _dynamic(unscaled, p, tensor(lengths))
        case "proportional":
            frequencies = (
                unscaled * (np.arange(len(unscaled)) < fraction * head_dim // 2) / p.get("factor", 1)
            )
    angles = positions.astype(float32)[..., None] * frequencies
    cos, sin = elementwise.cos(angles), elementwise.sin(angles)
    return (cos, sin) if scale == 1 else (cos * scale, sin * scale)


@composite
def rotate_op(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    pairs, wide = cos.shape[-1], x.astype(float32)
    cos, sin, turned = cos[:, None], sin[:, None], wide[..., : 2 * pairs]
    a, b = (
        (turned[..., 0::2], turned[..., 1::2]) if interleaved else (turned[..., :pairs], turned[..., pairs:])
    )
    parts = [a * cos - b * sin, b * cos + a * sin]
    if interleaved:
        parts = [stack(parts, -1).flatten(2)]
    if 2 * pairs < x.shape[-1]:
        parts.append(wide[..., 2 * pairs :])
    return concatenate(parts, -1).astype(x.dtype)


@op
def rotate(x: Operand, cos: Operand, sin: Operand, *, interleaved: bool = False) -> Tensor:
    """Rotate the leading channels of `x`, [tokens, heads, head_dim]. `interleaved` pairs neighbours."""
    x, cos, sin = floats(x), tensor(cos).astype(float32), tensor(sin).astype(float32)
    fits = x.ndim == 3 and cos.ndim == 2 and cos.shape == sin.shape
    if not fits or len(cos) != len(x) or 2 * cos.shape[1] > x.shape[2]:
        raise Error(f"cannot rotate {x}, which should be [tokens, heads, head_dim], by {cos} and {sin}")
    collectives.require_whole(x, [0, 2], "rotate")
    return Tensor(
        rotate_op(x.local, collectives.replicate(cos), collectives.replicate(sin), interleaved).node,
        x.sharding,
    )


@op
def rotary(
    cfg: Any,
    cache: Cache,
    head_dim: int,
    parameters: Mapping[str, Any] | None = None,
    *,
    interleaved: bool = False,
) -> Callable[[Tensor], Tensor]:
    """Return a function that rotates this step's queries and keys. `parameters` replace the config's.

    Equal angles are computed only once, so every layer may call this.
    """
    p = _RopeParameters(_configured(cfg) if parameters is None else parameters)
    if limit := getattr(cfg, "max_position_embeddings", None):
        p["max_position_embeddings"] = limit
    lengths, scheme = None, p.get("rope_type", p.get("type"))
    if scheme == "longrope":
        lengths = cache.lengths(past=p["original_max_position_embeddings"], recompute=True)
    elif scheme == "dynamic":
        lengths = cache.lengths(past=p["max_position_embeddings"], recompute=False)
        cache.extend_context(int(p["max_position_embeddings"] * p["factor"]))
    elif scheme == "linear" and limit:  # Configs state either the original length or the scaled one.
        cache.allow_context(int(limit * p["factor"]))
    elif scheme == "yarn":  # Qwen's recipe for long texts leaves max_position_embeddings as it was
        cache.extend_context(round(p["original_max_position_embeddings"] * _scaling_factor(p)))
    values = tuple(sorted((name, repr(np.asarray(value, object).tolist())) for name, value in p.items()))
    angles, key = current().angles, (tensor(cache.positions).node, head_dim, values)
    if key not in angles:
        angles[key] = rotary_angles(cache.positions, head_dim, p, lengths)
    cos, sin = angles[key]
    return lambda x: rotate(x, cos, sin, interleaved=interleaved)
