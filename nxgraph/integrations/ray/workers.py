"""What a Ray actor asks for, and how it loads its model. The Data stage and the Serve replicas share this."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import ray

from nxgraph.api import loading
from nxgraph.api.model import Model
from nxgraph.api.options import LoadOptions, Source, check_options
from nxgraph.backends.neuron import hardware
from nxgraph.checkpoint.generation_config import require_supported
from nxgraph.errors import Error
from nxgraph.integrations.ray.architectures import Architectures
from nxgraph.util import host, keywords
from nxgraph.util.keywords import Keyword
from nxgraph.util.validation import real_number


class WorkerOptions(LoadOptions, total=False):
    """The options of `nx.load`, and what each actor reserves, under Ray's names."""

    override_generation_config: Annotated[
        Mapping[str, Any] | None, Keyword("Values that replace those of the checkpoint's generation config.")
    ]
    num_cpus: Annotated[float | None, Keyword("Each actor's CPUs, and so its threads. By default, tp.")]
    num_gpus: Annotated[float | None, Keyword('Each actor\'s GPUs. By default, tp with backend="gpu".')]
    resources: Annotated[
        Mapping[str, float] | None,
        Keyword("Each actor's custom resources. On Neuron, tp neuron_cores are added."),
    ]


@dataclass(frozen=True)
class Worker:
    """Made on the driver, which loads no model and may lack the workers' devices and files."""

    source: str
    options: Mapping[str, Any]
    generation_config: Mapping[str, Any]
    actor_options: Mapping[str, Any]
    architectures: Architectures

    @staticmethod
    def of(source: Source, given: Mapping[str, Any]) -> "Worker":
        if not isinstance(source, str | os.PathLike):
            raise Error(f"Ray's workers load a Hub id or a folder, not {source!r:.80}: save the model first")
        options: dict[str, Any] = dict(check_options(keywords.select(LoadOptions, given)))
        if options["compiled"] is not None and options["tp"] is None:
            raise Error("with compiled=, give tp= too, so that each worker can ask Ray for its cores")
        # Left as "auto", a worker with no neuron_cores could take the cores that Ray gave to others.
        if options["backend"] == "auto":
            options["backend"] = "neuron" if options["compiled"] is not None or _has_neuron() else "cpu"
        for name in ("tokenizer", "compiled", "draft"):
            if name != "draft" or options[name] not in ("auto", "self", "lookup"):
                options[name] = _absolute(options[name])
        if options["adapters"]:
            options["adapters"] = {name: _absolute(path) for name, path in options["adapters"].items()}
        overrides = mapping("override_generation_config", given.get("override_generation_config"))
        actor_options = _actor_options(options["backend"], options["tp"] or 1, given)
        return Worker(_absolute(source), options, overrides, actor_options, Architectures.registered_here())

    def load(self) -> Model:
        """Load the model inside an actor. Ray has set the variables that show it only its own devices."""
        assigned = ray.get_runtime_context().get_assigned_resources()  # type: ignore[no-untyped-call]
        if self.options["backend"] == "neuron" and not assigned.get("neuron_cores"):
            raise Error(
                "with no neuron_cores in ray_actor_options, a replica would take other replicas' cores"
            )
        # The kernels' threads spin, so by default the actors of one machine would fight over all its cores.
        os.environ["NXGRAPH_THREADS"] = str(max(1, min(int(assigned.get("CPU", 1)), host.core_count())))
        self.architectures.register()
        model = loading.load(self.source, **self.options)
        model.generation_config |= self.generation_config
        require_supported(model.generation_config, samples=True)  # or every prompt would fail alike
        return model


def require_healthy(model: Model) -> None:
    """Raise if no request can run on the model any more."""
    if model.engine.closed:
        raise Error("the model is closed")
    if model.backend == "neuron":
        from nxgraph.backends.neuron.runtime import Runtime

        Runtime.require_healthy()


def _has_neuron() -> bool:
    if ray.is_initialized():
        return "neuron_cores" in ray.cluster_resources() and os.environ.get("NXGRAPH_AUTO_NEURON") != "0"
    return hardware.present()


def _absolute(source: Any) -> Any:
    """A local path in full, as a worker has another working directory. Anything else stays as it is."""
    if not isinstance(source, str | os.PathLike):
        return source
    path = os.path.expanduser(source)
    return os.path.abspath(path) if os.path.exists(path) else os.fspath(source)


def mapping(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping | None):
        raise Error(f"{name} must be a dict, not {value!r:.80}")
    return dict(value or {})


def _actor_options(backend: str, tp: int, given: Mapping[str, Any]) -> dict[str, Any]:
    def amount(name: str, default: int) -> float:
        return default if given.get(name) is None else real_number(name, given[name], 0)

    resources = mapping("resources", given.get("resources"))
    resources = {name: real_number(f"the resource {name}", value, 0) for name, value in resources.items()}
    if backend == "neuron" and resources.setdefault("neuron_cores", tp) < tp:
        raise Error(f"tp={tp} needs {tp} neuron_cores, not {resources['neuron_cores']:g}")
    gpus = amount("num_gpus", tp if backend == "gpu" else 0)
    if gpus and backend == "cpu":
        raise Error('the CPU backend would leave num_gpus unused: give backend="gpu"')
    return {"num_cpus": amount("num_cpus", tp), "num_gpus": gpus, "resources": resources}
