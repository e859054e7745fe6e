"""`model.as_transformers()` against transformers' own model on the same checkpoint."""

import contextlib
import copy
import logging
import signal
import threading
import warnings

import pytest
import tiny
import tokenizers
import torch
import transformers
from lm_eval.models.utils import resolve_max_length

import nxgraph as nx
from nxgraph.integrations.transformers.stepping import PagedCache

PAD = 100
PROMPTS = [tiny.prompt(length, vocabulary=PAD) for length in (19, 3, 14)]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    return folder, tiny.save(folder, **tiny.LLAMA)


@pytest.fixture(scope="module")
def reference(checkpoint):
    return checkpoint[1]


@pytest.fixture(scope="module")
def loaded(checkpoint):
    with nx.load(checkpoint[0]) as model:
        yield model


@pytest.fixture
def adapter(loaded):
    yield loaded.as_transformers()
    assert held(loaded) == 0


@pytest.fixture(scope="module")
def eos(reference):
    """Ids that end the second prompt after 3 tokens, and the third after 6 at most."""
    return [tiny.greedy(reference, PROMPTS[1], 3)[-1], tiny.greedy(reference, PROMPTS[2], 6)[-1]]


@pytest.fixture(scope="module")
def tokenizer():
    ids = {"abcdef": 0} | {f"w{n}": n for n in range(1, 101)}  # transformers' stop strings need the first
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "w1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token=f"w{PAD}")


@pytest.fixture
def steps(monkeypatch):
    """An entry for each step of the slow path."""
    seen, advance = [], PagedCache.advance
    monkeypatch.setattr(PagedCache, "advance", lambda *given: seen.append(1) or advance(*given))
    return seen


def held(model):
    return sum(pool.held for pool in model.cache_usage())


def batch(prompts=PROMPTS, side="left"):
    def padded(rows, value):
        rows = [torch.tensor(row) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(rows, True, value, side)

    return dict(input_ids=padded(prompts, PAD), attention_mask=padded([[1] * len(p) for p in prompts], 0))


def both(adapter, reference, inputs=None, **options):
    options = {"max_new_tokens": 16, "pad_token_id": PAD} | options
    results = []
    for model in (adapter, reference):
        torch.manual_seed(0)
        results.append(model.generate(**inputs or batch(), **options))
    return results


@contextlib.contextmanager
def no_complaints():
    records, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: records.append(record.getMessage())
    logging.getLogger("transformers").addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            yield
    finally:
        logging.getLogger("transformers").removeHandler(handler)
    assert not records


class Recorder:
    def __init__(self):
        self.calls, self.threads = [], set()

    def put(self, tokens):
        self.calls.append(tokens.tolist())
        self.threads.add(threading.current_thread())

    def end(self):
        self.calls.append("end")


def even_ids(ids, scores):
    return scores.masked_fill(torch.arange(scores.shape[1]) % 2 == 1, -torch.inf)


def above_90(ids, scores, **_):
    return ids[:, -1] > 90


@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(max_new_tokens=None, max_length=25),
        dict(min_new_tokens=8),
        dict(min_length=24),
        dict(repetition_penalty=1.7),
        dict(suppress_tokens=list(range(50))),
        dict(use_cache=False),
        dict(do_sample=True, top_k=1, temperature=0.7, num_return_sequences=2),
        dict(do_sample=True, top_p=0.0),
        dict(do_sample=True, min_p=1.0),
    ],
    ids=str,
)
def test_ordinary_settings_run_in_the_graph(adapter, reference, eos, steps, options):
    ours, theirs = both(adapter, reference, eos_token_id=eos, **options)
    assert ours.tolist() == theirs.tolist() and ours.dtype == theirs.dtype
    assert not steps


@pytest.mark.parametrize(
    "options",
    [
        dict(num_beams=3, num_return_sequences=2),
        dict(num_beams=4, length_penalty=2.0, no_repeat_ngram_size=2, early_stopping=True),
        dict(num_beams=2, do_sample=True),
        dict(num_beams=2, use_cache=False),
        dict(logits_processor=[even_ids]),
        dict(logits_processor=[transformers.RepetitionPenaltyLogitsProcessor(3.0)]),
        dict(stopping_criteria=[above_90]),
        dict(prefix_allowed_tokens_fn=lambda row, ids: [row, 7, 8, 9]),
        dict(do_sample=True, typical_p=0.8),
        dict(sequence_bias=[[[5], 4.0]], prefill_chunk_size=8),
        dict(forced_eos_token_id=3),
    ],
    ids=" ".join,
)
def test_other_settings_run_step_by_step(adapter, reference, eos, steps, options):
    ours, theirs = both(adapter, reference, eos_token_id=eos, **options)
    assert ours.tolist() == theirs.tolist()
    assert steps


@pytest.mark.parametrize("name", ["guidance_scale", "prompt_lookup_num_tokens", "assistant_model"])
def test_settings_for_one_row(adapter, reference, name):
    value = reference if name == "assistant_model" else 3
    ours, theirs = both(adapter, reference, batch([PROMPTS[1] * 5]), **{name: value})
    assert ours.tolist() == theirs.tolist()


def test_stop_strings(adapter, reference, tokenizer, steps):
    assert torch.equal(*both(adapter, reference, tokenizer=tokenizer)) and not steps
    stop = tokenizer.decode(tiny.greedy(reference, PROMPTS[0], 4)[-1])
    ours, theirs = both(adapter, reference, batch(PROMPTS[:1]), tokenizer=tokenizer, stop_strings=stop)
    assert ours.equal(theirs) and ours.shape[1] <= len(PROMPTS[0]) + 4


def test_labels_and_saving_are_refused(adapter, tmp_path):
    with pytest.raises(nx.Error, match="labels"):
        adapter(**batch(), labels=batch()["input_ids"])
    with pytest.raises(nx.Error, match="no weights"):
        adapter.save_pretrained(tmp_path)


def test_it_can_be_the_assistant(adapter, reference):
    inputs = batch(PROMPTS[:1]) | dict(max_new_tokens=10)
    expected = reference.generate(**inputs)
    assert adapter.generate(**inputs, assistant_model=adapter).equal(expected)


@pytest.mark.parametrize("beams", [1, 3])
def test_scores_and_logits(adapter, reference, eos, beams):
    wanted = dict(return_dict_in_generate=True, output_scores=True, output_logits=True)
    ours, theirs = both(adapter, reference, eos_token_id=eos, num_beams=beams, **wanted)
    assert type(ours) is type(theirs) and ours.keys() == theirs.keys()
    for name in ours.keys() - {"cache"}:
        torch.testing.assert_close(ours[name], theirs[name], atol=2e-4, rtol=0)


def test_a_step_computes_only_its_new_tokens(checkpoint):
    with nx.load(checkpoint[0], prefix_reuse=False) as model:
        counts = []
        model.engine.core.on_step = lambda batch: counts.append(sum(len(c.token_ids) for c in batch.chunks))
        model.as_transformers().generate(**batch(PROMPTS[:1]), max_new_tokens=6, num_beams=3)
    assert counts == [len(PROMPTS[0])] + [3] * 5


def test_a_returned_cache_continues(adapter, reference):
    first, expected = both(adapter, reference, batch(PROMPTS[:1]), return_dict_in_generate=True)
    assert type(first) is type(expected) and first.keys() == expected.keys()
    assert first.cache.get_seq_length() == expected.cache.get_seq_length()
    logits = adapter(first.sequences[:, -1:], cache=first.cache).logits
    torch.testing.assert_close(logits, reference(first.sequences).logits[:, -1:], atol=2e-4, rtol=0)
    longer = torch.cat([first.sequences, torch.tensor([[4, 5]])], 1)
    ours = adapter.generate(longer, cache=first.cache, max_new_tokens=5)
    assert ours.equal(reference.generate(longer, max_new_tokens=5))


def test_copies_of_a_cache_go_their_own_ways(adapter, reference):
    prompt = batch(PROMPTS[:1])["input_ids"]
    cache = adapter(prompt).cache
    for token in (4, 5):
        whole = torch.cat([prompt, torch.tensor([[token]])], 1)
        logits = adapter(whole[:, -1:], cache=copy.deepcopy(cache)).logits
        torch.testing.assert_close(logits, reference(whole).logits[:, -1:], atol=2e-4, rtol=0)
        ours = adapter.generate(whole, cache=copy.deepcopy(cache), max_new_tokens=4)
        assert ours.equal(reference.generate(whole, max_new_tokens=4))


@pytest.mark.parametrize(("new", "mask"), [(2, None), (25, torch.ones(1, 19 + 25))])
def test_a_cache_with_only_the_new_tokens_is_refused(adapter, new, mask):
    cache = adapter(**batch(PROMPTS[:1])).cache
    with pytest.raises(nx.Error, match="whole sequence"):
        adapter.generate(torch.ones(1, new).long(), attention_mask=mask, cache=cache, max_new_tokens=2)
    cache.release()


@pytest.mark.parametrize("side", ["left", "right"])
def test_forward(adapter, reference, side):
    inputs = batch(side=side)
    logits = adapter(**inputs).logits
    for row, real, prompt in zip(logits, inputs["attention_mask"] == 1, PROMPTS, strict=True):
        torch.testing.assert_close(row[real].numpy(), tiny.logits(reference, prompt), atol=2e-4, rtol=0)


@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.parametrize("options", [{}, dict(num_beams=2, num_return_sequences=2, no_repeat_ngram_size=2)])
def test_right_padded_rows_continue_as_they_would_alone(adapter, reference, options, masked):
    options = options | dict(max_new_tokens=8, repetition_penalty=1.3, pad_token_id=PAD)
    inputs = batch(side="right")
    with no_complaints():
        ours = adapter.generate(**inputs if masked else {"inputs": inputs["input_ids"]}, **options)
    alone = [reference.generate(torch.tensor([prompt]), **options)[:, len(prompt) :] for prompt in PROMPTS]
    prompts = inputs["input_ids"].repeat_interleave(len(alone[0]), 0)
    assert ours.equal(torch.cat([prompts, torch.cat(alone)], 1))
    assert inputs["input_ids"].equal(batch(side="right")["input_ids"])


@pytest.mark.parametrize("beams", [1, 2])
def test_the_mask_alone_says_what_is_padding(adapter, reference, beams):
    inputs = batch([[PAD, 4, PAD, 9, PAD], [8, PAD]])
    inputs["input_ids"][1, :3] = 17
    ours, theirs = both(adapter, reference, inputs, num_beams=beams)
    assert ours.equal(theirs)


def test_torch_seeds_the_samples(adapter):
    def draw(seed):
        torch.manual_seed(seed)
        options = dict(do_sample=True, max_new_tokens=12, num_return_sequences=2)
        return [row for _ in range(2) for row in adapter.generate(**batch(PROMPTS[:1]), **options).tolist()]

    first = draw(1)
    assert first == draw(1)
    assert len({tuple(row) for row in first + draw(2)}) == 8


@pytest.mark.parametrize("options", [{}, dict(renormalize_logits=True)], ids=["in graph", "step by step"])
def test_temperature_applies_once(tmp_path, options):
    """Probabilities of 0.25 and 0.75 become 0.1 and 0.9 at temperature 0.5; applied twice, 0.012."""
    reference = tiny.save(tmp_path, **tiny.LLAMA)
    logits = torch.from_numpy(tiny.logits(reference, [1])[-1])
    with torch.no_grad():
        reference.lm_head.weight[0] *= torch.tensor(0.25).log() / logits[0]
        reference.lm_head.weight[1] *= torch.tensor(0.75).log() / logits[1]
    reference.save_pretrained(tmp_path)
    options = options | dict(do_sample=True, temperature=0.5, suppress_tokens=list(range(2, 101)))
    with nx.load(tmp_path) as model:
        adapter = model.as_transformers()
        torch.manual_seed(0)
        drawn = adapter.generate(torch.tensor([[1]]), max_new_tokens=1, num_return_sequences=1000, **options)
    assert (drawn[:, 1] == 0).float().mean() == pytest.approx(0.1, abs=0.035)  # 3.7 standard deviations


def test_defaults_are_those_of_transformers(tmp_path):
    reference = tiny.save(tmp_path, **tiny.LLAMA | dict(bos_token_id=1))
    reference.generation_config.update(
        repetition_penalty=1.5, max_new_tokens=7, cache_implementation="static"
    )
    reference.generation_config.save_pretrained(tmp_path)
    with nx.load(tmp_path) as model:
        assert model.as_transformers().generate().equal(reference.generate(cache_implementation="dynamic"))


def test_with_no_generation_config_the_special_tokens_are_the_configs(tmp_path):
    reference = tiny.save(tmp_path, **tiny.LLAMA | dict(bos_token_id=1, eos_token_id=2, pad_token_id=3))
    (tmp_path / "generation_config.json").unlink()
    with nx.load(tmp_path) as model:
        config = model.as_transformers().generation_config
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        assert getattr(config, name) == getattr(reference.generation_config, name)


def test_sampling_keeps_to_the_default_top_50(adapter, reference):
    torch.manual_seed(0)
    options = dict(do_sample=True, temperature=50.0, max_new_tokens=1, num_return_sequences=600)
    drawn = adapter.generate(torch.tensor([[1]]), **options)[:, 1]
    assert set(drawn.tolist()) == set(tiny.logits(reference, [1])[-1].argsort()[-50:].tolist())


def test_streamers_get_the_same_calls_on_the_callers_thread(adapter, reference, eos, steps):
    ours, theirs = Recorder(), Recorder()
    for model, streamer in ((adapter, ours), (reference, theirs)):
        model.generate(**batch(), max_new_tokens=12, eos_token_id=eos, pad_token_id=PAD, streamer=streamer)
    assert ours.calls == theirs.calls and not steps
    assert ours.threads == {threading.current_thread()}


def test_pipeline(adapter, reference, tokenizer):
    texts = [tokenizer.decode(prompt) for prompt in PROMPTS]
    with no_complaints():
        ours = transformers.pipeline("text-generation", adapter, tokenizer=tokenizer)
        assert ours(texts[0], max_new_tokens=4)[0]["generated_text"].startswith(texts[0])
        results = ours(texts, batch_size=3, do_sample=False, max_new_tokens=8)
    theirs = transformers.pipeline("text-generation", reference, tokenizer=tokenizer)
    assert results == theirs(texts, batch_size=3, do_sample=False, max_new_tokens=8)


@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("options", [{}, dict(guidance_scale=2.0)], ids=["in graph", "step by step"])
def test_a_failing_streamer_frees_the_pages(loaded, adapter, failure, options):
    class Failing(Recorder):
        def put(self, tokens):
            super().put(tokens)
            if len(self.calls) == 3:
                raise failure

    with pytest.raises(failure) as caught:  # which keeps the frames, and all they refer to, alive
        adapter.generate(**batch(PROMPTS[:1]), max_new_tokens=200, streamer=Failing(), **options)
    assert held(loaded) == 0 and caught.traceback


@pytest.mark.parametrize("beams", [1, 2])
def test_ctrl_c_during_a_step_frees_the_pages(loaded, adapter, reference, monkeypatch, beams):
    count, interrupted = iter(range(10**6)), threading.Event()

    def interrupting(_):
        if next(count) == 3:
            while not interrupted.wait(0.05):  # a signal that comes just before a wait does not end it
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def ctrl_c(*_):
        if not interrupted.is_set():
            interrupted.set()
            raise KeyboardInterrupt

    monkeypatch.setattr(loaded.engine.core, "on_step", interrupting)
    before = signal.signal(signal.SIGINT, ctrl_c)
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            adapter.generate(**batch(), max_new_tokens=200, num_beams=beams)
        assert held(loaded) == 0 and caught.traceback
    finally:
        signal.signal(signal.SIGINT, before)
    ours, theirs = both(adapter, reference, num_beams=beams)
    assert ours.equal(theirs)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (dict(output_attentions=True, return_dict_in_generate=True), "output_attentions"),
        (dict(output_hidden_states=True, return_dict_in_generate=True), "output_hidden_states"),
        (dict(output_router_logits=True), "output_router_logits"),
        (dict(position_ids=torch.zeros(3, 19)), "position_ids"),
        (dict(input_ids=None, inputs_embeds=torch.zeros(3, 19, 36)), "inputs_embeds"),
        (dict(cache_implementation="quantized"), "cache_implementation"),
        (dict(cache=transformers.DynamicCache()), "DynamicCache"),
        (dict(temprature=0.5), "temprature"),
        (dict(input_ids=torch.full((3, 19), 101)), "not a token id"),
        (dict(input_ids=torch.tensor([1, 2])), "rows, tokens"),
        (dict(attention_mask=torch.zeros(3, 19)), "empty"),
        (dict(attention_mask=torch.ones(3, 20)), "attention_mask"),
        (batch([[1] * 256]), "limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_done_is_refused_by_name(adapter, options, cause):
    with pytest.raises((nx.Error, ValueError), match=cause):
        adapter.generate(**batch() | options, max_new_tokens=2)


@pytest.mark.parametrize("beams", [1, 2])
def test_the_length_limit_counts_real_tokens_and_warns(adapter, reference, beams):
    prompt = tiny.prompt(252, vocabulary=PAD)
    inputs = {name: torch.nn.functional.pad(value, (10, 0)) for name, value in batch([prompt]).items()}
    with pytest.warns(UserWarning, match="limit of 256"):
        ours = adapter.generate(**inputs, max_new_tokens=20, num_beams=beams)
    assert ours[:, 10:].equal(reference.generate(**batch([prompt]), max_new_tokens=4, num_beams=beams))


@pytest.mark.parametrize(
    "options", [dict(tp=2), dict(max_length=48, kv_tokens=48, max_batch=2)], ids=["tp 2", "small pool"]
)
def test_other_engines(checkpoint, reference, options):
    with nx.load(checkpoint[0], **options) as model:
        for beams in (1, 3):
            ours, theirs = both(model.as_transformers(), reference, num_beams=beams)
            assert ours.equal(theirs)
        assert held(model) == 0


def test_beams_past_a_sliding_window(tmp_path):
    reference = tiny.save(tmp_path, "mistral", **tiny.LLAMA, sliding_window=8)
    with nx.load(tmp_path) as model:
        ours, theirs = both(model.as_transformers(), reference, num_beams=3, max_new_tokens=30)
        assert ours.equal(theirs) and held(model) == 0


@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom", "mamba2", "gemma3"])
def test_the_config_has_the_length_that_the_model_was_loaded_with(saved, family):
    with nx.load(saved(family)[0], max_length=40) as model:
        before = model.config.to_dict()
        assert resolve_max_length(model.as_transformers().config) == 40
        assert model.config.to_dict() == before


def test_transformers_tables_are_left_alone(adapter):
    assert "nxgraph" not in transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    assert repr(adapter).startswith("NxgraphForCausalLM")
