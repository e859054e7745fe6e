"""Compiled programs on disk. An entry that fails any check is ignored, and its program is compiled again.

An entry is a digest, then a name on one line, then the payload. It appears by a rename, so readers and
writers need no lock.
"""

import contextlib
import hashlib
import math
import os
import re
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import platformdirs

from nxgraph.errors import Error

DEFAULT_GB = 4
_FORMAT = 1
_DIGEST_BYTES = 32
_NAME_LENGTH = 80
_ABANDONED_SECONDS = 3600
# The folder is the user's choice and may hold anything, so only these names are ever removed.
_ENTRY = re.compile(r"[0-9a-f]{64}\.program")
_PARTIAL = re.compile(r"[0-9a-f]{64}\.\w+\.partial")


class Entry(NamedTuple):
    path: Path
    name: str
    size: int  # in bytes
    used: float  # when it was last stored or loaded, as `time.time()` counts


def folder() -> Path:
    return Path(
        os.path.expanduser(os.environ.get("NXGRAPH_CACHE_DIR") or platformdirs.user_cache_dir("nxgraph"))
    )


def bound() -> int:
    """The limit on the total size of the entries, in bytes."""
    given = os.environ.get("NXGRAPH_CACHE_GB") or DEFAULT_GB
    with contextlib.suppress(ValueError):
        if 0 <= (size := float(given) * 1e9) < math.inf:
            return int(size)
    raise Error(f"NXGRAPH_CACHE_GB must be a number of at least 0, not {given!r}")


def key(*parts: str) -> str:
    """Hash all that a program depends on: its HLO and kernels, the flags, the compiler and the machine."""
    return hashlib.sha256(ascii((_FORMAT, *parts)).encode()).hexdigest()


def load(key: str) -> bytes | None:
    path = folder() / f"{key}.program"
    try:
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            # An entry is machine code: one that somebody else could have written is never run.
            status = os.fstat(file.fileno())
            if status.st_uid != os.geteuid() or status.st_mode & 0o022:
                return None
            digest, body = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    if not digest or digest != _digest(key, body):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return body.partition(b"\n")[2]


def store(key: str, payload: bytes, name: str = "") -> None:
    """Keep `payload` if the disk allows. `name` is what `entries` calls it."""
    body, limit = " ".join(name.split()).encode()[:_NAME_LENGTH] + b"\n" + payload, bound()
    if _DIGEST_BYTES + len(body) > limit:
        return
    with contextlib.suppress(OSError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        _evict(limit - _DIGEST_BYTES - len(body))
        descriptor, partial = tempfile.mkstemp(dir=folder(), prefix=f"{key}.", suffix=".partial")
        try:
            with open(descriptor, "wb") as file:
                file.writelines([_digest(key, body), body])
            os.replace(partial, folder() / f"{key}.program")
        finally:
            Path(partial).unlink(missing_ok=True)


def entries() -> list[Entry]:
    """The programs in the cache, most recently used first."""
    return [Entry(path, _name(path), status.st_size, status.st_mtime) for path, status in _files(_ENTRY)]


def clear() -> list[Entry]:
    """Remove every program, and return those removed."""
    removed = entries()
    for path in [entry.path for entry in removed] + [path for path, _ in _files(_PARTIAL)]:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise Error(f"cannot remove {path}: {error.strerror}") from None
    return removed


def _digest(key: str, body: bytes) -> bytes:
    """The checksum covers the key too, so an entry that was renamed is a miss."""
    digest = hashlib.sha256(key.encode())
    digest.update(body)
    return digest.digest()


def _files(pattern: re.Pattern[str]) -> list[tuple[Path, os.stat_result]]:
    found = []
    with contextlib.suppress(OSError), os.scandir(folder()) as files:
        for file in files:
            with contextlib.suppress(OSError):  # another process has just removed it
                ours = pattern.fullmatch(file.name) and file.is_file(follow_symlinks=False)
                if ours and file.stat().st_uid == os.geteuid():
                    found.append((Path(file), file.stat()))
    return sorted(found, key=lambda item: -item[1].st_mtime_ns)


def _name(path: Path) -> str:
    with contextlib.suppress(OSError, UnicodeDecodeError), path.open("rb") as file:
        file.seek(_DIGEST_BYTES)
        if (name := file.readline(_NAME_LENGTH).decode().strip()).isprintable():
            return name
    return ""


def _evict(room: int) -> None:
    """Remove what killed writers left, and the least recently used entries that do not fit in `room`."""
    for path, status in _files(_PARTIAL):
        if status.st_mtime < time.time() - _ABANDONED_SECONDS:
            path.unlink(missing_ok=True)
    for path, status in _files(_ENTRY):
        room -= status.st_size
        if room < 0:
            path.unlink(missing_ok=True)
