"""From the keywords of `generate` and a checkpoint's generation config to each prompt's settings."""

import difflib
import hashlib
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from nxgraph.engine.request import Settings
from nxgraph.errors import Error
from nxgraph.validation import real_number, whole_number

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


def stop_strings(stop: Any) -> tuple[str, ...]:
    stops = () if stop is None else (stop,) if isinstance(stop, str) else stop
    if not isinstance(stops, list | tuple) or not all(isinstance(text, str) and text for text in stops):
        raise Error(f"stop must be a string or a list of strings, none of them empty, not {stop!r}")
    return tuple(stops)


def token_ids(name: str, value: Any) -> tuple[int, ...]:
    ids = () if value is None else value if isinstance(value, list | tuple) else (value,)
    return tuple(whole_number(name, token, 0) for token in ids if token != -1)  # old configs say -1 for none


def nth_seed(seed: int, index: int) -> int:
    """The seed with which a prompt draws alone as it does at `index` of a batch with `seed`."""
    return seed + (index << 64)


def for_prompts(
    options: Mapping[str, Any], defaults: Mapping[str, Any], rooms: Sequence[int]
) -> list[Settings]:
    """`rooms` are the tokens that each prompt may add before it meets the length limit."""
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
    return [
        _settle(
            values | {name: v[n] for name, v in lists.items()}, defaults, room, 0 if "seed" in lists else n
        )
        for n, room in enumerate(rooms)
    ]


def _settle(given: Mapping[str, Any], defaults: Mapping[str, Any], room: int, index: int) -> Settings:
    def value(name: str, fallback: Any) -> Any:
        return next((v for v in (given.get(name), defaults.get(name)) if v is not None), fallback)

    samples = any(given.get(name) is not None for name in ("temperature", "top_k", "top_p", "min_p"))
    least = whole_number("min_new_tokens", value("min_new_tokens", 0), 0)
    most = whole_number("max_new_tokens", value("max_new_tokens", max(DEFAULT_NEW_TOKENS, least)), 0)
    if given.get("min_new_tokens") is not None and least > most:
        raise Error(f"min_new_tokens={least} is more than max_new_tokens={most}")
    seed, logprobs = given.get("seed"), given.get("logprobs")
    seed = secrets.randbits(64) if seed is None else whole_number("seed", seed, 0)
    stream, seed = divmod(nth_seed(seed, index), 2**64)
    temperature = value("temperature", 1) if samples or defaults.get("do_sample") else 0
    if samples and given.get("temperature") is None:
        temperature = temperature or 1  # a checkpoint's 0 must not cancel the caller's top_k
    if isinstance(logprobs, bool):
        logprobs = 0 if logprobs else None
    return Settings(
        max_new_tokens=min(most, room),
        min_new_tokens=least,
        temperature=real_number("temperature", temperature, 0, 1e30),
        top_k=whole_number("top_k", value("top_k", 0), 0),
        top_p=real_number("top_p", value("top_p", 1), 0, 1),
        min_p=real_number("min_p", value("min_p", 0), 0, 1),
        repetition_penalty=real_number("repetition_penalty", value("repetition_penalty", 1), 1e-6, 1e6),
        key=int.from_bytes(hashlib.sha256(f"{seed} {stream}".encode()).digest()[:8]),
        logprobs=None if logprobs is None else whole_number("logprobs", logprobs, 0),
        eos=token_ids("eos_token_id", defaults.get("eos_token_id")),
        banned=token_ids("suppress_tokens", defaults.get("suppress_tokens")),
    )
