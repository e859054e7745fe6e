"""From `json_schema`, `regex`, `choices` or `grammar` to a grammar for llguidance. It needs no model."""

import functools
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from nxgraph.api.constraints import json_schemas, limits
from nxgraph.api.text.prompts import to_python
from nxgraph.errors import Error

SETTINGS = ("json_schema", "regex", "choices", "grammar")
# llguidance would allow only the tokenizer's own spelling of fixed text, which a setting may have banned.
_OPTIONS = '\n%llguidance {"no_forcing": true}\n'
_EXTENSION = re.compile(
    r"%(?:json|llguidance|lark|regex|if)|&|::|\b(?:stop|suffix|max_tokens|temperature)\s*="
)
_PLAINER = {
    "NoExtensionBias": "no text can satisfy it from here",
    "oneOf constraints are not supported": "the options of a oneOf may overlap: use anyOf",
    "lexer error": "it is too complex: simplify its patterns",
    "lexer precomputation failed": "it is too complex: simplify its patterns",
    "Parser Error: Current row": "it has too many alternatives at one place",
    "no tokenizer": "it names a token, and only text can be constrained",
}


class Grammar(NamedTuple):
    setting: str  # the one that it was made from
    lark: str

    def explain(self, message: str) -> str:
        """llguidance's message, without its quotation of a grammar that the user did not write."""
        message = re.split(r"\n +\d+ \||\n<non-verbose/>", message)[0].strip()
        if self.setting != "grammar":
            message = re.sub(r"^(at )?\d+\(\d+\): (failed to compile JSON schema: )?", "", message)
        message = message if len(message) < 600 else f"{message[:300]} ... {message[-200:]}"
        return next((plain for start, plain in _PLAINER.items() if message.startswith(start)), message)

    def refusal(self, message: str) -> Error:
        return Error(f"{self.setting} is invalid or not supported: {self.explain(message)}")


def work_limits() -> Any:
    """llguidance's limits on its work, for compiling and for each token. Verbose errors would quote text."""
    import llguidance

    return llguidance.LLParserLimits(max_grammar_size=100_000, verbose_errors=False)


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
    limits.check_length(name, text)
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
        limits.check_patterns(name, [text])
        if text.replace("\\\\", "").endswith("\\"):
            raise Error("regex ends with a lone backslash")
        lark = f"start: /{llguidance.regex_to_lark(text, 'dws') or '()'}/"
    elif name == "choices":
        lark = "start: CHOICE\nCHOICE: " + text.replace("\x7f", "\\u007f")
    else:
        lark = text.removeprefix("\ufeff").replace("\r\n", "\n")
        # With these extensions the text might not follow the grammar, or the limits would not hold.
        if extension := _EXTENSION.search(limits.lark_syntax(lark)):
            raise Error(f"grammar uses {extension[0]}, which is not Lark and is not supported")
        limits.check_lark(lark)
    grammar = Grammar(name, lark + _OPTIONS)
    # A warning says that a part of the grammar would be ignored.
    _, problems = llguidance.LLMatcher.validate_grammar_with_warnings(grammar.lark, limits=work_limits())
    if problems:
        raise grammar.refusal(problems[0])
    return grammar
