import json

import pytest
from tiny_models import write_gguf
from typer.testing import CliRunner

from tritspec.refimpl.errors import Error
from tritspec.tools.cli.ngram import app
from tritspec.tools.formats.ngram import CacheFile


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_gguf(tmp_path / "m.gguf")
    (tmp_path / "text").write_text("vwxyz" * 5)


def run(line):
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if "--json" in line else result.stdout


def test_build_convert_and_merge(tmp_path):
    built = run("build -m m.gguf -f text -o a --json")
    assert built == {"keys": 5, "pairs": 5, "bytes": (tmp_path / "a").stat().st_size}
    assert run("convert a theirs --json")["bytes"] == 5 * 28
    run("convert theirs back -m m.gguf")
    assert (tmp_path / "back").read_bytes() == (tmp_path / "a").read_bytes()
    run("merge a theirs back -o a")
    assert CacheFile(tmp_path / "a", None).table().pairs()[:, -1].tolist() == [15, 15, 15, 12, 12]


@pytest.mark.parametrize("backend", ["numpy", "llvm"])
def test_stats_counts_drafts_and_writes_nothing(tmp_path, backend):
    run("build -m m.gguf -f text -lcs a")
    line = f"stats -m m.gguf -f text -c 5 --spec-draft-n-max 3 -lcs a -lcd d --backend {backend}"
    report = run(f"{line} --json")
    assert report.pop("seconds") > 0
    assert report == {"tokens": 20, "drafted": 12, "accepted": 12}
    assert "100.000%" in run(line)
    assert not (tmp_path / "d").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("build -m m.gguf -f text -o text", "text exists and is not a cache"),
        ("build -m m.gguf -f nothing -o a", "nothing does not exist"),
        ("build -m m.gguf -f empty -o a", "no n-grams"),
        ("stats -m m.gguf -f text", "smaller --ctx-size"),
        ("merge empty -o a", "it is empty"),
        ("convert text a -m m.gguf", "another kind of file"),
    ],
)
def test_a_mistake_changes_no_file(tmp_path, line, message):
    (tmp_path / "empty").touch()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(Error, match=message):
        run(line)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
