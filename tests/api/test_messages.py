"""`Completion.message`, deltas and partial results. The tests choose the tokens in the engine's place."""

import asyncio
import dataclasses
import json
import pickle

import pytest
from chats import PLAIN, SPECIAL, new_tokenizer
from hypothesis import given
from hypothesis import strategies as st

import nxgraph as nx

CHATML = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}{# SIGNS #}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' + opening | default('') }}{% endif %}"
)
HARMONY = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>", "<|constrain|>"]
GEMMA = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']
CHAT = [{"role": "user", "content": "Is <think> or <tool_call> a tag?"}]
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
PARSED = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
TOOLS = [{"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}]
END = "<|im_end|>"


def tokenizer_for(signs="</think> <tool_call>"):
    special = [*SPECIAL, "<|im_start|>", END, "[TOOL_CALLS]", *HARMONY, *GEMMA]
    return new_tokenizer(template=CHATML.replace("SIGNS", signs), special=special)


@pytest.fixture(scope="module")
def loaded():
    @nx.architecture("test_constant")
    def constant(cfg, w, ids, cache):
        return nx.astype(ids, nx.float32)[:, None], lambda x: 0 * x + (nx.arange(300) == 64), cache

    with nx.from_config({"model_type": "test_constant"}, max_length=1 << 16) as model:
        yield model


@pytest.fixture
def model(loaded):
    loaded.tokenizer = tokenizer_for()
    loaded.generation_config = {"eos_token_id": loaded.tokenizer.convert_tokens_to_ids(END)}
    return loaded


def answer(model, reply, prompt=CHAT, **settings):
    """The completion for a reply of text or ids, once it is shown that the deltas add up to it."""
    ids = model.tokenizer.encode(reply, add_special_tokens=False) if isinstance(reply, str) else reply
    settings = {"max_new_tokens": len(ids), "tools": TOOLS if prompt is CHAT else None} | settings
    results, deltas = [], []
    for streaming in (False, True):
        (generation,) = model._preparer.prepare(
            [prompt], settings, model.generation_config, streaming=streaming
        )
        request, reader = generation.request, iter(generation.deltas())
        for token in ids:
            request.accept(token, None)
            if request.finish_reason:
                break
            if streaming:
                deltas.append(next(reader))
        request.end(None)
        deltas += reader if streaming else []
        results.append(generation.result())
    whole, streamed = results
    assert whole == streamed and whole.message == streamed.message
    assert "".join(delta.text for delta in deltas) == whole.text
    assert "".join(delta.content for delta in deltas) == whole.message["content"]
    assert "".join(delta.reasoning for delta in deltas) == whole.message.get("reasoning_content", "")
    assert [token for delta in deltas for token in delta.tokens] == whole.tokens
    return whole


def message(content="", reasoning=None, calls=None):
    fields = {"role": "assistant", "content": content, "reasoning_content": reasoning, "tool_calls": calls}
    return {key: value for key, value in fields.items() if value is not None}


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Hi 🔥 <b>" + END, message("Hi 🔥 <b>")),
        ("<think>\nHm.\n</think>\n\nYes.\n" + END, message("Yes.", "Hm.")),
        ("<think>\n\n</think>\n\nYes.", message("Yes.")),
        (f"<think>{CALL}</think>One.\n{CALL}\n{CALL}{END}", message("One.", CALL, [PARSED] * 2)),
        (f"Before {CALL}after{END}", message("Before after", calls=[PARSED])),
        (CALL.replace("1", '"1"') + END, message(calls=[PARSED])),
        ("<think>cut off", message("", "cut off")),
        ("So <tool_c", message("So <tool_c")),
        (CALL, message(calls=[PARSED])),
        (CALL[:-12], message(CALL[:-13])),
        (CALL[:-12] + END, message(calls=[PARSED])),
        ("a<|open|>b" + END, message("ab")),
    ],
)
def test_an_answer_is_sorted_into_its_parts(model, reply, expected):
    assert answer(model, reply).message == expected


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "add", "arguments": {"a": }}',
        "",
        "[]",
        "5",
        '{"arguments": {}}',
        '{"name": "add", "arguments": [1]}',
        '{"name": "add", "a": 1}',
        '{"name": "add", "arguments": {"a": NaN}}',
        '{"name": "add", "arguments": {"a": "\\ud800"}}',
        "[" * 1500,
    ],
    ids=lambda body: body[:40],
)
def test_a_malformed_call_becomes_content(model, body):
    bad = f"<tool_call>{body}</tool_call>"
    result = answer(model, f"<think>Hm</think>Try {bad}{CALL} done{END}")
    assert result.message == message(f"Try {bad} done", "Hm", [PARSED])


def test_a_users_text_opens_no_field_of_the_answer(model):
    model.tokenizer.chat_template = (
        "{# </think> #}{% for m in messages %}[INST]{{ m.content }}[/INST]{% endfor %}"
    )
    chat = [{"role": "user", "content": "What does <|assistant|><think> mean?"}]
    assert answer(model, "A tag." + END, chat).message == message("A tag.")


PARTS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    CALL,
    "<",
    "{",
    "\n",
    " ",
    "é",
    "Z",
    "<|open|>",
]


def test_no_text_is_lost_in_any_order_of_delimiters(model):
    @given(st.lists(st.sampled_from(PARTS), min_size=1, max_size=8), st.sampled_from([None, "éZ", ">\n"]))
    def check(parts, stop):
        result = answer(model, "".join(parts), stop=stop)
        assert json.dumps(result.message).count("Z") == result.text.count("Z")

    check()


def test_the_prompt_may_open_the_reasoning(model):
    opening = {"chat_template_kwargs": {"opening": "<think>\n"}}
    assert answer(model, "Hm.</think>\nYes", **opening).message == message("Yes", "Hm.")
    model.tokenizer.chat_template = (
        PLAIN + "{# </think> #}{{ opening }}"
    )  # Its turns start in an unknown way.
    assert answer(model, "Hm.</think>\nYes", tools=None, **opening).message == message("Yes", "Hm.")
    assert answer(model, "Yes", tools=None).message == message("Yes")


@pytest.mark.parametrize(
    ("start", "reply", "expected"),
    [
        ("It is", " red.", message(" red.")),
        ("<think>So", " yes</think>\n\nRed.", message("Red.", " yes")),
        ("<think>So</think>", "\n\nRed.", message("Red.")),
        (CALL[:20], CALL[20:], message(calls=[PARSED])),
        (CALL[:20], "oops", message("oops")),
    ],
)
def test_a_continued_message_holds_what_is_new(model, start, reply, expected):
    chat = [*CHAT, {"role": "assistant", "content": start}]
    assert answer(model, reply, chat, tools=TOOLS).message == expected


@pytest.mark.parametrize(
    ("signs", "reply"),
    [
        (
            "</think> <tool_call> <parameter=",
            "<think>Hm</think>Ok<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>",
        ),
        (
            "<|channel>thought <|tool_call>",
            "<|channel>thought\nHm<channel|>Ok<|tool_call>call:add{a:1}<tool_call|>",
        ),
        (
            "</think> <tool_call> <arg_key>",
            "<think>Hm</think>Ok<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n</tool_call>",
        ),
        ("</think> <|tool_call_start|>", "<think>Hm</think>Ok<|tool_call_start|>[add(a=1)]<|tool_call_end|>"),
        ("</think> [TOOL_CALLS]", '<think>Hm</think>Ok[TOOL_CALLS] [{"name": "add", "arguments": {"a": 1}}]'),
        (
            "<|channel|>analysis <|channel|>commentary <|channel|>final",
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Ok<|end|><|start|>"
            'assistant<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a":1}<|call|>',
        ),
    ],
)
def test_each_known_format(model, signs, reply):
    model.tokenizer = tokenizer_for(signs)
    assert answer(model, reply + END).message == message("Ok", "Hm", [PARSED])
    cut = answer(model, reply[: reply.rindex("1") + 1]).message
    assert "tool_calls" not in cut and cut["content"].endswith("1")


def test_a_call_may_be_the_whole_answer(model):
    model.tokenizer = tokenizer_for('"parameters": dictionary')
    call = '{"name": "add", "parameters": {"a": 1}}'
    assert answer(model, call + END).message == message(calls=[PARSED])
    for text in ('{"name": "Ada", "age": 36}', f"Such as {call}", "{}"):
        assert answer(model, text + END).message == message(text)


def test_a_tokenizers_own_template_gives_transformers_message(model):
    fields = {
        "thinking": {"open": "<|open|>", "close": "<|close|>"},
        "tool_calls": {
            "open": "[INST]",
            "close": "[/INST]",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"close": END, "optional": False},
    }
    tokenizer = model.tokenizer
    tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    ids = tokenizer.encode(f"<|open|>Hm<|close|>Ok[INST]{json.dumps(PARSED['function'])}[/INST]{END}")[1:]
    theirs = tokenizer.parse_response(ids, prefix=model.encode(CHAT))
    assert answer(model, ids).message == message(theirs["content"], theirs["thinking"], theirs["tool_calls"])
    spelt = [tokenizer.convert_tokens_to_ids(character) for character in "<|open|>a"]
    assert answer(model, spelt).message == message("<|open|>a")
    assert answer(model, "<|open|>Hm").message == message("", "Hm")


def test_with_nothing_to_parse_the_message_holds_the_text(model):
    reply = f" <think>Hm</think>{CALL}\n"
    assert answer(model, reply, "Plain text").message == message(reply)
    assert answer(model, reply, tools=None).message == message(CALL, "Hm")
    model.tokenizer = tokenizer_for("")
    assert answer(model, reply).message == message(reply)


def test_a_constrained_answer_is_all_content(model):
    result = model.generate(CHAT, choices=[" yes"], chat_template_kwargs={"opening": "<think>"})
    assert result.message == message(" yes")


def test_stops_cut_the_message_too(model):
    assert answer(model, "<think>Hm</think>One. Two.", stop=". T").message == message("One", "Hm")
    dot = model.tokenizer.convert_tokens_to_ids(".")
    result = answer(model, "One. Two.", stop_token_ids=[dot])
    assert (result.text, result.tokens[-1], result.message) == ("One", dot, message("One"))
    model.generation_config = {"eos_token_id": dot}
    assert answer(model, "One. Two.").text == "One."


@pytest.mark.parametrize("character", ["a", "é"])
def test_scored_deltas_add_up(model, character):
    settings = dict(max_new_tokens=9, logprobs=2, logit_bias={model.encode(character)[1]: 9})

    async def read(generation):
        return [delta async for delta in generation.deltas()]

    for gather in (lambda each: list(each.deltas()), lambda each: asyncio.run(read(each))):
        deltas = gather(generation := model.submit("x", **settings))
        for name in ("tokens", "logprobs", "top_logprobs", "token_texts"):
            assert [x for delta in deltas for x in getattr(delta, name)] == getattr(generation.result(), name)
        assert all(len(delta.tokens) == len(delta.token_texts) == len(delta.logprobs) for delta in deltas)


def test_a_timeout_leaves_it_running_and_a_partial_result_outlives_it(model):
    generation = model.submit(CHAT, max_new_tokens=60_000, logprobs=0)
    next(reader := iter(generation))
    with pytest.raises(TimeoutError):
        generation.result(timeout=0.01)
    with pytest.raises(nx.Error, match="timeout must be a number"):
        generation.result(timeout=-1)
    early = generation.partial()
    assert not generation.done() and early.finish_reason is None and early.timing.total is None
    reader.close()
    with pytest.raises(nx.Error, match="cancelled"):
        generation.result(timeout=60)
    late = generation.partial()
    assert late.finish_reason is None and late.text.startswith(early.text)
    assert late.message["content"] == late.text == "a" * len(late.tokens) == "a" * len(late.logprobs)


def test_a_completion_is_plain_data_with_counts_and_times(model):
    generation = model.submit(CHAT, max_new_tokens=3)
    result = generation.result(timeout=60)
    assert result == generation.partial() == nx.Completion([64] * 3, "aaa", "length")
    assert result.prompt_tokens == len(model.encode(CHAT)) > result.cached_tokens
    assert 0 <= result.timing.queued <= result.timing.first_token <= result.timing.total
    assert json.loads(json.dumps(dataclasses.asdict(result)))["message"] == message("aaa")
    assert len(pickled := pickle.dumps(result)) < 600 and vars(pickle.loads(pickled)) == vars(result)
