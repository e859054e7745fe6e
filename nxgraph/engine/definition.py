"""A model function with its config, traced once to learn what it needs."""

from collections.abc import Callable

from nxgraph.errors import Error
from nxgraph.graph import devices, dtypes
from nxgraph.graph.node import Spec
from nxgraph.graph.shapes import arange, full
from nxgraph.graph.tensor import Tensor, placeholder
from nxgraph.graph.trace import Trace
from nxgraph.graph.weights import Manifest, Weights
from nxgraph.nn.cache import Cache
from nxgraph.registry import Architecture, Config


def uncached(tokens: int) -> Cache:
    """The cache for one whole sequence, which keeps nothing."""
    return Cache(arange(tokens), full(tokens, tokens))


class Definition:
    def __init__(self, function: Architecture, config: Config, manifest: Manifest, tp: int) -> None:
        self.function, self.config, self.manifest, self.tp = function, config, manifest, tp
        self._name = getattr(function, "__name__", "the model function")
        if getattr(config, "is_causal", None) is False:
            raise Error("is_causal=false is not supported: nxgraph runs causal models")
        with Trace(tp) as trace:
            hidden, self._head, cache = self.forward(placeholder(Spec((2,), dtypes.int32)), uncached(2))
            self.taps = list(trace.taps)
        self.needs, self.hidden_size, self.hidden_dtype = cache.needs, hidden.shape[1], hidden.dtype
        with Trace(tp):
            logits = self.logits(placeholder(Spec((2, self.hidden_size), hidden.dtype)))
        self.vocabulary, self.logits_sharding = logits.shape[1], logits.sharding

    def _call(self, function: Callable[..., object], *arguments: object) -> object:
        try:
            return function(*arguments)
        except AttributeError as error:
            if error.obj is not self.config:
                raise
            raise Error(f"{self._name} needs {error.name!r}, which the config lacks") from error

    def forward(self, ids: Tensor, cache: Cache) -> tuple[Tensor, Callable[[Tensor], Tensor], Cache]:
        name = self._name
        match self._call(self.function, self.config, Weights(self.manifest), ids, cache):
            case (Tensor() as hidden, head, Cache() as cache) if callable(head):
                if hidden.ndim != 2 or len(hidden) != len(ids):
                    raise Error(f"{name} must return hidden states as [{len(ids)}, width], not {hidden}")
                cache.require_latest()
                return devices.replicate(hidden), head, cache
        raise Error(f"{name} must return (hidden states, a function from them to logits, the cache)")

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self._call(self._head, hidden)
        if not isinstance(logits, Tensor) or logits.ndim != 2 or len(logits) != len(hidden):
            raise Error(f"a model's head must turn {hidden} into [{len(hidden)}, vocabulary], not {logits}")
        return logits.astype(dtypes.float32)
