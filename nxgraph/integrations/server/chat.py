"""/v1/chat/completions."""

from collections.abc import AsyncIterator
from typing import Any

from nxgraph.api.completion import Completion
from nxgraph.api.generation import Generation
from nxgraph.api.model import Model
from nxgraph.integrations.server.fields import Count, SharedFields
from nxgraph.integrations.server.job import Job, Json


class ChatFields(SharedFields):
    messages: list[dict[str, Any]]
    max_completion_tokens: Count | None = None


class ChatJob(Job):
    id_prefix, object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    prompt_field = "messages"

    def __init__(self, fields: ChatFields, settings: Json, model: Model) -> None:
        most = next(
            n for n in (fields.max_completion_tokens, fields.max_tokens, model.max_length) if n is not None
        )
        super().__init__(fields, [fields.messages], settings | {"max_new_tokens": most})

    def choice(self, index: int, generation: Generation, completion: Completion) -> Json:
        message = {"role": "assistant", "content": completion.text}
        return {
            "index": index,
            "message": message,
            "logprobs": None,
            "finish_reason": completion.finish_reason,
        }

    async def chunks(self, index: int, generation: Generation) -> AsyncIterator[Json]:
        yield {"index": index, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        async for text in generation:
            yield {"index": index, "delta": {"content": text}, "finish_reason": None}
        yield {"index": index, "delta": {}, "finish_reason": generation.result().finish_reason}
