"""/v1/chat/completions gives the library's results."""

import json

import jsonschema
import numpy as np
import openai
import pydantic
import pytest
from chats import PLAIN
from serving import CHAT, TEMPLATE

PARAMETERS = {
    "$defs": {"digit": {"type": "integer", "minimum": 0, "maximum": 9}},
    "type": "object",
    "properties": {"a": {"$ref": "#/$defs/digit"}, "b": {"enum": ['", "arguments": }', "é"]}},
    "required": ["a", "b"],
    "additionalProperties": False,
}
ADD = {"function": {"parameters": PARAMETERS, "name": "add"}, "type": "function"}
NOW = {"type": "function", "function": {"name": "now"}}
CALL = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'


def calls(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]


def chat(server, messages=CHAT, **fields):
    """The choices, once it is shown that the client's own sum of the stream equals them."""
    completions = server.client.chat.completions
    whole = completions.create(model="tiny", messages=messages, extra_body=fields)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in completions.create(model="tiny", messages=messages, extra_body=fields, stream=True):
        state.handle_chunk(chunk)
    for ours, streamed in zip(whole.choices, state.current_completion_snapshot.choices, strict=True):
        assert (ours.message.content or "") == streamed.message.content
        assert ours.message.model_extra.get("reasoning_content") == streamed.message.model_extra.get(
            "reasoning_content"
        )
        assert (calls(ours.message), ours.finish_reason) == (calls(streamed.message), streamed.finish_reason)
        assert (ours.logprobs and ours.logprobs.content) == (streamed.logprobs and streamed.logprobs.content)
    return whole.choices


@pytest.fixture
def says(model, hook):
    """A function that makes the model give an answer, and then its EOS."""

    def says(text, messages=CHAT, **settings):
        ids = model.tokenizer.encode(text + "</s>", add_special_tokens=False)
        start = len(model.encode(messages, **settings))
        hook(lambda tokens, logits: 1e4 * (np.arange(len(logits)) == ids[len(tokens) - start]))

    return says


@pytest.fixture
def template(model):
    yield lambda text: setattr(model.tokenizer, "chat_template", text)
    model.tokenizer.chat_template = TEMPLATE


def assert_answers_as(model, server, messages, fields, expected_messages=CHAT, **settings):
    expected = model.generate(expected_messages, max_new_tokens=3, logprobs=0, **settings)
    (choice,) = chat(server, messages, max_tokens=3, logprobs=True, **fields)
    assert [each.logprob for each in choice.logprobs.content] == expected.logprobs


def test_sampled_choices_with_logprobs(model, server):
    expected = model.generate([CHAT] * 2, seed=3, temperature=1, max_new_tokens=20, logprobs=2)
    choices = chat(
        server, n=2, seed=3, temperature=1, max_completion_tokens=20, logprobs=True, top_logprobs=2
    )
    for choice, theirs in zip(choices, expected, strict=True):
        assert choice.message.content == theirs.message["content"]
        entries = choice.logprobs.content
        assert [bytes(entry.bytes).decode() for entry in entries] == theirs.token_texts
        assert [entry.logprob for entry in entries] == theirs.logprobs
        tops = [[each.logprob for each in entry.top_logprobs] for entry in entries]
        assert tops == [list(top.values()) for top in theirs.top_logprobs]


def test_a_chat_runs_to_the_end_of_the_context(model, server):
    messages = [{"role": "user", "content": "x" * 1700}]
    response = server.client.chat.completions.create(
        model="tiny", messages=messages, extra_body={"ignore_eos": True}
    )
    assert (response.usage.total_tokens, response.choices[0].finish_reason) == (model.max_length, "length")


def test_the_developer_is_the_system_and_parts_are_text(model, server):
    parts = [{"type": "text", "text": "Be "}, {"type": "text", "text": "<|close|>"}]
    plain = [{"role": "system", "content": "Be <|close|>"}, *CHAT]
    assert_answers_as(model, server, [{"role": "developer", "content": parts}, *CHAT], {}, plain)


def test_harmless_fields_change_nothing(model, server):
    fields = dict(
        user="u", metadata={"a": "b"}, store=False, modalities=["text"], service_tier="auto", stop=None
    )
    assert_answers_as(model, server, CHAT, fields | dict(tools=[], response_format={"type": "text"}))


def test_template_variables_and_reasoning_effort(model, server, template):
    brief = {"chat_template_kwargs": {"enable_thinking": False}}
    assert_answers_as(model, server, CHAT, brief, **brief)
    assert_answers_as(model, server, CHAT, {"reasoning_effort": "none"}, **brief)
    template("{{ reasoning_effort }}" + PLAIN)
    low = {"reasoning_effort": "low"}
    assert_answers_as(model, server, CHAT, low, chat_template_kwargs=low)


def test_tools_reach_the_template_as_they_were_sent(model, server):
    assert_answers_as(model, server, CHAT, {"tools": [ADD, NOW]}, tools=[ADD, NOW])
    assert_answers_as(model, server, CHAT, {"tools": [ADD, NOW], "tool_choice": "none"})
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [NOW]}}
    assert_answers_as(model, server, CHAT, {"tools": [ADD, NOW], "tool_choice": allowed}, tools=[NOW])


@pytest.mark.parametrize("parallel", [True, False])
def test_reasoning_content_and_calls(server, says, parallel):
    says(f"<think>Hm 🔥</think>So.{CALL}{CALL.replace('1', '2')}", tools=[ADD])
    (choice,) = chat(server, tools=[ADD], parallel_tool_calls=parallel, logprobs=True)
    assert (choice.message.reasoning_content, choice.message.content) == ("Hm 🔥", "So.")
    assert calls(choice.message) == [("add", {"a": 1}), ("add", {"a": 2})][: 1 + parallel]
    assert len({call.id for call in choice.message.tool_calls}) == 1 + parallel
    assert choice.finish_reason == "tool_calls"


def test_an_answer_can_be_sent_back_with_its_tools_result(model, server):
    create = dict(model="tiny", tools=[NOW], tool_choice="required", messages=CHAT)
    with server.client.chat.completions.stream(**create) as stream:
        streamed = stream.get_final_completion().choices[0].message
    whole = server.client.chat.completions.create(**create).choices[0].message
    assert whole.content is None
    for message in (whole, whole.model_dump(), streamed):
        result = {"role": "tool", "tool_call_id": whole.tool_calls[0].id, "content": "noon"}
        called = {"role": "assistant", "tool_calls": [{"function": {"name": "now", "arguments": {}}}]}
        assert_answers_as(model, server, [*CHAT, message, result], {}, [*CHAT, called, result])


@pytest.mark.parametrize(
    ("fields", "content"),
    [
        ({"content": None}, ""),
        ({"content": None, "refusal": "No."}, "No."),
        ({"content": "So.", "annotations": [{}], "provider_specific_fields": {"refusal": None}}, "So."),
    ],
)
def test_an_answer_from_another_server_can_be_sent_back(model, server, fields, content):
    sent, meant = ([*CHAT, {"role": "assistant"} | each, *CHAT] for each in (fields, {"content": content}))
    assert_answers_as(model, server, sent, {}, meant)


class Place(pydantic.BaseModel):
    name: str
    height: float | None


class Trip(pydantic.BaseModel):
    to: Place
    days: int = pydantic.Field(le=9)


@pytest.mark.parametrize(
    ("changes", "is_valid"),
    [
        ({}, True),
        ({"to": {"height": 1e-7, "name": ""}}, True),
        ({"days": 10}, False),
        ({"to": {"name": "a"}}, False),
        ({"other": 1}, False),
    ],
)
def test_a_free_call_of_a_strict_tool_is_content_unless_it_is_valid(server, says, changes, is_valid):
    tools = [openai.pydantic_function_tool(Trip)]
    arguments = {"to": {"name": 'é"\n', "height": None}, "days": 2} | changes
    call = json.dumps({"name": "Trip", "arguments": arguments}, ensure_ascii=False)
    says(f"So.<tool_call>{call}</tool_call>", tools=tools)
    (choice,) = chat(server, tools=tools)
    message = (
        server.client.chat.completions.parse(model="tiny", messages=CHAT, tools=tools).choices[0].message
    )
    if is_valid:
        assert (choice.message.content, choice.finish_reason) == ("So.", "tool_calls")
        assert message.tool_calls[0].function.parsed_arguments == Trip(**arguments)
    else:
        assert (message.content, message.tool_calls, choice.finish_reason) == (f"So.\n{call}", None, "stop")


def test_a_call_of_a_tool_that_is_not_allowed_is_content(server, says):
    says(CALL, tools=[NOW])
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [NOW]}}
    (choice,) = chat(server, tools=[ADD, NOW], tool_choice=allowed)
    assert (json.loads(choice.message.content)["name"], choice.message.tool_calls) == ("add", None)


def test_a_required_call_follows_its_schema(server):
    strict = ADD | {"function": ADD["function"] | {"strict": True}}
    fields = dict(tools=[strict, NOW], temperature=3, seed=0, n=12)
    made = [
        call for choice in chat(server, tool_choice="required", **fields) for call in calls(choice.message)
    ]
    assert len(made) == 12 and {name for name, _ in made} == {"add", "now"}
    for name, arguments in made:
        jsonschema.validate(arguments, PARAMETERS if name == "add" else {"const": {}})
    named = chat(server, tool_choice=NOW, **fields)
    assert [(calls(c.message), c.finish_reason) for c in named] == [([("now", {})], "tool_calls")] * 12


def test_a_required_call_that_is_cut_off_is_content(server):
    (choice,) = chat(server, tools=[ADD], tool_choice="required", max_tokens=4)
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (
        '{"na',
        None,
        "length",
    )


def test_calls_that_could_not_be_recognised_are_refused(server, template):
    template(TEMPLATE.replace("<tool_call>", ""))
    with pytest.raises(openai.BadRequestError, match="no known way to mark a tool call"):
        chat(server, tools=[NOW])
    assert calls(chat(server, tools=[NOW], tool_choice="required")[0].message) == [("now", {})]
    template(PLAIN)
    with pytest.raises(openai.BadRequestError, match="would drop tool") as raised:
        chat(server, tools=[NOW], tool_choice="required")
    assert raised.value.param == "tools"


def test_response_formats(model, server):
    class Answer(pydantic.BaseModel):
        sure: bool

    response = server.client.chat.completions.parse(model="tiny", messages=CHAT, response_format=Answer)
    assert isinstance(response.choices[0].message.parsed, Answer)
    (choice,) = chat(server, response_format={"type": "json_object"}, max_tokens=12)
    assert (
        choice.message.content == model.generate(CHAT, json_schema={"type": "object"}, max_new_tokens=12).text
    )


def test_each_tools_references_stay_its_own(server):
    def tool(name):
        properties = {"a": {"$ref": "#/$defs/a"}, "b": {"$ref": "#/properties/a"}, "c": {"$ref": "#"}}
        parameters = {"$defs": {"a": {"const": name}}, "properties": properties, "required": ["a", "b"]}
        function = {"name": name, "parameters": parameters | {"additionalProperties": False}}
        return {"type": "function", "function": function}

    tools = {name: tool(name) for name in "fg"}
    choices = chat(server, tools=[*tools.values()], tool_choice="required", temperature=9, seed=0, n=8)
    made = [call for choice in choices for call in calls(choice.message)]
    assert {name for name, _ in made} == set(tools) and any("c" in arguments for _, arguments in made)
    for name, arguments in made:
        jsonschema.validate(arguments, tools[name]["function"]["parameters"])
