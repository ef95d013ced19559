"""A program that follows the docs of commit 28c934d still works. `record_release.py` wrote the pins."""

import json
from pathlib import Path

import pytest
from released_interface import attributes, commands, keeps_callers_working, parameters
from server_process import serving

RELEASED = json.loads(Path(__file__).with_name("interface.json").read_text())

# Defaults that differ on purpose, each with the reason why no caller is hurt.
SIGNATURES = RELEASED["signatures"] | {
    # For tensors that a caller made, the derived fingerprint is None as well.
    "tritspec.backends.checkpoint.Checkpoint": ["config", "tensors", "fingerprint='tensors:'"],
}


def test_signatures_only_gain_optional_keywords():
    current = {name: parameters(name) for name in SIGNATURES}
    broken = {
        name: {"released": released, "current": current[name]}
        for name, released in SIGNATURES.items()
        if not keeps_callers_working(released, current[name])
    }
    assert broken == {}


@pytest.mark.parametrize(
    ("current", "works"),
    [
        (["a", "b=1", "*c=2", "*d=3"], True),
        (["a", "b=1", "*d=3", "*c=2"], True),
        (["a", "b=1", "*c=2", "*d"], False),
        (["a", "b=1", "d=3", "*c=2"], False),
        (["a", "*b=1", "*c=2"], False),
        (["a", "b=0", "*c=2"], False),
        (["b=1", "a", "*c=2"], False),
        (["a", "b=1"], False),
    ],
)
def test_the_comparison_catches_every_other_change(current, works):
    assert keeps_callers_working(["a", "b=1", "*c=2"], current) == works


def test_classes_keep_their_documented_attributes():
    lost = {name: set(released) - attributes(name) for name, released in RELEASED["attributes"].items()}
    assert {name: members for name, members in lost.items() if members} == {}


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_command_keeps_its_flags_and_requires_no_more(command):
    released, current = set(RELEASED["commands"][command]), set(commands()[command])
    assert {word.rstrip("!") for word in released} - {word.rstrip("!") for word in current} == set()
    assert {word for word in current if word.endswith("!")} - released == set()


def test_the_server_keeps_its_routes(tiny):
    with serving(tiny, "--alias", "tiny", "--backend", "numpy") as server:
        for path, methods in RELEASED["routes"].items():
            for method in methods:
                body = {} if method == "post" else None
                status = server.http.request(method, path.format(model="tiny"), json=body).status_code
                assert status == (400 if method == "post" else 200), f"{method} {path}"
