import os

import pytest

from tritspec import Error
from tritspec.backends.files import replacing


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
