"""/v1/completions."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any, ClassVar

from pydantic import field_validator

from nxgraph.api.completion import Completion, Delta
from nxgraph.api.generation import Generation
from nxgraph.api.text.detokenizer import token_texts
from nxgraph.api.text.frozen_tokenizer import FrozenTokenizer
from nxgraph.integrations.server.body import parse
from nxgraph.integrations.server.errors import ApiError
from nxgraph.integrations.server.fields import Alternatives, Count, SharedFields
from nxgraph.integrations.server.job import Job, Json
from nxgraph.integrations.server.logprobs import for_completion


def _is_prompt(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) <= {int})


class CompletionFields(SharedFields):
    harmless = ("user",)
    only: ClassVar = {"suffix": ""}
    prompt: list[Any]
    max_tokens: Count = 16
    best_of: int | None = None
    echo: bool = False
    logprobs: Alternatives | None = None

    @field_validator("prompt", mode="plain")
    @classmethod
    def _as_batch(cls, given: Any) -> list[Any]:
        if _is_prompt(given):
            return [given]
        if not isinstance(given, list) or not all(map(_is_prompt, given)):
            raise ValueError("must be a string, a list of token ids, or a list of those")
        return given


class CompletionJob(Job):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    prompt_field = "prompt"
    fields: CompletionFields

    def __init__(self, body: bytes, caller: str, tokenizer: FrozenTokenizer) -> None:
        fields, self._tokenizer = parse(CompletionFields, body), tokenizer
        super().__init__(fields, fields.prompt, caller)
        if fields.best_of not in (None, fields.n):
            raise ApiError("best_of is supported only if it equals n", "best_of")
        self.settings |= {"max_new_tokens": fields.max_tokens, "logprobs": fields.logprobs}
        if fields.echo:
            self.settings["prompt_logprobs"] = fields.logprobs

    def choice(self, index: int, generation: Generation) -> Json:
        completion = generation.result()
        echo = self._echo(index, generation) if self.fields.echo else None
        part, _ = self._part(index, completion, len(echo["text"]) if echo else 0)
        if echo:
            part["text"] = echo["text"] + part["text"]
            for name, values in (echo["logprobs"] or {}).items():
                part["logprobs"][name][:0] = values
        return part | {"finish_reason": completion.finish_reason}

    async def chunks(self, index: int, generation: Generation) -> AsyncIterator[Json]:
        deltas, offset = aiter(generation.deltas()), 0
        delta = await anext(deltas, None)  # By then, the prompt has been scored.
        if self.fields.echo:
            yield (echo := await asyncio.to_thread(self._echo, index, generation))
            offset = len(echo["text"])
        while delta:
            part, offset = self._part(index, delta, offset)
            if delta.text or delta.logprobs:
                yield part
            delta = await anext(deltas, None)
        yield _choice(index, "") | {"finish_reason": generation.result().finish_reason}

    def _part(self, index: int, new: Completion | Delta, offset: int) -> tuple[Json, int]:
        """The choice for tokens that start at `offset` in the text, and the offset after them."""
        if new.token_texts is None:
            return _choice(index, new.text), offset
        offsets = []
        for token, text in zip(new.tokens, new.token_texts, strict=True):
            offsets.append(offset)
            offset += len(text) if self._tokenizer.has_text(token) else 0
        return _choice(index, new.text, for_completion(new, offsets)), offset

    def _echo(self, index: int, generation: Generation) -> Json:
        prompt, request = self.prompts[index // self.fields.n], generation.request
        tokens, top = request.known_prompt, request.prompt_top_logprobs
        text = prompt if isinstance(prompt, str) else self._tokenizer.decode(tokens)
        if self.fields.logprobs is None:
            return _choice(index, text)
        texts, top_texts = token_texts(self._tokenizer, [], tokens, top)
        scored = Completion(tokens, text, None, [0, *request.prompt_logprobs], [{}, *top], texts, top_texts)
        logprobs = for_completion(scored, self._offsets(text, tokens, texts))
        # Nothing predicts the first token.
        logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
        return _choice(index, text, logprobs)

    def _offsets(self, prompt: str, tokens: list[int], texts: list[str]) -> list[int]:
        """Where each token starts. The tokenizer may add special tokens, and add or drop a space."""
        offsets, at = [], 0
        for token, text in zip(tokens, texts, strict=True):
            offsets.append(min(at, len(prompt)))
            spelt = (
                each for each in (text, " " + text, text.removeprefix(" ")) if prompt.startswith(each, at)
            )
            at += len(next(spelt, text if self._tokenizer.has_text(token) else ""))
        return offsets


def _choice(index: int, text: str, logprobs: Json | None = None) -> Json:
    return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": None}
