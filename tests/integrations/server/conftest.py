import warnings

import peft_adapters
import pytest
import serving

import nxgraph as nx


@pytest.fixture(autouse=True)
def completions_are_not_deprecated_here():
    """OpenAI's client warns on each call of /v1/completions."""
    warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private") / "tiny"
    peft_adapters.save(folder.parent / "lora", serving.save(folder))
    return folder


@pytest.fixture(scope="module")
def model(checkpoint):
    with nx.load(checkpoint, adapters={"lora": checkpoint.parent / "lora"}, max_batch=4, draft=None) as model:
        yield model


@pytest.fixture(scope="module")
def server(model):
    with serving.serving(model) as server:
        yield server


@pytest.fixture
def hook(model, monkeypatch):
    """A function that gives every request a logits processor."""

    def hook(processor):
        submit = model.submit
        monkeypatch.setattr(model, "submit", lambda *a, **k: submit(*a, **k, logits_processor=processor))

    return hook
