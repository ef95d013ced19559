import os
import subprocess
import sys
import time

import pytest

from tritspec import Error
from tritspec.backends.files import check_folder, replacing
from tritspec.backends.scratch import STALE_SECONDS, remove_leftovers

WRITER = """
import sys
from pathlib import Path
from tritspec.backends.files import new_folder, replacing

with replacing(Path("file")), new_folder(Path("new")), new_folder(Path("empty")):
    print(flush=True)
    sys.stdin.read()
"""


def backdate(path):
    then = time.time() - 2 * STALE_SECONDS
    os.utime(path, (then, then))


def test_the_next_write_removes_what_a_killed_writer_left_and_nothing_of_a_live_one(tmp_path):
    empty = tmp_path / "empty"
    empty.mkdir()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WRITER], cwd=tmp_path, **pipes) as writer:
        writer.stdout.readline()
        live = list(tmp_path.rglob(".*.part"))
        assert len(live) == 3
        for path in live:
            backdate(path)
        remove_leftovers(tmp_path)
        with pytest.raises(Error, match="another run is writing"):
            check_folder(empty)
        assert all((path / "new.part").exists() for path in live)
        writer.kill()
    for path in live:
        os.utime(path)
    with replacing(tmp_path / "other"):
        pass
    check_folder(empty)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["empty", "other"]


def test_users_files_stay_and_a_leftover_without_a_lock_goes_once_it_is_stale(tmp_path):
    theirs = ["film.part", ".notes.part", "film.0123abcd.part", ".notes.0123abcd.part.txt"]
    for name in [*theirs, ".old.0123abcd.part"]:
        (tmp_path / name).touch()
        backdate(tmp_path / name)
    (tmp_path / ".recent.0123abcd.part").touch()
    (tmp_path / ".starting.0123abcd.part").mkdir()
    remove_leftovers(tmp_path)
    assert set(os.listdir(tmp_path)) == {*theirs, ".recent.0123abcd.part", ".starting.0123abcd.part"}
