"""The page's files and its Markdown route, with no browser."""

import re
from pathlib import Path
from urllib.parse import urljoin

import pytest

from tritspec import LLM

pytest.importorskip("fastapi")
pytest.importorskip("openai")
from server_process import KEY, Routes

from tritspec.tools.server.page import markdown

ROOT = Path(__file__).parents[4]
STATIC = ROOT / "tools/server/page/static"
WITH_KEY = {"Authorization": f"Bearer {KEY}"}


@pytest.fixture(scope="module")
def routes(tiny):
    return Routes(LLM(tiny, backend="numpy", draft="none"), keys=[KEY])


def parse(routes, texts):
    return routes.request("POST", "/page/markdown", json={"texts": texts}, headers=WITH_KEY)


def test_the_page_needs_no_key_but_its_markdown_does(routes):
    page = routes.request("GET", "/")
    assert (page.status_code, page.headers["content-type"]) == (200, "text/html; charset=utf-8")
    assert "default-src 'none'" in page.headers["content-security-policy"]
    assert routes.request("POST", "/page/markdown", json={"texts": ["a"]}).status_code == 401
    assert parse(routes, ["a"]).json() == {"trees": [[{"tag": "p", "line": 0, "children": ["a"]}]]}


def test_every_file_that_the_page_names_is_served(routes):
    pending, seen = ["/"], set()
    while pending:
        path = pending.pop()
        response = routes.request("GET", path)
        assert response.status_code == 200, path
        names = re.findall(r'(?:href="|src="|from ")([^"#]+)"', response.text)
        pending += {urljoin(path, name) for name in names} - seen
        seen.update(pending)
    files = (path.relative_to(STATIC).as_posix() for path in STATIC.rglob("*.*"))
    assert seen == {f"/page/{name}" for name in files if name != "index.html"}


@pytest.mark.parametrize("name", ["absent.js", "%2e%2e/files.py", "data", "%00"])
def test_no_other_file_is_served(routes, name):
    assert routes.request("GET", f"/page/{name}").status_code == 404


def test_the_wheel_holds_the_pages_files():
    builders = pytest.importorskip("hatchling.builders.wheel")
    included = builders.WheelBuilder(str(ROOT)).recurse_included_files()
    assert {Path(file.path) for file in included} >= set(STATIC.rglob("*.*"))


def node(tag, *children, **fields):
    return {"tag": tag, "children": list(children), **fields}


@pytest.mark.parametrize(
    ("text", "nodes"),
    [
        ("<b>a</b> &lt;", [node("p", "<b>a</b> <", line=0)]),
        ("\n3. *a*", [node("ol", node("li", node("em", "a")), line=1, start=3)]),
        ("```c++ x\n<a>", [{"tag": "pre", "line": 0, "text": "<a>", "language": "c++"}]),
        ("![a](b)", [node("p", {"tag": "img", "text": "a", "src": "b"}, line=0)]),
        ("[a]: b", [node("p", "[a]: b", line=0)]),
        (r"\(a*b*\)", [node("p", {"tag": "math", "text": r"\(a*b*\)"}, line=0)]),
        ("$5 *or* $6", [node("p", "$5 ", node("em", "or"), " $6", line=0)]),
    ],
)
def test_a_text_becomes_a_tree(routes, text, nodes):
    assert parse(routes, [text]).json() == {"trees": [nodes]}


def test_deep_markup_keeps_its_text(routes):
    response = parse(routes, ["*a " * 5000 + "core" + " b*" * 5000])
    assert response.text.count('"em"') == markdown.MAX_DEPTH
    assert "core" in response.text


@pytest.mark.parametrize(
    ("texts", "status"),
    [
        ("a", 400),
        ([1], 400),
        ([""] * (markdown.MAX_TEXTS + 1), 413),
        (["a" * markdown.MAX_CHARACTERS, "a"], 413),
    ],
)
def test_bad_texts_are_refused(routes, texts, status):
    response = parse(routes, texts)
    assert (response.status_code, response.json()["error"]["param"]) == (status, "texts")


@pytest.mark.parametrize("slow", ["![", "|a" * 30 + "\n" + "|-" * 30 + "\n" + "a\n" * 30 + "\n"])
def test_a_slow_parse_is_given_up(routes, monkeypatch, slow):
    monkeypatch.setattr(markdown, "MAX_SECONDS", 0.1)
    response = parse(routes, [slow * (markdown.MAX_CHARACTERS // len(slow))])
    assert (response.status_code, "seconds to parse" in response.text) == (413, True)
