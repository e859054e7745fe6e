"""Chooses the response template, which tells transformers' parser how a model marks up its answers.

Most checkpoints ship none. `transformers serve` then goes by the model type, in a module that imports the
whole server. Here the chat template decides, since a fine-tuned model may answer unlike its base.
"""

import functools
import json
from typing import Any

from nxgraph.api.text.escaping import new_marker
from nxgraph.api.text.frozen_tokenizer import FrozenTokenizer

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
TEXT_FIELDS = ("content", *REASONING_FIELDS)

_TURN_STARTS = [
    "<|im_start|>assistant\n",
    "<\uff5cAssistant\uff5c>",
    "<|assistant|>",
    "<|start_header_id|>assistant<|end_header_id|>",
    "<|start_of_role|>assistant<|end_of_role|>",
    "<|start|>assistant",
    "<|turn>model\n",
    "<tool_response|>",
]
_CALL = {"type": "function", "function": "{content}"}
_NAMED_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_PYTHON_CALLS = {"open": "<|tool_call_start|>", "close": "<|tool_call_end|>", "content": "python-call-list"}
_CHANNEL = r"(?:<\|start\|>assistant)?<\|channel\|>"

# Each format is the text that shows it in a chat template, and its field. The first that fits is used.
_REASONING: dict[str, dict[str, Any]] = {
    "<|channel|>analysis": {"open_pattern": _CHANNEL + r"analysis<\|message\|>", "close": "<|end|>"},
    "<|channel>thought": {"open": "<|channel>thought\n", "close": "<channel|>"},
    "</think>": {"open": "<think>", "close": "</think>"},
}
_CALLS: dict[str, dict[str, Any]] = {
    "<|channel|>commentary": {
        "open_pattern": r"(?:<\|start\|>assistant)?(?:<\|channel\|>\w+)? to=functions\.(?P<name>[\w.-]+)"
        r"[^{]{0,80}?<\|message\|>",
        "close": "<|call|>",
        "content": "json",
        "transform": _NAMED_CALL,
    },
    "<|tool_call>": {
        "open_pattern": r"<\|tool_call>call:(?P<name>[\w.-]+)",
        "close": "<tool_call|>",
        "content": "json",
        "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        "transform": _NAMED_CALL,
    },
    "<parameter=": {
        "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
        "close": "</tool_call>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
        "transform": _NAMED_CALL,
    },
    "<arg_key>": {
        "open_pattern": r"<tool_call>(?P<name>[\w.-]+)",
        "close": "</tool_call>",
        "content": "xml-inline",
        "content_args": {
            "tag_pattern": r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"
        },
        "transform": _NAMED_CALL,
    },
    "<tool_call>": {"open": "<tool_call>", "close": "</tool_call>", "content": "json", "transform": _CALL},
    "[TOOL_CALLS]": {"open": "[TOOL_CALLS]", "content": "json"},
    "<|tool_call_start|>": _PYTHON_CALLS,
    "<|tool_list_start|>": _PYTHON_CALLS,
    # Llama 3's call is its whole answer.
    '"parameters": dictionary': {
        "open_pattern": r'\A\s*(?:<\|python_tag\|>)?(?=\{\s*"(?:name|type)")',
        "content": "json",
    },
}
_CONTENT: dict[str, dict[str, Any]] = {
    "<|channel|>final": {"close_pattern": _CHANNEL + r"(?:final|commentary)<\|message\|>"},
}


def response_template(tokenizer: FrozenTokenizer, *, has_tools: bool) -> Any:
    """The tokenizer's own template or else one for its chat template, compiled. None if there is neither."""
    if own := getattr(tokenizer.original, "response_template", None):
        return _compiled(json.dumps(own))
    return _inferred(tokenizer.chat_template(has_tools=has_tools), has_tools)


@functools.lru_cache(maxsize=32)
def _inferred(chat_template: str, has_tools: bool) -> Any:
    def first(formats: dict[str, dict[str, Any]]) -> dict[str, Any]:
        return next((field for sign, field in formats.items() if sign in chat_template), {})

    fields = {"reasoning_content": first(_REASONING), "tool_calls": first(_CALLS) if has_tools else {}}
    if not (fields := {name: field for name, field in fields.items() if field}):
        return None
    # Another format's start of a turn can come only from a message's text, and must not open a field.
    starts = [start for start in _TURN_STARTS if start[: start.index(">")] in chat_template] or [new_marker()]
    return _compiled(json.dumps({"start_anchor": starts, "fields": fields | {"content": first(_CONTENT)}}))


@functools.lru_cache(maxsize=32)
def _compiled(source: str) -> Any:
    from transformers.utils.chat_parsing.response_templates import load_response_template

    try:
        template = load_response_template(json.loads(source))
    except ValueError:  # One that this transformers cannot read must not stop the model from generating.
        return None
    for field in template.fields.values():
        field.optional = True  # An answer may be cut off anywhere.
        if field.name in TEXT_FIELDS:
            field.content, field.transform = "text", None
    return template
