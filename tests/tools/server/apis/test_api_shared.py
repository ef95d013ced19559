"""What holds on every route: scopes, cancellation and metrics."""

import time

import pytest
from scripted_server import CONTEXT

TEXT = "Hello. " * 20
BODIES = {
    "/v1/responses": {"input": TEXT},
    "/v1/messages": {"messages": [{"role": "user", "content": TEXT}], "max_tokens": CONTEXT},
    "/infill": {"input_prefix": TEXT, "input_suffix": ""},
}
pytestmark = pytest.mark.parametrize("url", BODIES)


def test_a_prefix_is_reused_only_within_its_scope(clients, script, url):
    for fields in {"cache_salt": "a"}, {"cache_salt": "a"}, {"cache_salt": "b"}:
        clients.http.post(url, json=BODIES[url] | {"user": url} | fields)
    assert [request.stats.cached_tokens > 0 for request in script.requests] == [False, True, False]


def test_a_client_that_leaves_ends_its_request_and_is_counted(clients, script, url):
    def cancelled():
        lines = clients.http.get("/metrics").text.splitlines()
        return [line for line in lines if line.startswith('tritspec_requests_total{outcome="cancelled"}')]

    before = cancelled()
    script.say("x" * CONTEXT, pause=0.01)
    with clients.http.stream("POST", url, json=BODIES[url] | {"stream": True}) as response:
        next(line for line in response.iter_lines() if '"x' in line)
    deadline = time.monotonic() + 60
    while cancelled() == before:
        assert time.monotonic() < deadline
    assert (script.requests[0].done, script.requests[0].completion) == (True, None)
