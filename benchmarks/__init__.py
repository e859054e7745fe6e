"""Benchmarks, each run as `python -m benchmarks.NAME`. docs/performance.md describes them."""

import os

# OpenVINO reports each import unless told not to. This holds for this process and its children only.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
