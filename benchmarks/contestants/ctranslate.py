"""CTranslate2 in float32."""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.common import THREADS, cached, checkpoint
from benchmarks.contestants import Job, Sample, seconds


def converted(model: str) -> Path:
    """Stored in the checkpoint's own type. It is widened while loading."""
    source = checkpoint(model)
    # In a process of its own, so that the memory it takes is given back.
    script = "from ctranslate2.converters.transformers import main; main()"
    converter = [sys.executable, "-c", script, "--model", str(source)]
    return cached(
        f"{model}-{source.name[:12]}-ctranslate2",
        lambda path: subprocess.run([*converter, "--output_dir", path], check=True),
    )


class Contestant:
    def __init__(self, model: str) -> None:
        import ctranslate2  # type: ignore[import-untyped]

        folder = converted(model)
        self._generator = ctranslate2.Generator(
            str(folder), device="cpu", compute_type="float32", intra_threads=THREADS
        )
        self._vocabulary: list[str] = json.loads((folder / "vocabulary.json").read_text())

    def run(self, job: Job) -> Sample:
        assert not job.temperature
        steps: dict[int, float] = {}

        def note(token: Any) -> None:
            steps[token.step] = time.perf_counter()

        prompts = [[self._vocabulary[token] for token in prompt] for prompt in job.prompts]
        start = time.perf_counter()
        results = self._generator.generate_batch(
            prompts,
            max_length=1 + job.steps,
            end_token=[],
            include_prompt_in_result=False,  # so the prompt is computed in one pass
            callback=note,
        )
        return Sample(seconds(job, start, list(steps.values())), [row.sequences_ids[0] for row in results])
