"""OpenVINO GenAI, through `LLMPipeline`."""

import functools
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np

from benchmarks.common import THREADS, cached, checkpoint
from benchmarks.contestants import Job, Sample, seconds

# What `optimum-cli` does for int8 and int4, without tracing the model again. 64 divides every model's width.
_COMPRESS = """
import shutil, sys, nncf, openvino
source, target, kind = sys.argv[1:]
shutil.copytree(source, target, ignore=shutil.ignore_patterns("openvino_model.*"))
model = openvino.Core().read_model(f"{source}/openvino_model.xml")
mode, group_size = nncf.CompressWeightsMode(f"{kind}_asym"), 64 if kind == "int4" else None
model = nncf.compress_weights(model, mode=mode, group_size=group_size)
openvino.save_model(model, f"{target}/openvino_model.xml")
"""


def _install_converter(path: Path) -> None:
    """The converter needs an older transformers than nxgraph does, so it has an environment of its own."""
    subprocess.run([sys.executable, "-m", "venv", path], check=True)
    pins = [
        f"{name}=={version(name).partition('+')[0]}" for name in ("torch", "openvino", "openvino-telemetry")
    ]
    pip = [str(path / "bin" / "python"), "-m", "pip", "--quiet"]
    subprocess.run([*pip, "install", *pins, "optimum-intel", "nncf"], check=True)
    # It is not needed, and fails to import beside a CPU build of torch.
    subprocess.run([*pip, "uninstall", "--yes", "torchvision"], check=True)


def converted(model: str, kind: str) -> Path:
    source = checkpoint(model)

    def convert(path: Path) -> None:
        export = ["-m", "optimum.commands.optimum_cli", "export", "openvino", "--model", str(source)]
        export += ["--task", "text-generation-with-past", "--weight-format", kind, str(path)]
        arguments = (
            export if kind == "fp16" else ["-c", _COMPRESS, str(converted(model, "fp16")), str(path), kind]
        )
        python = cached("openvino-converter", _install_converter) / "bin/python"
        subprocess.run([python, *arguments], check=True)

    return cached(f"{model}-{source.name[:12]}-openvino-{kind}", convert)


class Contestant:
    def __init__(self, model: str, kind: str) -> None:
        import openvino_genai

        folder, threads = converted(model, kind), {"INFERENCE_NUM_THREADS": THREADS}
        self._pipeline = functools.cache(
            functools.partial(openvino_genai.LLMPipeline, folder, "CPU", **threads)
        )

    def run(self, job: Job, **properties: str) -> Sample:
        import openvino
        import openvino_genai

        pipeline = self._pipeline(**properties)
        ids = np.array(job.prompts)
        inputs = openvino_genai.TokenizedInputs(openvino.Tensor(ids), openvino.Tensor(np.ones_like(ids)))
        config = openvino_genai.GenerationConfig(max_new_tokens=1 + job.steps, ignore_eos=True)
        if job.temperature:
            config.do_sample, config.temperature, config.rng_seed = True, job.temperature, job.seed
        start = time.perf_counter()
        results = pipeline.generate(inputs, config)
        end = time.perf_counter()
        steps = [ms / 1000 for ms in results.perf_metrics.raw_metrics.m_new_token_times]
        return Sample(seconds(job, start, steps if job.steps else [end]), results.tokens)
