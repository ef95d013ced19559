import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tritspec import Error
from tritspec.backends.files import check_folder, check_output, locked, marked, new_folder, replacing

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return path.stat().st_mode & 0o777


def with_mode(path, bits):
    path.write_text("old")
    path.chmod(bits)
    return path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_old_file_stays_until_the_new_one_is_whole(tmp_path):
    path = tmp_path / "cache"
    path.write_bytes(b"old")
    with replacing(path) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
    assert contents(tmp_path) == {"cache": b"new"}


@pytest.mark.parametrize("failure", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("before", [{}, {"cache": b"old"}])
def test_a_failed_write_leaves_the_folder_as_it_was(tmp_path, failure, before):
    for name, data in before.items():
        (tmp_path / name).write_bytes(data)

    def write_half():
        with replacing(tmp_path / "cache") as file:
            file.write(b"ne")
            raise failure

    with pytest.raises(failure):
        write_half()
    assert contents(tmp_path) == before


def test_of_two_writers_the_last_to_finish_wins_whole(tmp_path):
    with replacing(tmp_path / "cache") as slow:
        slow.write(b"sl")
        with replacing(tmp_path / "cache") as quick:
            quick.write(b"quicker")
        assert (tmp_path / "cache").read_bytes() == b"quicker"
        slow.write(b"ow")
    assert contents(tmp_path) == {"cache": b"slow"}


def test_a_failed_rename_leaves_no_partial_file(tmp_path):
    with pytest.raises((IsADirectoryError, PermissionError)), replacing(tmp_path / "folder"):
        (tmp_path / "folder").mkdir()
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_links_permissions_and_pipes_survive(tmp_path):
    private, link, pipe = (tmp_path / name for name in ("private", "link", "pipe"))
    private.touch(0o600)
    link.symlink_to(private)
    os.mkfifo(pipe)
    with replacing(link) as file:
        file.write(b"new")
    with pytest.raises(Error, match="a device or a pipe"), replacing(pipe):
        pass
    assert (link.is_symlink(), pipe.is_fifo()) == (True, True)
    assert (private.read_bytes(), private.stat().st_mode & 0o777) == (b"new", 0o600)


@posix
@pytest.mark.parametrize(
    ("inputs", "old", "private", "expected"),
    [
        ([], None, False, 0o644),
        ([0o444, 0o777], None, False, 0o644),
        ([0o644, 0o600], None, False, 0o600),
        ([0o640], None, False, 0o640),
        ([0o644], None, True, 0o600),
        ([], 0o664, False, 0o664),
        ([0o644], 0o600, False, 0o600),
        ([0o600], 0o644, False, 0o600),
        ([], 0o644, True, 0o600),
    ],
)
def test_an_output_is_no_more_open_than_its_inputs_from_its_first_byte(
    tmp_path, inputs, old, private, expected
):
    sources = [with_mode(tmp_path / str(number), bits) for number, bits in enumerate(inputs)]
    path = with_mode(tmp_path / "out", old) if old else tmp_path / "out"
    with replacing(path, sources, private=private) as file:
        assert (mode(Path(file.name)), mode(Path(file.name).parent)) == (expected, 0o700)
    assert mode(path) == expected


@pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="only root can give files away")
def test_one_groups_access_does_not_pass_to_another(tmp_path):
    theirs = with_mode(tmp_path / "theirs", 0o640)
    os.chown(theirs, 4321, 4321)
    with replacing(tmp_path / "out", [theirs]), replacing(theirs):
        pass
    assert mode(tmp_path / "out") == 0o600
    assert (theirs.stat().st_uid, theirs.stat().st_gid, mode(theirs)) == (4321, 4321, 0o640)


@pytest.mark.parametrize("is_folder", [False, True])
def test_the_data_is_on_disk_before_it_has_its_name(tmp_path, monkeypatch, is_folder):
    path = tmp_path / "out"
    synced = []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file).st_size, path.exists())))
    if is_folder:
        with new_folder(path) as folder:
            (folder / "file").write_bytes(b"new")
    else:
        with replacing(path) as file:
            file.write(b"new")
    assert synced[0] == (3, False)


def test_the_longest_name_can_be_written(tmp_path):
    path = tmp_path / ("n" * 255)
    with locked(path), replacing(path) as file:
        file.write(b"new")
    assert contents(tmp_path) == {path.name: b"new"}


def test_only_a_file_of_the_outputs_kind_is_replaced_without_force(tmp_path):
    def check(**options):
        check_output(path, "a chart", marked(b"<chart>"), **options)

    path = tmp_path / "out"
    check()
    for data in b"", b"a <chart>":
        path.write_bytes(data)
        check()
    path.write_text("notes")
    with pytest.raises(Error, match=r"out exists and is not a chart.*--force"):
        check()
    check(force=True)
    path.write_text("<chart>")
    path.chmod(0o444)
    with pytest.raises(Error, match="read-only"):
        check()
    assert contents(tmp_path) == {"out": b"<chart>"}


def test_a_lock_admits_one_holder_at_a_time_and_leaves_no_file(tmp_path):
    def increment(_):
        with locked(path):
            count = int(path.read_text())
            time.sleep(0.001)
            path.write_text(str(count + 1))

    path = tmp_path / "count"
    path.write_text("0")
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(increment, range(40)))
    assert contents(tmp_path) == {"count": b"40"}


@posix
@pytest.mark.parametrize(("bits", "expected"), [(0o644, 0o755), (0o640, 0o750), (0o600, 0o700)])
def test_a_new_folder_is_no_more_open_than_its_inputs(tmp_path, bits, expected):
    path = tmp_path / "new" / "out"
    with new_folder(path, [with_mode(tmp_path / "input", bits)]) as folder:
        (folder / "inner").mkdir()
        (folder / "inner" / "file").touch()
    assert [mode(path), mode(path / "inner"), mode(path / "inner" / "file")] == [expected, expected, bits]


def test_an_empty_folder_is_filled_in_place_and_an_interrupt_empties_it(tmp_path, monkeypatch):
    def fill():
        with new_folder(tmp_path, last="a") as folder:
            for name in "abc":
                (folder / name).touch()

    def rename(source, target):
        if target == tmp_path / "a":
            assert {"b", "c"} < set(os.listdir(tmp_path))
            raise KeyboardInterrupt
        os.rename(source, target)

    before = tmp_path.stat()
    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", rename)
        with pytest.raises(KeyboardInterrupt):
            fill()
    assert contents(tmp_path) == {}
    fill()
    assert sorted(contents(tmp_path)) == ["a", "b", "c"]
    assert (tmp_path.stat().st_ino, tmp_path.stat().st_mode) == (before.st_ino, before.st_mode)


def test_a_folder_that_cannot_be_made_is_refused_ahead(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(Error, match="cannot write"):
        check_folder(tmp_path / "file" / "out")
    with pytest.raises(Error, match="MB are free"):
        check_folder(tmp_path / "new" / "out", 2**62)
    assert contents(tmp_path) == {"file": b""}
