"""From a user's JSON schema to one whose grammar allows only valid documents.

llguidance refuses most keywords that it lacks. This refuses or tightens those that it would approximate.
"""

import copy
import json
import re
from collections.abc import Mapping
from typing import Any

from nxgraph.api.constraints import limits
from nxgraph.errors import Error

_OPTIONS = {
    # A model could fill any other place for whitespace without end.
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    # With \u, an extra key could spell a declared one and replace its value.
    "json_allowed_escapes": 'nrbtf\\"',
}
_DATA = ("const", "enum", "default", "examples")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_UNSUPPORTED = ("x-guidance", "dependencies", "$recursiveRef")
_LARGEST = 2**53 - 1  # llguidance reads every number as a float.
_LOWER, _UPPER = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
_MARGIN = 1e-13  # of an exclusive bound. llguidance reads only about 15 digits of a float exactly.
_TYPES = ["null", "boolean", "number", "string", "array", "object"]

# Without \u, llguidance drops these characters from fixed text. It leaves them out of a range correctly.
_CONTROL = re.compile("[\x00-\x07\x0b\x0e-\x1f\x7f]")
_ESCAPED_CONTROL = re.compile(
    r"\\[av]|\\(?i:(x|u00|u0{6})(0[0-7bef]|1[0-9a-f]|7f)|[xu]\{0*([0-7bef]|1.|7f)\})"
)
_CHARACTER_SET = re.compile(r"\[(\^|[^\]\[-]*-)[^\]\[]*\]")

# llguidance's own formats allow the year 0, February 29 in any year, and a leap second in any minute.
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURS = "(0[48]|[2468][048]|[13579][26])"
_DATE = f"({_YEAR}-(0[13-9]-..|1.-..|02-[01].|02-2[0-8])|(..{_FOURS}|{_FOURS}00)-02-29)"
_FORMATS = {
    "date": f"^{_DATE}$",
    "time": "^..:..:[0-5]",
    "date-time": f"^{_DATE}T..:..:[0-5]",
    "hostname": "^.{1,253}$",
}


def to_text(schema: Any) -> str:
    """The JSON text of a schema that is a dict, a pydantic class or JSON text already."""
    if isinstance(schema, str):
        return schema.removeprefix("\ufeff")
    if not isinstance(schema, Mapping | bool) and not hasattr(schema, "model_json_schema"):
        raise Error(f"json_schema must be a dict, JSON text or a pydantic class, not {schema!r:.80}")
    try:
        found = schema if isinstance(schema, Mapping | bool) else _of_class(schema)
        return json.dumps(dict(found) if isinstance(found, Mapping) else found, ensure_ascii=False)
    except Exception as error:  # pydantic has errors of its own.
        raise Error(f"json_schema cannot be written as JSON: {error}") from None


def _of_class(model: Any) -> dict[str, Any]:
    """A pydantic class's schema, tightened to no extra keys and to a tag on each option of a union."""
    schema: dict[str, Any] = copy.deepcopy(model.model_json_schema())
    for each in (schema, *schema.get("$defs", {}).values()):
        if "properties" in each:
            each.setdefault("additionalProperties", False)
    for union in list(limits.objects(schema)):
        if isinstance(union.get("oneOf"), list) and isinstance(union.get("discriminator"), dict):
            # pydantic needs the tag even if it has a default. With it, the options exclude each other.
            tag, union["anyOf"] = union.pop("discriminator")["propertyName"], union.pop("oneOf")
            for option in limits.objects(union["anyOf"]):
                target = limits.target(option.get("$ref"), schema) or {}
                if tag in target.get("properties", ()) and tag not in target.setdefault("required", []):
                    target["required"].append(tag)
    return schema


def for_llguidance(text: str) -> str:
    """The JSON text of the schema to compile."""
    try:
        schema = json.loads(text)
        if not isinstance(schema := {} if schema is True else schema, dict):
            raise Error(f"json_schema must be a JSON object, not {text!r:.80}")
        limits.check_schema(schema)
        return json.dumps(_tightened(schema) | {"x-guidance": _OPTIONS}, allow_nan=False)
    except RecursionError:
        raise Error("json_schema is nested too deeply") from None
    except Error:
        raise
    except ValueError as error:
        raise Error(f"json_schema is not valid JSON: {error}") from None


def _tightened(schema: Any) -> Any:
    """Unknown keywords are searched too, because a `$ref` may point into one."""
    if isinstance(schema, list):
        return [_tightened(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    _require_supported(schema)
    _require_writable(schema)
    result: dict[str, Any] = {}
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, dict):
            result[key] = {name: _tightened(each) for name, each in value.items()}
        elif key in _LOWER + _UPPER and isinstance(value, int | float) and abs(value) > _LARGEST:
            result[key] = -_LARGEST if key in _LOWER else _LARGEST
        elif key != "deprecated":  # llguidance does not know that it is an annotation.
            result[key] = value if key in _DATA else _tightened(value)
    for (inclusive, exclusive), sign in ((_LOWER, 1), (_UPPER, -1)):
        # A decimal that is very close to an exclusive bound would be read as the bound itself.
        # llguidance also allows 0 itself in some ranges that exclude it.
        bound: Any = result.get(exclusive)
        if type(bound) in (int, float) and abs(bound) < 0.1 / _MARGIN:
            inner, given = (
                float(f"{bound + sign * (abs(bound) or _MARGIN) * _MARGIN:.15g}"),
                result.get(inclusive),
            )
            if given is None or (isinstance(given, int | float) and sign * given < sign * inner):
                result[inclusive] = inner
    if isinstance(options := result.get("oneOf"), list) and len(options) > 1:
        # With a type beside it, llguidance reads a $ref's target, and can see that the options are disjoint.
        result["oneOf"] = [{"type": _TYPES} | x if isinstance(x, dict) else x for x in options]
    pattern, others = _FORMATS.get(str(schema.get("format"))), result.get("allOf", [])
    if pattern and isinstance(others, list):
        result["allOf"] = [*others, {"pattern": pattern}]
    return result


def _require_supported(schema: Mapping[str, Any]) -> None:
    for key in _UNSUPPORTED:
        if key in schema:
            raise Error(f"json_schema has the keyword {key}, which is not supported")
    if isinstance(target := schema.get("$ref"), str) and not target.startswith("#"):
        raise Error(f"json_schema refers to {target!r:.80}: a $ref must start with # and stay in the schema")
    least, required = schema.get("minProperties"), schema.get("required")
    named = set(map(str, required)) if isinstance(required, list) else set()
    if isinstance(least, int | float) and least > len(named) + 1:  # A grammar cannot keep extra keys apart.
        raise Error("json_schema's minProperties may be at most one more than the number of required keys")


def _require_writable(schema: Mapping[str, Any]) -> None:
    """Raise if the schema asks for a number or a character that llguidance would write wrongly."""
    fixed = _scalars([schema.get("const"), schema.get("enum")])
    lower, upper = ([schema.get(key) for key in keys] for keys in (_LOWER, _UPPER))
    for values, sign in ((fixed + lower, 1), (fixed + upper, -1)):
        for value in values:
            if isinstance(value, int | float) and sign * value > _LARGEST:
                raise Error(
                    f"json_schema needs the number {value!r:.80}, and only those below 2**53 are exact"
                )
    if long := [x for x in fixed if isinstance(x, float) and abs(x - float(f"{x:.15g}")) > 0]:
        raise Error(f"json_schema needs the number {long[0]}, and only those of up to 15 digits are exact")
    by_pattern = schema.get("patternProperties")
    patterns = [schema.get("pattern"), *(by_pattern if isinstance(by_pattern, dict) else ())]
    found = [text for text in fixed if isinstance(text, str) and _CONTROL.search(text)]
    for pattern in patterns:
        if isinstance(pattern, str):
            literal = _CHARACTER_SET.sub("", pattern.replace("\\\\", ""))
            found += [pattern] if _CONTROL.search(literal) or _ESCAPED_CONTROL.search(literal) else []
    if found:
        raise Error(f"json_schema needs a control character that JSON writes with \\u, in {found[0]!r:.80}")


def _scalars(value: Any) -> list[Any]:
    if isinstance(value, dict | list):
        return [x for each in (value.values() if isinstance(value, dict) else value) for x in _scalars(each)]
    return [value]
