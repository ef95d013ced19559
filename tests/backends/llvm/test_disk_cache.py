from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from tritspec import Error
from tritspec.backends import cache
from tritspec.backends.codegen import jit
from tritspec.backends.codegen.arena import Buffer, allocate
from tritspec.backends.codegen.repack import load_weights
from tritspec.backends.llvm.kernels.elementwise import elementwise
from tritspec.refimpl.linear import add
from tritspec.tools.formats.model import open_model

DAMAGE = {
    "empty": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "longer": lambda data: data + b"x",
    "one bit": lambda data: data[:30] + bytes([data[30] ^ 1]) + data[31:],
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITSPEC_CACHE", str(tmp_path / "cache"))
    cache._warn_once.cache_clear()
    return tmp_path / "cache"


def weights(path):
    """The packed bytes, and whether they had to be made."""
    tasks = []
    loaded = load_weights(open_model(path).checkpoint, 16, 2, lambda task, *_: tasks.append(task))
    return loaded["0.up"].panels.tobytes(), bool(tasks)


def compile_anew():
    """A target that this process has not loaded, so the disk is consulted."""
    jit._load.cache_clear()
    x, out = np.ones((1, 4), np.float32), np.zeros((1, 4), np.float32)
    jit.bind(replace(jit.best_target(), name="cached"), elementwise(add, x, x, out=out))()
    return out.tolist()


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_entries_are_reported_once_and_rebuilt(tiny, folder, caplog, damage):
    expected, _ = weights(tiny)
    compile_anew()
    whole = {path: path.read_bytes() for path in folder.glob("*/*")}
    assert {path.parent.name for path in whole} == {"weights", "code", "notes"}
    for path, data in whole.items():
        path.write_bytes(DAMAGE[damage](data))
    assert weights(tiny) == (expected, True)
    assert compile_anew() == [[2, 2, 2, 2]]
    assert [record.message for record in caplog.records] == [
        f"a file in the cache {folder} is damaged; rebuilding it"
    ]
    assert {path: path.read_bytes() for path in folder.glob("*/*")} == whole


def test_code_comes_from_the_disk_unless_the_source_or_the_cpu_differs(folder, monkeypatch):
    builds, build = [], jit.build
    monkeypatch.setattr(jit, "build", lambda *arguments: builds.append(1) or build(*arguments))
    assert (compile_anew(), compile_anew(), len(builds)) == ([[2] * 4], [[2] * 4], 1)
    monkeypatch.setattr(jit, "CODE_SOURCE", "edited")
    compile_anew()
    features = jit.host_features() | {"sha": not jit.host_features().get("sha")}
    monkeypatch.setattr(jit, "host_features", lambda: features)
    compile_anew()
    assert len(builds) == 3


def test_a_cache_that_cannot_be_written_costs_one_warning(tiny, folder, caplog):
    folder.write_text("a file is in the way, which stops even root")
    assert weights(tiny)[1]
    assert compile_anew() == [[2, 2, 2, 2]]
    (record,) = caplog.records
    assert "cannot write to the cache" in record.message
    assert "TRITSPEC_CACHE" in record.message


def test_buffers_share_bytes_only_if_their_lifetimes_do_not_meet():
    early, middle, late = (Buffer((100,), first=first, last=first + 1) for first in range(3))
    other_owners = Buffer((100,), first=9, last=9)
    allocate([early, middle, late], [other_owners])
    shared = [np.shares_memory(early.array, other.array) for other in (middle, late, other_owners)]
    assert shared == [False, True, False]


def test_weights_that_cannot_fit_in_memory_are_refused(tiny, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=1000))
    with pytest.raises(Error, match="the weights need"):
        weights(tiny)


@pytest.mark.parametrize("threads", [1, 3])
def test_an_entry_of_many_chunks_is_read_whole_or_not_at_all(threads, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITSPEC_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "CHUNK", 64)
    payload = np.random.default_rng(0).bytes(1000)
    entry = cache.Entry("weights", "0" * 32, "key")
    entry.write(memoryview(payload))
    into = bytearray(len(payload))
    assert entry.read_into(memoryview(into), threads)
    assert into == payload

    stored = entry.path.read_bytes()
    for damaged in stored[:500], stored[:-1], stored + b"\0", stored[:700] + b"\xff\0" + stored[702:]:
        entry.path.write_bytes(damaged)
        assert not entry.read_into(memoryview(into), threads)
