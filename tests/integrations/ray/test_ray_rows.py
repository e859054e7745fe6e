"""What the Ray Data stage's actor makes of a block."""

import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import ray
from two_nodes import wait_for

import nxgraph as nx
from nxgraph.integrations.ray.data import Generate
from nxgraph.integrations.ray.rows import Columns

pytestmark = pytest.mark.ray

SAMPLED = dict(seed=7, temperature=1.0)


def stage(model, prompt_column=None, id_column="id", setting_columns=None, output_prefix="", **settings):
    columns = Columns(
        prompt_column, id_column, setting_columns, output_prefix, {"max_new_tokens": 6} | settings
    )
    return Generate(SimpleNamespace(load=lambda: model), columns)


def table(rows):
    return pa.Table.from_struct_array(pa.array(rows))


def tokens(model, prompts, **settings):
    return [each.tokens for each in model.generate(prompts, **{"max_new_tokens": 6} | settings)]


def call(name, arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]}


def test_chats_lose_the_nulls_that_arrow_adds(model):
    ask, answer = {"role": "user", "content": "Go"}, {"role": "tool", "content": "done"}
    chats = [[ask], [ask, call("f", '{"city": "Oslo"}'), answer], [ask, call("g", '{"days": 2}'), answer]]
    given = table([{"messages": chat} for chat in chats])
    assert given.to_pylist()[1]["messages"] != chats[1]
    result = stage(model)(given)
    assert result["prompt_tokens"].to_pylist() == [len(model.encode(chat)) for chat in chats]
    assert result["tokens"].to_pylist() == tokens(model, chats)
    assert result.select(["messages"]) == given
    assert json.loads(result["message"][0].as_py()) == model.generate(chats[0], max_new_tokens=6).message


def test_json_text_keeps_nulls_order_and_types(model):
    ask, answer = {"role": "user", "content": "Go"}, {"role": "tool", "content": "done"}
    chat = [ask, call("f", {"b": None, "a": 1}), answer]
    rows = [{"messages": json.dumps(chat), "json_schema": '{"enum": [null]}'}, {"messages": "[{"}]
    good, bad = stage(model, setting_columns=["json_schema"])(table(rows)).to_pylist()
    assert (good["prompt_tokens"], good["text"]) == (len(model.encode(chat)), "null")
    assert "cannot read the column 'messages'" in bad["error"]


@pytest.mark.parametrize(
    ("name", "wrap"),
    [
        ("json_schema", lambda x: {"const": x}),
        ("tools", lambda x: [{"type": "function", "function": {"name": "f", "parameters": x}}]),
        ("chat_template_kwargs", lambda x: x),
        ("messages", lambda x: [{"role": "user", "content": "Go"}, call("f", x)]),
    ],
)
def test_an_object_that_other_rows_could_change_must_be_json_text(model, name, wrap):
    chat = [{"role": "user", "content": "Go"}]
    rows = [{"messages": chat, name: wrap(x)} for x in ({"a": 0.5, "b": 1}, {"b": 1, "a": 1})]
    alone, together = table(rows[1:]), table(rows)
    assert str(alone[name][0].as_py()) != str(together[name][1].as_py())
    run = stage(model, setting_columns=[] if name == "messages" else [name])
    for block in (alone, together):
        assert all("as JSON text" in error for error in run(block)["error"].to_pylist())


@pytest.mark.parametrize("type", [pa.list_(pa.int32()), pa.large_list(pa.uint16()), pa.list_(pa.int64(), 3)])
def test_token_ids_in_any_kind_of_list(model, type):
    prompts = [[1, 2, 3], [4, 5, 6]]
    result = stage(model, prompt_column="ids")(pa.table({"ids": pa.array(prompts, type)}))
    assert result["tokens"].to_pylist() == tokens(model, prompts)


def test_rays_own_column_types(cluster, model):
    ids, mixed = [np.array([1, 2, 3]), np.array([4])], ["abc", [1, 2], [{"role": "user", "content": "Go"}]]
    for prompts in (ids, ids[:1], mixed):
        (block,) = ray.get(
            ray.data.from_items([{"prompt": x} for x in prompts], override_num_blocks=1).to_arrow_refs()
        )
        assert stage(model)(block)["tokens"].to_pylist() == tokens(model, prompts)


def test_rows_have_settings_of_their_own(model):
    rows = [
        {"id": 0, "prompt": "a", "max_new_tokens": 3.0, "seed": 5},
        {"id": 1, "prompt": "a", "choices": ["yes", "no"]},
        {"id": 2, "prompt": "a", "logit_bias": {"9": 100.0}},
        {"id": 3, "prompt": "a"},
    ]
    names = ["max_new_tokens", "seed", "choices", "logit_bias", "top_k"]
    result = stage(model, setting_columns=names, **SAMPLED)(table(rows)).to_pylist()
    assert result[0]["tokens"] == model.generate("a", max_new_tokens=3, seed=5, temperature=1).tokens
    assert result[1]["text"] in ("yes", "no")
    assert result[2]["tokens"] == [9] * 6
    assert result[3]["tokens"] == tokens(model, ["a"] * 4, **SAMPLED)[3]


@pytest.mark.parametrize(
    "ids", [[3, 1, 2**62], [-1, 1, -2], ["a", "b", "c"], [b"a", b"b", b"c"], [0.5, 1.0, 2.0]]
)
def test_a_seeded_row_draws_by_its_id(model, ids):
    run, given = stage(model, **SAMPLED), pa.table({"id": ids, "prompt": ["same"] * 3})
    together = run(given)["tokens"].to_pylist()
    assert len(set(map(tuple, together))) == 3
    assert [run(given.slice(n, 1))["tokens"][0].as_py() for n in range(3)] == together


def test_a_bad_row_fails_alone_and_changes_no_type(model):
    bad = {
        "exactly one prompt": {"id": 1},
        "exactly one prompt, in": {"id": 1, "prompt": "a", "messages": [{"role": "user", "content": "a"}]},
        "the prompt is empty": {"id": 1, "prompt": ""},
        "more than the limit": {"id": 1, "prompt": "x" * 300_000},
        "temperature must be": {"id": 1, "prompt": "a", "temperature": math.nan},
        "has no 'id'": {"prompt": "a"},
        'a dict with a "role"': {"id": 1, "messages": [{"content": "a"}]},
    }
    run = stage(model, setting_columns=["temperature"], logprobs=2, prompt_logprobs=1, **SAMPLED)
    given = table([{"id": 0, "prompt": "abc"}, *bad.values()])
    result = run(given)
    assert result.schema == run(given.slice(1)).schema == run(given.slice(0, 0)).schema
    good, *failed = result.to_pylist(maps_as_pydicts="strict")
    expected = model.generate("abc", max_new_tokens=6, logprobs=2, prompt_logprobs=1, **SAMPLED)
    for name in ("text", "tokens", "logprobs", "top_logprobs", "prompt_logprobs", "prompt_top_logprobs"):
        assert good[name] == getattr(expected, name)
    assert good["error"] is None
    for cause, row in zip(bad, failed, strict=True):
        assert cause in row["error"] and row["text"] is None and row["tokens"] is None


@pytest.mark.parametrize(
    ("row", "settings", "cause", "remedy"),
    [
        ({"question": "a"}, {}, "choose prompt_column= from question", dict(prompt_column="question")),
        ({"prompt": "a", "text": "b"}, {}, "would replace the column 'text'", dict(output_prefix="new_")),
        ({"prompt": "a", "choices": ["b"]}, {}, "named like settings", dict(setting_columns=[])),
        ({"prompt": "a"}, SAMPLED, "no column is named 'id'", dict(id_column="prompt")),
    ],
)
def test_a_mistake_in_the_call_ends_the_job(model, row, settings, cause, remedy):
    with pytest.raises(nx.Error, match=cause):
        stage(model, **settings)(table([row]))
    (result,) = stage(model, **settings, **remedy)(table([row])).to_pylist()
    assert row.items() <= result.items()
    assert len(result[remedy.get("output_prefix", "") + "tokens"]) == 6


def test_a_broken_model_is_not_a_block_of_bad_rows(folder):
    with nx.load(folder) as model:
        run = stage(model)
    with pytest.raises(nx.Error, match="closed"):
        run(table([{"prompt": "a"}]))


def test_other_blocks_fill_the_batch_while_one_waits_for_a_long_row(folder):
    with nx.load(folder, max_batch=4, draft=None) as model, ThreadPoolExecutor(4) as threads:
        run, sizes, go = stage(model, setting_columns=["max_new_tokens"]), [], threading.Event()
        submit, submitted = model.submit, []
        model.submit = lambda *args, **settings: (submit(*args, **settings), submitted.append(1))[0]
        blocks = [
            pa.table({"prompt": [[1]] * 8, "max_new_tokens": [4] * 7 + [last]}) for last in (24, 4, 4, 4)
        ]
        with model.engine.watching(lambda batch: (go.wait(), sizes.append(len(batch.chunks)))):
            try:
                results = [threads.submit(run, blocks[0])]
                wait_for(lambda: len(submitted) == 8)
                results += [threads.submit(run, block) for block in blocks[1:]]
                wait_for(lambda: len(submitted) == 32)
            finally:
                go.set()
            assert [len(each.result()) for each in results] == [8] * 4
    # The 148 tokens take 37 full steps. Only the first step and the last rows' four may have room.
    assert len(sizes) <= 37 + 1 + 4
