"""A model for lm-evaluation-harness that needs no torch: see docs/evaluation.md.

`python -m nxgraph.integrations.lm_eval` is the harness's own command line, with `--model nxgraph` added.
"""

# mypy: disable-error-code="import-untyped"

import contextlib
import functools
import hashlib
import logging
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias, Unpack

from nxgraph.api.completion import Completion
from nxgraph.api.loading import load
from nxgraph.api.model import Model
from nxgraph.api.options import LoadOptions
from nxgraph.api.requests import RequestMaker
from nxgraph.api.scoring import score_continuations
from nxgraph.api.settings import nth_seed, stop_strings
from nxgraph.api.text import chat_template
from nxgraph.api.text.frozen_tokenizer import require_tokenizer
from nxgraph.errors import Error
from nxgraph.util.progress import progress_bar
from nxgraph.util.validation import boolean, whole_number

try:
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ImportError as error:
    raise Error(f"evaluation needs lm-evaluation-harness: pip install 'nxgraph[eval]' ({error})") from error

_Pair: TypeAlias = tuple[list[int], list[int]]  # the ids of a context and of its continuation
_CONTEXTS_AT_ONCE = 256  # The progress bar and the harness's cache are updated after this many.
_logger = logging.getLogger("lm_eval.models.nxgraph")


@register_model("nxgraph")
class NxgraphLM(TemplateLM):  # type: ignore[misc]
    """A model for `lm_eval.simple_evaluate`. `pretrained` is an `nx.Model`, or a source for `nx.load`.

    Args:
        max_length: Longer inputs lose their first tokens. By default it is the model's own.
        add_bos_token: Whether texts start with the BOS token. By default the tokenizer decides.
        prefix_token_id: The context of a text that has none. By default it is BOS, or else EOS.
        think_end_token: A generated answer is the text after this string, such as "</think>".
        adapter, steer, chat_template_kwargs: As in `model.generate`, for every request.
        batch_size, max_batch_size, device, trust_remote_code: The harness passes these to every model.
            They have no effect, as `max_batch` and `backend` do their work.
        options: The options of `nx.load`.
    """

    def __init__(
        self,
        pretrained: Any = None,
        *,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        think_end_token: str | None = None,
        adapter: str | None = None,
        steer: Mapping[str, Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        batch_size: object = None,
        max_batch_size: object = None,
        device: object = None,
        trust_remote_code: object = None,
        **options: Unpack[LoadOptions],
    ) -> None:
        super().__init__()
        if not isinstance(think_end_token, str | None) or str(think_end_token).isdigit():
            raise Error(f'think_end_token is a string such as "</think>", not {think_end_token!r:.80}')
        if not isinstance(chat_template_kwargs, Mapping | None):
            raise Error(f"chat_template_kwargs is a dict, not {chat_template_kwargs!r:.80}")
        self._add_bos = None if add_bos_token is None else boolean("add_bos_token", add_bos_token)
        self._think_end, self._variables = think_end_token, dict(chat_template_kwargs or {})
        self._settings: dict[str, Any] = {"adapter": adapter, "steer": steer}

        self.model = model = _model(pretrained, options)
        self.max_length = model.max_length
        if isinstance(pretrained, Model) and (limit := options.get("max_length")) is not None:
            self.max_length = whole_number("max_length", limit, 1, model.max_length)
        self.tokenizer, self._requests = model.tokenizer, RequestMaker(model.engine, model.tokenizer)
        require_tokenizer(self.tokenizer, "it cannot read a task's text")
        assert self._requests.encoder.tokenizer
        self._frozen = self._requests.encoder.tokenizer
        self._requests.one([0], self._settings)  # A bad setting is refused before any task is loaded.
        if prefix_token_id is not None:
            prefix_token_id = whole_number("prefix_token_id", prefix_token_id, 0, model.vocab_size - 1)
        self._prefix = prefix_token_id
        # The harness encodes a context again for each of its continuations.
        self._encode = functools.lru_cache(4)(self._frozen.encode)

    @property
    def eot_token_id(self) -> int | None:
        token: int | None = self.tokenizer.eos_token_id
        return token

    @property
    def prefix_token_id(self) -> int:
        for token in self._prefix, self.tokenizer.bos_token_id, self.eot_token_id:
            if token is not None:
                return int(token)
        raise Error(
            "the tokenizer has no BOS or EOS to put before a text with no context: give prefix_token_id"
        )

    @property
    def tokenizer_name(self) -> str:
        """The key under which the harness caches the chats that this model renders."""
        rendering = (self.tokenizer.chat_template, self.tokenizer.special_tokens_map, self._variables)
        return hashlib.sha256(repr(rendering).encode()).hexdigest()[:16]

    def get_model_info(self) -> dict[str, Any]:
        """What the harness records with its results."""
        model = self.model
        return {
            "model_source": model.name,
            "model_dtype": model.dtype,
            "max_length": self.max_length,
            "adapter": self._settings["adapter"],
        }

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        bos = self._frozen.bos_token
        if add_special_tokens is None:
            add_special_tokens = self._add_bos is not False and not (bos and string.startswith(bos))
        ids = list(self._encode(string, add_special_tokens=add_special_tokens))
        if add_special_tokens and self._add_bos and bos and ids[:1] != [self.tokenizer.bos_token_id]:
            ids.insert(0, self.tokenizer.bos_token_id)
        return ids

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str):
            raise Error("to choose a chat template, assign it to model.tokenizer.chat_template")
        return str(self.tokenizer.get_chat_template()) if chat_template else None

    def apply_chat_template(self, chat_history: Sequence[Any], add_generation_prompt: bool = True) -> str:
        return chat_template.render(
            self._frozen, chat_history, str, self._variables, continue_final_message=not add_generation_prompt
        )

    def loglikelihood(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        if not all(any(request.args) for request in requests):
            raise Error("a request's context and continuation are both empty")
        return list(super().loglikelihood(requests, disable_tqdm))

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[tuple[str, str], list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        for (context, continuation), _, ids in requests:
            if not 0 < len(ids) <= self.max_length:
                raise Error(
                    f"the continuation {continuation!r:.80} of {context[-40:]!r} has {len(ids)} tokens "
                    f"of its own, and must have from 1 to {self.max_length}"
                )
        # The last token is only predicted, so it takes no room.
        contexts = [context or [self.prefix_token_id] for _, context, _ in requests]
        kept = self._truncated(contexts, [self.max_length + 1 - len(ids) for _, _, ids in requests])
        pairs = [(context, ids) for context, (_, _, ids) in zip(kept, requests, strict=True)]
        results = {}
        for n, result in self._score(pairs, disable_tqdm):
            results[n] = result
            self.cache_hook.add_partial("loglikelihood", requests[n][0], result)
        return [results[n] for n in range(len(requests))]

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        totals = list[float]()
        with progress_bar("Scoring", len(requests), "text", show=not disable_tqdm) as bar:
            for start in range(0, len(requests), self.model.max_batch):
                batch = requests[start : start + self.model.max_batch]
                windows = [self._windows(*request.args) for request in batch]
                scores = dict(self._score([pair for pairs in windows for pair in pairs], disable_tqdm=True))
                logprobs = (scores[n][0] for n in range(len(scores)))
                for request, pairs in zip(batch, windows, strict=True):
                    totals.append(sum((next(logprobs) for _ in pairs), 0.0))
                    self.cache_hook.add_partial("loglikelihood_rolling", request.args, totals[-1])
                bar.update(len(batch))
        return totals

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        each = [self._generation_settings(request.args[1], n) for n, request in enumerate(requests)]
        contexts = [self.tok_encode(request.args[0]) or [self.prefix_token_id] for request in requests]
        prompts = self._truncated(contexts, [self.max_length - given["max_new_tokens"] for given in each])
        answers = list[str]()
        with (
            contextlib.ExitStack() as running,
            progress_bar("Generating", len(requests), "prompt", show=not disable_tqdm) as bar,
        ):
            generations = []
            for prompt, given in zip(prompts, each, strict=True):
                stop = list(filter(self._ends_generation, given["stop"]))
                generations.append(self.model.submit(prompt, **given | {"stop": stop}))
                running.callback(generations[-1].cancel)
            for request, given, generation in zip(requests, each, generations, strict=True):
                answers.append(self._answer(generation.result(), given))
                self.cache_hook.add_partial("generate_until", request.args, answers[-1])
                bar.update()
        return answers

    def _truncated(self, contexts: Sequence[list[int]], rooms: Sequence[int]) -> list[list[int]]:
        pairs = list(zip(contexts, rooms, strict=True))
        if count := sum(len(ids) > room for ids, room in pairs):
            _logger.warning("%d inputs lose their first tokens, as max_length is %d", count, self.max_length)
        return [ids[-room:] for ids, room in pairs]

    def _windows(self, text: str) -> list[_Pair]:
        windows = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length, 1)
        return list(map(make_disjoint_window, windows))

    def _score(self, pairs: Sequence[_Pair], disable_tqdm: bool) -> Iterator[tuple[int, tuple[float, bool]]]:
        """Yield each pair's index and result. Each context is computed once."""
        groups = defaultdict[tuple[int, ...], list[int]](list)
        for n, (ids, _) in enumerate(pairs):
            groups[tuple(ids)].append(n)
        contexts = sorted(groups)  # Those with a common prefix then run while it is cached.
        with progress_bar("Scoring", len(pairs), "request", show=not disable_tqdm) as bar:
            for start in range(0, len(contexts), _CONTEXTS_AT_ONCE):
                batch = contexts[start : start + _CONTEXTS_AT_ONCE]
                work = [
                    (self._requests.one(context, self._settings), [pairs[n][1] for n in groups[context]])
                    for context in batch
                ]
                for context, found in zip(batch, score_continuations(self.model.engine, work), strict=True):
                    for n, scores in zip(groups[context], found, strict=True):
                        yield n, (float(scores.logprobs.sum(dtype=float)), bool(scores.is_greedy))
                    bar.update(len(found))

    def _generation_settings(self, gen_kwargs: Mapping[str, Any], index: int) -> dict[str, Any]:
        """The settings of `model.submit` for a task's `generation_kwargs`. It refuses any unknown one."""
        try:
            given = dict(normalize_gen_kwargs(gen_kwargs))
        except (TypeError, ValueError) as error:
            raise Error(f"the generation kwargs {gen_kwargs!r:.200} are not valid: {error}") from None
        beams = given.pop("num_beams", self.model.generation_config.get("num_beams"))
        if beams not in (None, 0, 1):
            raise Error(f"the task or the checkpoint asks for {beams} beams: set num_beams=1 in gen_kwargs")
        most = whole_number("max_gen_toks", given.pop("max_gen_toks"), 0, self.max_length - 1)
        stops = [text for text in [*given.pop("until"), *_as_list(given.get("stop"))] if text]
        stops = list(stop_strings(stops, {}, self.tokenizer))
        ends = _as_list(given.get("stop_token_ids"))
        if not given.get("ignore_eos"):
            ends += _as_list(self.eot_token_id)  # The generation config may lack it.
        if not given.pop("do_sample"):
            given["temperature"] = 0
        else:
            given.setdefault("temperature", self.model.generation_config.get("temperature") or 1)
            # The harness seeds `random`. Each request has a stream of its own, so that repeats differ.
            seed = random.getrandbits(64) if given.get("seed") is None else given["seed"]
            given["seed"] = nth_seed(whole_number("seed", seed, 0), index)
        return self._settings | given | {"max_new_tokens": most, "stop": stops, "stop_token_ids": ends}

    def _ends_generation(self, stop: str) -> bool:
        """Whether the engine may stop at this string. `_answer` cuts the text at the others afterwards."""
        if self._think_end:  # Plain text must not end the reasoning.
            return stop in self._frozen.control_tokens and stop != self._think_end
        return not stop.startswith(" ")  # It could match a first space, which `_answer` may drop.

    def _answer(self, completion: Completion, given: Mapping[str, Any]) -> str:
        """The new tokens are decoded alone, as by the harness's own models, which may drop a first space."""
        tokens = list(completion.tokens)
        if tokens and tokens[-1] in given["stop_token_ids"]:
            tokens.pop()
        if self._think_end in self._frozen.control_tokens:  # Decoding would skip it.
            end = self.tokenizer.convert_tokens_to_ids(self._think_end)
            tokens = tokens[max((n for n, token in enumerate(tokens) if token == end), default=0) :]
        text = self.tokenizer.decode(tokens, skip_special_tokens=True)
        return str(postprocess_generated_text(text, given["stop"], self._think_end))


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _model(pretrained: Any, options: LoadOptions) -> Model:
    if pretrained is None:
        raise Error("name the model to evaluate, with pretrained=FOLDER_OR_HUB_ID")
    if not isinstance(pretrained, Model):
        return load(pretrained, **options)
    if others := sorted(options.keys() - {"max_length"}):
        raise Error(f"the model is already loaded, so it cannot take {', '.join(others)}")
    return pretrained


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
