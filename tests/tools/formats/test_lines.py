import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tritspec.tools.formats import lines
from tritspec.tools.formats.lines import Line, read_lines


def read(data):
    return list(read_lines(io.BufferedReader(io.BytesIO(data))))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_any_way_of_saving_gives_the_same_lines(encoding, end):
    text = end.join(["café au lait", "", " \t", "one\u2028line \u0a0a"])
    assert read(text.encode(encoding)) == [Line(1, "café au lait"), Line(4, "one\u2028line \u0a0a")]


def test_joined_files_lose_each_of_their_marks():
    assert read("a\n".encode("utf-8-sig") * 2) == [Line(1, "a"), Line(2, "a")]


def test_a_bad_line_spoils_no_other(monkeypatch):
    monkeypatch.setattr(lines, "LINE_LIMIT", 8)
    found = read(b"caf\xe9\n12345678\n123456789\n" + b"x" * 50 + b"\na\0\nlast")
    assert [line.text for line in found] == ["", "12345678", "", "", "", "last"]
    assert found[0].fault.startswith("column 4 is not UTF-8")
    assert "limit of 8 characters" in found[3].fault
    assert found[-1].number == 6


@given(st.sampled_from([b"", b"\xff\xfe", b"\xff\xfe\0\0"]), st.binary())
def test_any_bytes_give_text_or_a_fault(mark, data):
    for line in read(mark + data):
        assert bool(line.text.encode()) != bool(line.fault)
