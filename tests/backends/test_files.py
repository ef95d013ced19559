import pytest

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
    (tmp_path / "folder").mkdir()
    with pytest.raises((IsADirectoryError, PermissionError)), replacing(tmp_path / "folder") as file:
        file.write(b"new")
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]
