"""The page's files and its Markdown route, with no browser."""

import pytest

from tritspec import LLM

pytest.importorskip("fastapi")
pytest.importorskip("openai")
from server_process import KEY, Routes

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
