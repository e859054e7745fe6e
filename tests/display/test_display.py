"""What objects show in a notebook."""

import base64
import itertools
import math
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest

import nxgraph as nx
from nxgraph.api.completions import Completions
from nxgraph.api.text.detokenizer import token_texts
from nxgraph.api.text.frozen_tokenizer import FrozenTokenizer
from nxgraph.checks.report import Comparison, Report
from nxgraph.display import graph, layout
from nxgraph.display.costs import cost
from nxgraph.engine.cache.manager import CacheUsage, Usage

CONFIG = dict(
    model_type="llama",
    vocab_size=100,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=64,
    eos_token_id=None,
)
MARKUP = "\"'><img src=x>&lt;"
# JupyterLab keeps these in a notebook that is not trusted.
TAGS = "b details div img span summary table tbody td th thead tr"
ATTRIBUTES = "alt class height open src style title width"
SHAPES = "circle g path polyline rect svg text"


class Page(HTMLParser):
    """Parses an object's HTML and its images, and insists that it is balanced, small and plain."""

    def __init__(self, shown):
        super().__init__()
        self.elements, self.pieces, self._open = [], [], []
        html = shown._repr_html_()
        assert len(html.encode()) < 300_000
        self.feed(html)
        assert not self._open
        self.text = "".join(self.pieces)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        assert tag in TAGS.split()
        assert set(attributes) <= set(ATTRIBUTES.split())
        assert not re.search(r"#\w{8}", attributes.get("style", ""))
        self.elements.append((tag, attributes))
        if tag == "img":
            self.read_image(attributes["src"])
        else:
            self._open.append(tag)

    def read_image(self, source):
        kind, data = source.split(",")
        assert kind == "data:image/svg+xml;base64"
        for shape in ElementTree.fromstring(base64.b64decode(data)).iter():
            tag = shape.tag.removeprefix("{http://www.w3.org/2000/svg}")
            assert tag in SHAPES.split()
            self.elements.append((tag, shape.attrib))
            self.pieces += [shape.text] * bool(shape.text)

    def handle_endtag(self, tag):
        assert self._open.pop() == tag

    def handle_data(self, data):
        self.pieces.append(data)

    def all(self, tag, attribute):
        return [found[attribute] for name, found in self.elements if name == tag and attribute in found]


class Bytes:
    """A tokenizer with a token for each byte."""

    def decode(self, tokens, **_):
        return bytes(tokens).decode(errors="replace")


def completion(text, probabilities=None):
    tokens = list(text.encode())
    logprobs = probabilities and [
        math.log(p) for p in itertools.islice(itertools.cycle(probabilities), len(tokens))
    ]
    rivals = logprobs and [{ord('"'): -1.0, ord("<"): -2.0}] * len(tokens)
    texts = token_texts(FrozenTokenizer(Bytes()), [], tokens, rivals) if rivals else ()
    return nx.Completion(tokens, text, "length", logprobs, rivals, *texts)


def zeros(*shape):
    return np.zeros(shape, np.float32)


@pytest.fixture(scope="module")
def model():
    with nx.from_config(CONFIG, tp=2) as model:
        yield model


def test_tensor_shows_what_each_device_holds():
    page = Page(nx.jit(lambda x: nx.shard(x, 1), tp=4).trace(zeros(8, 10)))
    assert "float32[8, 10] axis 1 is split over 4 devices; each holds float32[8, 3], 96 B" in page.text
    assert page.pieces[-2:] == ["device 3", "9:10, 2 of padding"]
    assert "replicated on 2" in Page(nx.jit(lambda x: x, tp=2).trace(zeros(3))).text
    assert "float32[] a traced tensor of 4 B" in Page(nx.jit(nx.sum).trace(zeros(3))).text


def test_showing_a_partial_sum_does_not_change_the_program():
    def two_products(x, show):
        y = nx.shard(x, 1) @ x
        assert not show or "a partial sum over 2 devices" in Page(y).text
        return y + nx.shard(x, 1) @ x.T

    shown, unseen = (nx.jit(two_products, tp=2).lower(zeros(4, 4), show) for show in (True, False))
    assert shown.module.proto == unseen.module.proto


def test_lowered_has_costs_a_graph_and_source_lines():
    def product(x, w):
        y = nx.shard(x, 1) @ w
        return nx.tanh(y)

    page, line = (
        Page(nx.jit(product, tp=2).lower(zeros(3, 10), zeros(10, 7))),
        product.__code__.co_firstlineno,
    )
    assert {f"{2 * 3 * 5 * 7} FLOP", f"1 all-reduce, {3 * 7 * 4} B", "dot", "tanh"} <= set(page.pieces)
    (tanh,) = [n for n, piece in enumerate(page.pieces) if "] tanh(" in piece]
    headings = [piece for piece in page.pieces[:tanh] if piece.startswith("test_display.py")]
    assert headings[-1] == f"test_display.py:{line + 2}  return nx.tanh(y)"
    assert headings[-1] in page.all("div", "title")


@pytest.mark.parametrize(
    "function", [lambda x: x, lambda x: nx.ones(3), lambda x: x[:0], lambda x: nx.top_k(x, 2)]
)
def test_odd_programs_show(function):
    assert "HLO" in Page(nx.jit(function).lower(zeros(4))).text


def test_a_large_graph_is_cut_short():
    def long(x):
        for _ in range(3000):
            x = nx.tanh(x)
        return x

    page = Page(nx.jit(long).lower(zeros(2)))
    assert f"The first {graph.MOST_BOXES} of 3,001 operations" in page.text
    assert "2,702 more are in .text()" in page.text


def test_boxes_never_overlap_and_edges_run_down():
    rng = np.random.default_rng(0)
    operands = [rng.integers(n, size=rng.integers(3)).tolist() if n else [] for n in range(40)]
    widths = rng.uniform(30, 150, 40).tolist()
    rows, centres, _, width = layout.arrange(operands, widths)
    assert all(rows[source] < rows[user] for user, sources in enumerate(operands) for source in sources)
    half = {(box, row): widths[box] / 2 if row == rows[box] else 0 for box, row in centres}
    assert all(half[slot] <= x <= width - half[slot] for slot, x in centres.items())
    for a, b in itertools.combinations(centres, 2):
        assert a[1] != b[1] or abs(centres[a] - centres[b]) > half[a] + half[b]


def test_a_buckets_costs_are_those_of_its_shapes(model):
    total = cost(model.lower("step_8x64").module.graph)
    matrices = (2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48) // 2
    attention = 2 * 64 * 32 // 2
    assert total.flops == 2 * 8 * 2 * (matrices + attention)
    assert (dict(total.collectives), total.collective_bytes) == ({"all-reduce": 5}, 5 * 8 * 32 * 4)


def test_model_has_a_row_for_each_bucket_shown(model):
    pieces = Page(model).pieces
    at = pieces.index("step_1x64")
    cache = 2 * 64 * 16 * 4 / 1000
    assert pieces[at + 1 : at + 4] == ["1", "64", "23.6 kFLOP"]
    assert pieces[at + 5 : at + 7] == [f"{cache:.3g} kB", "5 all-reduce, 640 B"]
    assert "21.9 k" in pieces  # parameters
    assert pieces[pieces.index("step_512x64") + 5] == f"{model.max_batch * cache:.3g} kB"


def test_lower_names_the_buckets(model):
    assert model.lower().module.name == "step_1x64"
    page = Page(model.lower())
    assert "0.input_layernorm" in page.pieces
    assert ", float32[129, 2, 256])" in page.text  # one buffer for both layers' pools
    with pytest.raises(nx.Error, match=r"no bucket 'decode': it has .*step_1x64"):
        model.lower("decode")


def test_completion_is_coloured_by_probability():
    page = Page(completion("ab", [1, 0.01]))
    assert [title.splitlines()[0] for title in page.all("span", "title")] == ["100.0%  'a'", "1.0%  'b'"]
    sure, surprising = [a["style"] for tag, a in page.elements if tag == "span" and "title" in a]
    assert sure.rpartition(",")[0] != surprising.rpartition(",")[0]


def test_tokens_that_share_a_character_are_shown_together():
    page = Page(completion("é😀日本語 x", [0.5]))
    assert "é😀日本語 x" in page.text
    assert page.all("span", "title")[1].startswith("6.2%  '😀'")


def test_long_completions_are_cut_short():
    assert "98,000 more are in .tokens" in Page(completion("a" * 100_000, [0.5])).text
    assert Page(completion("a" * 1_000_000)).text.endswith("a…")


def test_completion_without_a_tokenizer_shows_ids(model):
    for logprobs in (None, 2):
        done = model.generate([1, 2], max_new_tokens=3, logprobs=logprobs)
        assert " ".join(map(str, done.tokens)) in Page(done).text


def test_a_batch_is_a_table():
    page = Page(Completions([completion("a\nb", [0.5]), nx.Error("too long"), None, completion("c")]))
    assert page.text.startswith("4 completions 4 tokens, 1 failed, 1 unfinished")
    assert page.pieces[7:] == [
        *("0", "a\nb", "3", "length", "-0.69"),
        *("1", "too long", "error"),
        *("2", "unfinished"),
        *("3", "c", "1", "length"),
    ]
    assert Page(Completions()).text == "0 completions 0 tokens"


def test_a_long_batch_shows_both_ends():
    page = Page(Completions(completion(f"text {n} " + "a" * 1000) for n in range(1000)))
    assert [int(n) for n in re.findall(r"text (\d+)", page.text)] == [*range(15), *range(995, 1000)]
    assert "980 more" in page.pieces


def test_a_picture_with_control_characters_is_still_an_image():
    assert "a\ufffd\ufffd" in Page(Report("odd", [Comparison("a\x00\uffff", 0, 1)] * 2, [], [], 1)).pieces


def test_cache_shows_its_pages(model):
    assert "Full attention" in Page(model.cache_usage()).text
    page = Page(CacheUsage([Usage(32, 16, held=3, idle=2, capacity=10)]))
    assert [squares.count("M") for squares in page.all("path", "d")] == [3, 2, 5]
    assert re.search("Window of 32 tokens.*3 held.*2 idle.*5 free", page.text)
    huge = Page(CacheUsage([Usage(None, 16, held=1, idle=1, capacity=2**22)]))
    assert [squares.count("M") for squares in huge.all("path", "d")] == [1, 1, 254]


def test_report_plots_each_layer():
    errors = [0, 1e-7, 1e-2, math.inf, math.nan]
    layers = [Comparison(f"layer.{n}", error, 1e-5) for n, error in enumerate(errors)]
    page = Page(Report("tiny", layers, [Comparison("logits", 0, 1e-5)], [], 1))
    heights, colours = [float(y) for y in page.all("circle", "cy")], page.all("circle", "fill")
    assert heights[0] > heights[1] > heights[2] > heights[3] == heights[4] >= 0
    assert [len(list(run)) for _, run in itertools.groupby(colours)] == [2, 3]
    assert "layer.2 departs first" in page.text


def test_a_long_report_keeps_its_one_failure():
    layers = [Comparison(str(n), 1 if n == 1234 else 0, 1e-5) for n in range(10_000)]
    hints = Page(Report("deep", layers, [], [], 1)).all("div", "title")
    assert "1234: error 1.0e+00 and tolerance 1.0e-05" in hints


def test_text_stays_text(model, monkeypatch):
    @nx.architecture("odd-names")
    def odd(cfg, w, ids, cache):
        x = nx.nn.embedding(w["\"'><img src=x>&lt;"], ids, 8, 8)
        return x, lambda x: x, cache

    monkeypatch.setattr(model, "name", MARKUP)
    report = Report(MARKUP, [Comparison(MARKUP, 1, 0)] * 2, [], [], 1, [MARKUP])
    with nx.from_config({"model_type": "odd-names"}) as named:
        batches = Completions([completion(MARKUP)]), Completions([nx.Error(MARKUP)])
        for shown in (model, report, completion(MARKUP), completion(MARKUP, [0.5]), named.lower(), *batches):
            assert MARKUP in Page(shown).text


def test_dollars_and_control_characters_are_harmless():
    page = Page(nx.Completion([1], "$x$ \x00\x1b\ud800", "stop"))
    assert page.pieces[-1] == "$x$ \ufffd\ufffd\ufffd"
    assert {"tex2jax_ignore", "mathjax_ignore"} <= set(page.all("div", "class")[0].split())


def test_a_plan_shows_its_costs_as_an_estimate():
    estimate = nx.neuron.plan(CONFIG, "inf2", tp=2)
    page, names = Page(estimate), [each.name for each in estimate.costs]
    assert "Estimate, not a measurement for each core of inf2, tp=2" in page.text
    at = page.pieces.index("program")
    assert page.pieces[at + 1 : at + 1 + len(names)] == names
    assert {"working space", "minimum bytes", "bytes moved", "Assumptions"} <= set(page.pieces)


def test_only_a_neuron_model_shows_estimated_costs(model, stand_ins):
    assert "Estimated cost" not in Page(model).text
    with nx.from_config(CONFIG, backend="neuron", max_batch=2) as on_neuron:
        page = Page(on_neuron)
    planned = Page(nx.neuron.plan(CONFIG, "inf2", max_batch=2)).text
    assert planned[planned.index("Estimated cost") :] in page.text
