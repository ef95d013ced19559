"""The spec, the source and the table of contracts name each other correctly."""

import pkgutil
import re
from pathlib import Path

import pytest

import tritspec.refimpl
from tritspec.refimpl.operations import REFERENCE
from tritspec.refimpl.weights import LAYOUTS
from tritspec.tools.conform.contracts import CONTRACTS

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text("utf-8") for path in sorted(ROOT.glob("spec/*.md"))}
NAME = r"[A-Z]+-\d+"
SECTIONS = [
    section
    for page in PAGES.values()
    for section in re.findall(rf"^## ({NAME}): (.*?)(?=^## |\Z)", page, re.MULTILINE | re.DOTALL)
]
CLAUSES = dict(SECTIONS)
MODULES = [module.name for module in pkgutil.walk_packages(tritspec.refimpl.__path__, "tritspec.refimpl.")]


def citations(text):
    """Names that follow the word "spec", and any others with a clause's prefix. UTF-8 is neither."""
    prefixes = "|".join({name.partition("-")[0] for name in CLAUSES})
    lists = re.findall(rf"\bspec\s+((?:{NAME}[,\s]*)+)", text)
    return {*re.findall(NAME, " ".join(lists)), *re.findall(rf"\b(?:{prefixes})-\d+", text)}


def test_citations_are_recognised():
    text = "In UTF-8 (spec NEW-1, OTHER-2), unlike LINEAR-99."
    assert citations(text) == {"NEW-1", "OTHER-2", "LINEAR-99"}


def test_no_two_clauses_share_a_name():
    assert sorted(name for name, _ in SECTIONS) == sorted(CLAUSES)


@pytest.mark.parametrize("files", ["refimpl/**/*.py", "backends/**/*.py", "tools/**/*.py", "spec/*.md"])
def test_every_cited_clause_has_a_heading(files):
    cited = {(path.name, name) for path in ROOT.glob(files) for name in citations(path.read_text("utf-8"))}
    assert {(file, name) for file, name in cited if name not in CLAUSES} == set()


def test_every_kernel_has_a_contract_whose_clause_names_its_reference():
    assert {contract.kernel for contract in CONTRACTS} == set(REFERENCE)
    for contract in CONTRACTS:
        module = contract.reference.__module__.removeprefix("tritspec.")
        assert f"`{module}.{contract.kernel}`" in CLAUSES[contract.clause]


@pytest.mark.parametrize("page", PAGES)
def test_everything_that_a_page_names_exists(page):
    for name in re.findall(r"`((?:refimpl|backends|tools)\.[\w.]+)`", PAGES[page]):
        pkgutil.resolve_name(f"tritspec.{name}")
    for link in re.findall(r"\]\(([\w./-]+\.md)", PAGES[page]):
        assert (ROOT / "spec" / link).is_file()


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_table_of_layouts_is_the_references(name):
    layout = LAYOUTS[name]
    if layout.table:
        cells = f"`{name}`", layout.bits, layout.group, layout.sub_group or "none", layout.scale_type
        assert " | ".join(map(str, [*cells, " ".join(map(str, layout.table))])) in CLAUSES["WEIGHT-8"]
        return
    codes = f"{-layout.zero} to {2**layout.bits - 1 - layout.zero}"
    codes = {"trit": "-1 to 1", "sign": "-1 or 1"}.get(layout.kind, codes)
    cells = f"`{name}`", layout.bits, layout.zero, codes, layout.group, layout.sub_group or "none"
    assert " | ".join(map(str, [*cells, "yes" if layout.offset else "no"])) in CLAUSES["WEIGHT-1"]
