"""The tools of a chat request, and the calls of its answer."""

import json
import secrets
from typing import Any, Literal

from pydantic import Field

from nxgraph.api import json_schemas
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


def grammar(functions: list[Function]) -> str:
    """A grammar for `{"name": ..., "arguments": ...}`. Each schema stays a root, so its `$ref`s hold."""
    rules = ["start: " + " | ".join(f"call_{n}" for n in range(len(functions)))]
    for n, function in enumerate(functions):
        schema = {"type": "object"} | (function.parameters or _NO_PARAMETERS)
        try:
            if schema["type"] != "object":
                raise Error('they must have the type "object"')
            arguments = json_schemas.for_llguidance(json_schemas.to_text(schema))
        except Error as error:
            raise ApiError(
                f"the parameters of {function.name} cannot be enforced: {error}", "tools"
            ) from None
        opening = json.dumps(f'{{"name": "{function.name}", "arguments": ')
        rules += [f'call_{n}: {opening} arguments_{n} "}}"', f"arguments_{n}: %json {arguments}"]
    return "\n".join(rules)


def required_call(text: str) -> Json:
    """The call in a text that follows `grammar`. Its arguments stay as they were written."""
    opening, _, arguments = text.partition(', "arguments": ')
    return {"function": json.loads(opening + "}") | {"arguments": arguments.removesuffix("}")}}


def for_client(call: Json) -> dict[str, Any]:
    function = {
        "name": call["function"]["name"],
        "arguments": arguments_as_string(call["function"]["arguments"]),
    }
    # Mistral's chat templates take only ids of nine letters and digits.
    return {"id": str(call.get("id") or secrets.token_hex(5)[:9]), "type": "function", "function": function}
