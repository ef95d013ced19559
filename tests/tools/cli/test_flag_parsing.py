import re

import pytest
import typer

import tritspec
from tritspec.tools.cli import make_app
from tritspec.tools.cli.flags import SamplingFlags
from tritspec.tools.engine import llm


def leaves(command, path=()):
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from leaves(subcommand, (*path, name))
    if not hasattr(command, "commands"):
        yield " ".join(path)


COMMANDS = ["", "ngram", "explain", *leaves(typer.main.get_command(make_app()))]


@pytest.fixture
def loads(run, monkeypatch):
    """The arguments that `generate hi` with these flags gives to `LLM`."""

    def loads(flags):
        seen = {}

        def record(**arguments):
            seen.update(arguments)
            raise tritspec.Error("recorded")

        monkeypatch.setattr(llm, "LLM", record)
        assert run("generate", "hi", *flags.split())[2] == "tritspec: recorded\n"
        return seen

    return loads


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-hf owner/name:Q4_K_M", {"model": "owner/name:Q4_K_M"}),
        ("--hf-repo owner/name -hff a.gguf --revision v2", {"model": "owner/name/a.gguf", "revision": "v2"}),
        ("--pre-tokenizer llama-bpe", {"pre_tokenizer": "llama-bpe"}),
        ("-t -1 -c 0 -ngl 0 --top-k -1", {"threads": None, "context": None}),
        ("--quant Q8_0 --inputs Float --draft NGRAM", {"quant": "q8_0", "inputs": "float", "draft": "ngram"}),
        ("-t4 -c=64 -mModels/a.gguf", {"threads": 4, "context": 64, "model": "Models/a.gguf"}),
        ("-t 1 --quant none -m a/b -t 2 --quant q4_0 -hf a/b", {"threads": 2, "quant": "q4_0"}),
        ("--model-draft a/b -no-cnv -st --no-display-prompt", {"draft_model": "a/b"}),
        ("--stop=--json -r -x -r --", {}),
    ],
)
def test_llama_cpps_spellings(loads, flags, expected):
    assert expected.items() <= loads(flags).items()


@pytest.mark.parametrize("limit", [-1, -2])
def test_both_of_llama_cpps_endless_limits(limit):
    assert SamplingFlags(max_tokens=limit).params().max_tokens is None


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("generate hi -fa", "no flag -fa"),
        ("generate hi -fa on", "no flag -fa"),
        ("generate hi -rea off", "no flag -rea"),
        ("generate hi -temp 0.8", "no flag -temp: try --temp"),
        ("generate hi -mli", "no flag -mli"),
        ("generate hi --json=no", "takes no value"),
        ("generate hi -sys --json", "-sys needs a value before --json"),
        ("generate hi -n", "-n needs a value"),
        ("generate -p a --prompt b", "--prompt is given twice"),
        ("generate a -p b", "two prompts"),
        ("generate hi -sys a -sys b", "-sys is given twice"),
        ("generate hi -sys a -sysf b", "two system prompts"),
        ("generate hi -m a/b -hf c/d", "-hf is given twice"),
        ("generate hi --prediction a --prediction b", "given twice"),
        ("perplexity -f a -f b", "-f is given twice"),
        ("quantize -o out --calibration a --calibration b", "given twice"),
        ("batch in -o a -o b", "-o is given twice"),
        ("generate hi -ngl 99", "--backend cuda"),
        ("generate hi -ngl 0 --backend cuda", "cannot be obeyed"),
        ("generate hi --draft none -lcd cache", "no use of --ngram-dynamic"),
        ("generate hi --draft ngram -md a/b", "no use of --draft-model"),
        ("generate hi --draft none --prediction a", "no use of --prediction"),
        ("generate hi --show-drafts --json", "drop one"),
        ("generate hi --color always", "add --show-drafts"),
        ("diffuse <mask> --raw", "add -n"),
    ],
)
def test_no_flag_is_lost_or_misread(run, arguments, complaint):
    status, out, err = run(*arguments.split())
    assert (status in (1, 2), out) == (True, "")
    assert re.fullmatch(f"tritspec: .*{complaint}.*\n", err)


def test_a_text_that_starts_with_a_dash_is_not_a_flag_with_a_value(run, tiny):
    assert "put -- before" in run("generate", "-print this", "-m", tiny)[2]
    assert run("generate", "-m", tiny, "-n", 1, "--", "-print this")[0] == 0


@pytest.mark.parametrize("command", COMMANDS)
def test_help_comes_only_when_asked_for_and_shows_plain_switches(run, command):
    status, out, _ = run(*command.split(), "-h")
    assert (status, "Usage" in out, "<bool" in out) == (0, True, False)
    assert run(*command.split(), "-hft", "x")[:2] == (2, "")


def test_version(run):
    assert run("--version") == (0, f"tritspec {tritspec.__version__}\n", "")
