"""From the keywords of `generate` and a checkpoint's generation config to each prompt's settings."""

import dataclasses
import difflib
import functools
import hashlib
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

from nxgraph.api import logits_processors
from nxgraph.checkpoint import generation_config
from nxgraph.engine.request import SamplingParams
from nxgraph.errors import Error
from nxgraph.util.validation import real_number, whole_number

DEFAULT_NEW_TOKENS = 256


class Options(TypedDict, total=False):
    """All but `stop` may be a list, with one value for each prompt. None is the same as leaving one out."""

    max_new_tokens: int | Sequence[int | None] | None
    min_new_tokens: int | Sequence[int | None] | None
    temperature: float | Sequence[float | None] | None
    top_k: int | Sequence[int | None] | None
    top_p: float | Sequence[float | None] | None
    min_p: float | Sequence[float | None] | None
    repetition_penalty: float | Sequence[float | None] | None
    seed: int | Sequence[int | None] | None
    logprobs: int | Sequence[int | None] | None
    stop: str | Sequence[str] | None


def stop_strings(stop: Any, defaults: Mapping[str, Any], tokenizer: Any) -> tuple[str, ...]:
    """The caller's stop strings or, if they are left out, the generation config's."""
    if stop is not None:
        return tuple(generation_config.stop_strings("stop", stop))
    stops = generation_config.read(defaults, "stop_strings") or ()
    if stops and tokenizer is None:
        raise generation_config.refusal(defaults, "stop_strings", "stop_strings needs a tokenizer")
    return tuple(stops)


def nth_seed(seed: int, index: int) -> int:
    """The seed with which a prompt draws alone as it does at `index` of a batch with `seed`."""
    return seed + (index << 64)


def for_prompts(
    options: Mapping[str, Any], defaults: Mapping[str, Any], rooms: Sequence[int], limit: int = 0
) -> list[SamplingParams]:
    """`rooms` are the tokens that each prompt may add before it meets the model's length `limit`."""
    for name in options.keys() - Options.__annotations__.keys():
        close = difflib.get_close_matches(name, Options.__annotations__, 1)
        known = f"did you mean {close[0]}?" if close else f"there are {', '.join(Options.__annotations__)}"
        raise Error(f"unknown setting {name!r}: {known}")
    values = {
        name: v.tolist() if hasattr(v, "tolist") else v for name, v in options.items() if name != "stop"
    }
    lists = {name: value for name, value in values.items() if isinstance(value, list | tuple | range)}
    for name, value in lists.items():
        if len(value) != len(rooms):
            raise Error(f"{name} has {len(value)} values for {len(rooms)} prompts")
    read = functools.cache(functools.partial(generation_config.read, defaults))
    settled = []
    for n, room in enumerate(rooms):
        given, length = values | {name: v[n] for name, v in lists.items()}, max(0, limit - room)
        own = _settle(given, read, length, room, 0 if "seed" in lists else n)
        processors = logits_processors.build(own, read, length)
        settled.append(dataclasses.replace(own, processors=processors) if processors else own)
    generation_config.require_supported(defaults, samples=all(own.temperature for own in settled))
    return settled


def _settle(
    given: Mapping[str, Any], read: Callable[[str], Any], length: int, room: int, index: int
) -> SamplingParams:
    """`read` gives a value of the generation config, and `length` is the prompt's."""

    def value(name: str, fallback: Any, *, used: bool = True) -> Any:
        if given.get(name) is not None:
            return given[name]
        return read(name) if used and read(name) is not None else fallback

    def beyond_prompt(name: str) -> int:
        return max(0, (read(name) or 0) - length)

    samples = any(given.get(name) is not None for name in ("temperature", "top_k", "top_p", "min_p"))
    least, most = value("min_new_tokens", None), value("max_new_tokens", None)
    least = beyond_prompt("min_length") if least is None else whole_number("min_new_tokens", least, 0)
    if most is None:
        most = beyond_prompt("max_length") or max(DEFAULT_NEW_TOKENS, least)
        most = max(most, given.get("min_new_tokens") or 0)
    most = whole_number("max_new_tokens", most, 0)
    if given.get("min_new_tokens") is not None and least > most:
        raise Error(f"min_new_tokens={least} is more than max_new_tokens={most}")
    seed, logprobs = given.get("seed"), given.get("logprobs")
    seed = secrets.randbits(64) if seed is None else whole_number("seed", seed, 0)
    stream, seed = divmod(nth_seed(seed, index), 2**64)
    temperature = value("temperature", 1) if samples or read("do_sample") else 0
    if samples and given.get("temperature") is None:
        temperature = temperature or 1  # a checkpoint's 0 must not cancel the caller's top_k
    temperature = real_number("temperature", temperature, 0, 1e30)
    if isinstance(logprobs, bool):
        logprobs = 0 if logprobs else None
    return SamplingParams(
        max_new_tokens=min(most, room),
        min_new_tokens=least,
        temperature=temperature,
        top_k=whole_number("top_k", value("top_k", 0, used=temperature > 0), 0),
        top_p=real_number("top_p", value("top_p", 1, used=temperature > 0), 0, 1),
        min_p=real_number("min_p", value("min_p", 0, used=temperature > 0), 0, 1),
        repetition_penalty=real_number("repetition_penalty", value("repetition_penalty", 1), 1e-6, 1e6),
        key=int.from_bytes(hashlib.sha256(f"{seed} {stream}".encode()).digest()[:8]),
        logprobs=None if logprobs is None else whole_number("logprobs", logprobs, 0),
        eos=tuple(read("eos_token_id") or ()),
        banned=tuple(read("suppress_tokens") or ()),
    )
