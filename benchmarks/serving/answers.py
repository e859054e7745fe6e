"""Puts the server's responses and the library's completions into one form, so that they can be compared."""

import dataclasses
import json
from typing import Any

from benchmarks.serving.streams import events
from benchmarks.serving.workload import CHAT, Good
from nxgraph.api.completion import Completion
from nxgraph.api.model import Model


@dataclasses.dataclass
class Choice:
    """`best` has the log-probability of the likeliest token at each place, if alternatives were asked for."""

    text: str = ""
    finish_reason: str | None = None
    logprobs: list[float | None] = dataclasses.field(default_factory=list)
    best: list[float] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Answer:
    choices: list[Choice]
    prompt_tokens: int
    completion_tokens: int


def _add(choice: Choice, part: dict[str, Any], *, is_chat: bool) -> None:
    """Add a whole choice of a response, or a chunk of a streamed one."""
    logprobs = part.get("logprobs") or {}
    if is_chat:
        choice.text += (part.get("message") or part["delta"]).get("content") or ""
        entries = logprobs.get("content") or []
        choice.logprobs += [entry["logprob"] for entry in entries]
        choice.best += [entry["top_logprobs"][0]["logprob"] for entry in entries if entry["top_logprobs"]]
    else:
        choice.text += part["text"]
        choice.logprobs += logprobs.get("token_logprobs") or []
        choice.best += [max(top.values()) for top in logprobs.get("top_logprobs") or [] if top]
    choice.finish_reason = part["finish_reason"]


def received(call: Good, body: bytes) -> Answer:
    parts = events(body) if call.stream else [json.loads(body)]
    choices = [Choice() for _ in call.prompts]
    for part in (choice for each in parts for choice in each["choices"]):
        _add(choices[part["index"]], part, is_chat=call.post.path == CHAT)
    if not call.settings["logprobs"]:  # OpenAI's completions still list the chosen token.
        choices = [dataclasses.replace(choice, best=[]) for choice in choices]
    usage = parts[-1]["usage"]
    return Answer(choices, usage["prompt_tokens"], usage["completion_tokens"])


def _choice(call: Good, prompt: Any, completion: Completion) -> Choice:
    text = completion.message["content"] if call.post.path == CHAT else completion.text
    logprobs, tops = completion.logprobs or [], completion.top_logprobs or []
    if call.echo:
        text = prompt + text
        if completion.prompt_logprobs is not None:
            logprobs = [None, *completion.prompt_logprobs, *logprobs]
            tops = [*(completion.prompt_top_logprobs or []), *tops]
    return Choice(text or "", completion.finish_reason, logprobs, [max(top.values()) for top in tops if top])


def expected(model: Model, call: Good) -> Answer:
    completions = model.generate(call.prompts, **call.settings)
    return Answer(
        [_choice(call, *each) for each in zip(call.prompts, completions, strict=True)],
        sum(each.prompt_tokens for each in completions[:: call.n]),
        sum(len(each.tokens) for each in completions),
    )


def is_openai_error(body: bytes) -> bool:
    match json.loads(body):
        case {"error": {"message": str(message), "type": str(), "param": str() | None, "code": str() | None}}:
            return bool(message)
    return False
