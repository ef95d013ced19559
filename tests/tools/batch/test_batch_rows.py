import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tritspec import Error
from tritspec.tools.batch.cluster import Pool, share
from tritspec.tools.batch.rows import BadRow, Row, read_row
from tritspec.tools.formats.lines import Line
from tritspec.tools.wire import CHAT, COMPLETIONS


@pytest.mark.parametrize(
    ("fields", "row"),
    [
        ({"prompt": "a", "n": 2}, Row(None, COMPLETIONS, {"prompt": "a", "n": 2})),
        ({"id": 7, "prompt": None, "messages": []}, Row(7, CHAT, {"messages": []})),
        ({"custom_id": "x", "method": "POST", "url": CHAT, "body": {"n": 1}}, Row("x", CHAT, {"n": 1})),
        ({"custom_id": "x", "body": {"prompt": "a"}}, Row("x", COMPLETIONS, {"prompt": "a"})),
    ],
)
def test_good_rows(fields, row):
    assert read_row(Line(1, json.dumps(fields))) == row


@pytest.mark.parametrize(
    ("text", "custom_id", "message"),
    [
        ('{"prompt": "a', None, "Unterminated string starting at column 12"),
        ('{"prompt": "a"},', None, "Extra data at column 16"),
        ('["a"]', None, "not a JSON object"),
        ('"a"', None, "not a JSON object"),
        ('{"prompt": "a", "top_p": NaN}', None, "NaN is not a number"),
        pytest.param('{"seed": ' + "9" * 5000 + "}", None, "not valid JSON", id="long number"),
        pytest.param("[" * 10**6, None, "nests too deeply", id="deep"),
        ('{"custom_id": true, "prompt": "a"}', None, "custom_id must be"),
        ('{"custom_id": "x"}', "x", "either a prompt or messages"),
        ('{"custom_id": "x", "prompt": "a", "messages": []}', "x", "either a prompt or messages"),
        ('{"custom_id": "x", "body": 1}', "x", "body must be"),
        ('{"custom_id": "x", "method": "GET", "body": {}}', "x", "must be POST"),
        ('{"custom_id": "x", "url": "/v1/embeddings", "body": {}}', "x", "url must be"),
    ],
)
def test_bad_rows(text, custom_id, message):
    row = read_row(Line(1, text))
    assert (type(row), row.custom_id) == (BadRow, custom_id)
    assert message in row.message


NAMES = st.sampled_from(["custom_id", "id", "method", "url", "body", "prompt", "messages", "n"])
LEAVES = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "POST", CHAT, "\ud800"])
)
VALUES = LEAVES | st.lists(LEAVES, max_size=2) | st.dictionaries(NAMES, LEAVES, max_size=3)
WHOLE = st.dictionaries(NAMES, VALUES, max_size=4).map(json.dumps)
SPLICED = st.builds(
    lambda text, at, new: text[:at] + new + text[at + 1 :], WHOLE, st.integers(0, 40), st.text(max_size=2)
)


@given(WHOLE | SPLICED)
def test_any_line_is_a_request_or_a_short_refusal(text):
    row = read_row(Line(1, text))
    assert type(row.custom_id) in (str, int, type(None))
    if isinstance(row, Row):
        assert row.url in (CHAT, COMPLETIONS)
        assert None not in row.body.values()
    else:
        assert 0 < len(row.message) < 200


@pytest.mark.parametrize(
    ("nodes", "workers", "threads", "pool"),
    [
        ([0, 8, 8], None, None, Pool(2, 8)),
        ([4, 8], None, None, Pool(2, 4)),
        ([8, 8], 3, None, Pool(3, 4)),
        ([8, 5], None, 2, Pool(6, 2)),
    ],
)
def test_a_cluster_is_divided_so_that_every_actor_fits(nodes, workers, threads, pool):
    assert share(nodes, workers, threads) == pool


@pytest.mark.parametrize(
    ("nodes", "workers", "threads"), [([0], None, None), ([2, 2], None, 3), ([2], 3, None)]
)
def test_actors_that_would_wait_for_ever_are_refused(nodes, workers, threads):
    with pytest.raises(Error, match="no room"):
        share(nodes, workers, threads)
