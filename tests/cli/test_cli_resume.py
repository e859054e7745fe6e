"""`nxgraph generate --prompts`: resuming a job, and results that are always JSON."""

import contextlib
import fcntl
import json
from pathlib import Path

import pytest

import nxgraph as nx
from nxgraph import cli
from nxgraph.cli import batch, loading, prompt_files

V0_1 = Path(__file__).parents[1] / "released/v0_1"
LINES = [json.dumps({"id": "é", "prompt": [n, 1]}) if n % 2 else f'{{"prompt": [{n}]}}' for n in range(12)]
SAMPLED = ("--seed=1", "--temperature=1")


@pytest.fixture(scope="module")
def model():
    with nx.load(V0_1 / "checkpoint") as model:
        yield model


@pytest.fixture
def job(model, tmp_path, monkeypatch, capfd):
    """Runs a job whose output starts as `before`. Returns the exit code, the output and the message."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(model, "generation_config", dict(model.generation_config))
    monkeypatch.setattr(loading, "load", lambda _: contextlib.nullcontext(model))

    def job(lines, *options, before=None):
        Path("in").write_bytes(lines if isinstance(lines, bytes) else "\n".join(lines).encode())
        Path("out").unlink(missing_ok=True)
        if before is not None:
            Path("out").write_bytes(before)
        code = cli.run(
            ["generate", "m", "--prompts=in", "--output=out", "--resume", "--max-new-tokens=6", *options]
        )
        return code, Path("out").read_bytes() if Path("out").exists() else None, capfd.readouterr().err

    return job


def strict(output):
    return [json.loads(line.decode(), parse_constant=pytest.fail) for line in output.splitlines()]


def test_a_job_cut_at_any_byte_ends_as_the_whole_one(job):
    lines = [LINES[0], "", "not json", LINES[1]]
    whole = job(lines, *SAMPLED)
    assert whole[0] == 1 and "in: 1 of 3 prompts failed, first line 3" in whole[2]
    for cut in range(len(whole[1]) + 1):
        assert job(lines, *SAMPLED, before=whole[1][:cut]) == whole
    assert job(lines, *SAMPLED, before=whole[1][:30] + bytes(99)) == whole


def test_an_output_of_release_0_1_resumes(job):
    lines, results = ((V0_1 / name).read_bytes() for name in ("prompts.jsonl", "results.jsonl"))
    for cut in (150, len(results) - 20, len(results)):
        assert job(lines, "--seed=1", before=results[:cut])[:2] == (1, results)
    assert job(lines, "--seed=1", before=results[:20]) == job(lines, "--seed=1")  # No result is whole yet.


def test_finished_samples_are_kept_and_not_computed_again(job, model, monkeypatch):
    before = b"\n".join(job(LINES, "--temperature=9")[1].splitlines()[:9])
    submitted, submit = [], model.submit
    monkeypatch.setattr(model, "submit", lambda p, **options: submitted.append(p) or submit(p, **options))
    code, after, _ = job(LINES, "--temperature=9", before=before)
    assert (code, len(submitted), len(strict(after))) == (0, 3, 12) and after.startswith(before)


@pytest.mark.parametrize(
    ("lines", "options"),
    [
        (LINES[:3], SAMPLED),
        (["", *LINES], SAMPLED),
        ([line.replace("00e9", "00e8") for line in LINES], SAMPLED),
        ([line.replace("]", ", 9, 9, 7]") for line in LINES], SAMPLED),
        (LINES, ("--seed=2", "--temperature=1")),
    ],
    ids=["shorter", "other lines", "other ids", "other prompts", "other seed"],
)
def test_the_output_of_another_job_is_refused_and_left_alone(job, lines, options):
    before = job(LINES, *SAMPLED)[1][:-30]
    code, after, message = job(lines, *options, before=before)
    assert (code, after) == (1, before) and "cannot resume out" in message


@pytest.mark.parametrize(
    "before", [b"my notes", b"my notes\n", b"\xff\n", LINES[0].encode(), b'{"line": 1, \n{']
)
def test_a_file_that_holds_no_results_is_left_alone(job, before):
    assert job(LINES, before=before)[:2] == (1, before)


def test_two_jobs_never_share_an_output(job):
    with open("busy", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert "another job" in job(LINES, "--output=busy")[2]
    assert "both the input and the output" in job(LINES, "--output=in")[2]


def test_results_are_always_json(job):
    ids = ["NaN", "[-Infinity, 1e999]", r'"\ud800"']
    lines = [f'{{"id": {each}, "prompt": [1]}}' for each in ids] + [r'{"prompt": "\udc00"}']
    code, output, _ = whole = job(lines)
    *good, bad = strict(output)
    assert code == 1 and [record["id"] for record in good] == [None, [None, None], "\ud800"] and bad["error"]
    assert job(lines, before=output[:-9]) == whole
    assert batch.to_json({"top_logprobs": [{3: float("-inf")}]}) == '{"top_logprobs": [{"3": null}]}'


@pytest.mark.parametrize(
    ("encoding", "bad"),
    [("utf-16-le", b"\x00\xd8"), ("utf-16-be", b"\xdc\x00"), ("utf-32-le", b"\x01\x01\x7f\x7f")],
)
def test_a_bad_unit_fails_its_own_line(job, encoding, bad):
    first, second = f"\ufeff{LINES[0]}\n{LINES[1]}".encode(encoding), f"\n{LINES[2]}\n".encode(encoding)
    code, output, message = job(first + bad + second + b"{")
    assert [(record["line"], "error" in record) for record in strict(output)] == [
        (1, False),
        (2, True),
        (3, False),
        (4, True),
    ]
    assert code == 1 and "first line 2: some bytes are not text" in message
    with pytest.raises(nx.Error, match="in, line 2: some bytes"):
        prompt_files.read_text("in", None)


def test_an_unreadable_file_is_named_with_its_line(job):
    assert "cannot read in, line 1" in job(LINES, "--encoding=utf-16")[2]


def test_overriding_the_generation_config(job, model):
    expected = job(LINES)
    model.generation_config["guidance_scale"] = 2
    code, output, message = job(LINES)
    assert (code, output) == (1, None)
    assert job(LINES, "--override-generation-config", message.split("'")[-2]) == expected
    assert job(LINES, "--override-generation-config=[]")[0] == 2
