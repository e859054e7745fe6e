"""Renders a chat with the model's template, and checks that no message is lost on the way."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from nxgraph.api.text import tools as tool_forms
from nxgraph.api.text.escaping import ESCAPE, new_marker
from nxgraph.api.text.frozen_tokenizer import FrozenTokenizer
from nxgraph.api.text.response_templates import REASONING_FIELDS
from nxgraph.errors import Error

Message = dict[str, Any]

# A part names its kind in its "type", or only by a key. Some clients put such keys on the message itself.
_MEDIA_TYPE = re.compile(r"(input_|output_)?(image|audio|video)", re.IGNORECASE)
_FILE_TYPE = re.compile(r"(input_)?file", re.IGNORECASE)
_MEDIA_KEY = re.compile(r"(input_)?(image|audio|video)(s|_urls?)?|(inline|file)_?data", re.IGNORECASE)
_TAG = new_marker()


def is_message(value: Any) -> bool:
    """Whether it is of a type that transformers takes as a message: a dict, dataclass or pydantic model."""
    if isinstance(value, type):
        return False
    return isinstance(value, Mapping) or dataclasses.is_dataclass(value) or hasattr(value, "model_dump")


def is_answered(chat: Sequence[Any]) -> bool:
    """Whether a chat that has been rendered ends with the assistant's message."""
    return bool(_plain(chat[-1], str)["role"] == "assistant")


def variables_from(tools: Any, chat_template_kwargs: Any) -> dict[str, Any]:
    """The template's variables for these two settings, checked."""
    given = {} if chat_template_kwargs is None else chat_template_kwargs
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        raise Error(f"chat_template_kwargs must be a dict of the template's variables, not {given!r:.80}")
    if taken := [key for key in given if key in _reserved_names()]:
        advice = (
            "pass tools= beside it" if taken[0] == "tools" else "it holds only the template's own variables"
        )
        raise Error(f"chat_template_kwargs cannot set {taken[0]!r}: {advice}")
    documents = given.get("documents")
    if documents is not None and not (
        isinstance(documents, list | tuple) and all(map(is_message, documents))
    ):
        raise Error(f"chat_template_kwargs' documents must be a list of dicts, not {documents!r:.80}")
    schemas = tool_forms.schemas(tools)
    return dict(given) | ({"tools": schemas} if schemas else {})


@functools.cache
def _reserved_names() -> set[str]:
    """The arguments of the functions that a template's variables pass through. `documents` is only data."""
    from transformers.tokenization_utils_base import PreTrainedTokenizerBase
    from transformers.utils.chat_template_utils import render_jinja_template

    functions: list[Any] = [PreTrainedTokenizerBase.apply_chat_template, render_jinja_template]
    names = {"messages"}.union(*(inspect.signature(function).parameters for function in functions))
    return names - {"documents"}


def render(
    tokenizer: FrozenTokenizer,
    chat: Sequence[Any],
    escape: Callable[[str], str],
    variables: Mapping[str, Any],
    *,
    continue_final_message: bool,
) -> str:
    """The template's text, with every string of `chat` and `variables` passed through `escape`.

    A chat ends with the generation prompt, unless its last message is the assistant's. That message is
    closed as the template writes it, or left open with `continue_final_message`.
    """
    given = [_checked(n, message) for n, message in enumerate(chat)]
    if not tokenizer.original.chat_template:
        raise Error("this model has no chat template: pass the prompt as a string")
    last, answered = given[-1], is_answered(given)
    continues = continue_final_message and answered
    if continues and (last.get("tool_calls") or "content" not in last):
        raise Error(
            f"{_name(len(given) - 1, last)} ends the chat, so it would be continued, "
            'which needs a "content" and no "tool_calls"'
        )
    options = _escaped(variables, escape) | {"add_generation_prompt": not answered}

    def apply(messages: list[Message], **more: Any) -> str:
        try:
            return tokenizer.apply_chat_template(messages, **options | more)
        except Exception as error:  # A template is a program, and can raise anything.
            reason = f"{type(error).__name__}: {error}".replace(ESCAPE, "")
            raise Error(f"the model's chat template refuses these messages: {reason:.500}") from None

    errors = []
    for spelling in _spellings(given):
        messages = _escaped(spelling, escape)
        try:
            text = apply(messages, continue_final_message=continues)
            _require_every_message(messages, apply)
        except Error as error:
            errors.append(error)
        else:
            _require_every_tool(options.get("tools"), functools.partial(apply, messages))
            _require_every_document(options.get("documents"), functools.partial(apply, messages))
            return text
    raise errors[any(map(_has_text_parts, given))]  # Parts are not the cause if it also fails without them.


def _spellings(messages: list[Message]) -> Iterator[list[Message]]:
    """Ways to write the same chat, the usual one first. Templates differ in which they take."""
    has_calls = any(message.get("tool_calls") for message in messages)
    forms = [tool_forms.arguments_as_dict, *[tool_forms.arguments_as_string] * has_calls]
    for form in forms:
        spelt = [_with_arguments(message, form) for message in messages]
        yield spelt
        if any(map(_has_text_parts, spelt)):
            yield (spelt := [_joined(message) for message in spelt])
        if any("tool_calls" in message and "content" not in message for message in spelt):
            yield [{"content": ""} | message if "tool_calls" in message else message for message in spelt]


def _with_arguments(message: Message, form: Callable[[Any], Any]) -> Message:
    def converted(call: Any) -> Any:
        function = tool_forms.function_of(call)
        if not isinstance(function, dict) or "arguments" not in function:
            return call
        changed = function | {"arguments": form(function["arguments"])}
        return changed if function is call else call | {"function": changed}

    calls = message.get("tool_calls")
    return (
        message | {"tool_calls": list(map(converted, calls))} if isinstance(calls, list | tuple) else message
    )


def _require_every_tool(tools: list[Any] | None, apply: Callable[..., str]) -> None:
    """Render the chat again with a tag on each tool's name, and look for the tags."""
    if not tools:
        return
    probes = _plain(tools, str)
    for n, probe in enumerate(probes):
        tool_forms.function_of(probe)["name"] += _tag(n)
    if lost := _lost(range(len(tools)), apply(tools=probes)):
        name = tool_forms.function_of(tools[lost[0]])["name"].replace(ESCAPE, "")
        raise Error(
            f"the model's chat template would drop tool {lost[0]} ({name!r:.80}), so it cannot be called"
        )


def _require_every_document(documents: Sequence[Any] | None, apply: Callable[..., str]) -> None:
    if not documents:
        return
    probes = [_with_tag(document, _tag(n)) for n, document in enumerate(documents)]
    tagged = [n for n, probe in enumerate(probes) if probe != documents[n]]
    if lost := _lost(tagged, apply(documents=probes)):
        raise Error(f"the model's chat template would drop document {lost[0]}: put its text in a message")


def _tag(n: int) -> str:
    return f"{_TAG}{n:08}"


def _lost(numbers: Iterable[int], text: str) -> list[int]:
    """The numbers whose tags are not in the text."""
    found = {_TAG + piece[:8] for piece in text.split(_TAG)[1:]}
    return [n for n in numbers if _tag(n) not in found]


def _escaped(value: Any, escape: Callable[[str], str]) -> Any:
    try:
        return _plain(value, escape)
    except RecursionError:
        raise Error("the chat's tools or template variables are nested too deeply") from None


def _plain(value: Any, escape: Callable[[str], str]) -> Any:
    """A copy that is made of dicts and lists, with every string escaped, keys included."""
    if isinstance(value, str):
        return escape(str.__str__(value))
    if isinstance(value, Mapping):
        return {_plain(key, escape): _plain(item, escape) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_plain(item, escape) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if is_message(value):
        return _plain(
            value.model_dump() if hasattr(value, "model_dump") else dataclasses.asdict(value), escape
        )
    return _plain(value.tolist(), escape) if hasattr(value, "tolist") else value


def _checked(n: int, given: Any) -> Message:
    try:
        fields = _plain(given, str) if is_message(given) else {}
    except RecursionError:
        raise Error(f"message {n} is nested too deeply") from None
    message = {key: value for key, value in fields.items() if value is not None}
    if not isinstance(message.get("role"), str) or message == {"role": "user"}:
        raise Error(f'message {n} must be a dict with a "role" and a "content", not {given!r:.80}')
    if not isinstance(message.get("content", ""), str | int | float | dict | list | tuple):
        raise Error(f'{_name(n, message)} has a "content" that is not text: {message["content"]!r:.80}')
    if kind := _media_key(message) or _media(message.get("content"), message["role"] == "tool"):
        raise Error(f"nxgraph runs text models, and {_name(n, message)} has a part of type {kind!r:.80}")
    return message


def _media_key(fields: Message) -> str | None:
    present = (str(key) for key, value in fields.items() if value not in (None, [], ()))
    return next(filter(_MEDIA_KEY.fullmatch, present), None)


def _media(content: Any, is_data: bool) -> str | None:
    """The kind of the first part that is not text. A tool's result is data, in which only a type counts."""
    for part in content if isinstance(content, list | tuple) else [content]:
        if not isinstance(part, dict):
            if isinstance(part, bytes) or hasattr(part, "__array_interface__"):  # such as a PIL image
                return type(part).__name__
        elif _MEDIA_TYPE.match(kind := str(_kind(part))) or (_FILE_TYPE.match(kind) and not is_data):
            return kind
        elif found := (None if is_data else _media_key(part)) or _media(part.get("content"), is_data):
            return found
    return None


def _name(n: int, message: Message) -> str:
    return f"message {n} (role {message['role'].replace(ESCAPE, '')!r:.40})"


def _parts(message: Message) -> Sequence[Any]:
    content = message.get("content")
    return content if isinstance(content, list | tuple) else ()


def _kind(part: Any) -> Any:
    return part.get("type") if isinstance(part, dict) else None


def _has_text_parts(message: Message) -> bool:
    kinds = ("text", "input_text", "output_text")
    parts = _parts(message)
    return bool(parts) and all(_kind(part) in kinds and isinstance(part.get("text"), str) for part in parts)


def _joined(message: Message) -> Message:
    if not _has_text_parts(message):
        return message
    return message | {"content": "".join(part["text"] for part in message["content"])}


def _require_every_message(messages: list[Message], apply: Callable[[list[Message]], str]) -> None:
    """Render the chat again with a tag on each text, and look for the tags.

    A search for the texts themselves would miss those that the template trims or quotes, and would find
    short ones by chance.
    """
    expected: dict[str, str] = {}  # What each tag stands for.

    def tagged(value: Any, what: str, *, whole: bool = False) -> Any:
        """`value` with a tag after each text in it, and with `whole` another before."""
        if isinstance(value, str) and not value.strip():
            return value
        end, start = (f"{_tag(len(expected))}{n}" for n in range(2))
        result = _with_tag(value, end)
        if result != value:
            expected[end] = what
            if whole and isinstance(result, str):
                expected[start], result = what, start + result
        return result

    def probe(n: int, message: Message) -> Message:
        name, calls = _name(n, message), message.get("tool_calls")
        whole = message["role"] != "assistant"  # The assistant's content may start with its reasoning.
        if calls:
            calls = calls if isinstance(calls, list | tuple) else [calls]
            message = message | {"tool_calls": [tagged(call, f"a tool call of {name}") for call in calls]}
            if not _has_text_parts(message):
                return message  # Templates may drop the content beside a call, as they do reasoning.
        if "content" not in message:
            others = {
                key: value for key, value in message.items() if key not in ("role", "name", *REASONING_FIELDS)
            }
            return message | dict(tagged(others, f'{name}, which has no "content"'))
        if parts := _parts(message):
            content = [part if _kind(part) in REASONING_FIELDS else tagged(part, name) for part in parts]
            return message | {"content": content}
        return message | {"content": tagged(message["content"], name, whole=whole)}

    probes = [probe(n, message) for n, message in enumerate(messages)]
    text = apply(probes)
    found = {_TAG + piece[:9] for piece in text.split(_TAG)[1:]}
    if lost := [what for tag, what in expected.items() if tag not in found]:
        raise Error(f"the model's chat template would drop or cut {lost[0]}")
    for n, message in enumerate(probes):
        if _has_text_parts(message) and str(message["content"]) in text:
            raise Error(f"the model's chat template would print the parts of {_name(n, message)} as a list")


def _with_tag(value: Any, tag: str) -> Any:
    """Types and ids are left alone, since templates check them. A number stays a number."""
    if isinstance(value, dict):
        return {
            key: item if key in ("type", "id", "tool_call_id") else _with_tag(item, tag)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return type(value)(_with_tag(item, tag) for item in value)
    if isinstance(value, str):
        return value + tag if value.strip() else value
    return int(tag) if type(value) in (int, float) else value
