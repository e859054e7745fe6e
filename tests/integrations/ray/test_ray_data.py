"""The Ray Data stage, on two nodes."""

import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
from two_nodes import from_the_manual, wait_for

import nxgraph as nx
from nxgraph.integrations.ray import generate

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("cluster")]

SAMPLED = dict(seed=7, temperature=1.0, max_new_tokens=4)


def test_the_manuals_job(folder, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(from_the_manual("py", os.path.relpath(folder))[0], {})
    written = pq.read_table("completions").sort_by("id")
    expected = model.generate(["Once upon a time"] * 100, max_new_tokens=16, temperature=0.8, seed=1)
    assert written["text"].to_pylist() == [each.text for each in expected]
    assert len(set(written["text"].to_pylist())) == 100


def test_mixed_rows_go_from_parquet_to_parquet(folder, model, tmp_path):
    chat = [{"role": "user", "content": "Hi"}]
    # The first rows make a whole block of failures.
    rows = [{"prompt": ""}] * 70 + [{"prompt": "Hi", "top_k": 3}, {"messages": chat}] * 65
    given = pa.Table.from_struct_array(pa.array([row | {"id": n, "kept": [n]} for n, row in enumerate(rows)]))
    pq.write_table(given, tmp_path / "in.parquet")
    dataset = ray.data.read_parquet(tmp_path / "in.parquet")
    settings = dict(logprobs=2, **SAMPLED)
    generate(dataset, folder, setting_columns=["top_k"], **settings).write_parquet(tmp_path / "out")

    files = list((tmp_path / "out").iterdir())
    assert len(files) > 1 and all(pq.read_schema(file) == pq.read_schema(files[0]) for file in files)
    written = pq.read_table(tmp_path / "out").sort_by("id")
    assert written.select(given.column_names).to_pylist() == given.to_pylist()
    prompts, top_k = [row.get("prompt", chat) for row in rows], [row.get("top_k") for row in rows]
    expected = model.generate(prompts, top_k=top_k, return_errors=True, **settings)
    assert written["error"].to_pylist() == ["the prompt is empty"] * 70 + [None] * 130
    assert written["logprobs"].to_pylist()[70:] == [each.logprobs for each in expected[70:]]


def test_a_job_survives_a_killed_worker_and_a_killed_node(cluster, folder, model, tmp_path):
    count, late = 800, 200
    prompts = [[int(n >= late), n % 50] for n in range(count)]
    rows = [{"id": n, "prompt": prompt} for n, prompt in enumerate(prompts)]
    rows = rows[:late] + random.Random(0).sample(rows[late:], count - late)
    held, go = tmp_path / "held", tmp_path / "go"
    held.mkdir()

    def hold_late_rows(tokens, logits):
        if tokens[0] and not go.exists():
            (held / ray.get_runtime_context().get_node_id()).mkdir(exist_ok=True)
            (held / ray.get_runtime_context().get_node_id() / str(os.getpid())).touch()
            wait_for(go.exists)
        return logits

    dataset = ray.data.from_items(rows, override_num_blocks=3)
    options = dict(num_workers=2, resources={"seat": 1}, logits_processor=hold_late_rows)
    with ThreadPoolExecutor(1) as thread:
        job = thread.submit(generate(dataset, folder, **options, **SAMPLED).take_all)
        try:
            wait_for(lambda: job.done() or len(list(held.glob("*/*"))) == 2)
            assert not job.done(), job.exception()
            (worker,) = (held / ray.get_runtime_context().get_node_id()).iterdir()
            os.kill(int(worker.name), signal.SIGKILL)
            cluster.kill_second()
            cluster.add_second()
        finally:
            go.touch()
        result = sorted(job.result(), key=lambda row: row["id"])
    assert [row["id"] for row in result] == list(range(count))
    assert [row["tokens"] for row in result] == [each.tokens for each in model.generate(prompts, **SAMPLED)]


def test_a_model_that_cannot_load_ends_the_job(tmp_path):
    with pytest.raises(Exception, match=r"config\.json"):
        generate(ray.data.from_items([{"prompt": "a"}]), tmp_path).take_all()


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (dict(temprature=1), "did you mean temperature"),
        (dict(temperature=[0, 1]), "temperature"),
        (dict(seed=[1]), "seed must be a whole number"),
        (dict(setting_columns=["length"]), "unknown setting 'length'"),
        (dict(setting_columns="seed"), "a list of names"),
        (dict(taps=["logits"]), "no columns for taps"),
        (dict(adapter="sql"), "no adapter 'sql'"),
        (dict(num_workers=0), "num_workers"),
        (dict(num_workers=2, num_cpus=4), "all 8 CPUs"),
        (dict(dtype="float8"), "dtype is"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_runs(folder, given, cause):
    with pytest.raises(nx.Error, match=cause):
        generate(ray.data.from_arrow(pa.table({"prompt": ["a"]})), folder, **given)
