import signal
import subprocess
import sys
import threading

import pytest

PROGRAM = """
import logging, os, pathlib, signal, sys, tempfile, warnings
from tritspec.tools import cli

app = cli.make_app([])
cli.make_app = lambda: app

@app.command()
def noisy():
    own = logging.getLogger("library")
    own.addHandler(logging.StreamHandler())
    own.propagate = False
    own.warning("a %s", "\\x1b]0;title\\x07")
    logging.getLogger("tritspec").warning("b %s", "\\x1b[2J\\nc")
    warnings.warn("d \\x9b")

@app.command()
def work(folder: str, number: int):
    with tempfile.TemporaryDirectory(dir=folder):
        try:
            signal.raise_signal(number)
        finally:
            signal.raise_signal(number)
            print("cleaned")

cli.main()
"""
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


def command(*arguments, before=""):
    words = [sys.executable, "-c", before + PROGRAM, *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True)


def test_logs_and_warnings_cannot_drive_the_terminal():
    lines = ["a \\x1b]0;title\\x07", "tritspec: b \\x1b[2J c", "tritspec: warning: d \\x9b"]
    assert command("noisy").stderr.splitlines() == lines


@posix_only
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_signal_unwinds_and_a_second_does_not_stop_the_cleaning(tmp_path, name):
    number = signal.Signals[name].value
    result = command(
        "work", tmp_path, number, before=f"import signal; signal.signal({number}, signal.SIG_DFL)"
    )
    assert (result.returncode, result.stdout, result.stderr) == (128 + number, "cleaned\n", "")
    assert not list(tmp_path.iterdir())


@posix_only
def test_nohup_is_obeyed(tmp_path):
    nohup = "import signal; signal.signal(signal.SIGHUP, signal.SIG_IGN)"
    assert command("work", tmp_path, signal.SIGHUP.value, before=nohup).returncode == 0


def test_a_used_up_limit_on_threads_gets_one_line(run, tiny, monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    status, _, err = run("generate", "hi", "-m", tiny)
    assert (status, err.count("\n"), "no more threads" in err) == (1, 1, True)
