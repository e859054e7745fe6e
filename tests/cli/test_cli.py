"""The command line. Most tests run it in this process, as starting another takes seconds."""

import inspect
import json
import os
import signal
import subprocess
import sys

import pytest
import tiny
import tokenizers
import transformers

import nxgraph as nx
from nxgraph import cli, registry
from nxgraph.backends import disk_cache
from nxgraph.cli import batch, prompt_files
from nxgraph.cli.options import LOAD, SETTINGS

WORDS = ["<unk>", "system", "user", "assistant", "café", *[f"w{n}" for n in range(5, 101)]]
TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}assistant"
MESSAGES = [{"role": "system", "content": "w9"}, {"role": "user", "content": "café w7"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    tiny.save(folder, **tiny.LLAMA)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE).save_pretrained(
        folder
    )
    return folder


@pytest.fixture(scope="module")
def model(folder):
    with nx.load(folder) as model:
        yield model


@pytest.fixture
def run(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capfd.readouterr()
        return cli.run([str(argument) for argument in arguments]), *capfd.readouterr()

    return run


def write_lines(path, lines):
    path.write_text("".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines))
    return path


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def is_one_line(errors, cause):
    return errors.startswith("nxgraph: ") and errors.count("\n") == 1 and cause in errors


def test_every_option_of_the_library_is_there():
    assert LOAD.keys() == inspect.signature(nx.load).parameters.keys() - {"source"}
    assert {*SETTINGS, *prompt_files.PYTHON_ONLY, "self", "prompt"} == set(
        inspect.signature(nx.Model.submit).parameters
    )


def test_a_prompt_with_settings(run, folder, model):
    expected = model.generate("café w7", max_new_tokens=9, temperature=0.8, top_k=20, seed=0).text
    settings = ["--max-new-tokens=9", "--temperature=0.8", "--top-k=20", "--seed=0", "--no-prefix-reuse"]
    assert run("generate", folder, "--prompt", "café w7", *settings) == (0, expected + "\n", "")


def test_log_probabilities_come_as_json(run, folder, model):
    expected = model.generate("w7", max_new_tokens=3, logprobs=0)
    _, output, _ = run("generate", folder, "--prompt=w7", "--max-new-tokens=3", "--logprobs=0")
    assert (json.loads(output)["tokens"], json.loads(output)["logprobs"]) == (
        expected.tokens,
        expected.logprobs,
    )


def test_chat(run, folder, model, tmp_path):
    expected = (0, model.generate(MESSAGES, max_new_tokens=5).text + "\n", "")
    (tmp_path / "chat.json").write_text(json.dumps(MESSAGES, indent=2))
    assert run("generate", folder, "--max-new-tokens=5", "--messages=chat.json") == expected
    assert run("generate", folder, "--max-new-tokens=5", "--system=w9", "--prompt=café w7") == expected


def test_a_file_of_prompts_in_which_bad_lines_fail_alone(run, folder, model, tmp_path):
    bad = {
        '{"prompt": "w7",}': "not JSON",
        '["w7"]': "one JSON object",
        '{"text": "w7"}': 'either a "prompt"',
        '{"prompt": "w7", "prompt": "w8"}': "twice",
        '{"prompt": "w7", "self": 1}': "unknown setting",
        '{"prompt": "w7", "top_p": 2}': "top_p",
        '{"prompt": "w7", "top_p": 1' + "0" * 400 + "}": "top_p",
        '{"prompt": ["w7", "w8"]}': "list of prompts",
        '{"prompt": [101]}': "not a token id",
        '{"messages": "w7"}': "list of objects",
        '{"messages": [{"role": "user", "content": null}]}': 'a "role" and a "content"',
        "[" * 100_000: "cannot read",
    }
    first = {"id": "a", "prompt": "w7 w8", "max_new_tokens": 30.0}
    write_lines(tmp_path / "in.jsonl", [first, "", *bad, {"messages": MESSAGES, "max_new_tokens": None}])
    code, output, errors = run("generate", folder, "--prompts=in.jsonl", "--output=out", "--max-new-tokens=2")
    assert (code, output) == (1, "") and is_one_line(errors, "12 of 14 prompts failed, first line 3")
    long, *failed, short = records((tmp_path / "out").read_text())
    assert long == {"line": 1, "id": "a"} | batch.as_json(model.generate("w7 w8", max_new_tokens=30))
    assert short == {"line": 15} | batch.as_json(model.generate(MESSAGES, max_new_tokens=2))
    for number, (record, cause) in enumerate(zip(failed, bad.values(), strict=True), 3):
        assert record["line"] == number and cause in record["error"]


def test_one_seed_gives_each_line_its_own_sample(run, folder, model, tmp_path):
    write_lines(tmp_path / "in.jsonl", [{"prompt": "w7"}] * 2 + [{"prompt": "w7", "seed": 3}] * 2)
    command = ["generate", folder, "--prompts=in.jsonl", "--seed=1", "--temperature=2", "--max-new-tokens=9"]
    result = run(*command)
    a, b, c, d = [record["text"] for record in records(result[1])]
    assert a != b and c == d and result == run(*command)
    assert [a, b] == [one.text for one in model.generate(["w7"] * 2, seed=1, temperature=2, max_new_tokens=9)]


def test_reading_stays_a_bounded_way_ahead_of_writing(model, tmp_path, monkeypatch):
    monkeypatch.setattr(model, "max_batch", 1)
    path, ahead = tmp_path / "out", []

    def lines():
        for number in range(1, 61):
            ahead.append(number - path.read_text().count("\n"))
            yield number, '{"prompt": "w7"}'

    with path.open("w") as output:
        batch.run(
            batch.Job(model, {"max_new_tokens": 4}, lambda prompt: prompt), lines(), output, batch.Tally()
        )
    assert [record["line"] for record in records(path.read_text())] == list(range(1, 61))
    assert max(ahead) <= 9


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_files_as_editors_save_them(tmp_path, encoding, newline):
    path = tmp_path / "prompt"
    path.write_text("un café\n\n  noir\n", encoding, newline=newline)
    assert prompt_files.read_text(path, "cp1252" if encoding == "cp1252" else None) == "un café\n\n  noir"


def test_bytes_that_are_not_text_fail_their_own_line(tmp_path):
    path = tmp_path / "in.jsonl"
    path.write_bytes(b'{"prompt": "caf\xe9"}\n' + '{"prompt": "a\u2028b"}'.encode("utf-8-sig"))
    with prompt_files.opened(path, None) as file:
        (_, first), (_, second) = prompt_files.numbered_lines(file)
    with pytest.raises(nx.Error, match="--encoding"):
        prompt_files.parse_line(first)
    assert prompt_files.parse_line(second) == {"prompt": "a\u2028b"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "give one of"),
        ("--prompt=a --prompts=in.jsonl", "give one of"),
        ("--prompt=a --temprature=1", "--temperature"),
        ("--prompt=a --top-p=2", "top_p"),
        ("--prompt=a --buckets=16,x", "--buckets"),
        ("--prompt=a --tp=0", "tp"),
        ("--prompt=", "empty"),
        ("--prompt=a --import=absent.py", "absent.py"),
        ("--prompt=a --output=absent/out", "No such file"),
        ("--prompts=absent", "absent: No such file"),
        ("--prompts=.", "Is a directory"),
        ("--prompts=empty", "no prompts"),
        ("--prompts=in.jsonl --encoding=morse", "morse"),
        ("--prompts=in.jsonl --output=in.jsonl", "exists already"),
        ("--prompts=in.jsonl --output=empty", "exists already"),
        ("--messages=in.jsonl", "list of objects"),
    ],
)
def test_a_failure_is_one_line(run, folder, tmp_path, arguments, cause):
    before = write_lines(tmp_path / "in.jsonl", [{"prompt": "w7"}]).read_text()
    (tmp_path / "empty").touch()
    code, output, errors = run("generate", folder, *arguments.split())
    assert code and not output and is_one_line(errors, cause), errors
    assert (tmp_path / "in.jsonl").read_text() == before


def test_check(run, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_users", {})
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "mine.py").write_text("""
import nxgraph as nx
llama = nx.registry.lookup("llama")

@nx.architecture("llama")
def doubled(cfg, w, ids, cache):
    hidden, head, cache = llama(cfg, w, ids, cache)
    return hidden, lambda x: 2 * head(x), cache
""")
    (tmp_path / "theirs.py").write_text(f"""
import transformers

def reference():
    model = transformers.AutoModelForCausalLM.from_pretrained({str(folder)!r})
    model.lm_head.weight.data *= 2
    return model
""")
    command = ["check", folder, "--tp=1", "--prompt=w7 w8"]
    code, output, errors = run(*command, "--import=mine.py")
    assert code == 1 and "logits departs first" in output and is_one_line(errors, "mismatch"), errors
    code, output, _ = run(*command, "--reference=theirs.py:reference")
    assert code == 0 and "against the reference: ok" in output


def test_bench(run, folder):
    code, output, _ = run("bench", folder, "--rounds=1", "--workload=decode", "--workload=long", "--json")
    decode, long = records(output)
    assert code == 0 and decode["tokens_per_second"] > 0 and long["tokens_per_second"] is None


def test_cache(run, tmp_path, monkeypatch):
    monkeypatch.setenv("NXGRAPH_CACHE_DIR", str(tmp_path / "cache"))
    disk_cache.store(disk_cache.key("a"), b"code", "step_1x64")
    assert "step_1x64" in run("cache", "list")[1]
    assert run("cache", "clear")[1].startswith("removed 1 program,")
    assert not disk_cache.entries()


def started(*arguments, **streams):
    command = [sys.executable, "-m", "nxgraph", *map(str, arguments)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **streams)


def test_results_come_before_the_input_ends_and_ctrl_c_is_one_line(folder, model):
    expected = model.generate("w7", max_new_tokens=3).tokens
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    # A shell's background jobs inherit an ignored SIGINT; a handler is reset in the child instead.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with started("generate", folder, "--prompts=-", "--max-new-tokens=3", **pipes) as process:
        signal.signal(signal.SIGINT, before)
        print('{"prompt": "w7"}', file=process.stdin, flush=True)
        assert json.loads(process.stdout.readline())["tokens"] == expected
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 130
        assert (process.stdout.read(), process.stderr.read()) == ("", "nxgraph: interrupted\n")


def test_a_closed_pipe_is_one_line():
    reader, writer = os.pipe()
    os.close(reader)
    with started("cache", "list", stdout=writer) as process:
        os.close(writer)
        assert is_one_line(process.stderr.read(), "closed") and process.wait() == 141


def test_results_are_never_appended_to_the_input(folder, tmp_path):
    path = write_lines(tmp_path / "in.jsonl", [{"prompt": "w7"}])
    with path.open("a") as output, started("generate", folder, "--prompts", path, stdout=output) as process:
        assert is_one_line(process.stderr.read(), "both the input and the output") and process.wait() == 1


@pytest.mark.parametrize("command", ["generate --prompt=w7 --max-new-tokens=1", "plan --target=inf2"])
def test_commands_do_not_import_torch(folder, command):
    code = "import sys, nxgraph.cli as c\ntry: c.main()\nfinally: print('torch' in sys.modules)"
    name, *flags = command.split()
    run = subprocess.run([sys.executable, "-c", code, name, folder, *flags], capture_output=True, text=True)
    assert (run.returncode, run.stdout.splitlines()[-1], run.stderr) == (0, "False", "")
