"""Keys, hosts and origins, and what one client can learn of another's prompts."""

import pytest

from tritspec import LLM, Error
from tritspec.refimpl.memory import PAGE
from tritspec.tools.engine.llm import engine_of

pytest.importorskip("fastapi")
pytest.importorskip("openai")
from server_process import Routes

BODY = {"prompt": "hello", "max_tokens": 1}
PAGE_OF_SITE = {"Origin": "http://site.example"}


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny, threads=1)


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"Content-Type": "application/x-www-form-urlencoded"},  # as `curl -d` sends
        *({"Host": host} for host in ("localhost", "LOCALHOST.:8080", "[::1]:8080", "[::1]", "127.0.0.2:1")),
        *({"Host": host} for host in ("app.localhost:8080", "host.docker.internal:8080", "192.168.1.5:80")),
        *({"Origin": f"http://{host}:8080"} for host in ("127.0.0.1", "localhost", "[::1]")),
        {"Host": "localhost:9000", "Origin": "http://localhost:9000"},  # through a forwarded port
    ],
    ids=str,
)
def test_local_clients_and_the_servers_own_origin_are_answered(llm, headers):
    assert Routes(llm).complete(BODY, headers=headers).status_code == 200


@pytest.mark.parametrize(
    ("headers", "remedy"),
    [
        ({"Host": "site.example:8080"}, "--allow-host site.example"),
        ({"Host": "site.example", **PAGE_OF_SITE}, "--allow-host site.example"),
        ({"Host": "site.example", "X-Forwarded-Host": "localhost"}, "--allow-host"),
        *(({"Host": host}, "--allow-host") for host in ("localhost.site.example", "127.0.0.1.site.example")),
        *(({"Host": host}, "--allow-host") for host in ("mylocalhost", "localhost:80@site.example", "")),
        ({**PAGE_OF_SITE, "Content-Type": "text/plain"}, "--cors-origins http://site.example"),
        ({"Origin": "http://localhost:3000"}, "--cors-origins http://localhost:3000"),
        *(
            ({"Origin": origin}, "--cors-origins")
            for origin in ("null", "http://127.0.0.1:8080.site.example")
        ),
    ],
    ids=str,
)
def test_a_foreign_host_or_origin_is_refused_on_every_route_with_the_flag_that_allows_it(
    llm, headers, remedy
):
    routes = Routes(llm)
    for method, path in ("POST", "/v1/completions"), ("GET", "/metrics"), ("OPTIONS", "/tokenize"):
        response = routes.request(method, path, headers=headers, json=BODY)
        assert response.status_code == 403
        assert remedy in response.json()["error"]["message"]
        assert "access-control-allow-origin" not in response.headers


def test_a_host_is_allowed_by_its_flag_or_by_binding_to_another_address(llm):
    def statuses(**flags):
        routes = Routes(llm, **flags)
        hosts = ("llm.example:8080", "other.example", "localhost")
        return [routes.complete(BODY, headers={"Host": host}).status_code for host in hosts]

    assert statuses(hosts=["LLM.example:443"]) == [200, 403, 200]
    assert statuses(loopback=False) == [200, 200, 200]
    assert statuses(loopback=False, hosts=["llm.example"]) == [200, 403, 200]
    assert Routes(llm, loopback=False).complete(BODY, headers=PAGE_OF_SITE).status_code == 403


def test_an_allowed_origin_gets_a_preflight_without_a_key_and_can_read_errors(llm):
    routes = Routes(llm, keys=["a"], origins=["https://a.example, http://Site.example:80/"])
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    preflight = routes.request("OPTIONS", "/v1/completions", headers=PAGE_OF_SITE | asking)
    assert preflight.headers["access-control-allow-headers"] == "authorization"
    answer = routes.complete(BODY | {"stream": True}, headers=PAGE_OF_SITE | bearer("a"))
    refusal = routes.complete(BODY, headers=PAGE_OF_SITE)
    for response, status in (preflight, 200), (answer, 200), (refusal, 401):
        assert response.status_code == status
        assert response.headers["access-control-allow-origin"] == "http://site.example"
    assert routes.complete(BODY, headers={"Origin": "http://b.example"} | bearer("a")).status_code == 403


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ({"origins": ["*"]}, "set --api-key"),
        ({"origins": ["null"]}, "set --api-key"),
        ({"origins": ["site.example"]}, "such as http://"),
        ({"origins": ["http://site.example/chat"]}, "such as http://"),
        ({"hosts": ["http://site.example"]}, "takes a name"),
        ({"keys": ["a", "b c"]}, "no spaces"),
    ],
)
def test_a_flag_that_could_not_work_or_would_let_everyone_in_is_refused(llm, flags, complaint):
    with pytest.raises(Error, match=complaint):
        Routes(llm, **flags)


def test_each_key_is_accepted(llm):
    routes = Routes(llm, keys=["a", "b"], origins=["*"])
    responses = [routes.complete(BODY, headers=bearer(key) | PAGE_OF_SITE) for key in ("a", "b", "ab")]
    assert [response.status_code for response in responses] == [200, 200, 401]


class Client:
    """Reports what a prompt cost: its `cached_tokens`, and the rows that the model ran."""

    def __init__(self, routes, rows, key="a", address="127.0.0.1", headers=(), **fields):
        self._routes = routes
        self._rows = rows
        self._arguments = {"address": address, "headers": bearer(key) | dict(headers)}
        self._fields = fields

    def cost(self, prompt):
        self._rows.clear()
        body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, **self._fields}
        usage = self._routes.complete(body, **self._arguments).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"], len(self._rows)


@pytest.fixture
def client(tiny, monkeypatch):
    """Makes clients of one fresh server."""
    llm = LLM(tiny, threads=1)
    model = engine_of(llm).scheduler.model
    step = model.step
    rows = []

    def counted_step(given):
        rows.extend(given)
        return step(given)

    monkeypatch.setattr(model, "step", counted_step)
    routes = Routes(llm, keys=["a", "b"])
    return lambda **identity: Client(routes, rows, **identity)


STRANGERS = [
    {"key": "b"},
    {"address": "127.0.0.2"},
    {"address": "127.0.0.2", "headers": {"X-Forwarded-For": "127.0.0.1"}},
    {"headers": {"X-Forwarded-For": "192.0.2.1"}},
    {"user": "b"},
    {"user": {"id": 7}},
    {"safety_identifier": "b"},
    {"prompt_cache_key": "b"},
    {"cache_salt": "b"},
    {"cache_prompt": False},
]


def test_nothing_is_reused_across_scopes_in_either_direction(client):
    for number, stranger in enumerate(STRANGERS):
        first, second = ([10 + 2 * number + side] * (2 * PAGE + 5) for side in (0, 1))
        client().cost(first)
        assert client(**stranger).cost(first) == (0, len(first)), stranger
        client(**stranger).cost(second)
        assert client().cost(second) == (0, len(second)), stranger


def test_a_conversation_reads_only_its_new_text_unless_it_asks_for_no_cache(client):
    history = [7] * (PAGE + 5)
    for identity, cached in ({}, len(history)), ({"user": "u"}, len(history)), ({"cache_prompt": False}, 0):
        client(**identity).cost(history)
        assert client(**identity).cost([*history, 8, 9]) == (cached, len(history) + 2 - cached)


@pytest.mark.parametrize("guesser", [{}, {"key": "b"}], ids=["in the same scope", "in another"])
def test_a_four_digit_code_cannot_be_guessed_digit_by_digit(client, guesser):
    """The guesser even knows the digits so far. Each guess of the next must cost the same."""
    opening = "#" * PAGE + "My-PIN:"  # a token for each character
    code = "7294"
    client(**guesser).cost(opening + "?")  # so that the first page is in its own scope too
    for place in range(len(code)):
        costs = set()
        for digit in "0123456789":
            client().cost(f"{opening}{code}. Keep it safe.")
            costs.add(client(**guesser).cost(f"{opening}{code[:place]}{digit}??"))
        assert costs == {(PAGE, len(opening) - PAGE + place + 3)}
