"""A model declares its weights where it uses them. Tracing collects them in a manifest for loading."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, NoReturn, Protocol, TypeAlias, get_args

import numpy as np
import numpy.typing as npt

from nxgraph.errors import Error
from nxgraph.graph import dtypes
from nxgraph.graph.dtypes import Array, DType
from nxgraph.graph.node import Shape, Spec
from nxgraph.graph.recipes import Derived, Init, Shard, Source, Stored, weight
from nxgraph.graph.sharding import Sharding, Split
from nxgraph.graph.tensor import Tensor
from nxgraph.graph.trace import current, mistake, op

Size: TypeAlias = int | Split


class Index(Protocol):
    """The part of a checkpoint's interface that tracing and saving use."""

    def spec(self, name: str) -> Spec | None:
        """The shape and type of a tensor, or None if there is none of that name."""

    def find(self, names: Sequence[str]) -> str | None:
        """Which of these names the checkpoint has a tensor at or under, if any."""

    def same(self, a: str, b: str) -> bool:
        """Whether two tensors hold the same values."""

    def finish_reading(self) -> None:
        """Free the memory that reading used, and raise an error if the files changed meanwhile."""


class WeightFormat(Protocol):
    """The part of `quant.Format` that describes it. The graph never looks inside a format."""

    @property
    def name(self) -> str: ...

    @property
    def rounding(self) -> float: ...


class LowRank(Protocol):
    """A layer's output gains `scale * x @ a.T @ b.T`."""

    @property
    def a(self) -> Stored: ...

    @property
    def b(self) -> Stored: ...

    @property
    def scale(self) -> float: ...

    @property
    def rank(self) -> int: ...


class Adapter(Protocol):
    """The part of a LoRA adapter's interface that tracing uses. Its methods take a tensor's name."""

    name: str
    source: str

    def low_rank(self, name: str) -> LowRank | None: ...

    def replacement(self, name: str) -> Stored | None: ...


@dataclass
class Manifest:
    """The weights that a model declares, and the types that they have on the devices."""

    dtype: DType  # the compute type
    index: Index | None = None  # None for random weights
    narrow_matrices: bool = False  # whether matrices keep a 16-bit checkpoint type under float32 compute
    format: WeightFormat | None = None  # the format of the matrices, or None for plain floats
    expert_parallel: bool | None = None  # whether devices hold whole experts, or None to go by the sizes
    declared: dict[str, Stored] = field(default_factory=dict)
    ignored: set[str] = field(default_factory=set)
    transposed: set[str] = field(default_factory=set)  # the declared matrices that are [inputs, outputs]
    tied: dict[str, str] = field(default_factory=dict)  # the declared name of a tied embedding or head
    adapters: Sequence[Adapter] = ()  # those that layers apply unmerged, numbered from 1
    always_adapted: bool = False  # whether there is one adapter, and every request has it

    @property
    def adapter_names(self) -> list[str]:
        """The adapters that a request may choose."""
        return [] if self.always_adapted else [adapter.name for adapter in self.adapters]

    def not_ignored(
        self, keys: Iterable[str], spellings: Callable[[str], list[str]] = lambda name: [name]
    ) -> list[str]:
        """The keys that are not at or under an ignored name. `spellings` gives a name's possible keys."""
        prefixes = tuple(f"{key}." for name in self.ignored for key in spellings(name))
        return [key for key in keys if not f"{key}.".startswith(prefixes)]


def sizes_and_sharding(shape: Sequence[Size]) -> tuple[Shape, Sharding | None]:
    splits = [(axis, size) for axis, size in enumerate(shape) if isinstance(size, Split)]
    sizes = tuple(size.size if isinstance(size, Split) else size for size in shape)
    if len(splits) > 1 or not all(isinstance(size, int | np.integer) and size > 0 for size in sizes):
        raise Error(f"a weight's shape is positive integers, at most one of them split, not {list(shape)}")
    tp = current().tp
    return sizes, Sharding(splits[0][0], splits[0][1].partition(tp)) if splits and tp > 1 else None


def cast(array: Array, dtype: DType) -> Array:
    return array.astype(dtype, copy=False)


def is_vector(source: Source, spec: Spec) -> bool:
    """Whether a weight is one of the checkpoint's vectors, such as a bias, and not part of a format."""
    return len(spec.shape) == 1 and isinstance(source, Derived) and source.function is cast


def placed(source: Source, shape: Shape, sharding: Sharding | None, dtype: DType) -> Tensor:
    """The weight that loading makes by sharding `source` and converting it to `dtype`."""
    if sharding:
        source, shape = Shard(source, sharding), sharding.local_shape(shape)
    return Tensor(weight(Derived(cast, (source,), (dtype,)), Spec(shape, dtype)), sharding)


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


class Rename(NamedTuple):
    stored: tuple[str, ...]
    module: str


@dataclass(frozen=True)
class Weights:
    """The checkpoint's tensors under one name: `w["layers"][0]["mlp"]`, or `w["layers.0.mlp"]`.

    `path` is that name in the checkpoint, and `module` is the name before any renaming, which names a tap.
    `name in w` is short for `w.has(name, default=False)`.
    """

    manifest: Manifest
    path: str = ""  # in the checkpoint
    module: str = ""  # the path in transformers' model, which names a tap; only `renamed` makes it differ
    renames: Mapping[str, Rename] = field(default_factory=dict, compare=False)
    tied_as: str = ""  # of a tied embedding or head: its own path, as adapters change the two apart
    adapter: Adapter | None = None  # whose replacements `variant` gives

    @property
    def dtype(self) -> DType:
        """The model's compute type."""
        return self.manifest.dtype

    def __getitem__(self, name: str | int) -> Weights:
        path, module, index = self.path, self.module, self.manifest.index
        for part in str(name).split("."):
            if rename := self.renames.get(part):
                paths = [_joined(path, stored) for stored in (*rename.stored, part)]
                path, module = (index and index.find(paths)) or paths[0], _joined(module, rename.module)
            else:
                path, module = _joined(path, part), _joined(module, part)
        return Weights(self.manifest, path, module, self.renames)

    def renamed(self, name: str, *stored: str, module: str | None = None) -> Weights:
        """These weights, for checkpoints that may have another name for every `name` below here.

        The checkpoint decides between the names in `stored` and `name` itself. Random weights take the first.
        """
        return replace(self, renames={**self.renames, name: Rename(stored, module or name)})

    def __iter__(self) -> NoReturn:
        """Refuse iteration, since Python would otherwise call `__getitem__` for ever."""
        raise mistake(f"cannot loop over the weights {self.path!r}: loop over a range, and index them")

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise Error(f"{self.path!r} only names weights: declare a tensor with w.tensor(name, shape)")

    def __contains__(self, name: str) -> bool:
        return self.has(name, default=False)

    def has(self, name: str, *, default: bool) -> bool:
        """Whether the checkpoint has this tensor or module. With no checkpoint, the answer is `default`."""
        index = self.manifest.index
        return default if index is None else index.find([self[name].path]) is not None

    @op
    def tensor(
        self,
        name: str,
        shape: Size | Sequence[Size],
        *,
        init: Init = "normal",
        dtype: npt.DTypeLike | None = None,
    ) -> Tensor:
        """Declare a weight, in the compute type unless `dtype` is given. One size may be an `nx.split`.

        `init` is "normal", "ones" or "zeros", and says how `nx.from_config` fills it.
        """
        if init not in get_args(Init):
            raise Error(f"init is one of {', '.join(get_args(Init))}, not {init!r}")
        sizes, sharding = sizes_and_sharding(shape if isinstance(shape, Sequence) else [shape])
        dtype = self.manifest.dtype if dtype is None else dtypes.canonical(dtype)
        path = self.adapted_name(name)
        for adapter in self.manifest.adapters:
            if adapter.low_rank(path) or (adapter.replacement(path) and not self.manifest.always_adapted):
                raise Error(
                    f"the adapter {adapter.source} changes {path}, which the model uses as a plain tensor "
                    "and not through a layer of nn, so the adapter cannot be applied unmerged"
                )
        return placed(self.variant(name, sizes, init), sizes, sharding, dtype)

    def adapted_name(self, name: str) -> str:
        """The name by which adapters know one of this layer's tensors."""
        return _joined(self.tied_as, name) if self.tied_as else self[name].path

    def replacement(self, name: str, shape: Shape) -> Stored | None:
        """The tensor that `adapter`, or one that is always on, has in the place of the checkpoint's."""
        adapter = self.manifest.adapters[0] if self.manifest.always_adapted else self.adapter
        stored = adapter.replacement(self.adapted_name(name)) if adapter else None
        if adapter and stored and stored.shape != shape:
            raise Error(
                f"the adapter {adapter.source} does not fit the model: it has "
                f"{self.adapted_name(name)} as {list(stored.shape)}, but that is {list(shape)}"
            )
        return stored

    def variant(self, name: str, shape: Shape, init: Init = "normal") -> Stored:
        """Declare a tensor, and return it or its replacement."""
        stored = self.declare(name, shape, init)
        return self.replacement(name, shape) or stored

    def declare(self, name: str, shape: Shape, init: Init = "normal") -> Stored:
        path = self[name].path
        stored = self.manifest.declared.setdefault(path, Stored(path, shape, init))
        if stored.shape != shape:
            raise Error(f"{path} is declared as both {list(stored.shape)} and {list(shape)}")
        return stored

    def matrix_dtype(self, *matrices: Stored) -> DType:
        """The float type of a matrix, or of a stack of them. Mixed stored types give the compute type."""
        manifest = self.manifest
        if not (manifest.index and manifest.narrow_matrices and manifest.dtype == dtypes.float32):
            return manifest.dtype
        specs = (manifest.index.spec(stored.name) for stored in matrices)
        first, *others = {spec.dtype if spec else manifest.dtype for spec in specs}
        return first if first in dtypes.FLOATS and not others else manifest.dtype

    def tied(self, embedding: str, head: str, tie: bool) -> tuple[Weights, Weights]:
        """The embedding's and the head's weights. If `tie`, both are whichever one the checkpoint holds."""
        names, index = (f"{embedding}.weight", f"{head}.weight"), self.manifest.index
        both = names[0] in self and names[1] in self
        # Two tensors that differ stay untied, as in transformers.
        if not tie or (both and index and not index.same(self[names[0]].path, self[names[1]].path)):
            return self[embedding], self[head]
        self.ignore(*names)
        kept = self[head] if names[1] in self and not both else self[embedding]
        self.manifest.tied |= {self[name].path: kept["weight"].path for name in names}
        return replace(kept, tied_as=self[embedding].path), replace(kept, tied_as=self[head].path)

    def ignore(self, *names: str) -> None:
        """Allow the checkpoint to have unused tensors at or under these names."""
        self.manifest.ignored.update(self[name].path for name in names)
