import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tritspec import Error
from tritspec.tools.batch.cluster import Pool, share
from tritspec.tools.batch.rows import BadRow, Labels, Row, read_row
from tritspec.tools.formats.lines import Line
from tritspec.tools.wire import CHAT, COMPLETIONS


@pytest.mark.parametrize(
    ("fields", "row"),
    [
        ({"prompt": "a", "n": 2}, Row(Labels(), COMPLETIONS, {"prompt": "a", "n": 2})),
        ({"id": 7, "prompt": None, "messages": []}, Row(Labels(7), CHAT, {"messages": []})),
        (
            {"custom_id": "x", "method": "POST", "url": CHAT, "body": {"n": 1}},
            Row(Labels("x"), CHAT, {"n": 1}),
        ),
        ({"custom_id": "x", "body": {"prompt": "a"}}, Row(Labels("x"), COMPLETIONS, {"prompt": "a"})),
        ({"custom_id": None, "id": "x", "prompt": "a"}, Row(Labels("x"), COMPLETIONS, {"prompt": "a"})),
        ({"custom_id": 0, "id": "x", "prompt": "a"}, Row(Labels(0), COMPLETIONS, {"prompt": "a"})),
        (
            {"method": None, "url": None, "body": None, "prompt": "a"},
            Row(Labels(), COMPLETIONS, {"prompt": "a"}),
        ),
        ({"method": None, "n": None, "body": {"prompt": "a"}}, Row(Labels(), COMPLETIONS, {"prompt": "a"})),
        ({"metadata": [None], "prompt": "a"}, Row(Labels(None, [None]), COMPLETIONS, {"prompt": "a"})),
        ({"body": {"metadata": 0, "prompt": "a"}}, Row(Labels(None, 0), COMPLETIONS, {"prompt": "a"})),
        (
            {"metadata": {"a": 1}, "body": {"metadata": {"b": 2}, "prompt": "a"}},
            Row(Labels(None, {"a": 1, "b": 2}), COMPLETIONS, {"prompt": "a"}),
        ),
    ],
)
def test_good_rows(fields, row):
    assert read_row(Line(1, json.dumps(fields))) == row


def test_an_id_that_pandas_made_a_float_is_whole_again():
    assert repr(read_row(Line(1, '{"id": 3.0, "prompt": "a"}')).labels.custom_id) == "3"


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
        ('{"custom_id": 1.5, "prompt": "a"}', None, "custom_id must be"),
        ('{"custom_id": 1e17, "prompt": "a"}', None, "custom_id must be"),
        ('{"prompt": "a", "prompt": "b"}', None, "'prompt' is given twice"),
        ('{"id": "x", "n": 2, "body": {"prompt": "a"}}', "x", "'n' is beside body"),
        ('{"id": "x", "metadata": {"a": 1}, "body": {"metadata": {"a": 2}}}', "x", "disagree"),
        ('{"id": "x", "metadata": 1e999, "prompt": "a"}', "x", "too large a number"),
        pytest.param(
            '{"id": "x", "metadata": ' + "[" * 65 + "]" * 65 + "}", "x", "64 deep", id="deep metadata"
        ),
        ('{"custom_id": "x"}', "x", "either a prompt or messages"),
        ('{"custom_id": "x", "prompt": "a", "messages": []}', "x", "either a prompt or messages"),
        ('{"custom_id": "x", "body": 1}', "x", "body must be"),
        ('{"custom_id": "x", "method": "GET", "body": {}}', "x", "must be POST"),
        ('{"custom_id": "x", "url": "/v1/embeddings", "body": {}}', "x", "url must be"),
    ],
)
def test_bad_rows(text, custom_id, message):
    row = read_row(Line(1, text))
    assert (type(row), row.labels.custom_id) == (BadRow, custom_id)
    assert message in row.message


NAMES = st.sampled_from(["custom_id", "id", "method", "url", "body", "prompt", "messages", "n", "metadata"])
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
    assert type(row.labels.custom_id) in (str, int, type(None))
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
