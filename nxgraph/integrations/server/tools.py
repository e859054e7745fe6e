"""The tools of a chat request, and the calls of its answer."""

import json
import re
import secrets
from typing import Literal

import llguidance
from pydantic import Field

from nxgraph.api.constraints import grammars
from nxgraph.api.text.tools import arguments_as_string
from nxgraph.errors import Error
from nxgraph.integrations.server.body import Fields
from nxgraph.integrations.server.errors import ApiError
from nxgraph.integrations.server.job import Json

_NO_PARAMETERS = {"type": "object", "additionalProperties": False}


class Function(Fields):
    name: str = Field(pattern=r"^[a-zA-Z0-9_.-]{1,128}$")
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class Tool(Fields):
    type: Literal["function"]
    function: Function


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: list[Tool] = Field(min_length=1, fail_fast=True)


class ToolChoice(Fields):
    type: Literal["function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


def choose(tools: list[Tool], choice: str | ToolChoice) -> tuple[list[Function], bool]:
    """The functions that the model may call, and whether it must call one."""
    functions = {tool.function.name: tool.function for tool in tools}
    if len(functions) < len(tools):
        raise ApiError("two tools have the same name", "tools")
    if isinstance(choice, str):
        names, is_required = [] if choice == "none" else list(functions), choice == "required"
    elif choice.type == "function" and choice.function:
        names, is_required = [choice.function.name], True
    elif choice.type == "allowed_tools" and (allowed := choice.allowed_tools):
        names, is_required = [tool.function.name for tool in allowed.tools], allowed.mode == "required"
    else:
        raise ApiError(f"tool_choice needs the field {choice.type}", "tool_choice")
    if not set(names) <= set(functions) or (is_required and not names):
        raise ApiError("tool_choice asks for a function that is not in tools", "tool_choice")
    return [function for name, function in functions.items() if name in names], is_required


def call_schema(functions: list[Function]) -> Json:
    """The schema of a call of one of these functions."""
    calls = []
    for n, function in enumerate(functions):
        # With an id, the parameters stay the root that their own references start from.
        arguments = {"type": "object", "$id": f"urn:nxgraph:{n}"} | (function.parameters or _NO_PARAMETERS)
        if arguments["type"] != "object":
            raise ApiError(f'the parameters of {function.name} must have the type "object"', "tools")
        properties = {"name": {"const": function.name}, "arguments": arguments}
        calls.append({"properties": properties, "required": list(properties)} | _NO_PARAMETERS)
    return {"anyOf": calls}


def required_call(text: str) -> Json:
    """The call in a text that follows `call_schema`. Its arguments stay as they were written."""
    found = re.fullmatch(r'{\s*"name":\s*"(.*?)",\s*"arguments":\s*(.*)}', text, re.DOTALL)
    assert found
    return {"function": {"name": found[1], "arguments": found[2]}}


class CallCheck:
    """Tells whether a freely written call names one of these functions, and follows a strict one's schema.

    A grammar takes an object's keys in one order only, so they are sorted in the schema and in the call.
    """

    def __init__(self, functions: list[Function]) -> None:
        self._grammars: dict[str, grammars.Grammar | None] = {each.name: None for each in functions}
        for function in (each for each in functions if each.strict):
            schema = json.dumps(function.parameters or _NO_PARAMETERS, ensure_ascii=False, sort_keys=True)
            try:
                self._grammars[function.name] = grammars.from_settings({"json_schema": schema})
            except Error as error:
                raise ApiError(
                    f"the parameters of {function.name} cannot be strict: {error}", "tools"
                ) from None

    def allows(self, call: Json) -> bool:
        name = call["function"]["name"]
        if not (grammar := self._grammars.get(name)):
            return name in self._grammars
        text = json.dumps(call["function"]["arguments"], ensure_ascii=False, sort_keys=True)
        matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar.lark, log_level=0)
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def for_client(call: Json) -> Json:
    function = {
        "name": call["function"]["name"],
        "arguments": arguments_as_string(call["function"]["arguments"]),
    }
    # Mistral's chat templates take only ids of nine letters and digits.
    return {"id": str(call.get("id") or secrets.token_hex(5)[:9]), "type": "function", "function": function}
