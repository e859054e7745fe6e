"""`nxgraph chat` and the flags for chats and constraints, on a tiny model with a tokenizer of bytes."""

import contextlib
import io
import json
import os
import signal
import subprocess
import sys

import pexpect
import pytest
import tiny
from chats import PLAIN, new_tokenizer

import nxgraph as nx
from nxgraph import cli
from nxgraph.cli import batch
from nxgraph.cli.conversation import Conversation

TOKENIZER = new_tokenizer(template="{{ tools | tojson if tools }}{{ note }}" + PLAIN)
TOOLS = [{"type": "function", "function": {"name": "café"}}]
SCHEMA = {"enum": ["café", "thé"]}
GRAMMAR = 'start: "é" B\nB: "b" | "c"\n'
CHAT = [{"role": "user", "content": "Hi"}]
COMMAND = [sys.executable, "-m", "nxgraph", "chat"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    tiny.save(folder, **tiny.LLAMA | dict(vocab_size=len(TOKENIZER), max_position_embeddings=1 << 16))
    TOKENIZER.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    with nx.load(folder, max_length=256) as model:
        yield model


@pytest.fixture
def generate(model, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("nxgraph.cli.loading.load", lambda _: contextlib.nullcontext(model))

    def generate(*arguments):
        return cli.run(["generate", "m", "--max-new-tokens=12", *arguments]), *capfd.readouterr()

    return generate


@pytest.mark.parametrize(
    ("flags", "file", "settings"),
    [
        (["--tools=f"], json.dumps(TOOLS, ensure_ascii=False, indent=1), {"tools": TOOLS}),
        (["--json-schema=f"], json.dumps(SCHEMA, ensure_ascii=False), {"json_schema": SCHEMA}),
        (["--json-schema", json.dumps(SCHEMA)], "", {"json_schema": SCHEMA}),
        (["--grammar=f"], GRAMMAR, {"grammar": GRAMMAR}),
        (["--regex=[0-9]{3}"], "", {"regex": "[0-9]{3}"}),
        (["--choice=yes", "--choice=no"], "", {"choices": ["yes", "no"]}),
        (["--logit-bias=7=50", "--logit-bias=8=-inf"], "", {"logit_bias": {"7": 50}}),
        (["--logit-bias=7=50", "--stop-token-id=7"], "", {"logit_bias": {"7": 50}, "stop_token_ids": [7]}),
        (['--chat-template-kwargs={"note": "é"}'], "", {"chat_template_kwargs": {"note": "é"}}),
        (["--ignore-eos", "--presence-penalty=2"], "", {"ignore_eos": True, "presence_penalty": 2}),
    ],
)
def test_a_flag_and_a_lines_key_give_the_librarys_result(generate, model, tmp_path, flags, file, settings):
    expected = batch.as_json(model.generate(CHAT, max_new_tokens=12, **settings))
    for encoding, named in [("utf-8-sig", []), ("utf-16", []), ("cp1252", ["--encoding=cp1252"])]:
        (tmp_path / "f").write_text(file, encoding, newline="\r\n")
        result = json.loads(generate("--chat", "--prompt=Hi", "--json", *flags, *named)[1])
        assert result.pop("timing")["total"] > 0 and result.pop("cached_tokens") < result["prompt_tokens"]
        assert result == expected
    (tmp_path / "f").write_text(json.dumps({"messages": CHAT} | settings))
    assert json.loads(generate("--prompts=f")[1]) == {"line": 1} | expected


def test_a_lines_constraint_replaces_the_commands(generate, tmp_path):
    (tmp_path / "f").write_text('{"prompt": "a"}\n{"prompt": "a", "regex": "1"}')
    assert [json.loads(line)["text"] for line in generate("--prompts=f", "--choice=x")[1].splitlines()] == [
        "x",
        "1",
    ]


@pytest.mark.parametrize(
    ("flags", "file", "cause"),
    [
        (["--prompts=f"], '{"prompt": "a", "steer": {"x": [1]}}', "steer works with arrays"),
        (["--prompts=f"], '{"prompt": "a", "taps": ["x"]}', "taps works with arrays"),
        (["--prompt=a", "--tools=f"], json.dumps(TOOLS), "need --chat"),
        (["--prompt=a", "--tools=f"], json.dumps(TOOLS[0]), "f: tools must be a list"),
        (["--prompt=a", "--tools=missing"], "", "missing: No such file"),
        (["--prompt=a", "--json-schema=f"], "null", "f: a JSON schema is one JSON object"),
        (["--prompt=a", "--json-schema=f"], "{", "f: not JSON"),
        (["--prompt=a", "--logit-bias=7"], "", "7 is not ID=BIAS"),
        (["--prompt=a", "--logit-bias=a=1"], "", "an id in logit_bias"),
        (["--prompt=a", '--chat-template-kwargs={"chat_template": ""}'], "", "cannot set 'chat_template'"),
    ],
)
def test_refusals(generate, tmp_path, flags, file, cause):
    (tmp_path / "f").write_text(file)
    code, _, errors = generate(*flags)
    assert code and errors.count("\n") == 1 and cause in errors


def test_a_conversation_forgets_its_oldest_turns(model, capfd):
    conversation = Conversation(model, "Be brief.", {"max_new_tokens": 40})
    for n in range(12):
        generation = conversation.ask(f"Question {n}")
        prompt = TOKENIZER.decode(generation.request.known_prompt)
        assert prompt.startswith("<|open|>system\nBe brief.<|close|>\n<|open|>user")
        assert not n or f"Answer {n - 1}" in prompt
        assert generation.request.params.max_new_tokens == 40
        conversation.add(f"Question {n}", f"Answer {n}")
        with pytest.raises(nx.Error, match="more than the limit of 256"):
            conversation.ask("x" * 300)
    assert "Question 0" not in prompt and "messages are forgotten" in capfd.readouterr().err


def test_piped_lines_are_one_conversation(folder, model):
    def reply(*texts):
        chat = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
        return model.generate([{"role": "system", "content": "S"}, *chat], regex="[a-z]{9}").text

    lines = "Hi\r\n\r\nCafé\r\n/clear\r\nCafé\r\n".encode("utf-16") + b"\x00\xdc"
    run = subprocess.run(
        [*COMMAND, folder, "--system=S", "--regex=[a-z]{9}"], input=lines, capture_output=True
    )
    assert run.stdout.decode().split() == [reply("Hi"), reply("Hi", reply("Hi"), "Café"), reply("Café")]
    assert run.returncode == 1 and b"line 6: some bytes are not text" in run.stderr


def test_in_a_terminal(folder, tmp_path):
    """The answer is a terminal's escape sequence, and then goes on until it is stopped."""
    spy = "import json, nxgraph as nx\nsubmit = nx.Model.submit\n"
    spy += "nx.Model.submit = lambda m, chat, **s: print(json.dumps(chat), file=LOG) or submit(m, chat, **s)"
    (tmp_path / "spy.py").write_text(f"LOG = open({str(tmp_path / 'log')!r}, 'w', 1)\n{spy}")
    flags = [
        f"--import={tmp_path}/spy.py",
        r"--regex=\x1b\]0;x\x07\x9b[a-z]{50000}",
        "--max-new-tokens=30000",
    ]
    with pexpect.spawn(
        COMMAND[0],
        [*COMMAND[1:], str(folder), *flags],
        env=os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        encoding="utf-8",
        timeout=300,
    ) as terminal:
        terminal.logfile_read = screen = io.StringIO()
        # The last keys: left and insert; then up for the last message, and Alt-Enter.
        for keys in ("unsent\x03", "Hllo\x1b[D\x1b[D\x1b[De\r", "\x1b[A\x1b\ragain\r"):
            terminal.expect_exact("\x1b[?2004h")  # The line editor starts.
            terminal.send(keys)
            if keys.endswith("\r"):
                terminal.expect(r"\\x1b\]0;x\\x07\\x9b[a-z]{5}")
                terminal.sendintr()
        terminal.expect_exact("\x1b[?2004h")
        terminal.sendeof()
        terminal.expect(pexpect.EOF)
        assert terminal.wait() == 0
    assert not any(text in screen.getvalue() for text in ("\x1b]", "\x07", "\x9b", "Traceback"))
    first, (question, answer, last) = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert first == [question] == [{"role": "user", "content": "Hello"}] and last["content"] == "Hello\nagain"
    assert answer["content"].startswith("\x1b]0;x\x07\x9b") and 12 <= len(answer["content"]) < 29_000
