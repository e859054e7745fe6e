"""transformers in float32, through `generate`."""

import time
from typing import Any

import torch
import transformers

from benchmarks.common import checkpoint
from benchmarks.contestants import Job, Sample, seconds


class _Clock(list[float]):
    """A streamer. It is given the prompt, and then each step's tokens."""

    def put(self, tokens: Any) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


class Contestant:
    def __init__(self, model: str) -> None:
        loader: Any = transformers.AutoModelForCausalLM
        self._model = loader.from_pretrained(checkpoint(model), dtype=torch.float32)
        self._model.generation_config.update(eos_token_id=None, pad_token_id=0, do_sample=False)

    def run(self, job: Job) -> Sample:
        """Prompts may differ in length here, and are padded on the left."""
        assert not job.temperature
        width = max(map(len, job.prompts))
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in job.prompts])
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in job.prompts])
        clock, start = _Clock(), time.perf_counter()
        with torch.inference_mode():
            output = self._model.generate(
                ids, attention_mask=mask, max_new_tokens=1 + job.steps, streamer=clock
            )
        return Sample(seconds(job, start, clock[1:]), output[:, width:].tolist())
