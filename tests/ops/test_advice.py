"""Names that the DSL lacks."""

import copy
import pickle
import re

import numpy as np
import pytest
from IPython.core.formatters import DisplayFormatter

import nxgraph as nx
from nxgraph import nn
from nxgraph.graph import advice

X = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda x: nx.sort(x), "there is no nx.sort: Neuron cannot sort, so use nx.top_k"),
        (lambda x: nx.dot(x, x), "write a @ b"),
        (lambda x: nx.linalg.solve(x, x), "nx.solve_triangular"),
        (lambda x: nx.array([1]), "nx.asarray"),
        (lambda x: nx.linspace(0, 1), "write np.linspace"),
        (lambda x: x.astype(nx.float64), "use nx.float32"),
        (lambda x: x.astype(nx.uint8), 'x.astype("uint8")'),
        (lambda x: nx.softmax(x), "write nn.softmax"),
        (lambda x: nn.sigmoid(x), "there is no nn.sigmoid: write nx.sigmoid"),
        (lambda x: nx.arccos(x), "docs/dsl.md lists the operations to build it from, and numpy can"),
        (lambda x: nx.concatenat([x]), "did you mean concatenate?"),
        (lambda x: nx.qqq, "there is no nx.qqq: docs/dsl.md lists"),
        (lambda x: x.view(-1), "a tensor has no .view: write x.reshape"),
        (lambda x: x.unsqueeze(0), "nx.expand_dims"),
        (lambda x: x.exp(), "write nx.exp"),
        (lambda x: x.split(2), "nx.chunk"),
        (lambda x: x.rehsape(6), "did you mean reshape?"),
        (lambda x: np.argsort(x), "numpy's argsort cannot take it: Neuron cannot sort"),
        (lambda x: np.concatenate([X, x]), "write nx.concatenate"),
        (lambda x: np.linalg.norm(x), "a norm is nx.sqrt"),
        (lambda x: np.log2(x), "write nx.log(x) /"),
    ],
)
def test_a_missing_name_says_what_to_write(mistake, message):
    with pytest.raises(nx.Error, match=re.escape(message)) as caught:
        nx.jit(mistake).trace(X)
    assert isinstance(caught.value, AttributeError)
    assert str(caught.value).endswith(f"(test_advice.py:{mistake.__code__.co_firstlineno})")


def test_the_advice_names_only_what_exists():
    owners = {"nx": nx, "nn": nn, "x": nx.Tensor, "np": np}
    for name, text in advice._ADVICE.items():
        for owner, attribute in re.findall(r"\b(nx|nn|x|np)\.(\w+)", text.format(name=name)):
            assert hasattr(owners[owner], attribute), text


def test_pythons_own_probes_see_a_plain_missing_attribute():
    x = nx.jit(lambda x: x).trace(X)
    for owner in nx, nn, x:
        assert not hasattr(owner, "sort") and getattr(owner, "__wrapped__", None) is None
    assert copy.copy(x).shape == (2, 3)
    assert set(DisplayFormatter().format(x)[0]) == {"text/plain", "text/html"}
    with pytest.raises(ImportError, match="cannot import name 'sort'"):
        from nxgraph import sort  # noqa: F401
    with pytest.raises(nx.Error) as caught:
        nx.sort(X)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
