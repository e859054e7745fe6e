"""A JSON Lines file of prompts to one of results: in order, as they come, in bounded memory."""

import json
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TextIO

from nxgraph.cli import prompt_files
from nxgraph.completion import Completion
from nxgraph.errors import Error
from nxgraph.generation import Generation
from nxgraph.model import Model
from nxgraph.progress import progress_bar
from nxgraph.settings import nth_seed

_BATCHES_AHEAD = 8  # so that the batch stays full while one long result holds up the writing


def as_json(completion: Completion) -> dict[str, Any]:
    names = ("text", "tokens", "finish_reason", "logprobs", "top_logprobs")
    return {name: value for name in names if (value := getattr(completion, name)) is not None}


class _Writer:
    """Has a thread of its own, so that results do not wait on input that is slow to come."""

    def __init__(self, output: TextIO, advance: Callable[[], object]) -> None:
        self._output, self._advance = output, advance
        self.abandoned = threading.Event()
        self.written, self.failed, self.first_failure = 0, 0, ""

    def write(self, record: dict[str, Any], outcome: Generation | Error) -> None:
        try:
            if isinstance(outcome, Error):
                raise outcome
            record |= as_json(outcome.result())
        except Error as error:
            record["error"] = str(error)
            self.failed += 1
            self.first_failure = self.first_failure or f"line {record['line']}: {error}"
        if not self.abandoned.is_set():
            self._output.write(json.dumps(record, ensure_ascii=False) + "\n")
            self._output.flush()
            self.written += 1
            self._advance()


def run(
    model: Model,
    lines: Iterable[tuple[int, str]],
    output: TextIO,
    settings: Mapping[str, Any],
    dress: Callable[[Any], Any],
) -> None:
    """`dress` makes a line's prompt into the model's. Raises at the end if any line failed."""

    def start(index: int, number: int, line: str) -> tuple[dict[str, Any], Generation | Error]:
        record: dict[str, Any] = {"line": number}
        try:
            fields = prompt_files.parse_line(line)
            record |= {"id": fields["id"]} if "id" in fields else {}
            prompt, own = prompt_files.prompt_and_settings(fields)
            # Each prompt has its own stream, so that a repeated one gives another sample.
            seed = {"seed": nth_seed(settings["seed"], index)} if "seed" in settings else {}
            return record, model.submit(dress(prompt), **{**settings, **seed, **own})
        except Error as error:
            return record, error

    unwritten: deque[Future[None]] = deque()
    with progress_bar("Generating", 0, "prompt", delay=2, show=not output.isatty()) as bar:
        writer, thread = _Writer(output, bar.update), ThreadPoolExecutor(1)
        try:
            for index, (number, line) in enumerate(lines):
                unwritten.append(thread.submit(writer.write, *start(index, number, line)))
                while unwritten and (
                    unwritten[0].done() or len(unwritten) > _BATCHES_AHEAD * model.max_batch
                ):
                    unwritten.popleft().result()
            while unwritten:
                unwritten.popleft().result()
        finally:
            writer.abandoned.set()
            thread.shutdown(wait=False, cancel_futures=True)
    if writer.failed:
        raise Error(f"{writer.failed} of {writer.written} prompts failed, first {writer.first_failure}")
