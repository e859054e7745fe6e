"""From the rows of an Arrow table to prompts and settings, and from completions to columns."""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa  # type: ignore[import-untyped]

from nxgraph.api.completion import Completion
from nxgraph.api.settings import Settings, nth_seed
from nxgraph.api.text.prompts import split_batch, to_python
from nxgraph.errors import Error

# Arrow gives the objects of a block the same keys, in one order and with one type each. In these columns that
# would change a prompt or a constraint according to the other rows, so they must hold JSON text.
_MUST_BE_JSON = ("tools", "json_schema", "chat_template_kwargs")
_MAY_BE_JSON = (*_MUST_BE_JSON, "messages", "logit_bias")
_FLOATS, _ALTERNATIVES = pa.list_(pa.float64()), pa.list_(pa.map_(pa.int64(), pa.float64()))
# The attributes of a completion that become columns, and those that a setting adds.
_RESULTS = {
    "text": pa.string(),
    "tokens": pa.list_(pa.int64()),
    "finish_reason": pa.string(),
    "prompt_tokens": pa.int64(),
    "message": pa.string(),
}
_ADDED_BY = {
    "logprobs": {"logprobs": _FLOATS, "top_logprobs": _ALTERNATIVES},
    "prompt_logprobs": {"prompt_logprobs": _FLOATS, "prompt_top_logprobs": _ALTERNATIVES},
}


@dataclass(frozen=True)
class Columns:
    """Which columns are read and written. `settings` are those that all rows share."""

    prompt_column: str | None
    id_column: str
    setting_columns: Sequence[str] | None
    output_prefix: str
    settings: Mapping[str, Any]

    @property
    def _results(self) -> dict[str, Any]:
        asked = [*self.settings, *(self.setting_columns or ())]
        return _RESULTS | {
            name: type for key in _ADDED_BY if key in asked for name, type in _ADDED_BY[key].items()
        }

    @property
    def _prompts(self) -> list[str]:
        return ["prompt", "messages"] if self.prompt_column is None else [self.prompt_column]

    def check(self, names: Collection[str]) -> None:
        """Raise for a mistake in the call, which would spoil every row."""
        if not any(name in names for name in self._prompts):
            wanted = " or ".join(map(repr, self._prompts))
            raise Error(f"no column is named {wanted}: choose prompt_column= from {', '.join(names):.500}")
        if taken := [name for name in [*self._results, "error"] if self.output_prefix + name in names]:
            raise Error(
                f"the result would replace the column {self.output_prefix + taken[0]!r}: rename that, or "
                "give another output_prefix="
            )
        like_settings = [
            name for name in names if name in Settings.__annotations__ and name not in self._prompts
        ]
        if self.setting_columns is None and like_settings:
            raise Error(
                f"some columns are named like settings: give setting_columns={like_settings} to apply them "
                "to their rows, or setting_columns=[] if they are only data"
            )
        if "seed" in self.settings and self.id_column not in names:
            raise Error(
                f"with a seed, each row draws by its id, but no column is named {self.id_column!r}: add "
                "one, or choose id_column=. If that is the prompts' column, equal prompts give equal samples"
            )

    def read(self, table: pa.Table) -> list[dict[str, pa.Scalar]]:
        """The cells that `request` needs. They are converted there, so that a bad one fails only its row."""
        wanted = {*self._prompts, self.id_column, *(self.setting_columns or ())} & {*table.column_names}
        return [{name: table[name][n] for name in wanted} for n in range(len(table))]

    def request(self, row: Mapping[str, pa.Scalar]) -> tuple[Any, dict[str, Any]]:
        """A row's prompt and settings. A null is the same as leaving its column out."""
        prompts = _values(row, self._prompts)
        if len(prompts) != 1:
            raise Error(f"each row needs exactly one prompt, in {' or '.join(map(repr, self._prompts))}")
        (prompt,) = prompts.values()
        if split_batch(prompt)[1]:
            raise Error("this prompt is a list of prompts: give each a row of its own")
        own = {name: _whole(value) for name, value in _values(row, self.setting_columns or ()).items()}
        if "seed" in self.settings and "seed" not in own:
            if not (ids := _values(row, [self.id_column])):
                raise Error(f"the row has no {self.id_column!r}, which decides its draws")
            own["seed"] = nth_seed(self.settings["seed"], _index(ids[self.id_column]))
        return prompt, {**self.settings, **own}

    def write(self, table: pa.Table, outcomes: Sequence[Completion | Error]) -> pa.Table:
        """The table with the results' columns, whose types do not depend on the values."""
        for name, type in self._results.items():
            values = [None if isinstance(x, Error) else _cell(x, name) for x in outcomes]
            table = table.append_column(self.output_prefix + name, pa.array(values, type))
        errors = [
            str(x).encode(errors="backslashreplace") if isinstance(x, Error) else None for x in outcomes
        ]
        return table.append_column(self.output_prefix + "error", pa.array(errors, pa.string()))


def _cell(completion: Completion, name: str) -> Any:
    # Tool calls differ in their arguments, so no Arrow type would fit every message.
    return json.dumps(completion.message) if name == "message" else getattr(completion, name)


def _values(row: Mapping[str, pa.Scalar], names: Sequence[str]) -> dict[str, Any]:
    values = {}
    for name in names:
        try:
            value = _plain(row[name]) if name in row else None
            _require_json_text(name, value)
            values[name] = json.loads(value) if name in _MAY_BE_JSON and isinstance(value, str) else value
        except (ValueError, OverflowError, RecursionError) as error:
            raise Error(f"cannot read the column {name!r}: {error}") from None
    return {name: value for name, value in values.items() if value is not None}


def _require_json_text(name: str, value: Any) -> None:
    if name in _MUST_BE_JSON and value and not isinstance(value, str):
        raise ValueError("store it as JSON text, since Arrow changes objects")
    if _has_call_arguments(value):
        raise ValueError("store it, or its tool calls' arguments, as JSON text, since Arrow changes objects")


def _has_call_arguments(value: Any) -> bool:
    """Whether a chat has a tool call whose arguments are an object."""
    if isinstance(value, dict):
        return isinstance(value.get("arguments"), dict) or any(map(_has_call_arguments, value.values()))
    return isinstance(value, list) and any(_has_call_arguments(x) for x in value if isinstance(x, dict))


def _plain(cell: pa.Scalar) -> Any:
    """A cell as Python data. A struct has the keys of every row, so its nulls are left out."""
    if not cell.is_valid:
        return None
    if isinstance(cell, pa.StructScalar):
        return {key: _plain(item) for key, item in cell.items() if item.is_valid}
    if isinstance(cell, pa.MapScalar):
        return {pair[0].as_py(): _plain(pair[1]) for pair in cell.values}
    if isinstance(cell, pa.ListScalar) and pa.types.is_nested(cell.type.value_type):
        return [_plain(item) for item in cell]
    return to_python(cell.as_py())


def _whole(value: Any) -> Any:
    """pandas turns 12 into 12.0 in a column with gaps."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _index(row_id: Any) -> int:
    """The place in a seeded batch whose draws a row gets. A whole number is that place itself."""
    if isinstance(row_id := _whole(row_id), int) and row_id >= 0:
        return row_id
    return int.from_bytes(hashlib.sha256(json.dumps(row_id, sort_keys=True, default=str).encode()).digest())
