"""Finding a model's files, and reading those that are not weights."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nxgraph.errors import Error


def locate(source: str | os.PathLike[str], revision: str | None, *, weights: bool = True) -> Path:
    """The folder that holds `source`, which is a folder or a Hub id."""
    if (folder := Path(source).expanduser()).is_dir():
        return folder
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.jinja", "merges.txt", "tokenizer.model", *["model*.safetensors"] * weights]
    try:
        return Path(
            snapshot_download(str(source), revision=revision, allow_patterns=patterns, ignore_patterns="*/*")
        )
    except (OSError, ValueError) as error:
        raise Error(f"{source} is neither a folder nor a model on the Hub: {error}") from None


def read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError) as error:
        raise Error(f"cannot read {file}: {error}") from None


def parse_config(values: Mapping[str, Any]) -> Any:
    """A transformers config, which knows each family's defaults and old spellings."""
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    if "model_type" not in values:
        raise Error('the config has no "model_type"')
    known = values["model_type"] in CONFIG_MAPPING
    return (CONFIG_MAPPING[values["model_type"]] if known else PreTrainedConfig).from_dict(dict(values))


def generation_config(folder: Path, config: Any) -> dict[str, Any]:
    file = folder / "generation_config.json"
    return {"eos_token_id": getattr(config, "eos_token_id", None)} | (
        read_json(file) if file.exists() else {}
    )


def tokenizer(folder: Path) -> Any:
    if not any((folder / name).exists() for name in ("tokenizer.json", "vocab.json", "tokenizer.model")):
        return None
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
