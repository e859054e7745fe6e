"""Prompts, streams and stop strings, on a model that recites a script with gpt2's tokenizer."""

import asyncio
import dataclasses
import json
import pickle

import numpy as np
import pytest
import tokenizers
import transformers
from chats import KINDS, make_tokenizer
from hypothesis import given
from hypothesis import strategies as st

import nxgraph as nx
from nxgraph.api.text.detokenizer import Detokenizer
from nxgraph.api.text.frozen_tokenizer import FrozenTokenizer
from nxgraph.api.text.prompts import PromptEncoder

DEVIL = [128, 237, 6557, 6667, 12520, 242, 98]  # "ďábel 🔥", with characters split over tokens
SCRIPT = [*DEVIL, 383, 886, 13, 50256]  # and then " The", " end", ".", EOS


@pytest.fixture(scope="module")
def gpt2():
    return transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")


@pytest.fixture(scope="module")
def model(gpt2):
    @nx.architecture("test_reciter")
    def reciter(cfg, w, ids, cache):
        following = nx.take(np.array(SCRIPT, np.float32), nx.minimum(cache.positions, len(SCRIPT) - 1))[
            :, None
        ]
        return following, lambda x: nx.where(nx.arange(50257) == x, 1.0, 0.0), cache

    with nx.from_config({"model_type": "test_reciter", "eos_token_id": 50256}) as model:
        model.tokenizer = gpt2
        yield model


def test_a_stream_never_splits_a_character(model):
    pieces, completion = list(model.stream("A")), model.generate("A")
    assert pieces == ["ď", "á", "bel", " ", "🔥", " The", " end", "."]
    assert (completion.text, completion.tokens, completion.finish_reason) == (
        "ďábel 🔥 The end.",
        SCRIPT,
        "stop",
    )


@pytest.mark.parametrize(
    ("stop", "expected", "tokens"),
    [
        ("he en", "ďábel 🔥 T", 9),
        (["end", "🔥"], "ďábel ", 7),
        ("ď", "", 2),
        (" The other", "ďábel 🔥 The end.", 11),
    ],
)
def test_stop_strings(model, stop, expected, tokens):
    completion = model.generate("A", stop=stop)
    assert (completion.text, len(completion.tokens), completion.finish_reason) == (expected, tokens, "stop")
    assert "".join(model.stream("A", stop=stop)) == expected


def test_what_was_held_back_comes_at_the_end(model):
    assert list(model.stream("A", stop=" The other", max_new_tokens=8))[-1] == " The"
    assert (
        "".join(model.stream("A", max_new_tokens=6))
        == model.generate("A", max_new_tokens=6).text
        == "ďábel \ufffd"
    )


def test_asyncio_awaits_and_iterates(model):
    async def main():
        pieces = [piece async for piece in model.submit("A")]
        return pieces, await asyncio.gather(model.submit("A"), model.submit("A", stop="bel"))

    pieces, (whole, cut) = asyncio.run(main())
    assert ("".join(pieces), cut.text) == (whole.text, "ďá")


@given(st.text("ab é🔥\n", max_size=20), st.lists(st.text("ab 🔥", min_size=1, max_size=3), max_size=2))
def test_pieces_join_to_the_text_before_the_first_stop(gpt2, written, stops):
    transcript = Detokenizer(FrozenTokenizer(gpt2), [32], stops)
    joined = "".join(transcript.feed([token]) for token in gpt2.encode(written)) + transcript.feed(
        [], final=True
    )
    assert written.startswith(joined)
    assert not any(stop in joined for stop in stops)
    assert joined == written or written[len(joined) :].startswith(tuple(stops))


@pytest.fixture(scope="module")
def sentencepiece_like():
    """Adds a BOS, drops a leading space, and has a template that starts with a BOS."""
    words = ["<s>", "▁hi", "▁there", "<unk>"]
    inner = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>")
    )
    inner.pre_tokenizer, inner.decoder = (
        tokenizers.pre_tokenizers.Metaspace(),
        tokenizers.decoders.Metaspace(),
    )
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    template = "{{ bos_token }}{{ messages[0].content }}{% if add_generation_prompt %} there{% endif %}"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", chat_template=template
    )


@pytest.mark.parametrize("prompt", ["hi there", "<s>hi there", [{"role": "user", "content": "hi"}]])
def test_one_bos(sentencepiece_like, prompt):
    assert PromptEncoder(sentencepiece_like, 4, 10).encode(prompt) == [0, 1, 2]


@pytest.mark.parametrize("prompt", [[0, 1], [1, 0, 0, 0, 0, 0]])
def test_the_first_word_keeps_its_space(sentencepiece_like, prompt):
    assert Detokenizer(FrozenTokenizer(sentencepiece_like), prompt, ()).feed([2], final=True) == " there"


@pytest.fixture(scope="module")
def byte_fallback():
    """Llama 2's decoder, for which rare characters and line breaks are bytes. 256 is " x"; 257 is special."""
    words = {f"<0x{n:02X}>": n for n in range(256)} | {"▁x": 256, "<|end|>": 257}
    inner, decoders = tokenizers.Tokenizer(tokenizers.models.BPE(words, [])), tokenizers.decoders
    inner.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<|end|>")


def streamed_and_whole(tokenizer, prompt, tokens, stops=()):
    """The texts of a stream and of `generate`, as a set."""
    live, late = (Detokenizer(FrozenTokenizer(tokenizer), prompt, stops) for _ in range(2))
    pieces = [live.feed([token]) for token in tokens]
    return {"".join(pieces) + live.feed([], final=True), late.feed(tokens, final=True)}


def test_bytes_are_read_right_wherever_the_prompt_and_the_completion_end(byte_fallback):
    data = "a🔥🔥\n語é🔥\n\n語".encode()
    for start in range(1, len(data)):
        before = data[:start].decode(errors="ignore")
        found = streamed_and_whole(byte_fallback, list(data[:start]), [*data[start:], 256])
        assert found == {data.decode().removeprefix(before) + " x"}
    assert streamed_and_whole(byte_fallback, [256], list(data[:7])) == {"a🔥\ufffd\ufffd"}


def runs_of_tokens(tokenizer, alphabet):
    """Lists of ids with words, spaces, long runs of special tokens, and an id that the tokenizer lacks."""
    skipped = st.sampled_from([*tokenizer.all_special_ids, len(tokenizer) + 1])
    words = st.text(alphabet, max_size=12).map(lambda text: tokenizer.encode(text, add_special_tokens=False))
    return words | st.builds(lambda token, count: [token] * count, skipped, st.sampled_from([1, 40]))


def assert_suffix(tokenizer, tokens, cut, decode):
    whole = decode(tokens)
    before = decode(tokens[:cut])
    while not whole.startswith(before):  # The prompt ends inside a character.
        before = before[:-1]
    expected = whole[len(before) :]
    assert streamed_and_whole(tokenizer, tokens[:cut], tokens[cut:]) == {expected}


@pytest.mark.parametrize("kind", KINDS)
@given(data=st.data())
def test_the_text_is_the_suffix_of_the_whole_decoding(kind, data):
    tokenizer = make_tokenizer(kind)
    runs = data.draw(st.lists(runs_of_tokens(tokenizer, "ab  \n<é"), max_size=12))
    tokens = [token for run in runs for token in run]
    cuts = [n for n in range(len(tokens) + 1) if "\ufffd" not in tokenizer.decode(tokens[:n])]
    cut = data.draw(st.sampled_from(cuts))
    assert_suffix(tokenizer, tokens, cut, lambda ids: tokenizer.decode(ids, skip_special_tokens=True))


@given(data=st.data())
def test_the_text_is_the_suffix_among_broken_characters_too(gpt2, data):
    broken = st.lists(st.sampled_from([*DEVIL, *gpt2.encode("\ufffd語"), 171, 123, 121]), max_size=20)
    runs = data.draw(st.lists(runs_of_tokens(gpt2, "a 語🔥\ufffd") | broken, max_size=12))
    tokens = [token for run in runs for token in run]
    cut = data.draw(st.integers(0, len(tokens)))
    assert_suffix(gpt2, tokens, cut, lambda ids: gpt2.decode(ids, skip_special_tokens=True))


@given(
    st.lists(
        st.sampled_from([b"a", b"\n", b"\xf0\x9f", b"\x94", *map(str.encode, "é🔥\ufffd")]), max_size=50
    ),
    st.data(),
)
def test_an_invalid_byte_spoils_only_itself(byte_fallback, chunks, data):
    def decode(ids):
        text = bytes(ids).decode(errors="surrogateescape")
        return text.translate(dict.fromkeys(range(0xDC80, 0xDD00), "\ufffd"))

    tokens = list(b"".join(chunks))
    assert_suffix(byte_fallback, tokens, data.draw(st.integers(0, len(tokens))), decode)


@pytest.mark.parametrize(("run", "length"), [([0xF0], 2000), (list("\ufffd".encode()), 2000), ([257], 0)])
def test_broken_output_streams_in_linear_time(byte_fallback, run, length):
    tokenizer, decoded = FrozenTokenizer(byte_fallback), []
    decode = tokenizer.decode
    tokenizer.decode = lambda tokens: decoded.append(len(tokens)) or decode(tokens)
    detokenizer = Detokenizer(tokenizer, [256], ["never"])
    assert len("".join(detokenizer.feed([token]) for token in run * 2000)) >= length - 3
    assert sum(decoded) < 40 * len(run) * 2000


def test_a_completion_is_plain_data_that_shows_its_tokens(model):
    completion = model.generate("A", logprobs=1)
    assert completion.token_texts == [
        "",
        "ď",
        "á",
        "bel",
        " ",
        "",
        "🔥",
        " The",
        " end",
        ".",
        "<|endoftext|>",
    ]
    assert completion.top_token_texts[886] == " end"
    assert json.loads(json.dumps(dataclasses.asdict(completion)))["text"] == completion.text
    assert len(pickle.dumps(completion)) < 2000
    assert "> end</span>" in pickle.loads(pickle.dumps(completion))._repr_html_()


@pytest.mark.parametrize("bad", [None, 5, 1.5, b"A", {}, object(), [], np.int64(5)], ids=range(8))
def test_a_bad_first_prompt_fails_alone(model, bad):
    for good in ("A", [32], np.array([32])):
        error, completion = model.generate([bad, good], return_errors=True)
        assert isinstance(error, nx.Error) and completion.tokens == SCRIPT


@pytest.mark.parametrize("batch", [[None], [None, None], [b"A", b"B"], [None, ""]], ids=range(4))
def test_a_batch_of_bad_prompts_gives_a_list_of_errors(model, batch):
    assert [type(result) for result in model.generate(batch, return_errors=True)] == [nx.Error] * len(batch)


@pytest.mark.parametrize(
    ("stop", "expected"),
    [("<|end|>", "a\n"), ("\n<|end|>b", "a"), ("<|end|>c", "a\nb x"), ("end", "a\nb x"), ("\nb", "a")],
)
def test_a_stop_string_may_name_a_special_token(byte_fallback, stop, expected):
    assert streamed_and_whole(byte_fallback, [256], [*b"a\n", 257, *b"b", 256], [stop]) == {expected}


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([{"role": "user", "content": "hi"}], "no chat template"),
        ([{"content": "hi"}], '"role"'),
        ([{"role": "user", "content": None}], '"content"'),
        ("\ud800", "not valid text"),
        ("a" * 10**7, "10000000 characters"),
    ],
    ids=range(5),
)
def test_bad_text_is_refused(model, prompt, message):
    with pytest.raises(nx.Error, match=message):
        model.generate(prompt)
