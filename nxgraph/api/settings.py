"""From the keywords of `generate` and a checkpoint's generation config to each prompt's `SamplingParams`."""

import dataclasses
import functools
import hashlib
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, TypeAlias, TypedDict

from nxgraph.api import logits_processors
from nxgraph.api.text.prompts import ArrayLike, to_python
from nxgraph.checkpoint import generation_config
from nxgraph.engine.request import SamplingParams
from nxgraph.errors import Error
from nxgraph.util import keywords
from nxgraph.util.keywords import Keyword
from nxgraph.util.validation import real_number, whole_number

DEFAULT_NEW_TOKENS = 256

# One value for all prompts, or one per prompt.
Ints: TypeAlias = int | Sequence[int | None] | ArrayLike | None
Floats: TypeAlias = float | Sequence[float | None] | ArrayLike | None
Names: TypeAlias = str | Sequence[str | None] | None
Mappings: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None
Strings: TypeAlias = str | Sequence[str] | Sequence[Sequence[str] | None] | None
# One value of these settings is a list itself, so only a list of lists has a value for each prompt.
_LISTS = ("stop", "tools", "taps", "stop_token_ids", "choices")


class PromptSettings(TypedDict, total=False):
    """The keywords of every method that runs a prompt. None is the same as leaving one out."""

    adapter: Annotated[Names, Keyword("The name of one of the model's adapters, or None for the base model.")]
    tools: Annotated[Sequence[Any] | None, Keyword("The functions that a chat's model may call.")]
    chat_template_kwargs: Annotated[Mappings, Keyword("More variables for the chat template.")]
    cache_salt: Annotated[Names, Keyword("Requests share cached prefixes only if their salts are equal.")]
    steer: Annotated[Mappings, Keyword("For each tap's name, a vector to add to it at every token.")]
    patch: Annotated[Mappings, Keyword("For each tap's name, an array that replaces it over the prompt.")]


class Settings(PromptSettings, total=False):
    """The keywords of `generate`, `submit` and `stream`. None is the same as leaving one out."""

    max_new_tokens: Annotated[Ints, Keyword("The most tokens to generate.")]
    min_new_tokens: Annotated[Ints, Keyword("The number of tokens before an EOS may come.")]
    temperature: Annotated[Floats, Keyword("0 is greedy. Above 0, tokens are sampled.")]
    top_k: Annotated[Ints, Keyword("Sample among the k likeliest tokens. 0 turns this off.")]
    top_p: Annotated[Floats, Keyword("Sample among the likeliest tokens that have this total probability.")]
    min_p: Annotated[Floats, Keyword("Drop tokens below this fraction of the highest probability.")]
    repetition_penalty: Annotated[Floats, Keyword("Above 1, tokens that have appeared become less likely.")]
    seed: Annotated[Ints, Keyword("The seed that makes sampling repeatable.")]
    logprobs: Annotated[Ints, Keyword("Record each token's log-probability, and this many alternatives.")]
    prompt_logprobs: Annotated[Ints, Keyword("The same for each token of the prompt after the first.")]
    stop: Annotated[Strings, Keyword("Strings that end the text and are left out of it.")]
    taps: Annotated[Strings, Keyword("The names of the taps to record in `Completion.taps`.")]


def per_prompt(declaration: type, settings: Mapping[str, Any], count: int) -> list[dict[str, Any]]:
    """The settings of each of `count` prompts, without those that are None."""
    keywords.require_known(declaration, settings, "unknown setting")
    shared, lists = {}, {}
    for name, given in settings.items():
        is_list = isinstance(value := to_python(given), list | tuple | range)
        if is_list and name in _LISTS:
            is_list = bool(value) and all(x is None or isinstance(to_python(x), list | tuple) for x in value)
        if not is_list:
            shared[name] = value
        elif len(value) == count:
            lists[name] = value
        else:
            raise Error(f"{name} has {len(value)} values for {count} prompts")
    each = [shared | {name: values[n] for name, values in lists.items()} for n in range(count)]
    if shared.get("seed") is not None:
        seed = whole_number("seed", shared["seed"], 0)
        each = [given | {"seed": nth_seed(seed, n)} for n, given in enumerate(each)]
    return [{name: value for name, value in given.items() if value is not None} for given in each]


def check(settings: Mapping[str, Any]) -> None:
    """Raise for whatever is wrong with one prompt's settings on any model."""
    for_prompts(per_prompt(Settings, settings, 1), {}, [0])
    stop_strings(settings.get("stop"), {}, None)


def stop_strings(stop: Any, defaults: Mapping[str, Any], tokenizer: Any) -> tuple[str, ...]:
    """The caller's stop strings or, if they are left out, the generation config's."""
    if stop is not None:
        return tuple(generation_config.stop_strings("stop", stop))
    stops = generation_config.read(defaults, "stop_strings") or ()
    if stops and tokenizer is None:
        raise generation_config.refusal(defaults, "stop_strings", "stop_strings needs a tokenizer")
    return tuple(stops)


def nth_seed(seed: int, index: int) -> int:
    """The seed that gives a single prompt the random stream that it has at `index` of a batch with `seed`."""
    return seed + (index << 64)


def for_prompts(
    each: Sequence[Mapping[str, Any]], defaults: Mapping[str, Any], rooms: Sequence[int], max_length: int = 0
) -> list[SamplingParams]:
    """`rooms` has the number of tokens that each prompt may add before it reaches `max_length`."""
    read = functools.cache(functools.partial(generation_config.read, defaults))
    result = []
    for given, room in zip(each, rooms, strict=True):
        length = max(0, max_length - room)
        params = _sampling_params(given, read, length, room)
        processors = logits_processors.build(params, read, length)
        result.append(dataclasses.replace(params, processors=processors) if processors else params)
    generation_config.require_supported(defaults, samples=all(params.temperature for params in result))
    return result


def _checked(name: str, value: Any) -> Any:
    """Check a setting that has the same bounds in a call as in a generation config."""
    return generation_config.READERS[name](name, value)


def _alternatives(name: str, count: Any) -> int | None:
    """How many alternatives to record with each log-probability, or None to record nothing."""
    if isinstance(count, bool):
        return 0 if count else None
    return None if count is None else whole_number(name, count, 0)


def _sampling_params(
    given: Mapping[str, Any], read: Callable[[str], Any], length: int, room: int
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
    seed = given.get("seed")
    seed = secrets.randbits(64) if seed is None else whole_number("seed", seed, 0)
    stream, seed = divmod(seed, 2**64)
    temperature = value("temperature", 1) if samples or read("do_sample") else 0
    if samples and given.get("temperature") is None:
        temperature = temperature or 1  # A checkpoint's 0 must not cancel the caller's top_k.
    temperature = _checked("temperature", temperature)
    return SamplingParams(
        max_new_tokens=min(most, room),
        min_new_tokens=least,
        temperature=temperature,
        top_k=whole_number("top_k", value("top_k", 0, used=temperature > 0), 0),
        top_p=real_number("top_p", value("top_p", 1, used=temperature > 0), 0, 1),
        min_p=_checked("min_p", value("min_p", 0, used=temperature > 0)),
        repetition_penalty=_checked("repetition_penalty", value("repetition_penalty", 1)),
        key=int.from_bytes(hashlib.sha256(f"{seed} {stream}".encode()).digest()[:8]),
        logprobs=_alternatives("logprobs", given.get("logprobs")),
        prompt_logprobs=_alternatives("prompt_logprobs", given.get("prompt_logprobs")),
        eos=tuple(read("eos_token_id") or ()),
        banned=tuple(read("suppress_tokens") or ()),
    )
