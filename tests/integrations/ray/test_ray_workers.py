"""What a worker reserves, and what it finds once Ray has started it."""

import importlib
import os
import sys

import pytest
import ray

import nxgraph as nx
from nxgraph import registry
from nxgraph.integrations.ray.workers import Worker, require_healthy
from nxgraph.util import host

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("cluster")]

ARCHITECTURE = """
import nxgraph as nx
from nxgraph.models.llama import llama

def negated(head):
    return lambda x: -head(x)

@nx.architecture("llama")
def contrary(cfg, w, ids, cache):
    hidden, head, cache = llama(cfg, w, ids, cache)
    return hidden, negated(head), cache
"""


@ray.remote
class Actor:
    def run(self, function):
        return function()


def inside(worker, function):
    actor = Actor.options(**worker.actor_options).remote()
    try:
        return ray.get(actor.run.remote(function))
    finally:
        ray.kill(actor)


@pytest.mark.parametrize(
    ("given", "cpus", "gpus", "resources"),
    [
        ({}, 1, 0, {}),
        (dict(tp=2), 2, 0, {}),
        (dict(backend="gpu", tp=2), 2, 2, {}),
        (dict(backend="gpu", num_gpus=0.5, num_cpus=3), 3, 0.5, {}),
        (dict(backend="neuron", tp=8, resources={"seat": 1}), 8, 0, {"seat": 1, "neuron_cores": 8}),
        (dict(compiled="programs", tp=2), 2, 0, {"neuron_cores": 2}),
    ],
)
def test_resources_follow_the_backend_and_tp(given, cpus, gpus, resources):
    assert Worker.of("a/b", given).actor_options == dict(num_cpus=cpus, num_gpus=gpus, resources=resources)


def test_auto_follows_the_cluster_and_not_the_driver(monkeypatch):
    assert Worker.of("a/b", {}).options["backend"] == "cpu"
    monkeypatch.delenv("NXGRAPH_AUTO_NEURON")
    assert Worker.of("a/b", {}).options["backend"] == "neuron"


@pytest.mark.parametrize(
    ("source", "given", "cause"),
    [
        (object(), {}, "save the model first"),
        ("a/b", dict(num_cpus=-1), "num_cpus"),
        ("a/b", dict(num_gpus=1), 'give backend="gpu"'),
        ("a/b", dict(compiled="programs"), "give tp="),
        ("a/b", dict(backend="neuron", tp=2, resources={"neuron_cores": 1}), "needs 2 neuron_cores"),
    ],
)
def test_what_no_worker_could_use_is_refused(source, given, cause):
    with pytest.raises(nx.Error, match=cause):
        Worker.of(source, given)


def test_a_worker_has_the_drivers_architecture_and_a_thread_for_each_cpu(
    folder, model, tmp_path, monkeypatch
):
    (tmp_path / "only_on_the_driver.py").write_text(ARCHITECTURE)
    with monkeypatch.context() as patch:
        patch.setattr(registry, "_users", {})
        patch.syspath_prepend(tmp_path)
        importlib.import_module("only_on_the_driver")
        worker = Worker.of(folder, dict(num_cpus=1))
        del sys.modules["only_on_the_driver"]

    unreserved = Worker.of(folder, dict(backend="neuron"))

    def run():
        from nxgraph.backends.cpu import kernels

        with pytest.raises(nx.Error, match="no neuron_cores"):
            unreserved.load()
        return worker.load().logits("abc"), kernels().threads, "only_on_the_driver" in sys.modules

    logits, threads, was_imported = inside(worker, run)
    assert (logits == -model.logits("abc")).all()
    assert (threads, was_imported) == (1, False)


def test_a_neuron_worker_is_given_its_cores(folder, model, tmp_path):
    options = dict(backend="neuron", tp=2, max_length=32, max_batch=1, dtype="float32")
    worker = Worker.of(folder, options)

    def run():
        from neuron_stand_ins import StandIns

        from nxgraph import native
        from nxgraph.backends.neuron.runtime import Runtime

        stand_ins = StandIns(tmp_path)
        stand_ins.install(pytest.MonkeyPatch())
        with worker.load() as loaded:
            tokens = loaded.generate("abc", max_new_tokens=3).tokens
            require_healthy(loaded)
            Runtime.failure = "a timeout"
            with pytest.raises(nx.Error, match="fatal fault"):
                require_healthy(loaded)
        return tokens, os.environ["NEURON_RT_VISIBLE_CORES"], native.thread_count()

    expected = model.generate("abc", max_new_tokens=3).tokens
    assert inside(worker, run) == (expected, "0,1", min(2, host.core_count()))
