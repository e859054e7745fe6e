"""Users' composites and lowerings, with no compiled kernel."""

import inspect

import numpy as np
import pytest

import nxgraph as nx
from nxgraph import nn
from nxgraph.backends.neuron import lowering as neuron
from nxgraph.backends.neuron.audit import audit
from nxgraph.graph.node import Spec
from nxgraph.graph.tensor import placeholder
from nxgraph.graph.trace import Trace
from nxgraph.hlo import lower

X = np.arange(15, dtype=np.float32).reshape(3, 5) - 4


def doubling():
    return nx.composite(lambda x: 2 * x)


def model_with(function, **options):
    @nx.architecture("composite_test")
    def architecture(cfg, w, ids, cache):
        x = function(nn.embedding(w["embed"], ids, 11, 8))
        out, cache = cache.attend(x[:, None], x[:, None], x[:, None])
        return x + out[:, 0], lambda x: nn.head(w["head"], x, 11), cache

    return nx.from_config({"model_type": "composite_test", "vocab_size": 11}, max_length=64, **options)


def logits_with(function, tokens=(1, 2, 3), **options):
    with model_with(function, **options) as model:
        return model.logits(list(tokens))


@pytest.mark.parametrize("run", [lambda f: f, nx.jit], ids=["eager", "jit"])
def test_arguments_and_results(run):
    @nx.composite
    def affine(x, scale=2, *, shift=None, **more):
        return x * scale + (0 if shift is None else shift), x.sum() + sum(more.values())

    y, total = run(lambda x: affine(x))(X)
    assert (y == 2 * X).all() and total == X.sum()
    y, total = run(lambda x: affine(shift=X[0], scale=3, x=x, extra=1))(X)
    assert (y == 3 * X + X[0]).all() and total == X.sum() + 1
    (y,) = run(nx.composite(lambda x: [x]))(X)
    assert (y == X).all()


def test_attributes_that_are_equal_but_differ_get_their_own_bodies():
    scale = nx.composite(lambda x, by: x * by)
    whole, real, plus, minus = nx.jit(lambda x: [scale(x, by) for by in (1, 1.0, 0.0, -0.0)])(np.int32([1]))
    assert (whole.dtype, real.dtype) == (np.int32, np.float32)
    assert np.signbit([plus[0], minus[0]]).tolist() == [False, True]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: nx.composite(lambda y: y + x)(x), "closes over the tensor 'x'"),
        (lambda x: nx.composite(lambda y: x)(x), "closes over the tensor 'x'"),
        (lambda x: nx.composite(lambda y, axes: y)(x, [0]), "'axes' must be one tensor or array, or a hash"),
        (lambda x: nx.composite(lambda ys: ys[0])((x, x)), "with no tensor in it"),
        (lambda x: nx.composite(lambda y: y)(x, x), "too many positional arguments"),
        (lambda x: nx.composite(lambda y: y)(x, y=x), "multiple values"),
        (lambda x: nx.composite(lambda y: y)(x, z=1), "unexpected keyword"),
        (lambda x: nx.composite(lambda y, z: y)(x), "missing a required argument"),
        (lambda x: nx.composite(lambda y: None)(x), "must return a tensor"),
        (lambda x: nx.composite(lambda y: nx.tap("y", y))(x), "cannot call nx.tap"),
        (lambda x: nx.composite(lambda y: y + y.T)(x), "do not broadcast"),
        (lambda x: nx.composite(lambda *ys: ys), "cannot take"),
        (lambda x: nx.composite(3), "takes a function"),
        (lambda x: doubling().lowering("tpu"), "one of cpu, gpu, neuron"),
        (lambda x: doubling().lowering("cpu")(lambda y: y), "must take the arguments x"),
        (lambda x: nx.custom_call("f", x, results=x), "only in a lowering"),
    ],
)
def test_a_mistake_is_named_at_its_line(function, message):
    with pytest.raises(nx.Error, match=message) as caught:
        nx.jit(function)(X)
    assert caught.value.location == (inspect.getfile(function), function.__code__.co_firstlineno)


@pytest.mark.parametrize(
    ("lowering", "message"),
    [
        (lambda x: x.T, r"returns float32\[5, 3\], but the definition returns float32\[3, 5\]"),
        (lambda x: x.astype("int32"), "returns int32"),
        (lambda x: (x, x), "but the definition returns"),
        (lambda x: "x", "must return a tensor"),
        (lambda x: nx.custom_call("f", x, results=(3, 5)), "results is a"),
        (lambda x: nx.custom_call("f", x, results=x, attributes={"a": None}), "attribute 'a' must be"),
        (lambda x: nx.custom_call("f", x, results=x, attributes={"a b": 1}), "must be an identifier"),
        (lambda x: nx.custom_call("f", x, results=x, aliases={0: 1}), "there is no 0: 1"),
        (lambda x: nx.custom_call("f", x.T, results=x, aliases={0: 0}), "cannot alias"),
        (lambda x: nx.custom_call("f", x, results=x, config="1"), "config= on Neuron"),
        (lambda x: nx.custom_call("f", x, results=x, library="absent.so"), "cannot read the kernel library"),
        (lambda x: nx.custom_call("f", x, results=x, library=__file__), "cannot load the kernel library"),
        (lambda x: nx.custom_call("nowhere", x, results=x), "no handler for the custom call nowhere"),
    ],
)
def test_a_bad_lowering(lowering, message):
    double = doubling()
    double.lowering("cpu")(lowering)
    with pytest.raises(nx.Error, match=message):
        nx.jit(double)(X)


def test_which_lowering_applies():
    double = doubling()
    double.lowering("neuron")(lambda x: 9 * x)
    before = nx.jit(double)
    assert (before(X) == 2 * X).all()
    double.lowering("cpu")(lambda x: {1: None, 2: NotImplemented}.get(len(x), 3 * x))
    after = nx.jit(double)
    assert [after(X[:n])[0, 0] / X[0, 0] for n in (1, 2, 3)] == [2, 2, 3]
    assert (before(X.T) == 2 * X.T).all()
    assert (nx.jit(double, kernels=False)(X) == 2 * X).all() and (double(X) == 2 * X).all()


def test_bodies_and_lowerings_are_rewritten_too():
    double = doubling()
    double.lowering("cpu")(lambda x: double(x) + 1)  # Inside its own lowering, it is the definition.
    outer, lowered = nx.composite(lambda x: (double(x), nn.rms_norm(None, x))), doubling()
    lowered.lowering("cpu")(lambda x: outer(x)[0])
    assert (nx.jit(outer)(X)[0] == 2 * X + 1).all() and (nx.jit(lowered)(X) == 2 * X + 1).all()
    assert "nxgraph_chain" in nx.jit(outer).lower(X).text()


@pytest.mark.parametrize("name", ["linear", "add", "rms_norm", "erf", "weight", "input", "constant", "slice"])
def test_a_name_means_nothing(name):
    def definition(x):
        return x * 2 + 1

    definition.__name__ = name
    operation = nx.composite(definition)
    assert (operation(X) == 2 * X + 1).all()
    np.testing.assert_allclose(logits_with(operation), logits_with(definition), atol=1e-6)


@pytest.mark.parametrize("tp", [2, 3])
def test_split_operands(tp):
    centre = nx.composite(lambda x: x - x.mean(-1, keepdims=True))
    scale = nx.composite(lambda x, y: x * y, elementwise=True)
    centre.lowering("cpu")(lambda x: x + 100)
    scale.lowering("cpu")(lambda x, y: x * y + 100)

    def function(x):
        split = nx.shard(x, 1)
        return centre(split), centre(nx.replicate(split)), scale(split, split).sum(1), scale(split, x[0])

    expected = X - X.mean(-1, keepdims=True), X + 100, (X * X + 100).sum(1), X * X[0]
    for found, wanted in zip(nx.jit(function, tp=tp)(X), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)
    with pytest.raises(nx.Error, match="is declared elementwise"):
        nx.jit(lambda x: nx.composite(lambda y: y.sum(), elementwise=True)(nx.shard(x, 1)), tp=tp)(X)


def test_a_definition_that_splits_its_own_tensors():
    total = nx.composite(lambda x: nx.shard(x, 1) + nx.shard(x, 1).sum())
    assert (nx.jit(total, tp=2)(X) == X + X.sum()).all()


@pytest.mark.parametrize("extra", [0, 1])
def test_a_token_count_in_an_attribute_follows_the_bucket(extra):
    seen = []
    flat = nx.composite(lambda x, count, shape, then: then(x.reshape(shape)).reshape(count - extra, 8))
    flat.lowering("cpu")(lambda x, count, shape, then: seen.append((len(x), count - extra, shape[0] // 8)))
    found = logits_with(lambda x: flat(x, len(x) + extra, (x.size,), lambda y: 2 * y), range(11))
    np.testing.assert_allclose(found, logits_with(lambda x: 2 * x, range(11)), atol=1e-6)
    assert len(set(seen)) > 1 and all(len(set(sizes)) == 1 for sizes in seen)


def test_a_model_refuses_a_definition_that_mixes_tokens_or_closes_over_a_weight():
    with pytest.raises(nx.Error, match="mixes tokens"):
        model_with(nx.composite(lambda x: x - x.mean(0)))

    @nx.architecture("composite_test")
    def architecture(cfg, w, ids, cache):
        gain = w.tensor("gain", 8)
        return nx.composite(lambda x: x * gain)(nn.embedding(w["embed"], ids, 11, 8)), lambda x: x, cache

    with pytest.raises(nx.Error, match="closes over a weight"):
        nx.from_config({"model_type": "composite_test", "vocab_size": 11})


def test_a_loaded_model_keeps_its_lowerings():
    double, tokens = doubling(), [1, 2, 3] * 10
    double.lowering("cpu")(lambda x: 3 * x)
    with model_with(double) as model:
        double.lowering("cpu")(lambda x: 4 * x)
        np.testing.assert_array_equal(model.logits(tokens), logits_with(lambda x: 3 * x, tokens))
    np.testing.assert_array_equal(logits_with(double), logits_with(lambda x: 4 * x))


def test_a_neuron_custom_call(tmp_path):
    double, file = doubling(), tmp_path / "kernel.py"
    double.lowering("neuron")(
        lambda x: nx.custom_call("Mine", x, results=x, config="abc", aliases={0: 0}, library=file)
    )

    def module(source):
        file.write_text(source)
        with Trace():
            x = placeholder(Spec((3,), nx.float32))
            return lower("main", [x.node], [double(x).node], neuron.platform(1).target)

    audit(first := module("one"))
    (call,) = [each for each in first.parsed().computations[-1].instructions if each.opcode == "custom-call"]
    assert (call.custom_call_target, call.backend_config, call.custom_call_api_version) == ("Mine", b"abc", 1)
    assert [alias.operand_index for alias in call.output_operand_aliasing] == [0]
    assert module("one").fingerprint == first.fingerprint != module("two").fingerprint
