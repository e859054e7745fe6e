"""Checking the types of `nx.load`'s options. `Limits` checks their ranges."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from nxgraph import backends, quant
from nxgraph.errors import Error
from nxgraph.util.validation import boolean, folder_path, one_of, whole_number


def check_options(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        match name:
            case "backend":
                one_of(name, value, backends.NAMES)
            case "kernels" | "prefix_reuse":
                boolean(name, value)
            case _ if value is None:
                pass
            case "tp":
                whole_number(name, value, 1, backends.MAX_TP)
            case "max_length" | "max_batch" | "kv_tokens":
                whole_number(name, value, 1)
            case "compiled":
                folder_path(name, value)
            case "buckets" if not isinstance(value, Sequence) or isinstance(value, str | bytes):
                raise Error(f"buckets is a list of sequence lengths, not {value!r:.80}")
            case "dtype" if str(value) not in ("float32", "bfloat16", "float16"):
                raise Error(f'dtype is "float32", "bfloat16" or "float16", not {value!r:.80}')
            case "quantize":
                quant.find(value)
            case "draft" if not isinstance(value, str | os.PathLike) or value == "":
                raise Error(f'draft is "lookup", a folder, a Hub id or None, not {value!r:.80}')
