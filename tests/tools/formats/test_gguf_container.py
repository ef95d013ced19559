import struct

import gguf
import pytest
from tiny_models import TOKENS, write_gguf

from tritspec import Error
from tritspec.tools.formats.containers.gguf import read_gguf
from tritspec.tools.formats.model import open_model


def header(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def one_key(codes, *values, key=b"k"):
    return header(keys=1) + struct.pack(f"<Q{len(key)}s{codes}", len(key), key, *values)


@pytest.mark.parametrize("version", [2, 3])
def test_metadata_and_tensors_are_those_of_the_gguf_package(tmp_path, version):
    def edit(writer):
        writer.add_custom_alignment(128)
        for kind in ("uint8", "int8", "uint16", "int16", "int32", "uint64", "int64", "float64"):
            getattr(writer, f"add_{kind}")(kind, 100 if kind.startswith("u") else -100)
        writer.add_array("floats", [0.5, -2.0])
        writer.add_array("flags", [True, False])

    path = write_gguf(tmp_path / "m.gguf", "qwen2", "Q5_1", edit=edit)
    path.write_bytes(b"GGUF" + struct.pack("<I", version) + path.read_bytes()[8:])
    metadata, tensors = read_gguf(path)
    oracle = gguf.GGUFReader(path)
    assert metadata == {key: field.contents() for key, field in oracle.fields.items() if key[:5] != "GGUF."}
    assert metadata["tokenizer.ggml.tokens"] == TOKENS
    assert [(t.name, t.kind, t.shape[::-1], t.offset, t.end - t.offset) for t in tensors] == [
        (t.name, t.tensor_type.name, tuple(t.shape), t.data_offset, t.n_bytes) for t in oracle.tensors
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\n<!DOCTYPE html><html>", "is a web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:", "git lfs pull"),
        (b"\x7fELF" + bytes(99), "is not a GGUF file"),
        (b"GGUF", "expected at least 8 bytes, found 4"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
        (header(version=1), "version 1"),
        (header(tensors=2**63), "claims 9223372036854775808 tensors"),
        (header(keys=2**40), "1099511627776 keys"),
        (header(keys=1) + struct.pack("<Q", 2**64 - 1), "claims a header of"),
        (one_key("IIQ", 9, 8, 2**60), "array items"),
        (one_key("IIQ", 9, 4, 2**20), "cut short"),
        (one_key("IIQIQ", 9, 9, 1, 9, 1), "nests arrays"),
        (one_key("I", 77), "has type 77"),
        (one_key("II", 4, 0, key=b"general.alignment"), "alignment is 0"),
        (header(tensors=1) + struct.pack("<Q2sI", 2, b"t\n", 2**31), "2147483648 dimensions"),
        (header(), "general.architecture = None is not supported"),
    ],
)
def test_a_bad_file_gets_one_line(tmp_path, content, message):
    path = tmp_path / "bad.gguf"
    path.write_bytes(content)
    with pytest.raises(Error, match=message) as caught:
        open_model(path)
    assert str(path) in str(caught.value)
    assert "\n" not in str(caught.value)


def test_a_file_cut_anywhere_is_refused(tmp_path):
    path = write_gguf(tmp_path / "m.gguf")
    whole = path.read_bytes()
    for size in [*range(4, 7000, 97), len(whole) * 9 // 10, len(whole) - 1]:
        path.write_bytes(whole[:size])
        expected = len(whole) if size > 7000 else r"\d+"
        with pytest.raises(Error, match=f"is cut short: expected at least {expected} bytes, found {size};"):
            open_model(path)


def test_split_sets_need_every_part_under_its_own_name(tmp_path):
    first = write_gguf(tmp_path / "m.gguf", part_tensors=8)
    assert open_model(tmp_path / "m-00003-of-00003.gguf").path == first
    (tmp_path / "m-00002-of-00003.gguf").unlink()
    with pytest.raises(Error, match=r"m-00002-of-00003\.gguf is missing"):
        open_model(first)
    with pytest.raises(Error, match="is one of 3 parts"):
        open_model(first.rename(tmp_path / "renamed.gguf"))
