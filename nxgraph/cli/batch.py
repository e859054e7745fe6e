"""Runs a JSON Lines file of prompts in bounded memory, and writes the results in order as they finish."""

import json
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TextIO

from nxgraph.api.completion import Completion
from nxgraph.api.constraints import grammars
from nxgraph.api.generation import Generation
from nxgraph.api.model import Model
from nxgraph.api.settings import Settings, for_prompts, nth_seed, per_prompt
from nxgraph.cli import prompt_files
from nxgraph.errors import Error
from nxgraph.util.progress import progress_bar

_BATCHES_AHEAD = 8  # so that the batch stays full while one long result holds up the writing
# A result holds only what another run would repeat. Timing and cached counts would differ after a resume.
BASIC_KEYS = ("text", "tokens", "finish_reason", "logprobs", "top_logprobs")
KEYS = (*BASIC_KEYS, "prompt_tokens", "message", "prompt_logprobs", "prompt_top_logprobs")


def as_json(completion: Completion, keys: Sequence[str] = KEYS) -> dict[str, Any]:
    return {name: value for name in keys if (value := getattr(completion, name)) is not None}


def to_json(record: Mapping[str, Any]) -> str:
    """One line of valid JSON: NaN and the infinities become null, and a lone surrogate its escape."""
    finite = json.loads(json.dumps(record), parse_constant=lambda _: None)
    return json.dumps(finite, ensure_ascii=False).encode(errors="backslashreplace").decode()


def result_of(outcome: Generation | Error, keys: Sequence[str] = KEYS) -> dict[str, Any]:
    try:
        return {"error": str(outcome)} if isinstance(outcome, Error) else as_json(outcome.result(), keys)
    except Error as error:
        return {"error": str(error)}


@dataclass
class Tally:
    """Counts the results that an output holds."""

    written: int = 0
    failed: int = 0
    first_failure: str = ""

    def add(self, record: Mapping[str, Any]) -> None:
        self.written += 1
        if "error" in record:
            self.failed += 1
            self.first_failure = self.first_failure or f"line {record['line']}: {record['error']}"


@dataclass(frozen=True)
class Job:
    """Turns input lines into requests. `to_prompt` applies --chat and --system to a line's prompt."""

    model: Model
    settings: Mapping[str, Any]
    to_prompt: Callable[[Any], Any]
    keys: Sequence[str] = KEYS

    def start(self, index: int, number: int, line: str) -> tuple[dict[str, Any], Generation | Error]:
        """`index` counts prompts, and `number` counts lines, blank ones too."""
        record: dict[str, Any] = {"line": number}
        try:
            fields = prompt_files.parse_line(line)
            record |= {"id": fields["id"]} if "id" in fields else {}
            prompt, line_settings = prompt_files.prompt_and_settings(fields)
            # Each prompt has its own stream, so that a repeated one gives another sample.
            seed = {"seed": nth_seed(self.settings["seed"], index)} if "seed" in self.settings else {}
            return record, self.model.submit(self.to_prompt(prompt), **self._overridden(seed | line_settings))
        except Error as error:
            return record, error

    def is_repeatable(self, line: str) -> bool:
        """Whether the line's outcome is the same each time, as it is unless it samples with no seed."""
        try:
            settings = self._overridden(prompt_files.prompt_and_settings(prompt_files.parse_line(line))[1])
            (params,) = for_prompts(per_prompt(Settings, settings, 1), self.model.generation_config, [0])
        except Error:
            return True
        return "seed" in settings or not params.temperature

    def _overridden(self, given: dict[str, Any]) -> dict[str, Any]:
        """A line's constraint replaces the command's, whatever their kinds."""
        replaced = grammars.SETTINGS if given.keys() & grammars.SETTINGS else ()
        return {name: value for name, value in self.settings.items() if name not in replaced} | given


def run(job: Job, lines: Iterable[tuple[int, str]], output: TextIO, tally: Tally) -> None:
    """Write the results that follow those in `tally`, and count them there."""
    # Writing has a thread of its own, so that results do not wait on input that is slow to come.
    thread, abandoned = ThreadPoolExecutor(1), threading.Event()

    def write(record: dict[str, Any], outcome: Generation | Error) -> None:
        try:
            record |= result_of(outcome, job.keys)
            if not abandoned.is_set():
                output.write(to_json(record) + "\n")
                output.flush()
                tally.add(record)
                bar.update()
        except BaseException:
            abandoned.set()  # later results would leave a gap, and the job could not resume
            raise

    unwritten: deque[Future[None]] = deque()
    with progress_bar("Generating", 0, "prompt", delay=2, show=not output.isatty()) as bar:
        try:
            for index, (number, line) in enumerate(lines, tally.written):
                unwritten.append(thread.submit(write, *job.start(index, number, line)))
                while unwritten and (
                    unwritten[0].done() or len(unwritten) > _BATCHES_AHEAD * job.model.max_batch
                ):
                    unwritten.popleft().result()
            while unwritten:
                unwritten.popleft().result()
        finally:
            abandoned.set()
            thread.shutdown(wait=False, cancel_futures=True)
