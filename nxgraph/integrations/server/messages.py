"""The messages of a chat request."""

from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, field_validator

from nxgraph.integrations.server.body import Fields


class TextPart(Fields):
    harmless = ("prompt_cache_breakpoint", "cache_control")
    type: Literal["text"]
    text: str


_PARTS = TypeAdapter(Annotated[list[TextPart], Field(fail_fast=True)])


class CalledFunction(Fields):
    harmless = ("parsed_arguments",)
    name: str
    arguments: Any


class ToolCall(Fields):
    harmless = ("index",)
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Fields):
    """The harmless fields here are those that OpenAI's client and LiteLLM add to an answer."""

    harmless = ("parsed", "annotations", "provider_specific_fields")
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None
    refusal: str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = Field(None, fail_fast=True)
    tool_call_id: str | None = None

    @field_validator("content")
    @classmethod
    def _text(cls, content: Any) -> Any:
        if isinstance(content, str):
            return content
        if not isinstance(content, list) or not all(
            isinstance(part, dict) and part.get("type") == "text" for part in content
        ):
            raise ValueError('must be a string or a list of parts of the type "text"')
        return _PARTS.dump_python(_PARTS.validate_python(content))

    def for_template(self) -> dict[str, Any]:
        message = self.model_dump(exclude_none=True, exclude=None if self.tool_calls else {"tool_calls"})
        refusal = message.pop("refusal", "")
        if self.role == "assistant" and not self.content and (refusal or not self.tool_calls):
            message["content"] = refusal
        return message | {"role": "system"} if self.role == "developer" else message
