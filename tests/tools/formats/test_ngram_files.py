import struct
from pathlib import Path

import numpy as np
import pytest
import xxhash

from tritspec.backends.ngram_table import combine
from tritspec.refimpl.errors import Error
from tritspec.tools.formats.ngram import llamacpp as ngram_llamacpp
from tritspec.tools.formats.ngram import native as ngram_file
from tritspec.tools.formats.ngram.files import CacheFile, write_cache
from tritspec.tools.formats.ngram.native import HEADER, Stamp

SAMPLE = Path(__file__).with_name("sample_v1.ngram")  # written by the first release: never regenerate it
STAMP = Stamp("0123456789abcdef" * 2, vocabulary=10)
PAIRS = [
    [1, -1, -1, -1, 2, 4],
    [1, 2, -1, -1, 3, 1],
    [1, 2, -1, -1, 9, 5],
    [1, 2, 3, 4, 0, 2],
    [9, 0, -1, -1, 1, 2**31 - 1],
]
RECORDS = struct.pack(
    "=30i",
    *(1, -1, -1, -1, 1, 2, 4),
    *(1, 2, -1, -1, 2, 3, 1, 9, 5),
    *(1, 2, 3, 4, 1, 0, 2),
    *(9, 0, -1, -1, 1, 1, 2**31 - 1),
)


def read(path, stamp=STAMP):
    return combine(np.concatenate(list(CacheFile(path, stamp).blocks()))).tolist()


def write(path, llama_cpp=False):
    write_cache(path, np.split(np.array(PAIRS, np.int32), [3]), STAMP, llama_cpp)


def with_word(data, at, value):
    return data[:at] + struct.pack("<i", value) + data[at + 4 :]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cache"


def test_version_1_is_read_and_written(path):
    file = CacheFile(SAMPLE, None)
    assert (file.stamp, read(SAMPLE)) == (STAMP, PAIRS)
    assert file.table().index.tolist() == [0, 0, 3, 3, 3, 3, 3, 3, 3, 3, 4]
    assert file.table().rows[1].tolist() == [1, 2, -1, -1, 1, 2, 1, 6]
    write(path)
    assert path.read_bytes() == SAMPLE.read_bytes()


def test_llama_cpp_records_are_read_and_written(path):
    write(path, llama_cpp=True)
    assert path.read_bytes() == RECORDS
    path.write_bytes(RECORDS[28:] + RECORDS[:28])
    assert CacheFile(path, STAMP).table().pairs().tolist() == PAIRS
    with pytest.raises(Error, match="--model"):
        CacheFile(path, None)


@pytest.mark.parametrize("llama_cpp", [False, True])
def test_small_blocks_split_no_key(path, monkeypatch, llama_cpp):
    monkeypatch.setattr(ngram_file, "BLOCK", 1)
    monkeypatch.setattr(ngram_llamacpp, "BLOCK", 1)
    write(path, llama_cpp)
    assert [len(block) for block in CacheFile(path, STAMP).blocks()] == [1, 2, 1, 1]


def test_every_cut_and_every_changed_byte_is_noticed(path):
    data = SAMPLE.read_bytes()
    for at in range(len(data)):
        for damaged in data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]:
            path.write_bytes(damaged)
            with pytest.raises(Error):
                read(path)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "it is empty"),
        (b"<html>Not found</html>" * 9, "another kind of file"),
        (RECORDS[:-4], "no record at byte 92"),
        (RECORDS + b"\0", "no record at byte 120"),
        (with_word(RECORDS, 16, 0), "no record at byte 0"),
        (with_word(RECORDS, 20, 10), "token id 10, and the tokenizer has 10"),
        (with_word(RECORDS, 20, -1), "impossible"),
        (with_word(RECORDS, 24, 0), "impossible"),
        (with_word(RECORDS, 8, 5), "impossible"),
        (SAMPLE.read_bytes()[:-1], "275 bytes, and its header promises 276"),
        (with_word(SAMPLE.read_bytes(), 8, 2), "version 2"),
        (with_word(SAMPLE.read_bytes(), 16, 0), "another tokenizer"),
        (with_word(SAMPLE.read_bytes(), 68, 9), "checksum"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_and_kept(path, data, message):
    path.write_bytes(data)
    with pytest.raises(Error, match=message) as caught:
        read(path)
    assert str(caught.value).startswith(str(path))
    assert (path.read_bytes(), list(path.parent.iterdir())) == (data, [path])


@pytest.mark.parametrize(("word", "value"), [(4, -1), (4, 2**31 - 1), (5, 0), (5, 2), (5, 2**31 - 1)])
def test_a_right_checksum_does_not_excuse_wrong_rows(path, word, value):
    data = with_word(SAMPLE.read_bytes(), HEADER.size + 8 * len(PAIRS) + 4 * word, value)
    body = data[HEADER.size :]
    path.write_bytes(data[: HEADER.size - 8] + struct.pack("<Q", xxhash.xxh3_64_intdigest(body)) + body)
    with pytest.raises(Error, match="out of place"):
        read(path)


def test_a_folder_or_a_missing_path_is_an_error(path):
    for use, place, message in [
        (read, path, "does not exist"),
        (read, path.parent, "not a regular file"),
        (write, path / "cache", "cannot write"),
    ]:
        with pytest.raises(Error, match=message):
            use(place)


def test_a_failed_write_keeps_the_old_file(path):
    write(path)
    with pytest.raises(Error, match="no n-grams"):
        write_cache(path, [], STAMP, llama_cpp=True)
    assert (read(path), list(path.parent.iterdir())) == (PAIRS, [path])


def test_replacing_keeps_a_link_and_the_permissions(path):
    write(path)
    path.chmod(0o600)
    (link := path.with_name("link")).symlink_to(path)
    write(link, llama_cpp=True)
    assert (link.is_symlink(), path.read_bytes(), path.stat().st_mode & 0o777) == (True, RECORDS, 0o600)
