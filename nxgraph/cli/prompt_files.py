"""Reading prompts from files."""

import codecs
import contextlib
import io
import json
from collections.abc import Callable, Iterator
from typing import Any, TextIO, cast

from nxgraph.api.settings import check as check_settings
from nxgraph.api.text.prompts import split_batch
from nxgraph.errors import Error

PYTHON_ONLY = ("steer", "patch", "taps", "logits_processor")  # These settings take or give arrays.
_ENCODING_ADVICE = "save the file as UTF-8, or name its encoding, as in --encoding cp1252"
# Python's own "surrogateescape" gives up on a bad unit of UTF-16 or UTF-32.
_AS_SURROGATE = "nxgraph-surrogate"
codecs.register_error(_AS_SURROGATE, lambda error: ("\udcff", cast(UnicodeDecodeError, error).end))


@contextlib.contextmanager
def opened(path: str, encoding: str | None) -> Iterator[TextIO]:
    """A dash is standard input. Bytes that do not decode become surrogates, so that only their line fails."""
    with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
        encoding = encoding or json.detect_encoding(file.peek(4))
        try:
            text = io.TextIOWrapper(file, encoding, _AS_SURROGATE)
        except LookupError:
            raise Error(f"unknown encoding {encoding!r}") from None
        yield text


def decoded(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise Error(f"some bytes are not text: {_ENCODING_ADVICE}") from None
    return text.removeprefix("\ufeff")  # joining files leaves their byte order marks inside


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise Error(f"the key {key!r:.80} appears twice")
        fields[key] = value
    return fields


def parse_json(text: str) -> Any:
    try:
        return json.loads(decoded(text), object_pairs_hook=_unique)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text else ""
        raise Error(f"not JSON: {error.msg} ({line}column {error.colno})") from None
    except (ValueError, RecursionError) as error:
        raise Error(f"cannot read this JSON: {error}") from None


def _messages(value: Any) -> list[Any]:
    if not isinstance(value, list) or not value or not all(isinstance(item, dict) for item in value):
        raise Error('messages are a list of objects, each with a "role" and a "content"')
    return value


def read_text(path: str, encoding: str | None) -> str:
    """The file's text, without the line break that editors put at the end."""
    with opened(path, encoding) as file:
        lines = list(_lines(file))
    for number, line in lines:
        try:
            decoded(line)
        except Error as error:
            raise Error(f"{path}, line {number}: {error}") from None
    return decoded("".join(line for _, line in lines)).removesuffix("\n")


def read_json(path: str, encoding: str | None, check: Callable[[Any], Any]) -> Any:
    """What `check` makes of the file's value. Its errors name the file too."""
    text = read_text(path, encoding)
    try:
        return check(parse_json(text))
    except Error as error:
        raise Error(f"{path}: {error}") from None


def read_messages(path: str, encoding: str | None) -> list[Any]:
    return list(read_json(path, encoding, _messages))


def _lines(file: TextIO) -> Iterator[tuple[int, str]]:
    number = 0
    try:
        for number, line in enumerate(file, 1):
            yield number, line
    except (OSError, UnicodeError) as error:
        raise Error(f"cannot read {file.name or 'standard input'}, line {number + 1}: {error}") from None


def numbered_lines(file: TextIO) -> Iterator[tuple[int, str]]:
    return ((number, line.strip()) for number, line in _lines(file) if line.strip())


def parse_line(line: str) -> dict[str, Any]:
    # For plain text or a line of indented JSON, the parser's own message would explain nothing.
    text = decoded(line).lstrip()
    value = parse_json(text) if text.startswith(("{", "[")) and len(text) > 1 else None
    if not isinstance(value, dict):
        raise Error('each line is one JSON object, as in {"prompt": "Hello"}')
    return value


def prompt_and_settings(fields: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A null is the same as leaving its key out."""
    settings = {name: value for name, value in fields.items() if value is not None and name != "id"}
    if ("prompt" in settings) == ("messages" in settings):
        raise Error('each line has either a "prompt" or "messages"')
    prompt = settings.pop("prompt") if "prompt" in settings else _messages(settings.pop("messages"))
    if refused := [name for name in PYTHON_ONLY if name in settings]:
        raise Error(f"{refused[0]} works with arrays, so it is a setting of the Python library only")
    if split_batch(prompt)[1]:
        raise Error("this prompt is a list of prompts: give each a line of its own")
    # A table with gaps in a column of whole numbers exports 12 as 12.0.
    settings |= {name: int(v) for name, v in settings.items() if isinstance(v, float) and v.is_integer()}
    check_settings(settings)  # Refuse an unknown key before it becomes a keyword argument.
    return prompt, settings
