"""Constrained output from random models, judged by jsonschema, re and lark."""

import datetime
import enum
import json
import re
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal

import chats
import jsonschema
import lark
import llguidance
import matrix
import numpy as np
import pydantic
import pytest
import tiny
from folders import CONFIG, write_tokenizer

import nxgraph as nx
from nxgraph.api import settings
from nxgraph.api.constraints import matching
from nxgraph.api.text.frozen_tokenizer import FrozenTokenizer
from nxgraph.engine.request import Request, SamplingParams
from nxgraph.runner.compiled import Compiled

VOCAB_SIZE = 400  # Every tokenizer here is smaller.
INTEGER = {"type": "integer", "minimum": -17, "exclusiveMaximum": 120}
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 1, "maxLength": 4},
        "age": INTEGER,
        "tags": {"type": "array", "items": {"enum": ["é", None, 1.5, "a\n"]}, "maxItems": 2},
        "friend": {"anyOf": [{"$ref": "#/$defs/id"}, {"type": "boolean"}]},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
    "$defs": {"id": {"type": "string", "pattern": r"^[a-f]\d$"}},
}
SUMS = """
start: term ("+" term)?
term: NUMBER | "(" start ")"  // a comment with %json
NUMBER: /[0-9]{1,2}/
"""
CHOICES = ["yes", "yes please", " a", "日本", "<|open|>", "<think>", '" | /.*/ | "\\', "\x00\x7f\n"]
CASES = [
    dict(json_schema=PERSON),
    dict(json_schema=json.dumps(INTEGER)),
    dict(regex=r" ?\w{1,3}/[é-ü😀]{2}\d?"),
    dict(regex=r".{3}"),
    dict(choices=CHOICES),
    dict(grammar=SUMS),
]


def satisfies(text, json_schema=None, regex=None, choices=None, grammar=None):
    if json_schema is not None:
        schema = json.loads(json_schema) if isinstance(json_schema, str) else json_schema
        validator = jsonschema.Draft202012Validator
        return validator(schema, format_checker=validator.FORMAT_CHECKER).is_valid(json.loads(text))
    if regex is not None:
        return re.fullmatch(regex, text, re.ASCII)
    return text in choices if choices else lark.Lark(grammar).parse(text)


def sample(model, count, prompt="a", **options):
    """`count` completions of each case in one batch. Those that end with "stop" must be valid."""
    cases = CASES * count
    lists = {
        name: [case.get(name) for case in cases] for name in ("json_schema", "regex", "choices", "grammar")
    }
    options = dict(temperature=1, seed=0, max_new_tokens=100) | options
    found = model.generate([prompt] * len(cases), **lists, **options)
    stopped = [
        (each.text, case) for each, case in zip(found, cases, strict=True) if each.finish_reason == "stop"
    ]
    assert [(text, case) for text, case in stopped if not satisfies(text, **case)] == []
    assert len(stopped) >= 0.9 * len(cases)
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("constraints"), chats.make_tokenizer()
    eos = tokenizer.convert_tokens_to_ids(["</s>", "<|close|>"])
    tiny.save(folder, **tiny.LLAMA | dict(vocab_size=VOCAB_SIZE, eos_token_id=eos))
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def shared(folder):
    with nx.load(folder) as model:
        yield model


@pytest.fixture
def model(shared):
    before = dict(shared.generation_config)
    yield shared
    shared.generation_config.clear()
    shared.generation_config.update(before)


def token(model, text):
    return model.tokenizer.convert_tokens_to_ids(text)


def test_hundreds_of_samples_are_valid(model):
    found = sample(model, 60)
    assert {each.text for each in found[4 :: len(CASES)]} >= {"yes", "yes please", " a"}
    assert len({each.text for each in found}) > 200


def test_a_constraint_compiles_no_program(model, monkeypatch):
    model.generate("a", max_new_tokens=4, min_new_tokens=4)
    monkeypatch.setattr(Compiled, "build", None)
    assert re.fullmatch("[0-9]{3}", model.generate("a", regex="[0-9]{3}").text)


def test_choices_stay_text(model):
    found = model.generate(["a"] * len(CHOICES), choices=[[choice] for choice in CHOICES])
    assert [each.text for each in found] == CHOICES


def test_the_text_of_a_stop_token_is_no_part_of_the_output(model):
    stop = token(model, "x")
    found = model.generate("a", regex="[0-9]{2,}", stop_token_ids=[stop], logit_bias={stop: 100})
    assert re.fullmatch("[0-9]{2}", found.text) and found.tokens[2:] == [stop]
    model.generation_config["eos_token_id"] = stop
    assert model.generate("a", regex="[0-9]{2,}", logit_bias={stop: 100}) == found


@matrix.parametrize(["metaspace"], kind=["metaspace", "prepend", "unigram"])
def test_sentencepiece_with_and_without_text_before(folder, kind):
    tokenizer = chats.make_tokenizer(kind)
    with nx.load(folder, tokenizer=tokenizer) as model:
        model.generation_config["eos_token_id"] = tokenizer.eos_token_id
        spaces = dict.fromkeys(tokenizer.convert_tokens_to_ids(["▁", "▁a"]), 4)
        for prompt in ("a", [tokenizer.bos_token_id], [token(model, "<0xE6>")], np.ones((2, 36), np.float32)):
            assert " a" in {each.text for each in sample(model, 15, prompt, logit_bias=spaces)}


def test_a_tokenizer_of_whole_words(tmp_path):
    tiny.save(tmp_path, **tiny.LLAMA)
    with nx.load(write_tokenizer(tmp_path)) as model:
        assert model.generate("a", choices=[" b c"]).text == " b c"
        with pytest.raises(nx.Error, match="choices"):
            model.generate("a", choices=["xyz"])


def test_no_other_setting_breaks_a_constraint(model):
    sample(model, 8, min_new_tokens=20)
    sample(model, 8, ignore_eos=True)
    stops = [token(model, "7"), token(model, "[INST]")]
    found = sample(model, 8, stop_token_ids=stops, logit_bias=dict.fromkeys([*stops, VOCAB_SIZE - 1], 30))
    assert not any("7" in each.text for each in found)
    noise = np.random.default_rng(0).normal
    sample(model, 8, logits_processor=lambda _, logits: noise(size=len(logits)), top_k=3, top_p=0.8)
    model.generation_config.update(stop_strings=['"', "e"], suppress_tokens=[token(model, "1")])
    model.generation_config.update(forced_eos_token_id=token(model, "</s>"))
    assert model.generate("a", regex="[12]{3}e", max_new_tokens=4).text == "222e"
    assert model.generate("a", regex="2{3}", max_new_tokens=2).finish_reason == "length"
    model.generation_config.clear()
    sample(model, 8)


def test_the_host_chooses_as_the_graph_does(model):
    options = dict(top_p=0.9, repetition_penalty=1.2)
    on_host = sample(model, 5, logits_processor=lambda _, logits: logits, **options)
    assert on_host == sample(model, 5, **options)


@pytest.mark.parametrize("more", [{}, dict(temperature=1), dict(presence_penalty=1)], ids=str)
def test_a_dead_end_fails_only_its_own_request(model, more):
    alone = model.generate("a", seed=1, max_new_tokens=9, **more)
    model.generation_config["suppress_tokens"] = [0]  # It is "!", which the sampler takes if all are banned.
    options = dict(regex=["a!", "b!?", None], seed=[1] * 3, max_new_tokens=9, return_errors=True)
    failed, ended, other = model.generate(["a"] * 3, **options, **more)
    assert isinstance(failed, nx.Error) and re.search("allow no (next )?token", str(failed))
    assert (ended.text, ended.finish_reason, other) == ("b", "stop", alone)


@matrix.parametrize(["lookup", "model"], how=["lookup", "model", "self", "preempted", "portable"])
def test_drafts_preemption_and_backends_change_no_result(folder, model, tmp_path, how):
    tiny.save(tmp_path, **tiny.LLAMA | dict(vocab_size=VOCAB_SIZE - 20), seed=1)
    chats.make_tokenizer().save_pretrained(tmp_path)
    options = dict(
        lookup=dict(draft="lookup"),
        model=dict(draft=tmp_path),
        self=dict(draft="self"),
        preempted=dict(max_length=128, kv_tokens=128),
        portable=dict(kernels=False, tp=2),
    )
    repeats = dict(regex="(ab,){9}(cd?){4,9}", temperature=1, seed=2)
    with nx.load(folder, **options[how]) as other:
        for more in ({}, dict(frequency_penalty=0.2)):
            assert sample(other, 2, "a" * 14, **more) == sample(model, 2, "a" * 14, **more)
            assert other.generate("ab,ab,c", **repeats, **more) == model.generate(
                "ab,ab,c", **repeats, **more
            )


def test_streams_from_threads_share_one_compiler(folder, monkeypatch):
    made, compile_ = [], matching._Compiler._compile
    monkeypatch.setattr(matching._Compiler, "_compile", lambda *a: made.append(a[0]) or compile_(*a))
    with nx.load(folder) as model, ThreadPoolExecutor(4) as threads:
        texts = threads.map(lambda n: "".join(model.stream("a", regex=f"😀{{{n}}}")), range(1, 5))
        assert list(texts) == ["😀" * n for n in range(1, 5)]
        model.generate(["a"] * 8, json_schema=PERSON, max_new_tokens=2)
    assert len(made) == 5 and len(set(made)) == 1


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"]
    born: datetime.date


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"]
    fed: datetime.datetime


class Home(pydantic.BaseModel, extra="forbid"):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")


def test_a_pydantic_class(model):
    found = model.generate(["a"] * 30, json_schema=Home, temperature=1, seed=0, max_new_tokens=200)
    assert {Home.model_validate_json(each.text).pet.kind for each in found} == {"cat", "dog"}


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Node(pydantic.BaseModel):
    colour: Colour = Colour.RED
    code: Annotated[str, pydantic.StringConstraints(pattern=r"^[A-Z]{2}\d+$", max_length=4)]
    step: Annotated[float, pydantic.Field(gt=0, le=3, multiple_of=0.1)] | None
    grid: Annotated[list[tuple[bool, Literal[1, "a"]]], pydantic.Field(max_length=2)]
    id: uuid.UUID | None = None
    child: "Node | None" = None


def test_a_recursive_pydantic_class_gets_no_extra_keys(model):
    found = model.generate(["a"] * 30, json_schema=Node, temperature=1, seed=0, max_new_tokens=250)
    stopped = [each.text for each in found if each.finish_reason == "stop"]
    nodes = [Node.model_validate_json(text, extra="forbid") for text in stopped]
    assert len(nodes) >= 20 and any(node.child for node in nodes) and any(node.step for node in nodes)


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"


class Branch(pydantic.BaseModel):
    kind: Literal["branch"] = "branch"
    child: "Leaf | Branch" = pydantic.Field(discriminator="kind", description="What it holds")


def test_a_recursive_union_gets_its_tags_although_they_have_defaults(model):
    found = model.generate(["a"] * 20, json_schema=Branch, temperature=1, seed=0, max_new_tokens=200)
    stopped = [each.text for each in found if each.finish_reason == "stop"]
    assert {Branch.model_validate_json(text).child.kind for text in stopped} == {"leaf", "branch"}


@pytest.fixture(scope="module")
def makers():
    return matching.Constraints(FrozenTokenizer(chats.make_tokenizer()), VOCAB_SIZE)


def start(makers, **given):
    return makers.of(Request([5], SamplingParams(eos=(VOCAB_SIZE - 1,))), given)


def encode(text):
    return chats.make_tokenizer().encode(text, add_special_tokens=False)


def allows(constraint, text):
    ids = encode(text)
    return constraint.num_valid(ids) == len(ids) and not constraint.forbidden(ids)[-1]


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"properties": {"a": INTEGER}}, '{"a": 1, "b":null}', r'{"a": 1, "\u0061": null}'),
        ({"properties": {"a": INTEGER}}, '{"a": 1}', '{"a": 1, "a": null}'),
        ({"properties": {"/": INTEGER}}, '{"/": 1}', r'{"/": 1, "\/": null}'),
        ({"properties": {"x-guidance": {"const": {"$ref": "a"}}}}, '{"x-guidance": {"$ref": "a"}}', " {}"),
        ({"type": "array", "items": {"$ref": "#", "deprecated": True}}, "[[]]", "[1]"),
        (True, "[1, 2]", "[1,  2]"),
        ({"format": "date"}, '"2000-02-29"', '"1900-02-29"'),
        ({"format": "date"}, '"2024-02-29"', '"2023-02-29"'),
        ({"format": "date"}, '"0001-12-31"', '"0000-12-31"'),
        ({"format": "time"}, '"10:00:59Z"', '"10:00:60Z"'),
        ({"format": "date-time"}, '"2023-02-28T10:00:00Z"', '"2023-02-29T10:00:00Z"'),
        ({"format": "hostname"}, '"a.b"', json.dumps("a." * 127 + "a")),
        ({"exclusiveMinimum": 0, "maximum": 0.1}, "0.001", "0"),
        ({"exclusiveMinimum": -1, "exclusiveMaximum": 0}, "-0.5", "-0"),
        ({"type": "integer", "exclusiveMinimum": 0, "exclusiveMaximum": 2}, "1", "0"),
        ({"exclusiveMaximum": 1}, "0.9990", "0." + "9" * 20),
        ({"exclusiveMinimum": 2.5, "minimum": 0}, "2.501", "2.5" + "0" * 20 + "1"),
        ({"type": "integer", "maximum": 2**63 - 1}, str(2**53 - 1), str(2**63)),
        ({"pattern": r"^[^\x00-\x1f]\\a$"}, r'"b\\a"', r'"\n\\a"'),
        ('\ufeff{\r\n"type": "null"}', "null", "1"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_llguidance_alone_would_let_through(makers, schema, valid, invalid):
    assert allows(start(makers, json_schema=schema), valid)
    assert not allows(start(makers, json_schema=schema), invalid)


def test_a_request_that_exhausts_the_shared_lexer_spoils_no_other(monkeypatch):
    limits = llguidance.LLParserLimits(max_lexer_states=150)
    monkeypatch.setattr(llguidance, "LLParserLimits", lambda **_: limits)
    makers = matching.Constraints(FrozenTokenizer(chats.make_tokenizer()), VOCAB_SIZE)
    long, short = (start(makers, regex="x{1000}|y{9}") for _ in range(2))
    short.accept(*encode("y"))
    with pytest.raises(nx.Error, match=r"the output cannot follow regex: it is too complex"):
        for each in encode("x" * 1000):
            long.accept(each)
    assert [short.accept(each) for each in encode("y" * 8)] == [False] * 7 + [True]
    assert allows(start(makers, regex="x{1000}|y{9}"), "y" * 9)


def chain(length, wrap=lambda schema: schema):
    links = {str(n): wrap({"$ref": f"#/$defs/{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


def rules(length, name="r"):
    return (
        f"start: {name}0\n"
        + "".join(f'{name}{n}: "a" {name}{n + 1}? | "b"\n' for n in range(length))
        + (f'{name}{length}: "a"')
    )


def optional_keys(count):
    return {"type": "object", "properties": {f"k{n}": {"type": "integer"} for n in range(count)}}


def test_an_object_at_the_limit_of_optional_keys_works(makers):
    assert allows(start(makers, json_schema=optional_keys(400)), '{"k0": 1, "k399": 2, "other": 3}')


def test_a_grammar_that_is_slow_to_compile_is_never_compiled_while_generating(monkeypatch):
    makers = matching.Constraints(FrozenTokenizer(chats.make_tokenizer()), VOCAB_SIZE)
    with monkeypatch.context() as slow:
        slow.setattr(matching, "_MAX_SECONDS", -1)
        faulty, other = (start(makers, regex="x{40}" + "a?" * 900 + "|y{9}") for _ in range(2))
    monkeypatch.setattr(matching._Compiler, "_compile", None)
    with pytest.raises(nx.Error, match="too complex"):
        for each in encode("x" * 40 + "a" * 9):
            faulty.accept(each)
    assert allows(other, "y" * 9)


@pytest.mark.parametrize("more", [{}, dict(presence_penalty=1)], ids=str)
def test_a_slow_mask_fails_only_its_own_request(model, monkeypatch, more):
    alone = model.generate("a", max_new_tokens=9, **more)
    monkeypatch.setattr(matching, "_MAX_SECONDS", -1)
    options = dict(grammar=['start: start start | "a"', None], max_new_tokens=9, return_errors=True)
    failed, other = model.generate(["a"] * 2, **options, **more)
    assert isinstance(failed, nx.Error) and "so ambiguous" in str(failed) and other == alone


def test_chains_at_the_limits_do_not_overflow_the_stack(makers):
    cases = [dict(json_schema=chain(798)), dict(grammar=rules(1498)), dict(grammar=rules(998, "R"))]
    cases += [dict(json_schema=chain(399, lambda schema: {"items": schema}))]
    cases += [dict(json_schema=chain(399, lambda schema: {"anyOf": [schema, False]}))]
    cases += [dict(json_schema=chain(399, lambda schema: {"additionalProperties": schema}))]
    with ThreadPoolExecutor(1) as thread:
        assert not any(thread.map(lambda given: start(makers, **given).forbidden([]).all(), cases))


REFUSED = [
    (dict(json_schema="{"), "not valid JSON"),
    (dict(json_schema="[]"), "must be a JSON object"),
    (dict(json_schema=dict), "must be a dict, JSON text or a pydantic class"),
    (dict(json_schema={"const": {1}}), "cannot be written as JSON"),
    (dict(json_schema={"minimum": float("nan")}), "not valid JSON"),
    (dict(json_schema={"type": "strng"}), "not supported: Invalid type: strng$"),
    (dict(json_schema={"uniqueItems": True}), "uniqueItems"),
    (dict(json_schema={"format": "colour"}), "Unknown format: colour"),
    (dict(json_schema={"oneOf": [{"type": "integer"}, {"type": "number"}]}), "use anyOf"),
    (dict(json_schema={"x-guidance": {"lenient": True}, "not": {}}), "x-guidance"),
    (dict(json_schema={"items": {"$ref": "other.json"}}), "must start with #"),
    (dict(json_schema={"$ref": "#/other/a", "other": {"a": {"minProperties": 2}}}), "minProperties"),
    (dict(json_schema={"dependencies": {"a": ["b"]}}), "dependencies"),
    (dict(json_schema={"enum": [2**53 + 1]}), "are exact"),
    (dict(json_schema={"const": 11.363831776059241}), "15 digits"),
    (dict(json_schema={"enum": ["a\x01"]}), "control character"),
    (dict(json_schema={"pattern": r"^a\x01$"}), "control character"),
    (dict(json_schema={"minimum": 2, "maximum": 1, "type": "integer"}), "Unsatisfiable"),
    (dict(json_schema={"title": "a" * 100_000}), "the limit is 100,000"),
    (dict(json_schema="[" * 90_000), "nested too deeply"),
    (dict(json_schema=chain(799)), "801 objects that contain a .ref, and the limit is 800"),
    (dict(json_schema={"pattern": "x" * 99 + "a?" * 40_000}), "characters of patterns"),
    (
        dict(json_schema={"anyOf": [{"pattern": f"{n}" + "a?" * 700} for n in range(3)]}),
        "2,100 groups and rep",
    ),
    (dict(json_schema={"patternProperties": {f"^{n}$": {} for n in range(101)}}), "101 patterns"),
    (dict(json_schema=chain(12, lambda ref: {"allOf": [ref, ref], "pattern": "a"})), "4,095 patterns"),
    (
        dict(json_schema=chain(12, lambda ref: {"allOf": [{"items": ref}] * 2, "enum": ["a"]})),
        "for one value",
    ),
    (
        dict(json_schema=chain(17, lambda ref: {"prefixItems": [ref | {"type": "array"}] * 2})),
        "schemas to merge",
    ),
    (dict(json_schema={"$ref": "#/$defs/missing"}), "be a path in the schema"),
    (
        dict(json_schema={"items": {"$id": "a"} | chain(5, lambda x: {"allOf": [x, x], "const": 1})}),
        "31 patt",
    ),
    (dict(json_schema=optional_keys(401)), "401 optional keys"),
    (dict(json_schema={"required": list(map(str, range(2001)))}), "2,001 keys"),
    (dict(regex="(|a)" * 2001), "2,001 groups and repetitions"),
    (dict(grammar="start: /" + "a?" * 2001 + "/"), "2,001 groups and repetitions"),
    (dict(grammar="start: T\nT: " + '"a"? ' * 2001), "written out"),
    (dict(grammar='start: T\nT: "b"\n\n  | ' + "/a|/ " * 2001), "written out"),
    (
        dict(grammar="start: A0\n" + "".join(f"A{n}: A{n + 1} A{n + 1}\n" for n in range(14)) + "A14: /a?/"),
        "written out",
    ),
    (dict(grammar='start: A\nA: "a" A'), "refer to themselves"),
    (dict(grammar="start: " + '"a"? ' * 6000), "6,001 symbols"),
    (dict(grammar="start: T\nT: /a+/ & /.{2}/"), "uses &"),
    (dict(regex="("), "regex is invalid"),
    (dict(regex="(?=a)a"), "look-around"),
    (dict(regex="a\\"), "lone backslash"),
    (dict(regex="a" * 10_001), "the limit is 10,000"),
    (dict(regex=re.compile("a")), "must be a string"),
    (dict(choices=[]), "one or more strings"),
    (dict(choices="yes"), "one or more strings"),
    (dict(choices=["\ud800"]), "surrogate"),
    (dict(grammar="start: missing"), "missing"),
    (dict(grammar="start: <[5]>"), "names a token"),
    (dict(grammar="start: %json {}"), "%json"),
    (dict(grammar="start: a\na[max_tokens=2]: /a+/"), "max_tokens"),
    (dict(grammar=rules(1499)), "the limit is 1,500"),
    (dict(regex="a", choices=["a"]), "cannot be used together"),
    (dict(regex="a", stop="b"), "stop cannot be used with regex"),
]


@pytest.mark.parametrize(("given", "message"), REFUSED, ids=lambda value: str(value)[:40])
def test_refusals_need_no_model_and_come_before_anything_runs(model, given, message):
    with pytest.raises(nx.Error, match=message):
        settings.check(given)
    with pytest.raises(nx.Error, match=message):
        model.submit("a", **given)


def test_refusals_that_need_a_model(model):
    with pytest.raises(nx.Error, match="no text can satisfy it"):
        model.submit("a", grammar="start: start")
    with nx.from_config(CONFIG) as bare, pytest.raises(nx.Error, match="no tokenizer"):
        bare.submit([1], regex="a")
