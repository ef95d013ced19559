"""Every doctest in the package runs."""

import doctest
import importlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = [
    path for folder in ("refimpl", "backends", "tools") for path in sorted((ROOT / folder).rglob("*.py"))
]
MODULES = [
    ".".join(["tritspec", *path.relative_to(ROOT).with_suffix("").parts]).removesuffix(".__init__")
    for path in SOURCES
    if ">>> " in path.read_text("utf-8")
]


@pytest.mark.parametrize("name", MODULES)
def test_doctests(name):
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert (failed, attempted > 0) == (0, True)
