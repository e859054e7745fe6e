"""Whatever happens to the compile cache, the right program runs."""

import errno
import os
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from folders import CONFIG, IDS

import nxgraph as nx
from nxgraph import nn
from nxgraph.backends import disk_cache, pjrt, xla

KEY, OTHER = disk_cache.key("one"), disk_cache.key("other")
SMALL = CONFIG | dict(num_hidden_layers=1)
PROGRAMS = 1  # A short prompt's step and head are one program.


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NXGRAPH_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiled(monkeypatch):
    """The names of the programs that were compiled because the cache lacked them."""
    names, store = [], disk_cache.store
    monkeypatch.setattr(disk_cache, "store", lambda *args: (names.append(args[2]), store(*args)))
    return names


def logits(config=SMALL, **options):
    with nx.from_config(config, **options) as model:
        return model.logits(IDS)


def python(code, **options):
    return subprocess.Popen([sys.executable, "-c", code], **options)


def test_a_changed_setting_flag_or_function_never_meets_an_old_program(compiled, monkeypatch):
    first = logits()
    assert (logits() == first).all()
    assert len(compiled) == PROGRAMS
    changed = logits(SMALL | dict(rope_theta=3.0))
    disk_cache.clear()
    assert (changed == logits(SMALL | dict(rope_theta=3.0))).all()
    assert (changed != first).any()

    compiled.clear()
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_min_max=false")
    logits(SMALL | dict(rope_theta=3.0))
    assert len(compiled) == PROGRAMS

    def scaled(scale):
        @nx.architecture("cached-toy")
        def toy(cfg, w, ids, cache):
            x = nn.embedding(w["table"], ids, 600, 8)
            q = x.reshape(-1, 1, 8)
            out, cache = cache.attend(q, q, q)
            return out.flatten(1) * scale, lambda x: nn.head(w["table"], x, 600), cache

        return logits(dict(model_type="cached-toy"))

    monkeypatch.setattr(nx.registry, "_users", {})
    assert (2 * scaled(2.0) == scaled(4.0)).all()


def test_another_process_in_another_folder_compiles_nothing(folder, tmp_path):
    logits()
    moved = shutil.copytree(folder, tmp_path / "moved cache")
    shutil.copytree(Path(__file__).parents[2] / "models", tmp_path / "elsewhere/moved_models")
    code = f"""
import sys; sys.modules["torch"] = None
import nxgraph as nx, moved_models.llama
from nxgraph.backends import disk_cache
disk_cache.store = None
nx.from_config({SMALL}, seed=1).logits({IDS})
"""
    environment = os.environ | {"NXGRAPH_CACHE_DIR": str(moved), "PYTHONHASHSEED": "7"}
    process = python(code, cwd=tmp_path / "elsewhere", env=environment, stderr=subprocess.PIPE, text=True)
    assert (process.communicate()[1], process.returncode) == ("", 0)


def test_entries_from_another_cpu_or_jaxlib_or_that_xla_rejects_are_compiled_again(compiled, monkeypatch):
    first = logits()
    for entry in disk_cache.entries():
        disk_cache.store(entry.path.stem, b"not a program", "")
    for change in [
        lambda: None,
        lambda: monkeypatch.setattr(xla, "_machine", lambda: "another CPU"),
        lambda: monkeypatch.setattr(pjrt.devices("cpu", 1), "version", "another jaxlib"),
    ]:
        compiled.clear()
        change()
        assert (logits() == first).all()
        assert len(compiled) == PROGRAMS


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"code", b"cade")),
        lambda path: shutil.copy(path.with_stem(OTHER), path),
        lambda path: path.chmod(0o666),
        lambda path: (path.unlink(), os.mkfifo(path, 0o600)),
    ],
)
def test_a_doubtful_entry_is_a_miss_and_is_replaced(folder, damage):
    disk_cache.store(KEY, b"code\n1")
    disk_cache.store(OTHER, b"code\n2")
    damage(folder / f"{KEY}.program")
    assert disk_cache.load(KEY) is None
    assert disk_cache.entries()
    disk_cache.store(KEY, b"code\n1")
    assert disk_cache.load(KEY) == b"code\n1"


def test_entries_are_private_and_another_users_are_left_alone(folder, monkeypatch):
    disk_cache.store(KEY, b"code")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())] == [0o700, 0o600]
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert disk_cache.load(KEY) is None
    assert disk_cache.clear() == []


def test_a_killed_writer_leaves_no_entry_and_is_cleaned_up_after(folder):
    code = f"""
import os; from nxgraph.backends import disk_cache
os.replace = lambda *_: os.kill(os.getpid(), 9)
disk_cache.store({KEY!r}, b"code")
"""
    assert python(code).wait() == -signal.SIGKILL
    (partial,) = folder.iterdir()
    assert (disk_cache.load(KEY), disk_cache.entries()) == (None, [])
    os.utime(partial, (0, 0))
    disk_cache.store(KEY, b"code")
    assert (disk_cache.load(KEY), partial.exists()) == (b"code", False)


def test_two_processes_write_read_and_evict_at_once(monkeypatch):
    monkeypatch.setenv("NXGRAPH_CACHE_GB", "0.0003")
    code = """
from nxgraph.backends import disk_cache
for n in range(300):
    key, payload = disk_cache.key(str(n % 5)), bytes([n % 5]) * 90_000
    disk_cache.store(key, payload)
    assert disk_cache.load(key) in (payload, None)
    disk_cache.entries()
"""
    assert [process.wait() for process in [python(code), python(code)]] == [0, 0]
    assert all(disk_cache.load(entry.path.stem) for entry in disk_cache.entries())


def test_a_full_disk_leaves_nothing_behind(folder):
    code = f"""
import resource; from nxgraph.backends import disk_cache
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
disk_cache.store({KEY!r}, bytes(1000))
"""
    assert python(code).wait() == 0
    assert list(folder.iterdir()) == []


def test_a_read_only_disk_still_serves_its_entries(monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    disk_cache.store(KEY, b"code")
    for name in ("utime", "replace", "unlink"):  # permissions would not stop root
        monkeypatch.setattr(os, name, refuse)
    disk_cache.store(OTHER, b"code")
    assert (disk_cache.load(KEY), disk_cache.load(OTHER)) == (b"code", None)
    with pytest.raises(nx.Error, match="Read-only file system"):
        disk_cache.clear()


def test_a_model_runs_where_there_can_be_no_cache(folder):
    folder.write_text("a file in the folder's place")
    assert np.isfinite(logits()).all()
    assert disk_cache.entries() == []


def test_the_least_recently_used_entries_go_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setenv("NXGRAPH_CACHE_GB", "0.0000035")
    folder.mkdir()
    theirs = [folder / name for name in ("notes.program", "download.partial", f"{KEY}.txt")]
    for file in theirs:
        file.write_bytes(bytes(9000))
        os.utime(file, (0, 0))
    for n, name in enumerate("abc"):
        disk_cache.store(disk_cache.key(name), bytes(1000), name)
        os.utime(folder / f"{disk_cache.key(name)}.program", (n, n))
    disk_cache.load(disk_cache.key("a"))
    disk_cache.store(disk_cache.key("d"), bytes(1000), "d")
    disk_cache.store(disk_cache.key("e"), bytes(4000), "larger than the bound")
    assert sorted(entry.name for entry in disk_cache.clear()) == ["a", "c", "d"]
    assert set(folder.iterdir()) == set(theirs)


@pytest.mark.parametrize("bound", ["4GB", "-1", "nan", "inf"])
def test_a_bound_that_is_not_a_size(monkeypatch, bound):
    monkeypatch.setenv("NXGRAPH_CACHE_GB", bound)
    with pytest.raises(nx.Error, match="NXGRAPH_CACHE_GB"):
        disk_cache.store(KEY, b"code")
