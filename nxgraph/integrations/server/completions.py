"""/v1/completions."""

from collections.abc import AsyncIterator
from typing import Any

from nxgraph.api.completion import Completion
from nxgraph.api.generation import Generation
from nxgraph.api.model import Model
from nxgraph.api.text.prompts import split_batch
from nxgraph.integrations.server.fields import SharedFields
from nxgraph.integrations.server.job import Job, Json


class CompletionFields(SharedFields):
    prompt: Any


class CompletionJob(Job):
    id_prefix, object, chunk_object = "cmpl", "text_completion", "text_completion"
    prompt_field = "prompt"

    def __init__(self, fields: CompletionFields, settings: Json, model: Model) -> None:
        most = 16 if fields.max_tokens is None else fields.max_tokens
        super().__init__(fields, split_batch(fields.prompt)[0], settings | {"max_new_tokens": most})

    def choice(self, index: int, generation: Generation, completion: Completion) -> Json:
        return {
            "index": index,
            "text": completion.text,
            "logprobs": None,
            "finish_reason": completion.finish_reason,
        }

    async def chunks(self, index: int, generation: Generation) -> AsyncIterator[Json]:
        async for text in generation:
            yield {"index": index, "text": text, "finish_reason": None}
        yield {"index": index, "text": "", "finish_reason": generation.result().finish_reason}
