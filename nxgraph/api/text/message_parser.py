"""From an answer's text to a chat message, through transformers' response parser."""

import copy
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from nxgraph.api.text import tools as tool_forms
from nxgraph.api.text.frozen_tokenizer import FrozenTokenizer
from nxgraph.api.text.response_templates import REASONING_FIELDS, TEXT_FIELDS

# This goes inside a special token that the model spells with ordinary ones. No decoded text has a surrogate.
_SPELT = "\udbff"
# The parser loses the events of a call that raises, so each call gets at most the end of one delimiter.
_SEGMENT = re.compile(r"[\w ]*[^\w ]|[\w ]+")
_LONGEST_SPECIAL = 100


class _Text:
    """Text that only grows, and has no white space at its ends."""

    def __init__(self) -> None:
        self.value, self.is_continued, self._space = "", False, ""

    def add(self, piece: str) -> None:
        piece = self._space + piece if self.value or self.is_continued else piece.lstrip()
        kept = piece.rstrip()
        self.value, self._space = self.value + kept, piece[len(kept) :]


class MessageParser:
    """Sorts an answer into content, reasoning and tool calls as it arrives.

    The message holds only what the answer adds to the prompt. It is built from the parser's events, so that
    it equals what was streamed. A call that is malformed or cut off becomes content.
    """

    def __init__(
        self,
        tokenizer: FrozenTokenizer,
        template: Any,
        prompt: Sequence[int],
        tools: list[Any],
        *,
        eos: Sequence[int],
        is_continued: bool,
    ) -> None:
        self._tokenizer, self._template, self._tools, self._eos = tokenizer, template, tools, eos
        self.content, self.reasoning = _Text(), _Text()
        self._others: dict[str, Any] = {}  # The tool calls, and any other field of the template.
        self._num_characters = self._num_specials = 0
        self._recent = ""  # The ordinary text since the last special token, or the end of it.
        self._is_cut = self._ended = False
        self._start(self._opening(tokenizer.decode(prompt)))
        if is_continued and self._field in (None, *TEXT_FIELDS):
            last = (self._parser.initial_events or [{}])[-1]
            self._text_of(self._field).is_continued = bool(last.get("text", "").strip())

    def advance(self, text: str, specials: Sequence[tuple[int, int]]) -> None:
        """Read what is new in the answer so far. `specials` has each special token's offset and id."""
        for offset, token in specials[self._num_specials :]:
            if offset > len(text):
                break
            self._read_text(text[self._num_characters : offset])
            spelling, closer = self._tokenizer.decode([token]), self._closer()
            if token not in self._eos or (closer and closer.search(spelling)):  # Else it would spoil a call.
                self._feed(spelling)
            self._num_specials, self._recent = self._num_specials + 1, ""
        self._read_text(text[self._num_characters :])

    def finish(self, text: str, *, is_cut: bool) -> None:
        self._is_cut = is_cut
        while not self._ended:
            self._ended = True
            self._feed(None)
        if self._template.implicit is None and not (
            self.content.value or self.reasoning.value or self._others
        ):
            self.content.add(text)  # The template has no place for text outside its delimiters.

    def message(self) -> dict[str, Any]:
        reasoning = {"reasoning_content": self.reasoning.value} if self.reasoning.value else {}
        return {
            "role": "assistant",
            "content": self.content.value,
            **reasoning,
            **copy.deepcopy(self._others),
        }

    def _opening(self, prompt: str) -> str:
        """The part of the prompt to parse. In an unknown layout, that is at most an opening delimiter."""
        if self._template.start_anchor_re.search(prompt):
            return prompt
        openers = (text for field in self._template.fields.values() for text in field.open_literals or ())
        return next((text for text in openers if prompt.rstrip().endswith(text)), "")

    def _start(self, prefix: str) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        try:
            self._parser = ResponseParser(self._template, prefix=prefix, tools=self._tools)
        except Exception:  # The message that is continued has a malformed call.
            self._parser = ResponseParser(self._template, prefix="")
        self._raw = ""  # What the parser was fed, from the start of the last field that it opened.
        events = self._parser.initial_events
        self._field = events[-1]["field"] if events and events[-1]["type"] != "region_close" else None

    def _read_text(self, text: str) -> None:
        self._num_characters += len(text)
        for segment in _SEGMENT.findall(text):
            known, whole = len(self._recent), self._recent + segment
            ends = [m.end() - 1 for m in self._tokenizer.special_pattern.finditer(whole) if m.end() > known]
            self._recent = whole[-_LONGEST_SPECIAL:]
            self._feed(_SPELT.join(whole[a:b] for a, b in zip([known, *ends], [*ends, None], strict=True)))

    def _feed(self, segment: str | None) -> None:
        """Parse a segment, or with None whatever the parser still holds."""
        self._raw += segment or ""
        try:
            for event in self._parser.finalize()[1] if segment is None else self._parser.feed(segment):
                self._handle(event, segment or "")
        except Exception:  # A template's content parsers and transforms can raise anything.
            self._recover(segment or "")

    def _handle(self, event: Mapping[str, Any], segment: str) -> None:
        name, field = event["field"], self._template.fields[event["field"]]
        if event["type"] == "region_open":
            self._field = name
            if name not in TEXT_FIELDS:
                starts = [m.start() for m in field.open_re.finditer(self._raw)] if field.open_re else []
                self._raw = self._raw[starts[-1] :] if starts else segment
        elif event["type"] == "region_chunk":
            if name in TEXT_FIELDS:
                self._text_of(name).add(self._visible(event["text"]))
        else:
            if name not in TEXT_FIELDS:
                self._keep(field, event["value"])
            self._field = None

    def _keep(self, field: Any, value: Any) -> None:
        if self._is_cut and not (field.close_re and field.close_re.search(self._raw)):
            raise ValueError("the field was cut off")
        # This also refuses what JSON cannot hold: NaN, and half a surrogate pair.
        value = json.loads(
            json.dumps(value, ensure_ascii=False, allow_nan=False).replace(_SPELT, "").encode()
        )
        if field.name == "tool_calls":
            calls = [_tool_call(each) for each in (value if isinstance(value, list) and value else [value])]
            self._others.setdefault(field.name, []).extend(calls)
        else:
            self._others[field.name] = [*self._others.get(field.name, ()), value] if field.repeats else value

    def _recover(self, segment: str) -> None:
        """Make content of the field that failed, and parse what follows it afresh."""
        failed, rest = segment, ""
        if self._field not in (None, *TEXT_FIELDS):
            closer = self._closer()
            end = match.end() if closer and (match := closer.search(self._raw, 1)) else len(self._raw)
            failed, rest = self._raw[:end], self._raw[end:]
        self.content.add(self._visible(failed))
        self._start("")
        if rest:
            self._ended = False
            self._feed(rest)

    def _closer(self) -> Any:
        return self._field and self._template.fields[self._field].close_re

    def _text_of(self, field: str | None) -> _Text:
        return self.reasoning if field in REASONING_FIELDS else self.content

    def _visible(self, text: str) -> str:
        return self._tokenizer.special_pattern.sub("", text).replace(_SPELT, "")


def _tool_call(parsed: Any) -> dict[str, Any]:
    """A call in transformers' form, with its arguments as a dict."""
    if not tool_forms.is_named(parsed):
        raise ValueError("the call names no function")
    function = tool_forms.function_of(parsed)
    others = {key: value for key, value in function.items() if key not in ("name", "id", "type")}
    arguments = tool_forms.arguments_as_dict(
        others.pop("arguments" if "arguments" in others else "parameters", {})
    )
    if not isinstance(arguments, dict) or (others and not arguments):
        raise ValueError("the call has no object of arguments")
    identity = {"id": parsed["id"]} if "id" in parsed else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
