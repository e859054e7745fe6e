"""/v1/chat/completions."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any, ClassVar, Literal

from pydantic import Field, TypeAdapter, field_validator

from nxgraph.api.completion import Completion
from nxgraph.api.generation import Generation
from nxgraph.api.text.frozen_tokenizer import FrozenTokenizer
from nxgraph.api.text.response_templates import response_template
from nxgraph.integrations.server import tools
from nxgraph.integrations.server.body import parse
from nxgraph.integrations.server.errors import ApiError
from nxgraph.integrations.server.fields import Alternatives, Count, SharedFields
from nxgraph.integrations.server.job import Job, Json
from nxgraph.integrations.server.limits import MAX_MESSAGES, MAX_TOOLS
from nxgraph.integrations.server.logprobs import for_chat
from nxgraph.integrations.server.messages import Message
from nxgraph.integrations.server.tools import Tool, ToolChoice

_TOOLS = TypeAdapter(list[Tool])
_TO_THE_END = 2**31  # The library lowers this to the room that the context has left.


class ChatFields(SharedFields):
    harmless = (
        *("user", "metadata", "safety_identifier", "service_tier", "prediction"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    )
    only: ClassVar = {"store": False, "modalities": ["text"], "verbosity": "medium"}
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: list[Json] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: Json = {}  # noqa: RUF012

    @field_validator("tools")
    @classmethod
    def _tools_as_given(cls, given: list[Json]) -> list[Json]:
        """Templates print tools as JSON, so the order of their keys is part of the prompt."""
        _TOOLS.validate_python(given)
        return given

    @field_validator("tool_choice")
    @classmethod
    def _tool_choice(cls, given: Any) -> str | ToolChoice:
        if isinstance(given, dict):
            return ToolChoice.model_validate(given)
        if given not in ("none", "auto", "required"):
            raise ValueError('must be "none", "auto", "required" or an object')
        return str(given)


class ChatJob(Job):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    prompt_field = "messages"
    fields: ChatFields

    def __init__(self, body: bytes, caller: str, tokenizer: FrozenTokenizer) -> None:
        fields = parse(ChatFields, body)
        super().__init__(fields, [[message.for_template() for message in fields.messages]], caller)
        if not tokenizer.original.chat_template:
            raise ApiError("this model has no chat template: use /v1/completions", "messages")
        if len(most := {fields.max_tokens, fields.max_completion_tokens} - {None}) > 1:
            raise ApiError("max_tokens and max_completion_tokens differ: give one", "max_tokens")
        if fields.top_logprobs and not fields.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
        self.settings["max_new_tokens"] = most.pop() if most else _TO_THE_END
        self.settings["logprobs"] = fields.top_logprobs if fields.logprobs else None
        self._must_call = self._offer_tools(tokenizer)
        self.settings["chat_template_kwargs"] = self._template_variables(tokenizer)

    def _offer_tools(self, tokenizer: FrozenTokenizer) -> bool:
        """Show the model the tools that it may call, and return whether it must call one."""
        functions, must_call = tools.choose(
            _TOOLS.validate_python(self.fields.tools), self.fields.tool_choice
        )
        self._calls = tools.CallCheck([] if must_call else functions)
        if not functions:
            return False
        names = {function.name for function in functions}
        self.settings["tools"] = [tool for tool in self.fields.tools if tool["function"]["name"] in names]
        if must_call:
            self.constrain("tool_choice", "json_schema", tools.call_schema(functions))
        elif self.constrained_by:
            raise ApiError(f"with {self.constrained_by}, no tool can be called: leave one out", "tools")
        elif "tool_calls" not in getattr(response_template(tokenizer, has_tools=True), "fields", ()):
            advice = 'set tool_choice to "required", to a function or to "none"'
            raise ApiError(f"this model has no known way to mark a tool call: {advice}", "tool_choice")
        return must_call

    def _template_variables(self, tokenizer: FrozenTokenizer) -> Json:
        given, effort = self.fields.chat_template_kwargs, self.fields.reasoning_effort
        if effort is None:
            return given
        template = tokenizer.chat_template(has_tools="tools" in self.settings)
        if effort == "none" and "enable_thinking" in template:
            wanted: Json = {"enable_thinking": False}
        elif "reasoning_effort" in template:
            wanted = {"reasoning_effort": effort}
        else:
            raise ApiError(
                f"this model's chat template has no reasoning_effort {effort!r}", "reasoning_effort"
            )
        if wanted | given != given | wanted:
            raise ApiError("reasoning_effort and chat_template_kwargs disagree", "reasoning_effort")
        return given | wanted

    def choice(self, index: int, generation: Generation) -> Json:
        completion = generation.result()
        message, reason = self._answer(completion)
        return {"index": index, "message": message, "logprobs": for_chat(completion), "finish_reason": reason}

    async def chunks(self, index: int, generation: Generation) -> AsyncIterator[Json]:
        def chunk(delta: Json, logprobs: Json | None = None, reason: str | None = None) -> Json:
            return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}

        yield chunk({"role": "assistant", "content": ""})
        sent = 0  # characters of content
        async for delta in generation.deltas():
            new = {"content": delta.content} if delta.content and not self._must_call else {}
            sent += len(new.get("content", ""))
            if delta.reasoning:
                new["reasoning_content"] = delta.reasoning
            if new or delta.logprobs:
                yield chunk(new, for_chat(delta))
        message, reason = await asyncio.to_thread(lambda: self._answer(generation.result()))
        if rest := (message["content"] or "")[sent:]:
            yield chunk({"content": rest})
        if calls := message.get("tool_calls"):
            yield chunk({"tool_calls": [{"index": n} | call for n, call in enumerate(calls)]})
        yield chunk({}, reason=reason)

    def _answer(self, completion: Completion) -> tuple[Json, str | None]:
        """The message and the finish reason. A call that is cut off or not allowed is content."""
        parsed, has_stopped = completion.message, completion.finish_reason == "stop"
        if self._must_call and has_stopped:
            parsed = {"content": "", "tool_calls": [tools.required_call(completion.text)]}
        content, calls = parsed["content"], []
        for call in parsed.get("tool_calls", [])[: None if self.fields.parallel_tool_calls else 1]:
            if self._must_call or self._calls.allows(call):
                calls.append(tools.for_client(call))
            else:
                content += "\n" * bool(content) + json.dumps(call["function"], ensure_ascii=False)
        message = {"role": "assistant", "content": content}
        if "reasoning_content" in parsed:
            message["reasoning_content"] = parsed["reasoning_content"]
        if calls:
            message |= {"content": content or None, "tool_calls": calls}
        return message, "tool_calls" if calls and has_stopped else completion.finish_reason
