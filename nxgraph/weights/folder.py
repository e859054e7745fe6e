"""A model's files, in a local folder or on the Hub. Those on the Hub are fetched only when asked for."""

import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from nxgraph.errors import Error
from nxgraph.weights.importing import import_tqdm

MAX_CONFIG_BYTES = 4 * 10**6
MAX_INDEX_BYTES = 100 * 10**6
# In the order in which transformers looks for them.
WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class Folder:
    path: Path
    repository: str | None = None  # if `path` is a snapshot in the Hub's cache
    remote: frozenset[str] = frozenset()

    @staticmethod
    def find(source: str | os.PathLike[str], revision: str | None = None) -> "Folder":
        """`source` is a folder or a Hub id. Only config.json is fetched."""
        if not isinstance(source, str | os.PathLike) or not os.fspath(source):
            raise Error(f"a model is given as a folder or a Hub id, not {source!r:.80}")
        if not isinstance(revision, str | None):
            raise Error(f"revision is a branch, a tag or a commit, not {revision!r:.80}")
        path = os.path.expanduser(source)
        if os.path.isdir(path):
            if revision is not None:
                raise Error(f"{source} is a folder, which has no revision {revision!r}: leave revision out")
            return Folder(Path(path).absolute())
        if os.path.isfile(path):
            raise Error(f"{source} is a file: give the folder that holds config.json and the weights")
        if not isinstance(source, str) or re.match(r"[./~]", source):
            raise Error(f"there is no folder {source}")
        import_tqdm()
        from nxgraph.weights import hub

        snapshot, names = hub.snapshot(source, revision)
        return Folder(snapshot, source, frozenset(names or ()))

    def __str__(self) -> str:
        return self.repository or str(self.path)

    def __contains__(self, name: str) -> bool:
        return name in self.remote or os.path.lexists(self.path / name)

    def to_download(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self.remote and not (self.path / name).exists()]

    def fetch(self, *names: str) -> list[Path]:
        """The paths of those of these files that the model has, all on the disk."""
        if self.repository and (absent := self.to_download(names)):
            from nxgraph.weights import hub

            hub.download(self.repository, self.path, absent)
        return [self.path / name for name in names if name in self]

    def config(self) -> dict[str, Any]:
        if "config.json" not in self:
            raise Error(f"{self} has no config.json{self._instead()}")
        return read_json(self.path / "config.json")

    def weight_files(self) -> dict[str, set[str]]:
        """Each file of weights, with the tensors that an index puts in it. Only the index is fetched."""
        name = next((name for name in WEIGHTS if name in self), None)
        if name is None and self.repository and not self.remote:
            raise Error(f"the weights of {self} are not in the Hub's cache, and the Hub cannot be reached")
        if name is None:
            raise Error(f"{self} has none of {', '.join(WEIGHTS)}{self._instead()}")
        if not name.endswith(".json"):
            return {name: set()}
        (index,) = self.fetch(name)
        places = read_json(index, MAX_INDEX_BYTES).get("weight_map")
        if not isinstance(places, dict) or not places or not all(isinstance(f, str) for f in places.values()):
            raise Error(f'{index} has no "weight_map" from tensors to files')
        files: dict[str, set[str]] = {}
        for key, file in places.items():
            files.setdefault(file, set()).add(key)
        for file in files:  # by name alone, as the Hub's cache is made of links that lead out of the folder
            if PureWindowsPath(file).anchor or ".." in PureWindowsPath(file).parts:
                raise Error(f"{index} points outside the model's folder, at {file!r}")
        if missing := sorted(file for file in files if file not in self):
            raise Error(f"{self} is missing {', '.join(missing)}, which {name} lists")
        return dict(sorted(files.items()))

    def _instead(self) -> str:
        """What a folder that is not a whole model seems to be."""
        names = {*self.remote, *(file.name for file in self.path.glob("*"))}
        if any(name.endswith(".gguf") for name in names):
            return ": it holds GGUF, a quantised format that nxgraph does not read"
        if "adapter_config.json" in names:
            return ": it holds an adapter, which must first be merged into its base model"
        if others := sorted(name for name in names if name.endswith((".safetensors", ".bin", ".pth"))):
            return f", only {', '.join(others[:4])}{', ...' * (len(others) > 4)}"
        return ""


def check_readable(file: Path) -> None:
    try:
        if not file.is_file():
            raise Error(f"{file} is missing, or is not a regular file")
        with file.open("rb") as opened:
            start = opened.read(len(_LFS_POINTER))
    except OSError as error:
        raise Error(f"cannot read {file}: {error.strerror}") from None
    if start == _LFS_POINTER:
        raise Error(f"{file} is a Git LFS pointer, not the file itself: run `git lfs pull` in its folder")


def read_json(file: Path, most_bytes: int = MAX_CONFIG_BYTES) -> dict[str, Any]:
    check_readable(file)
    if (size := file.stat().st_size) > most_bytes:
        raise Error(f"{file} has {size:,} bytes, more than the limit of {most_bytes:,}")
    try:
        values = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise Error(f"{file} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise Error(f"{file} must hold a JSON object, not {values!r:.40}")
    return values
