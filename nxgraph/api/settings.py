"""From the keywords of `generate` and a checkpoint's generation config to each prompt's `SamplingParams`."""

import dataclasses
import functools
import hashlib
import math
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, TypeAlias, TypedDict

from nxgraph.api import logits_processors
from nxgraph.api.constraints import grammars
from nxgraph.api.logits_processors import HostSettings
from nxgraph.api.text.prompts import ArrayLike, to_python
from nxgraph.checkpoint import generation_config
from nxgraph.engine.request import SamplingParams
from nxgraph.errors import Error
from nxgraph.graph.dtypes import Array
from nxgraph.util import keywords
from nxgraph.util.keywords import Keyword
from nxgraph.util.validation import boolean, real_number, whole_number

DEFAULT_NEW_TOKENS = 256
_MAX_BIAS = 1e30

# One value for all prompts, or one per prompt.
Ints: TypeAlias = int | Sequence[int | None] | ArrayLike | None
Floats: TypeAlias = float | Sequence[float | None] | ArrayLike | None
Names: TypeAlias = str | Sequence[str | None] | None
Mappings: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None
Strings: TypeAlias = str | Sequence[str] | Sequence[Sequence[str] | None] | None
Bools: TypeAlias = bool | Sequence[bool | None] | ArrayLike | None
TokenIds: TypeAlias = Sequence[int] | Sequence[Sequence[int] | None] | ArrayLike | None
Biases: TypeAlias = Mapping[Any, float] | Sequence[Mapping[Any, float] | None] | None
Schema: TypeAlias = Mapping[str, Any] | str | type
Schemas: TypeAlias = Schema | Sequence[Schema | None] | None
Choices: TypeAlias = Sequence[str] | Sequence[Sequence[str] | None] | None
LogitsProcessor: TypeAlias = Callable[[list[int], Array], Any]
LogitsProcessors: TypeAlias = LogitsProcessor | Sequence[LogitsProcessor | None] | None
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
    frequency_penalty: Annotated[
        Floats, Keyword("Lower a token's logit by this for each time it was generated.")
    ]
    presence_penalty: Annotated[Floats, Keyword("Lower a token's logit by this once it has been generated.")]
    logit_bias: Annotated[Biases, Keyword("For each token id, a number to add to its logit.")]
    logits_processor: Annotated[LogitsProcessors, Keyword("A function from (tokens, logits) to new logits.")]
    seed: Annotated[Ints, Keyword("The seed that makes sampling repeatable.")]
    logprobs: Annotated[Ints, Keyword("Record each token's log-probability, and this many alternatives.")]
    prompt_logprobs: Annotated[Ints, Keyword("The same for each token of the prompt after the first.")]
    stop: Annotated[Strings, Keyword("Strings that end the text and are left out of it.")]
    stop_token_ids: Annotated[TokenIds, Keyword("More token ids that end the text, as an EOS does.")]
    ignore_eos: Annotated[Bools, Keyword("Go on after the model's EOS.")]
    json_schema: Annotated[Schemas, Keyword("The text is JSON that is valid under this schema.")]
    regex: Annotated[Names, Keyword("The whole text matches this regular expression.")]
    choices: Annotated[Choices, Keyword("The text is one of these strings.")]
    grammar: Annotated[Names, Keyword("The text follows this Lark grammar.")]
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
    (given,) = per_prompt(Settings, settings, 1)
    for_prompts([given], {}, [0])
    stop_strings(given.get("stop"), {}, None)
    grammars.from_settings(given)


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
    each: Sequence[Mapping[str, Any]],
    defaults: Mapping[str, Any],
    rooms: Sequence[int],
    max_length: int = 0,
    *,
    vocab_size: int = 2**31,
    known_lengths: Sequence[int] | None = None,
) -> list[SamplingParams]:
    """`rooms` has the number of tokens that each prompt may add before it reaches `max_length`.

    `known_lengths` has the number of each prompt's ids, if some prompts are embeddings and have none.
    """
    read = functools.cache(functools.partial(generation_config.read, defaults))
    result = []
    for n, (given, room) in enumerate(zip(each, rooms, strict=True)):
        length = max(0, max_length - room)
        params = _with_stop_tokens(_sampling_params(given, read, length, room), given, vocab_size)
        host = _host_settings(given, vocab_size)
        processors = logits_processors.build(
            params, host, read, known_lengths[n] if known_lengths else length
        )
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


def _with_stop_tokens(params: SamplingParams, given: Mapping[str, Any], vocab_size: int) -> SamplingParams:
    """`params` has the model's EOS ids, and the result has those that end this request."""
    if not isinstance(ids := to_python(given.get("stop_token_ids", ())), list | tuple | range | set):
        raise Error(f"stop_token_ids must be a list of token ids, not {ids!r:.80}")
    stops = [whole_number("an id in stop_token_ids", token, 0, vocab_size - 1) for token in ids]
    eos, banned = params.eos, params.banned
    if boolean("ignore_eos", given.get("ignore_eos", False)):
        if params.min_new_tokens >= params.max_new_tokens:  # No EOS may come, and the graph can see to that.
            banned += eos
        eos = ()
    return dataclasses.replace(params, eos=tuple(dict.fromkeys([*eos, *stops])), banned=banned)


def _logit_bias(given: Any, vocab_size: int) -> dict[int, float]:
    if not isinstance(given, Mapping):
        raise Error(f"logit_bias must be a dict from token ids to numbers, not {given!r:.80}")
    biases = {}
    for key, bias in given.items():
        is_digits = isinstance(key, str) and key.isdecimal() and len(key) < 20  # JSON's keys are strings.
        token = whole_number("an id in logit_bias", int(key) if is_digits else key, 0, vocab_size - 1)
        if token in biases:
            raise Error(f"logit_bias has the id {token} twice")
        bans = isinstance(bias := to_python(bias), float) and bias == -math.inf
        biases[token] = bias if bans else real_number(f"logit_bias[{token}]", bias, -_MAX_BIAS, _MAX_BIAS)
    return {token: bias for token, bias in biases.items() if bias}


def _host_settings(given: Mapping[str, Any], vocab_size: int) -> HostSettings:
    if (function := given.get("logits_processor")) is not None and not callable(function):
        raise Error(f"logits_processor must be a function of (tokens, logits), not {function!r:.80}")
    return HostSettings(
        logit_bias=_logit_bias(given.get("logit_bias", {}), vocab_size),
        frequency_penalty=real_number("frequency_penalty", given.get("frequency_penalty", 0), -2, 2),
        presence_penalty=real_number("presence_penalty", given.get("presence_penalty", 0), -2, 2),
        logits_processor=function,
        is_constrained=any(name in given for name in grammars.SETTINGS),
    )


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
