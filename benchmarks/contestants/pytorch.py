"""transformers in float32, through `generate`."""

import time
from typing import Any

import torch
import transformers

from benchmarks.common import checkpoint
from benchmarks.contestants import rate
from nxgraph.cli.workloads import Workload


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

    def generate(self, prompts: list[list[int]], count: int, streamer: _Clock | None = None) -> Any:
        """Pads the prompts on the left."""
        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        with torch.inference_mode():
            output = self._model.generate(ids, attention_mask=mask, max_new_tokens=count, streamer=streamer)
        assert output.shape[1] == width + count
        return output[:, width:].tolist()

    def run(self, workload: Workload) -> dict[str, float]:
        prompts, clock, start = workload.prompts(self._model.config.vocab_size), _Clock(), time.perf_counter()
        self.generate(prompts, 1 + workload.steps, clock)
        return rate(workload, start, clock[1:])

    def greedy(self, prompt: list[int], count: int) -> list[int]:
        return list(self.generate([prompt], count)[0])
