"""Size limits for constraints, where llguidance's own limits on its work do not reach.

llguidance checks its fuel only between two steps of its lexer. One step takes quadratic time in the number of
optional parts that follow each other, as in `a?a?a?`, and it runs on the engine's thread. llguidance also
follows rules and references by recursion, so a long chain of them would overflow the stack. And it copies
the schemas that it merges, so each level of references can double its memory.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any
from urllib.parse import unquote

from nxgraph.errors import Error

_MAX_CHARACTERS = 100_000
_MAX_PATTERN_CHARACTERS = 10_000
_MAX_OPERATORS = 2_000
_MAX_PATTERNS = 100
_MAX_MERGED_RESTRICTIONS = 20
_MAX_MERGED_SIZE = 200_000
_MAX_KEYS = 2_000
_MAX_OPTIONAL_KEYS = 400  # Each takes four of the 2,000 items that llguidance's parser has for one place.
_MAX_REFERRING = 800
_MAX_RULES = 1_500
_MAX_SYMBOLS = 6_000

_ANNOTATIONS = {"title", "description", "default", "examples", "$comment", "$schema", "$defs", "definitions"}
# Lark's strings, comments and regular expressions.
_QUOTED = re.compile(r'"(?:\\.|[^"\\\n])*+"?|(?://|#)[^\n]*|/(?:\\.|[^/\\])*+/?', re.DOTALL)
_TERMINAL = re.compile(r"(?<![\w-])_?[A-Z][A-Z0-9_-]*")
_DEFINITION = re.compile(rf"({_TERMINAL.pattern})[^\S\n]*:(.*(?:\s*\|.*)*)")


def _require(setting: str, count: int, what: str, limit: int) -> None:
    if count > limit:
        raise Error(f"{setting} has {count:,} {what}, and the limit is {limit:,}")


def check_length(setting: str, text: str) -> None:
    _require(setting, len(text), "characters", _MAX_CHARACTERS)


def check_patterns(setting: str, patterns: Sequence[str]) -> None:
    _require(setting, sum(map(len, patterns)), "characters of patterns", _MAX_PATTERN_CHARACTERS)
    _require(setting, sum(map(_num_operators, patterns)), "groups and repetitions", _MAX_OPERATORS)


def _num_operators(pattern: str) -> int:
    """No pattern has more optional parts in a row than this."""
    return sum(map(pattern.count, "?*{("))


def check_schema(schema: Any) -> None:
    _require("json_schema", _num_referring(schema), "objects that contain a $ref", _MAX_REFERRING)
    num_keys, patterns = 0, set[str]()
    for each in objects(schema):
        declared, required = _names(each.get("properties")), _names(each.get("required"))
        _require("json_schema", len(declared - required), "optional keys in one object", _MAX_OPTIONAL_KEYS)
        num_keys += len(declared | required)
        patterns |= _names(each.get("patternProperties")) | _names([each.get("pattern")])
    _require("json_schema", num_keys, "keys", _MAX_KEYS)
    _require("json_schema", len(patterns), "patterns", _MAX_PATTERNS)
    check_patterns("json_schema", list(patterns))
    _check_merging(schema)


def _names(value: Any) -> set[str]:
    return {name for name in value if isinstance(name, str)} if isinstance(value, dict | list) else set()


def objects(value: Any) -> Iterator[dict[str, Any]]:
    """Every dict in a JSON value, at any depth."""
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from objects(each)


def _num_referring(value: Any) -> int:
    """The number of objects that have a `$ref` in them, at any depth. No chain of schemas is longer."""
    if not isinstance(value, dict):
        return sum(map(_num_referring, value)) if isinstance(value, list) else 0
    inner = sum(map(_num_referring, value.values()))
    return inner + bool(inner or "$ref" in value)


def _check_merging(root: dict[str, Any]) -> None:
    """Count with every reference written out, as llguidance may do where it merges schemas."""
    restrictions, sizes, merged_size = Counter[int](), Counter[int](), 0
    for schema, groups in _inner_first(root):
        own = [schema[key] for key in ("pattern", "format", "const", "enum") if key in schema]
        inner = sum(max(restrictions[id(each)] for each in group) for group in groups)
        restrictions[id(schema)] = len(own) + inner
        sizes[id(schema)] = 1 + len(str(own)) // 100 + sum(sizes[id(each)] for each in chain(*groups))
        keys = schema.keys() - _ANNOTATIONS
        if keys & {"allOf", "oneOf"} or (keys & {"$ref", "anyOf"} and len(keys) > 1):
            merged_size += sizes[id(schema)]
    most = max(restrictions.values())
    _require("json_schema", most, "patterns, formats and constants for one value", _MAX_MERGED_RESTRICTIONS)
    _require("json_schema", merged_size, "schemas to merge, with references written out", _MAX_MERGED_SIZE)


def _inner_first(root: dict[str, Any]) -> Iterator[tuple[dict[str, Any], list[list[Any]]]]:
    """Each schema once, after those that it uses. A chain of references may be too long for recursion."""
    seen, bases = set[int](), dict(_bases(root, root))
    pending: list[tuple[dict[str, Any], list[list[Any]] | None]] = [(root, None)]
    while pending:
        schema, groups = pending.pop()
        if groups is not None:
            yield schema, groups
        elif id(schema) not in seen:
            seen.add(id(schema))
            groups = _merged_groups(schema, bases[id(schema)])
            pending += [(schema, groups), *((each, None) for each in chain(*groups))]


def _bases(value: Any, base: dict[str, Any]) -> Iterator[tuple[int, dict[str, Any]]]:
    """The id of each dict, with the schema that `#` means in it: the nearest that has an `$id`."""
    if isinstance(value, dict):
        base = value if isinstance(name := value.get("$id"), str) and name.partition("#")[0] else base
        yield id(value), base
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _bases(each, base)


def _merged_groups(schema: dict[str, Any], base: dict[str, Any]) -> list[list[Any]]:
    """The schemas within a schema. At most one of each group applies to any one value."""

    def listed(key: str) -> list[Any]:
        value = schema.get(key)
        return list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []

    members = [
        *listed("properties"),
        *listed("prefixItems"),
        *(listed("items") if isinstance(schema.get("items"), list) else ()),
    ]
    members += [schema.get(key) for key in ("items", "additionalItems", "additionalProperties")]
    groups = [members, listed("patternProperties"), listed("anyOf"), listed("oneOf")]
    groups += [[each] for each in (*listed("allOf"), target(schema.get("$ref"), base))]
    return [kept for group in groups if (kept := [each for each in group if isinstance(each, dict)])]


def target(reference: Any, root: dict[str, Any]) -> Any:
    """What the value of a `$ref` points to, or None if there is no reference."""
    if not isinstance(reference, str):
        return None
    found: Any = root if reference == "#" or reference.startswith("#/") else None
    for step in unquote(reference).split("/")[1:]:
        if isinstance(found, list):
            found = found[int(step)] if step.isdecimal() and int(step) < len(found) else None
        else:
            found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    if found is None:
        raise Error(
            f"json_schema refers to {reference!r:.80}: a $ref must start with # and be a path in the schema"
        )
    return found


def lark_syntax(lark: str) -> str:
    """The grammar without comments, with `"` for each string, and `/` for each pattern and its operators."""

    def replace(match: re.Match[str]) -> str:
        if _is_pattern(match[0]):
            return f" {'/' * (1 + _num_operators(match[0]))} "
        return ' " ' if match[0].startswith('"') else " "

    return _QUOTED.sub(replace, lark)


def _is_pattern(quoted: str) -> bool:
    return quoted.startswith("/") and not quoted.startswith("//")


def check_lark(lark: str) -> None:
    syntax = lark_syntax(lark)
    _require("grammar", sum(map(syntax.count, ":([")), "rules, terminals and groups", _MAX_RULES)
    check_patterns("grammar", list(filter(_is_pattern, _QUOTED.findall(lark))))
    terminals, rules = dict(_DEFINITION.findall(syntax)), _DEFINITION.sub("", syntax)
    _require("grammar", len(re.findall(r'[\w-]+|"|/+', rules)), "symbols in its rules", _MAX_SYMBOLS)
    # A terminal is written out wherever another uses it, so a few lines can stand for a huge pattern.
    count, pending = rules.count("/"), list(set(_TERMINAL.findall(rules)))
    while pending:
        body = terminals.get(pending.pop(), "")
        used = _TERMINAL.findall(body)
        count += len(used) + sum(map(body.count, "/?*{([~"))
        pending += used
        if count > _MAX_OPERATORS:
            raise Error(
                f"grammar's terminals refer to themselves, or have over {_MAX_OPERATORS:,} groups and "
                "repetitions when they are written out, which is the limit"
            )
