"""Continuing a job from the results that it has written already."""

import json
import os
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO, TypeAlias

from nxgraph.cli import batch, prompt_files
from nxgraph.errors import Error

# Rounding differs between devices and can flip a token, so a few differences prove nothing.
_REPEATED_RESULTS, _COMPARED_TOKENS = 8, 16
_Result: TypeAlias = tuple[int, int, str, list[int]]  # its index, its line's number and text, and its tokens


class Finished:
    """The results in an output file. Reading them takes their lines from `lines`, and changes no file."""

    def __init__(self, file: BinaryIO, lines: Iterator[tuple[int, str]]) -> None:
        self._file, self._size = file, 0
        # Each adapter's results are compared apart, as only one of them may have changed.
        self._latest: dict[str, deque[_Result]] = defaultdict(lambda: deque(maxlen=_REPEATED_RESULTS))
        self.tally = batch.Tally()
        self.keys: Sequence[str] = batch.KEYS  # A file that release 0.1 began goes on in its form.
        self.unfinished: list[tuple[int, str]] = []  # the input line whose result is half written
        for written in file:
            if (following := next(lines, None)) is None:
                raise self._foreign(f"its line {self.tally.written + 1} is past the last prompt")
            number, line = following
            label, record = _label(number, line), _parse(written)
            if record and _start(label) == _start(record):
                if "tokens" in record:
                    self.keys = batch.KEYS if "prompt_tokens" in record else batch.BASIC_KEYS
                    latest = self._latest[str(label.get("adapter"))]
                    latest.append((self.tally.written, number, line, record["tokens"]))
                self.tally.add(record)
                self._size += len(written)
            elif _is_cut_short(written, _start(label)):
                self.unfinished.append(following)
            else:
                raise self._foreign(
                    f"its line {self.tally.written + 1} is not the result of the input's line {number}"
                )

    def require_same_job(self, job: batch.Job) -> None:
        """Run the latest greedy or seeded prompts again, as a result does not record its prompt."""
        for results in self._latest.values():
            self._require_same_tokens(job, results)

    def _require_same_tokens(self, job: batch.Job, results: Iterable[_Result]) -> None:
        repeated = [
            (number, tokens, job.start(index, number, line)[1])
            for index, number, line, tokens in results
            if job.is_repeatable(line)
        ]
        differing = [
            number
            for number, tokens, outcome in repeated
            if batch.result_of(outcome).get("tokens", [])[:_COMPARED_TOKENS] != tokens[:_COMPARED_TOKENS]
        ]
        if 2 * len(differing) > len(repeated):
            raise self._foreign(f"the input's line {differing[0]} now gives other tokens")

    def prepare_to_append(self) -> None:
        """Leave the file at the end of its last whole result."""
        self._file.truncate(self._size)
        self._file.seek(max(0, self._size - 1))
        if self._file.read(1) not in (b"", b"\n"):
            self._file.write(b"\n")
        self._file.seek(0, os.SEEK_END)

    def _foreign(self, reason: str) -> Error:
        return Error(
            f"cannot resume {self._file.name}, as {reason}: give the input, model and settings that wrote "
            "it, or choose another --output"
        )


def _label(number: int, line: str) -> dict[str, Any]:
    try:
        return prompt_files.parse_line(line) | {"line": number}
    except Error:
        return {"line": number}


def _start(record: dict[str, Any]) -> bytes:
    """The start of the record's line, which holds the input's line number and id."""
    label: dict[str, Any] = {name: record[name] for name in ("line", "id") if name in record}
    return batch.to_json(label).removesuffix("}").encode() + b","


def _parse(written: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(written)
    except (ValueError, RecursionError):
        return None
    is_result = isinstance(record, dict) and (isinstance(record.get("tokens"), list) or "error" in record)
    return record if is_result else None


def _is_cut_short(written: bytes, start: bytes) -> bool:
    """A crash of the machine can also leave zeros at the end of a file."""
    part = written.rstrip(b"\0")
    return not part.endswith(b"\n") and (part.startswith(start) or start.startswith(part))
