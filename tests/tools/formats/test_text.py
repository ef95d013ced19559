import codecs
import os
from pathlib import Path

import pytest

from tritspec.refimpl.errors import Error
from tritspec.tools.formats import text
from tritspec.tools.formats.text import decode_text, read_json, read_text

SAMPLE = "Größe: 中文 🙂\n\nand a second paragraph\n"


@pytest.fixture(params=[1, 7, text.PIECE])
def any_pieces(request, monkeypatch):
    monkeypatch.setattr(text, "PIECE", request.param)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", name) for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le")]
    + [("\ufeff", name) for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")],
)
def test_every_way_to_save_gives_the_same_text(any_pieces, mark, encoding, line_end):
    assert decode_text((mark + SAMPLE.replace("\n", line_end)).encode(encoding), "x") == SAMPLE


@pytest.mark.parametrize("data", [b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE])
def test_empty_text(data):
    assert decode_text(data, "x") == ""


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("one\r\ncafé au lait".encode("cp1252"), r"not UTF-8 text \(a bad byte at line 2, column 4\)"),
        ("ab".encode("utf-16")[:-1], "not UTF-16 text .* line 1, column 2"),
        (b"some text\nand\0 more", "NUL at line 2, column 4"),
        ("中 has no mark".encode("utf-16-le"), "NUL at line 1"),
        (bytes(64), "NUL at line 1, column 1"),
    ],
)
def test_other_bytes_are_refused_with_their_place(any_pieces, data, message):
    with pytest.raises(Error, match=rf"^notes\.txt .*{message}.* UTF-8$"):
        decode_text(data, "notes.txt")


def test_unreadable_paths(tmp_path):
    (tmp_path / "file").touch()
    for name, message in {"gone": "does not exist", ".": "is a folder", "file/below": "cannot read"}.items():
        with pytest.raises(Error, match=message):
            read_text(tmp_path / name)


def test_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "SIZE_LIMIT", 2**20)
    path = tmp_path / "long.txt"
    path.write_bytes(b"a" * 2**20)
    assert len(read_text(path)) == 2**20
    path.write_bytes(b"a" * (2**20 + 1))
    with pytest.raises(Error, match="over the limit of 1 MiB"):
        read_text(path)


@pytest.mark.skipif(not Path("/dev/fd").exists(), reason="needs /dev/fd")
def test_pipe():
    reader, writer = os.pipe()
    os.write(writer, b"piped\r\n")
    os.close(writer)
    assert read_text(Path(f"/dev/fd/{reader}")) == "piped\n"
    os.close(reader)


def test_json_with_a_mark(tmp_path):
    (tmp_path / "a.json").write_text('{"é": [1]}', encoding="utf-16")
    assert read_json(tmp_path / "a.json") == {"é": [1]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not valid JSON"),
        ('{\n"a": }', "line 2 column 6"),
        ("[1]", "does not hold a JSON object"),
        pytest.param("[" * 200_000, "too deeply", id="deep"),
        pytest.param("1" * 10_000, "not valid JSON", id="long number"),
    ],
)
def test_bad_json(tmp_path, content, message):
    (tmp_path / "a.json").write_text(content)
    with pytest.raises(Error, match=message):
        read_json(tmp_path / "a.json")
