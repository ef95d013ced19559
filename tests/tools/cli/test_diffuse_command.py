import json
import re

import pytest
from tiny_predictors import write_llada, write_roberta

from tritspec import Diffuser

TEXT = "the <mask> is on\nthe <mask><mask>, café"


@pytest.fixture(scope="module")
def roberta(tmp_path_factory):
    return write_roberta(tmp_path_factory.mktemp("roberta"))


@pytest.fixture(scope="module")
def llada(tmp_path_factory):
    return write_llada(tmp_path_factory.mktemp("llada"))


def test_the_text_may_come_from_anywhere(run, roberta, tmp_path):
    expected = Diffuser(roberta).fill(TEXT).text + "\n"
    (tmp_path / "gaps.txt").write_bytes(f"{TEXT}\n".replace("\n", "\r\n").encode("utf-16"))
    for source in [TEXT], ["-f", tmp_path / "gaps.txt"], []:
        piped = b"" if source else TEXT.encode("utf-8-sig")
        status, out, err = run("diffuse", *source, "-m", roberta, stdin=piped)
        assert (status, out) == (0, expected)
        assert re.search(r"masks: 3 \| passes: \d, of \d+ rows", err)


@pytest.mark.parametrize(("flags", "prompt"), [([], [{"role": "user", "content": "hi"}]), (["--raw"], "hi")])
def test_generation_takes_the_flags(run, llada, flags, prompt):
    settings = {"block": 4, "threshold": 0.1, "revisions": 1, "temperature": 0.5, "seed": 3}
    expected = Diffuser(llada).generate(prompt, 12, speculate=True, **settings)
    flags = [*flags, "--speculate", *(f"--{name}={value}" for name, value in settings.items())]
    report = json.loads(
        run("diffuse", "hi", "-n", 12, "-m", llada, "--json", "--memory-budget=9MB", *flags)[1]
    )
    assert (report["text"], report["stats"]["rows"]) == (expected.text, expected.stats.rows)


def test_a_measured_table_is_printed_so_that_the_run_can_be_repeated(run, llada):
    command = "diffuse", "hi", "-n", 12, "-m", llada, "--block", 4, "--threshold", 0.1, "--speculate"
    _, out, err = run(*command, "--row-costs", "measured")
    assert run(*command, *re.search(r"--row-costs \S+", err)[0].split())[:2] == (0, out)


def test_a_trace_shows_each_step_and_obeys_nothing_in_the_text(run, roberta):
    err = run("diffuse", "[red]\x1b[2J<mask><mask>", "-m", roberta, "--trace", "--schedule", "llada")[2]
    assert [line.count("___") for line in err.splitlines() if line.startswith(r"[red]\x1b[2J")] == [2, 1, 0]
    assert "\x1b" not in err


def test_a_terminal_sees_the_masks_resolve(run, roberta, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    _, out, err = run("diffuse", TEXT, "-m", roberta)
    assert "___" in err
    assert "___" not in out


def test_the_help_says_that_the_methods_change_the_output(run):
    assert "change the output" in " ".join(run("diffuse", "--help")[1].split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["no gap"], "the text has no <mask>"),
        (["<mask>", "-n", 3], "drop one or the other"),
        (["<mask>", "--threshold", 2], "threshold must be a probability"),
        (["<mask>", "--row-costs", "cheap"], "row costs are"),
        (["<mask>", "--memory-budget", "lots"], "lots"),
    ],
)
def test_a_mistake_is_named_before_the_model_is_opened(run, tmp_path, arguments, message):
    status, out, err = run("diffuse", *arguments, "-m", tmp_path / "absent")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err


@pytest.mark.parametrize("command", ["generate", "chat", "serve", "perplexity", "bench", "quantize"])
def test_the_other_commands_refuse_a_mask_predictor(run, llada, tmp_path, command):
    (tmp_path / "text").write_text("some text")
    arguments = {
        "generate": ["hi", "-m", llada],
        "serve": ["--port", 0, "-m", llada],
        "perplexity": [tmp_path / "text", "-m", llada],
        "quantize": ["-m", llada, "-o", tmp_path / "out"],
    }
    status, _, err = run(command, *arguments.get(command, ["-m", llada]))
    assert status == 1
    assert "is a mask predictor, which does not write left to right: use `tritspec diffuse`" in err


def test_diffuse_refuses_an_ordinary_model(run, tiny):
    status, _, err = run("diffuse", "<mask>", "-m", tiny)
    assert status == 1
    assert "cannot fill masks: use `tritspec generate`" in err
