"""The command line and the transformers adapter, against the same work through the library."""

import json
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import nxgraph as nx
from benchmarks.features.case import Case, Pair, Setup
from benchmarks.features.library import short_config
from nxgraph import cli

_TOKENS, _LONG = 16, 8000


def _scratch(setup: Setup) -> Path:
    return Path(setup.enter_context(tempfile.TemporaryDirectory()))


def command_line(rows: int, length: int, setup: Setup, **settings: Any) -> Pair:
    """Both sides load the model with default options, in this process."""
    folder, prompts = setup.folder, setup.passages(rows, length)
    if length == _LONG:
        setup.load(short_config(setup)).save(folder := _scratch(setup))
    settings |= {"min_new_tokens": _TOKENS, "max_new_tokens": _TOKENS}
    source = _scratch(setup) / "prompts.jsonl"
    source.write_text("".join(json.dumps({"prompt": prompt, **settings}) + "\n" for prompt in prompts))

    def command() -> None:
        if cli.run(["generate", str(folder), f"--prompts={source}", f"--output={_scratch(setup) / 'out'}"]):
            raise SystemExit("nxgraph generate failed")

    def library() -> None:
        with nx.load(folder) as model:
            model.generate(prompts, **settings)

    return command, library


def adapter(rows: int, length: int, setup: Setup, **arguments: Any) -> Pair:
    """The library runs a row for each beam."""
    import torch

    model = setup.plain() if length < _LONG else setup.load(short_config(setup))
    ids = torch.tensor(setup.passages(rows, length))
    model.generate(ids.tolist(), max_new_tokens=1)  # This caches the prompts.
    arguments |= {"attention_mask": torch.ones_like(ids), "max_new_tokens": _TOKENS}
    ours = partial(model.as_transformers().generate, ids, **arguments)
    logprobs = 5 if "output_scores" in arguments else None
    return ours, setup.generating(
        model, rows * arguments.get("num_beams", 1), length, _TOKENS, logprobs=logprobs
    )


_LOAD, _GENERATE = "`nx.load` and `generate`", "`model.generate`"
_SCORES = partial(adapter, 1, 20, output_scores=True, return_dict_in_generate=True)
CASES = {
    "cli": Case("command line, 2 rows of 20 tokens", _LOAD, partial(command_line, 2, 20)),
    "cli-rows": Case("command line, 32 rows with logprobs", _LOAD, partial(command_line, 32, 4, logprobs=5)),
    "cli-long": Case("command line, 8,000 tokens, two layers", _LOAD, partial(command_line, 1, _LONG)),
    "adapter": Case("adapter, 2 rows of 20 tokens", _GENERATE, partial(adapter, 2, 20)),
    "adapter-rows": Case("adapter, 32 rows", _GENERATE, partial(adapter, 32, 17)),
    "adapter-long": Case("adapter, 8,000 cached tokens, two layers", _GENERATE, partial(adapter, 1, _LONG)),
    "adapter-scores": Case("adapter, `output_scores`", f"{_GENERATE} with `logprobs`", _SCORES),
    "beams": Case("adapter, 4 beams", f"{_GENERATE}, 4 rows", partial(adapter, 1, 20, num_beams=4)),
}
