"""Prompts, streams and stop strings, on a model that recites a script with gpt2's tokenizer."""

import asyncio

import numpy as np
import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

import nxgraph as nx
from nxgraph import text

DEVIL = [128, 237, 6557, 6667, 12520, 242, 98]  # "ďábel 🔥", with characters split over tokens
SCRIPT = [*DEVIL, 383, 886, 13, 50256]  # and then " The", " end", ".", EOS


@pytest.fixture(scope="module")
def gpt2():
    return transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")


@pytest.fixture(scope="module")
def model(gpt2):
    @nx.architecture("test_reciter")
    def reciter(cfg, w, ids, cache):
        following = nx.take(np.array(SCRIPT, np.float32), cache.positions)[:, None]
        return following, lambda x: nx.where(nx.arange(50257) == x, 1.0, 0.0), cache

    with nx.from_config({"model_type": "test_reciter", "eos_token_id": 50256}) as model:
        model.tokenizer = gpt2
        yield model


def test_a_stream_never_splits_a_character(model):
    pieces, completion = list(model.stream("A")), model.generate("A")
    assert pieces == ["ď", "á", "bel", " 🔥", " The", " end", "."]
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
    transcript = text.Transcript(gpt2, [32], stops)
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
    assert text.encode(prompt, sentencepiece_like, 4, 10) == [0, 1, 2]


@pytest.mark.parametrize(("kind", "message"), [("text", "as a string"), ("image", "text models")])
def test_content_that_the_template_would_garble_is_refused(sentencepiece_like, kind, message):
    with pytest.raises(nx.Error, match=message):
        text.encode([{"role": "user", "content": [{"type": kind, kind: "hi"}]}], sentencepiece_like, 4, 99)


@pytest.mark.parametrize("prompt", [[0, 1], [1, 0, 0, 0, 0, 0]])
def test_the_first_word_keeps_its_space(sentencepiece_like, prompt):
    assert text.Transcript(sentencepiece_like, prompt, ()).feed([2], final=True) == " there"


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
    live, late = (text.Transcript(tokenizer, prompt, stops) for _ in range(2))
    pieces = [live.feed([token]) for token in tokens]
    return {"".join(pieces) + live.feed([], final=True), late.feed(tokens, final=True)}


def test_bytes_are_read_right_wherever_the_prompt_and_the_completion_end(byte_fallback):
    data = "a🔥🔥\n語é🔥\n\n語".encode()
    for start in range(1, len(data)):
        before = data[:start].decode(errors="ignore")
        found = streamed_and_whole(byte_fallback, list(data[:start]), [*data[start:], 256])
        assert found == {data.decode().removeprefix(before) + " x"}
    assert streamed_and_whole(byte_fallback, [256], list(data[:7])) == {"a🔥\ufffd\ufffd"}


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
