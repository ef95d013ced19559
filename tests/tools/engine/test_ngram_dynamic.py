import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tritspec.backends.files import locked
from tritspec.tools.engine.ngram import dynamic as ngram_dynamic
from tritspec.tools.engine.ngram.dynamic import DYNAMIC_LIMIT, DynamicFile, merged_within
from tritspec.tools.formats.ngram.files import CacheFile, write_cache
from tritspec.tools.formats.ngram.native import Stamp

STAMP = Stamp("a" * 32, 2000)
PATIENCE = 60  # seconds, after which a test gives up on another thread or process


@pytest.fixture
def path(tmp_path):
    return tmp_path / "learned"


def opened(path):
    file = DynamicFile(path, STAMP)
    file.load()
    return file


def pair(key, token, count):
    return [*key, *[-1] * (4 - len(key)), token, count]


def stored(path):
    return CacheFile(path, STAMP).table().pairs().tolist()


def wait_for_the_background():
    for thread in threading.enumerate():
        if thread.name == "tritspec-ngram":
            thread.join(PATIENCE)


def singletons(count):
    pairs = np.tile(np.array(pair([0], 0, 1), np.int32), (count, 1))
    pairs[:, 0], pairs[:, 4] = np.divmod(np.arange(count), 1000)
    return pairs


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_a_file_of_prompts_is_for_its_owner_alone(path):
    file = opened(path)
    for _ in range(2):
        file.learn([1, 2])
        file.save()
        assert path.stat().st_mode & 0o777 == 0o600
        path.chmod(0o644)


def test_writers_that_share_a_file_count_each_sequence_once(path):
    def learn(file, token):
        for _ in range(5):
            file.learn([0, 0])
            file.learn([token, 9])
            file.save_soon()
            file.save()

    files = [opened(path) for _ in range(3)]
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(learn, files, [1, 2, 3]))
    assert stored(path) == [pair([0], 0, 15), pair([1], 9, 5), pair([2], 9, 5), pair([3], 9, 5)]
    assert list(path.parent.iterdir()) == [path]


def test_a_file_over_the_limit_is_only_read_and_one_at_the_limit_stays_full(path, caplog):
    write_cache(path, [singletons(DYNAMIC_LIMIT + 1)], STAMP, durable=False)
    before = path.stat()
    file = DynamicFile(path, STAMP)
    assert sum(map(len, file.load())) == DYNAMIC_LIMIT + 1
    file.learn([1998, 1999])
    file.save()
    assert (path.stat().st_ino, path.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    assert "is only read, because its 1,000,001 pairs are over the limit of 1,000,000" in caplog.text

    write_cache(path, [singletons(DYNAMIC_LIMIT)], STAMP, durable=False)
    file = opened(path)
    file.learn([1998, 1999])
    file.save()
    pairs = CacheFile(path, STAMP).table().pairs()
    assert (len(pairs), pairs[-1].tolist()) == (DYNAMIC_LIMIT, pair([1998], 1999, 1))


def test_a_file_that_another_writer_takes_over_the_limit_is_left_alone(path, monkeypatch, caplog):
    monkeypatch.setattr(ngram_dynamic, "DYNAMIC_LIMIT", 10)
    file = opened(path)
    file.learn([1998, 1999])
    write_cache(path, [singletons(11)], STAMP)
    file.save()
    assert stored(path) == singletons(11).tolist()
    assert caplog.text.count("is only read") == 1


def test_a_read_only_file_is_only_read(path, caplog):
    write_cache(path, [singletons(3)], STAMP)
    path.chmod(0o444)
    file = opened(path)
    file.learn([5, 6])
    file.save()
    assert stored(path) == singletons(3).tolist()
    assert "it is read-only" in caplog.text


def test_the_rarest_pairs_go_first_then_the_old_ones_then_the_long_ones():
    by_worth = [
        pair([5, 5], 1, 9),
        pair([6], 1, 2),
        pair([1, 2, 3], 1, 1),
        pair([2], 1, 1),
        pair([3, 3], 1, 1),
    ]
    old = np.array([by_worth[0], pair([6], 1, 1), *by_worth[3:]], np.int32)
    new = np.array([pair([6], 1, 1), by_worth[2]], np.int32)
    for limit in range(1, 7):
        assert merged_within(old, new, limit).tolist() == sorted(by_worth[:limit])


def test_a_save_that_cannot_go_on_holds_up_no_request(path):
    file = opened(path)
    with locked(path):
        for _ in range(100):
            file.learn([1, 2])
            file.save_soon()
        assert not path.exists()
    file.save()
    assert stored(path) == [pair([1], 2, 100)]


def test_saves_are_spaced_out_and_the_last_needs_no_further_request(path, monkeypatch):
    writers = []

    def write(*arguments, **options):
        writers.append(threading.current_thread().name)
        write_cache(*arguments, **options)

    monkeypatch.setattr(ngram_dynamic, "write_cache", write)
    monkeypatch.setattr(ngram_dynamic, "LEAST_PAUSE", 1e6)
    file = opened(path)
    file.learn([1, 2])
    file.save_soon()
    wait_for_the_background()
    for _ in range(50):
        file.learn([1, 2])
        file.save_soon()
    assert stored(path) == [pair([1], 2, 1)]

    file._next_save = 0  # the pause is over
    del file
    wait_for_the_background()
    assert stored(path) == [pair([1], 2, 51)]
    assert writers == ["tritspec-ngram"] * 2


def test_a_new_reader_gets_what_this_process_has_not_saved_yet(path):
    first = opened(path)
    first.learn([1, 2])
    assert np.concatenate(DynamicFile(path, STAMP).load()).tolist() == [pair([1], 2, 1)]


def test_a_failure_in_the_background_is_said_once_and_loses_no_count(path, monkeypatch, caplog):
    monkeypatch.setattr(ngram_dynamic, "LEAST_PAUSE", 0)
    file = opened(path)
    path.write_text("my notes")
    for _ in range(2):
        file.learn([1, 2])
        file.save_soon()
        wait_for_the_background()
    assert caplog.text.count("not a usable n-gram cache") == 1
    path.unlink()
    file.save()
    assert stored(path) == [pair([1], 2, 2)]


PROGRAM = """
import multiprocessing
import sys
from types import SimpleNamespace
from tritspec.backends.registry import get_backend
from tritspec.tools.engine.ngram import dynamic as ngram_dynamic
from tritspec.tools.engine.ngram.store import NgramStore

def request(token):
    store.start([token, 9]).finish()
    store.save_soon()

def child():
    open_session.finish()
    request(3)
    store.save()
    request(3)

ngram_dynamic.LEAST_PAUSE = 1e6
tokenizer = SimpleNamespace(fingerprint="a" * 32, size=2000, token_bytes=lambda token: b"x")
store = NgramStore(get_backend("numpy"), tokenizer, dynamic=sys.argv[1])
request(1)
store.save()
request(1)
open_session = store.start([2, 9])
process = multiprocessing.get_context("fork").Process(target=child)
process.start()
process.join()
open_session.finish()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_programs_and_forked_children_that_just_end_lose_and_double_nothing(path):
    programs = [subprocess.Popen([sys.executable, "-c", PROGRAM, path]) for _ in range(2)]
    try:
        assert [program.wait(PATIENCE) for program in programs] == [0, 0]
    finally:
        for program in programs:
            program.kill()
    assert stored(path) == [pair([1], 9, 4), pair([2], 9, 2), pair([3], 9, 4)]
