"""A folder of modules, with their NEFFs if it has been compiled, and the manifest that describes them."""

import hashlib
import importlib.metadata
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nxgraph.backends.neuron.hardware import Chip
from nxgraph.errors import Error
from nxgraph.hlo import Module

FORMAT, VERSION, MANIFEST = "nxgraph-neuron", 1, "manifest.json"
OPTIONS = ("tp", "dtype", "quantize", "max_length", "max_batch", "buckets", "kv_tokens")
_FIELDS = {"nxgraph": str, "model_type": str, "target": str, "options": dict, "programs": dict}


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _described(module: Module) -> dict[str, Any]:
    return {
        "hlo_sha256": _sha256(module.proto),
        "inputs": [str(spec) for spec in (*module.inputs, *module.weights.values())],
        "outputs": [str(spec) for spec in module.outputs],
        "aliases": {f"output{output}": f"input{input}" for output, input in module.aliases.items()},
    }


def _manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError) as error:
        raise Error(f"{folder} is not a folder from `nxgraph compile`: {error}") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise Error(f"{folder / MANIFEST} was not written by nxgraph")
    return manifest


def prepare(folder: Path) -> None:
    """Fail now rather than after compiling, and never replace another program's manifest."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if (folder / MANIFEST).exists():
            _manifest(folder)
    except (OSError, Error) as error:
        raise Error(f"cannot write programs to {folder}: {error}") from None


def write(folder: Path, about: Mapping[str, Any], modules: Sequence[Module], neffs: Sequence[bytes]) -> None:
    programs = {module.name: _described(module) for module in modules}
    files = {f"{module.name}.hlo.pb": module.proto for module in modules}
    for module, neff in zip(modules, neffs, strict=bool(neffs)):
        files[f"{module.name}.neff"], programs[module.name]["neff_sha256"] = neff, _sha256(neff)
    head = {"format": FORMAT, "version": VERSION, "nxgraph": importlib.metadata.version("nxgraph")}
    files[MANIFEST] = json.dumps({**head, **about, "programs": programs}, indent=1).encode() + b"\n"
    try:
        for name, content in files.items():
            (folder / f"{name}.partial").write_bytes(content)
        for name in files:
            (folder / f"{name}.partial").replace(folder / name)
    except OSError as error:
        raise Error(f"cannot write programs to {folder}: {error}") from None


class Bundle:
    """A compiled folder. It takes the compiler's place."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._manifest = folder, (manifest := _manifest(folder))
        if (version := manifest.get("version")) != VERSION:
            raise Error(
                f"{folder / MANIFEST} has format version {version!r}, and this nxgraph reads {VERSION}: "
                "run `nxgraph compile` again"
            )
        sound = all(isinstance(manifest.get(name), kind) for name, kind in _FIELDS.items())
        if (
            not sound
            or set(manifest["options"]) != set(OPTIONS)
            or not isinstance(manifest["options"]["max_length"], int)
            or not all(
                isinstance(p, dict) and isinstance(p.get("inputs"), list) for p in self._programs.values()
            )
        ):
            raise Error(f"{folder / MANIFEST} is damaged: run `nxgraph compile` again")
        if not all("neff_sha256" in program for program in self._programs.values()):
            raise Error(
                f"{folder} was exported but not compiled: run `nxgraph compile` with the same options"
            )

    @property
    def _programs(self) -> dict[str, Any]:
        return dict(self._manifest["programs"])

    def _require(self, name: str, built: Any, wanted: Any) -> None:
        if built != wanted:
            raise Error(f"{self._folder} was compiled for {name}={built!r}, not {wanted!r}")

    def options(self, model_type: str, given: Mapping[str, Any]) -> dict[str, Any]:
        """The options that it was compiled with. Those in `given` must agree."""
        self._require("model_type", self._manifest["model_type"], model_type)
        options = dict(self._manifest["options"])
        for name, built in options.items():
            if (wanted := given.get(name)) is None:
                continue
            if name == "buckets" and isinstance(wanted, Sequence) and all(type(n) is int for n in wanted):
                longest = options["max_length"]  # always a bucket, and the last
                wanted = sorted({longest, *(min(length, longest) for length in wanted)})
            self._require(name, built, wanted)
        return options

    def require_chip(self, chip: Chip) -> None:
        self._require("target", self._manifest["target"], chip.target)
        self._require("NEURON_LOGICAL_NC_CONFIG", self._manifest.get("core_size"), chip.core_size)

    def build(self, modules: Sequence[Module]) -> list[bytes]:
        return [self._neff(module) for module in modules]

    def _neff(self, module: Module) -> bytes:
        built, wanted = self._programs.get(module.name), _described(module)
        if built is None:
            raise Error(f"{self._folder} has no program {module.name!r}, and with compiled= none is compiled")
        if built.get("hlo_sha256") != wanted["hlo_sha256"]:
            raise Error(
                f"{self._folder} does not match this model: {module.name} {self._cause(built, wanted)}"
            )
        path = self._folder / f"{module.name}.neff"
        try:
            neff = path.read_bytes()
        except OSError as error:
            raise Error(f"cannot read {path}: {error.strerror}") from None
        if _sha256(neff) != built["neff_sha256"]:
            raise Error(f"{path} is damaged, as its checksum is not the manifest's: copy it again")
        return neff

    def _cause(self, built: Mapping[str, Any], wanted: Mapping[str, Any]) -> str:
        if (old := self._manifest["nxgraph"]) != (new := importlib.metadata.version("nxgraph")):
            return f"was written by nxgraph {old}, and {new} writes it differently"
        if len(built["inputs"]) != len(wanted["inputs"]):
            return f"takes {len(built['inputs'])} tensors there and {len(wanted['inputs'])} here"
        for there, here in zip(built["inputs"], wanted["inputs"], strict=True):
            if there != here:
                return f"takes {there} there and {here} here"
        return "has the same shapes, but a value in the config or the model function differs"
