"""Past a limit, or past the machine's memory, loading is refused with the figure."""

import os
import subprocess
import sys
import tracemalloc

import psutil
import pytest
from folders import CONFIG, weights, write

import nxgraph as nx
from nxgraph.api.loading import read_config
from nxgraph.native import thread_count
from nxgraph.util import control_groups, host


@pytest.mark.parametrize(
    ("config", "figure"),
    [
        (dict(num_hidden_layers=10**9), "num_hidden_layers .* to 1024, not 1000000000"),
        (
            dict(model_type="gemma3", text_config=dict(num_hidden_layers=10**9)),
            "text_config.num_hidden_layers",
        ),
        (dict(model_type="mixtral", num_local_experts=10**6), "to 1024"),
        (dict(model_type="mixtral", num_local_experts=1000, num_hidden_layers=1000), "limit of 65536"),
        (dict(vocab_size=10**12), "to 4194304"),
        (dict(num_labels=10**10), "num_labels"),
        (dict(hidden_size=2**21), r"weights need 141 TB of memory, and [\d,.]+ GB is available"),
    ],
)
def test_configs_that_are_too_large(config, figure):
    with pytest.raises(nx.Error, match=figure):
        nx.from_config(CONFIG | config, tp=2)


def test_refusing_a_sharded_model_takes_little_memory():
    read_config(CONFIG)  # the imports
    tracemalloc.start()
    with pytest.raises(nx.Error, match="weights need"):
        nx.from_config(CONFIG | dict(hidden_size=2**22, num_attention_heads=4096), tp=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**22 * 4  # less than one index for each entry of the width


def test_a_config_file_that_is_too_large(tmp_path):
    with pytest.raises(nx.Error, match="more than the limit of 4,000,000"):
        nx.load(write(tmp_path, notes="x" * 4_000_000))


@pytest.fixture
def groups(tmp_path, monkeypatch):
    """Writes the files of a stand-in for Linux's control groups."""
    monkeypatch.setattr(control_groups, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(control_groups, "_GROUPS", tmp_path)

    def fill(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return fill


def test_the_tightest_group_above_ours_counts(groups):
    groups({"own": "0::/jobs/one", "jobs/one/memory.max": "max", "jobs/memory.max": 9000})
    groups({"jobs/memory.stat": "anon_thp 7\nanon 2000\nfile 6000"})
    assert host.available_memory() == 7000


def test_a_version_1_container_sees_its_group_as_the_root(groups):
    groups({"own": "4:memory:/docker/abc\n1:cpu:/", "memory/memory.limit_in_bytes": 9000})
    groups({"memory/memory.stat": "rss 1\ntotal_rss 3000"})
    assert host.available_memory() == 6000


@pytest.mark.parametrize(
    "files",
    [
        {"own": "0::/job", "job/cpu.max": "max 100000", "cpu.max": "250000 100000"},
        {"own": "3:cpu,cpuacct:/", "cpu,cpuacct/cpu.cfs_quota_us": 300, "cpu,cpuacct/cpu.cfs_period_us": 100},
    ],
)
def test_the_kernels_threads_keep_within_a_cpu_quota(groups, monkeypatch, files):
    monkeypatch.delenv("NXGRAPH_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert thread_count() == 64
    groups(files)
    assert thread_count() == 3
    monkeypatch.setenv("NXGRAPH_THREADS", "all")
    with pytest.raises(nx.Error, match="NXGRAPH_THREADS"):
        thread_count()


def test_weights_and_an_asked_for_cache_must_fit(groups, tmp_path):
    folder, size = write(tmp_path / "model", weights()), sum(x.nbytes for x in weights().values())
    groups({"own": "0::/", "memory.stat": "anon 0", "memory.max": size - 1})
    with pytest.raises(nx.Error, match="weights need"):
        nx.load(folder)
    nx.load(folder, quantize="int8").close()
    groups({"memory.max": size})
    nx.load(folder).close()
    with pytest.raises(nx.Error, match=r"kv_tokens=10000000 needs 5\.12 GB"):
        nx.load(folder, kv_tokens=10**7)


def test_an_explicit_max_length_is_never_lowered(monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 2**26)
    config = CONFIG | dict(max_position_embeddings=2**20)
    with nx.from_config(config) as model:
        most = model.max_length
    assert most < 2**20
    with pytest.raises(nx.Error, match=f"max_length={most + 1} needs"):
        nx.from_config(config, max_length=most + 1)
    with nx.from_config(config, max_length=most // 2) as model:
        assert model.max_length == most // 2


def test_running_out_of_memory_lists_the_open_models(tmp_path):
    nx.load(write(tmp_path / "closed", weights())).close()
    with nx.load(write(tmp_path / "kept", weights())), pytest.raises(nx.Error, match="still open") as caught:
        nx.from_config(CONFIG | dict(hidden_size=2**21))
    assert repr(str(tmp_path / "kept")) in str(caught.value) and "/closed" not in str(caught.value)


def test_results_must_fit(groups):
    with nx.from_config(CONFIG) as model:
        groups({"own": "0::/", "memory.stat": "anon 0", "memory.max": 2 * 4 * 3 * model.vocab_size})
        assert len(model.logits([1, 2, 3])) == len(model.score([1, 2, 3, 4])) == 3
        with pytest.raises(nx.Error, match="the results need"):
            model.logits([1, 2, 3, 4])


@pytest.mark.parametrize("kernels", [True, False])
def test_a_long_context_takes_no_memory_until_it_is_used(kernels):
    config = CONFIG | dict(max_position_embeddings=2**17, head_dim=1024)  # 4.3 GB of cache when full
    nx.from_config(CONFIG).close()  # the libraries' own memory
    before = psutil.Process().memory_info().rss
    with nx.from_config(config, kernels=kernels) as model:
        assert model.max_length == 2**17
        model.generate([1, 2, 3], max_new_tokens=2)
        assert psutil.Process().memory_info().rss - before < 0.3e9


def peak_bytes(code):
    """The most resident memory of a new process that runs `code`."""
    report = "print(next(line for line in open('/proc/self/status') if 'VmHWM' in line).split()[1])"
    command = [sys.executable, "-c", f"import nxgraph as nx; {code}; {report}"]
    return 1024 * int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


@pytest.mark.slow
@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("name", ["EleutherAI/pythia-1.4b", "HuggingFaceTB/SmolLM2-360M-Instruct"])
def test_peak_memory_stays_near_the_checkpoints_size(name, tp):
    from huggingface_hub import hf_hub_download

    size = os.path.getsize(hf_hub_download(name, "model.safetensors"))
    peak = peak_bytes(f"nx.load({name!r}, tp={tp}).generate('The capital of France is', max_new_tokens=20)")
    print(f"{name} tp={tp}: peak {peak / 1e9:.2f} GB, checkpoint {size / 1e9:.2f} GB")
    assert peak <= 1.15 * size + 0.6e9
