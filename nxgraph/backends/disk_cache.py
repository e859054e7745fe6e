"""Compiled programs on disk. Every entry is disposable: a doubtful one is compiled again."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

import platformdirs

_DIGEST_BYTES = 32


def folder() -> Path:
    return Path(os.environ.get("NXGRAPH_CACHE_DIR") or platformdirs.user_cache_dir("nxgraph")).expanduser()


def key(*parts: str) -> str:
    """`parts` are all that a program depends on: its HLO, the flags, the compiler and the machine."""
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def _digest(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def load(key: str) -> bytes | None:
    try:
        entry = (folder() / f"{key}.program").read_bytes()
    except OSError:
        return None
    payload = entry[_DIGEST_BYTES:]
    return payload if entry[:_DIGEST_BYTES] == _digest(key, payload) else None


def store(key: str, payload: bytes) -> None:
    with contextlib.suppress(OSError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder(), suffix=".partial", delete=False) as file:
            file.write(_digest(key, payload) + payload)
        os.replace(file.name, folder() / f"{key}.program")
