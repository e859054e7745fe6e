"""From `json_schema`, `regex`, `choices` or `grammar` to a grammar for llguidance. It needs no model."""

import functools
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from nxgraph.api import json_schemas
from nxgraph.api.text.prompts import to_python
from nxgraph.errors import Error

SETTINGS = ("json_schema", "regex", "choices", "grammar")
MAX_CHARACTERS = 100_000
# llguidance would allow only the tokenizer's own spelling of fixed text, which a setting may have banned.
_OPTIONS = '\n%llguidance {"no_forcing": true}\n'
_RULE_OPTION = re.compile(r"^[ \t]*[?!]?[\w.-]+[ \t]*\[[^\n]{0,200}?\b(stop|max_tokens|temperature) *=", re.M)


class Grammar(NamedTuple):
    setting: str  # the one that it was made from
    lark: str

    def refusal(self, reason: str) -> Error:
        return Error(f"{self.setting} is invalid or not supported: {reason.strip():.600}")


def from_settings(given: Mapping[str, Any]) -> Grammar | None:
    """The grammar that one prompt's settings ask for, if any. Raises if it cannot be enforced."""
    names = [name for name in SETTINGS if given.get(name) is not None]
    if not names:
        return None
    name, *others = names
    if others:
        raise Error(f"{name} and {others[0]} cannot be used together")
    if given.get("stop"):
        raise Error(f"stop cannot be used with {name}, as it could cut the text short")
    text = _to_text(name, given[name])
    if len(text) > MAX_CHARACTERS:
        raise Error(f"{name} has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}")
    return _checked(name, text)


def _to_text(name: str, value: Any) -> str:
    if name == "json_schema":
        return json_schemas.to_text(value)
    if name == "choices":
        value = to_python(value)
        if not (isinstance(value, list | tuple) and value and all(isinstance(x, str) for x in value)):
            raise Error(f"choices must be a list of one or more strings, not {value!r:.80}")
        return "|".join(json.dumps(choice, ensure_ascii=False) for choice in value)
    if not isinstance(value, str):
        raise Error(f"{name} must be a string, not {value!r:.80}")
    return value


@functools.lru_cache(64)
def _checked(name: str, text: str) -> Grammar:
    import llguidance

    if re.search("[\ud800-\udfff]", text):
        raise Error(f"{name} has a lone surrogate, which is not valid Unicode")
    if name == "json_schema":
        lark = f"start: %json {json_schemas.for_llguidance(text)}"
    elif name == "regex":
        lark = f"start: /{llguidance.regex_to_lark(text, 'dws') or '()'}/"
    elif name == "choices":
        lark = "start: CHOICE\nCHOICE: " + text.replace("\x7f", "\\u007f")
    else:
        lark = text.removeprefix("\ufeff").replace("\r\n", "\n")
    grammar = Grammar(name, lark + _OPTIONS)
    if name == "grammar" and (option := _RULE_OPTION.search(lark)):
        raise grammar.refusal(f"a rule has the option {option[1]}")
    # A warning says that a part of the grammar would be ignored.
    _, problems = llguidance.LLMatcher.validate_grammar_with_warnings(grammar.lark)
    if problems:
        raise grammar.refusal(problems[0])
    return grammar
