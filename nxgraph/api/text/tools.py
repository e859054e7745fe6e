"""Tools and tool calls, in the forms that transformers and OpenAI's API give them."""

import inspect
import json
from collections.abc import Mapping
from typing import Any

from nxgraph.errors import Error


def function_of(tool: Any) -> Any:
    """The part of a tool or a call that has the name. Both may be wrapped as `{"function": ...}`."""
    return tool.get("function", tool) if isinstance(tool, Mapping) else None


def is_named(tool: Any) -> bool:
    function = function_of(tool)
    return isinstance(function, Mapping) and isinstance(name := function.get("name"), str) and bool(name)


def schemas(tools: Any) -> list[Any]:
    """The JSON schema of each tool, which is given as one or as a Python function."""
    if tools is None:
        return []
    if not isinstance(tools, list | tuple):
        raise Error(f"tools must be a list of JSON schemas or functions, not {tools!r:.80}")
    return [_schema(n, tool) for n, tool in enumerate(tools)]


def _schema(n: int, tool: Any) -> Any:
    if inspect.isfunction(tool) or inspect.ismethod(tool):
        from transformers.utils.chat_template_utils import get_json_schema

        try:
            return get_json_schema(tool)
        except Exception as error:  # Its errors share no other base class.
            raise Error(f"tool {n} ({tool.__name__}) has no JSON schema: {error}") from None
    if not is_named(tool):
        raise Error(f'tool {n} must be a function, or a JSON schema with a "name", not {tool!r:.80}')
    return tool


def arguments_as_dict(arguments: Any) -> Any:
    """The object in a JSON string. Anything else is returned as it is."""
    try:
        parsed = json.loads(arguments.strip() or "{}") if isinstance(arguments, str) else None
    except (ValueError, RecursionError):
        return arguments
    return parsed if isinstance(parsed, dict) else arguments


def arguments_as_string(arguments: Any) -> Any:
    return (
        json.dumps(arguments, ensure_ascii=False, default=str) if isinstance(arguments, dict) else arguments
    )
