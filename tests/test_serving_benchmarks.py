import functools
from pathlib import Path

import pytest

import nxgraph as nx


@pytest.fixture(autouse=True, scope="module")
def importable():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parent.parent)
        yield


@pytest.fixture(scope="module")
def folder(importable, tmp_path_factory):
    from benchmarks.serving import small_model

    return small_model.write(tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="module")
def endured(importable):
    from benchmarks.serving import endurance

    return endurance.measure(240, 600)


def test_a_short_endurance_run_loses_nothing(endured, tmp_path):
    from benchmarks import results
    from benchmarks.serving import endurance, workload

    assert (endured["lost"], endured["wrong"]) == ({}, {})
    assert (endured["held_pages"], endured["queued"], endured["server_errors"]) == (0, 0, 0)
    assert endured["aborted_choices"] and endured["cached_tokens"]
    assert set(endured["sent"]) == {"good", "bad", *workload.STAGES}
    results.store(tmp_path, "endurance", "small", "mixed", endured)
    text = " ".join(endurance.render(tmp_path).split())
    assert "| requests | 240 | | compared with the library | 190 | | with bad input | 24 |" in text
    assert "| clients that disconnect | 24 | | clients that stop reading | 2 |" in text


@pytest.mark.parametrize(
    ("change", "megabytes", "free_pages", "fault"),
    [
        ({}, [300, 400, 404], 0, None),
        ({}, [300, 400, 440], 0, "resident memory grew by 10.0% in the second half"),
        ({}, [300, 400, 400], 99, "the cache was not full by halfway"),
        ({"held_pages": 2}, [400] * 3, 0, "held_pages is 2"),
        ({"lost": {7: "no answer"}}, [400] * 3, 0, "request 7 was lost: no answer"),
    ],
)
def test_each_leak_or_loss_is_a_fault(change, megabytes, free_pages, fault):
    from benchmarks.serving import endurance

    figures = {"lost": {}, "wrong": {}, "held_pages": 0, "queued": 0, "server_errors": 0} | change
    figures["readings"] = [{"resident": size << 20, "free_pages": free_pages} for size in megabytes]
    assert endurance.faults(figures) == ([fault] if fault else [])


def test_an_answer_that_is_not_the_librarys_is_found(folder):
    from benchmarks.serving import answers, endurance, workload

    calls = {n: call for n in range(40) if isinstance(call := workload.call(n), workload.Good)}
    with nx.load(folder, max_length=workload.MAX_LENGTH) as model:
        received = {n: answers.expected(model, call) for n, call in calls.items()}
    first, second = [n for n, answer in received.items() if answer.choices[0].logprobs][:2]
    received[first].choices[0].logprobs[-1] += 1e-6
    received[second].choices[-1].text += " "
    assert set(endurance.differences(folder, received)) == {first, second}


def test_throughput_is_set_beside_the_library_and_the_faster_peer(folder, tmp_path):
    from benchmarks import results
    from benchmarks.serving import servers, streams, throughput

    batches = iter([[[first + n] * 40 for n in range(4)] for first in (10, 20, 30)])
    with servers.nxgraph(folder) as server, nx.load(folder, prefix_reuse=False) as model:
        library = functools.partial(throughput.generate, model)

        def peer(seconds):
            return lambda *job: library(*job)._replace(seconds=seconds, first_tokens=[1, 1, 1, 5])

        runs = {throughput.SERVER: functools.partial(streams.run, server), throughput.LIBRARY: library}
        runs |= {"llama-server F16": peer(4), "llama-server BF16": peer(2)}
        figures = throughput.measure(runs, lambda: next(batches), 6, rounds=2)
        with pytest.raises(ValueError, match="expected 40 uncached"):
            streams.run(server, [[10] * 40], 6)
    assert not server.process.is_running()
    ours, _, theirs = figures["contestants"].values()
    assert theirs["ratio"] == pytest.approx(sum(2 * speed / 24 for speed in ours["samples"]) / 2)
    results.store(
        tmp_path,
        "serving",
        "small",
        "short",
        figures | dict(streams=4, prompt_tokens=40, new_tokens=6, dtype="float32"),
    )
    text = " ".join(throughput.render(tmp_path).split())
    assert f"| 4 x (40 + 6) | llama-server BF16 | 12.0 | {theirs['ratio']:.2f}x | 1.00 s | 5.00 s |" in text


def test_contestants_that_write_other_texts_are_not_compared():
    from benchmarks.serving import throughput
    from benchmarks.serving.streams import Sample

    same, other = Sample(1, [1], ["Paris"]), Sample(1, [1], ["Rome"])
    with pytest.raises(SystemExit, match="different texts"):
        throughput.require_agreement({throughput.SERVER: other, throughput.LIBRARY: same})
    with pytest.raises(SystemExit, match="only 0 of peer's"):
        throughput.require_agreement({throughput.SERVER: same, throughput.LIBRARY: same, "peer": other})


def test_a_server_that_fails_to_start_shows_why(tmp_path):
    from benchmarks.serving import servers

    with (
        pytest.raises(SystemExit, match=r"did not start:(?s:.)*--max-batch"),
        servers.nxgraph(tmp_path, "--max-batch", "x"),
    ):
        pass
