"""Adds SmolLM2's vocabulary to the benchmarks' GGUF files, as llama.cpp's server needs one to write text."""

import json
from pathlib import Path

import gguf
from gguf.scripts.gguf_new_metadata import copy_with_new_metadata

from benchmarks.common import cached, checkpoint
from benchmarks.contestants import llama


def _write(folder: Path, source: Path, path: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if x in special else gguf.TokenType.NORMAL for x in tokens]
    )
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
    copy_with_new_metadata(gguf.GGUFReader(source), writer, {}, [gguf.Keys.Tokenizer.MODEL])


def converted(model: str, kind: str) -> Path:
    source = llama.converted(model, kind)
    return cached(f"{source.stem}-vocabulary.gguf", lambda path: _write(checkpoint(model), source, path))
