"""Slow, idle and heavy clients. Deadlines are shortened, and costs are counted and not timed."""

import asyncio
import json
import select
import signal
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import tiny_models

from tritspec import LLM
from tritspec.tools.engine.llm import engine_of
from tritspec.tools.engine.loading import SEQUENCES

pytest.importorskip("fastapi")
pytest.importorskip("openai")
from server_process import Routes, read_response, serving
from trials import fairness, soak

from tritspec.tools.server import pacing, reply, uploads
from tritspec.tools.wire.completions import choices

pytestmark = pytest.mark.slow  # it waits for real timeouts

SHORT = {"prompt": "hello", "max_tokens": 1}
ENDLESS = {"prompt": "hello", "max_tokens": -1, "ignore_eos": True, "stream": True}
BULKY = {"prompt": [5] * 200, "echo": True, "logprobs": 20, "max_tokens": 0}


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny, threads=1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_models.write_folder(tmp_path_factory.mktemp("limits") / "tiny", max_position_embeddings=4096)


async def stalled_upload(routes, address, sent=b"{"):
    async def parts():
        yield sent
        await asyncio.Event().wait()

    return (await routes.client(address).post("/v1/completions", content=parts())).status_code


def refusals_among(routes, addresses, refused, sent=b"{"):
    """The first statuses of uploads that never end. An ordinary request must pass while the rest stay."""

    async def main():
        stalled = [asyncio.create_task(stalled_upload(routes, address, sent)) for address in addresses]
        ending = asyncio.as_completed(stalled)
        statuses = [await next(ending) for _ in range(refused)]
        assert (await routes.client(addresses[0]).post("/v1/completions", json=SHORT)).status_code == 200
        assert sum(task.done() for task in stalled) == refused
        return sorted(statuses)

    return asyncio.run(main())


def test_slow_uploads_are_limited_for_an_address_and_in_all(llm, monkeypatch):
    monkeypatch.setattr(uploads, "SLOW_SECONDS", 0.5)
    routes = Routes(llm)
    assert refusals_among(routes, ["127.0.0.1"] * 34, refused=2) == [429, 429]
    assert refusals_among(routes, [f"127.0.0.{last}" for last in range(1, 66)], refused=1) == [503]


def test_the_bytes_of_large_bodies_are_limited_for_an_address_and_in_all(llm, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_HELD", 4 << 20)
    routes = Routes(llm)
    sent = b" " * (1 << 20)
    assert refusals_among(routes, ["127.0.0.1"] * 3, 1, sent) == [429]
    assert refusals_among(routes, [f"127.0.0.{last}" for last in range(1, 6)], 1, sent) == [503]


def test_an_upload_that_takes_too_long_gets_408(llm, monkeypatch):
    monkeypatch.setattr(uploads, "SLOW_SECONDS", 0.01)
    monkeypatch.setattr(uploads, "UPLOAD_SECONDS", 0.02)
    assert asyncio.run(stalled_upload(Routes(llm), "127.0.0.1")) == 408


def test_a_stream_that_waits_gets_comments(llm, monkeypatch):
    assert reply.KEEP_ALIVE_SECONDS < 15
    monkeypatch.setattr(reply, "KEEP_ALIVE_SECONDS", 0.01)
    model = engine_of(llm).scheduler.model
    step = model.step
    routes = Routes(llm)
    app = routes.app
    commented = threading.Semaphore(0)

    def late_step(rows):
        assert all(commented.acquire(timeout=60) for _ in range(2))
        return step(rows)

    async def watched(scope, receive, send):
        async def watch(message):
            if message.get("body", b"").startswith(b":"):
                commented.release()
            await send(message)

        await app(scope, receive, watch)

    monkeypatch.setattr(model, "step", late_step)
    routes.app = watched
    text = routes.complete(SHORT | {"stream": True}).text
    assert text.startswith(": keep-alive\n\n" * 2)
    assert '"finish_reason":"length"' in text


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_reply_is_made_off_the_event_loop_as_it_is_sent(llm, monkeypatch, stream):
    monkeypatch.setattr(reply, "BLOCK", 20_000)
    top = choices.TextChoice._top
    threads = []
    monkeypatch.setattr(
        choices.TextChoice, "_top", lambda *a: threads.append(threading.get_ident()) or top(*a)
    )
    routes = Routes(llm)
    app = routes.app
    made_before = []

    async def watched(scope, receive, send):
        await app(scope, receive, lambda message: made_before.append(len(threads)) or send(message))

    routes.app = watched
    text = routes.complete(BULKY | {"n": 2, "stream": stream}).text
    events = [line.removeprefix("data: ") for line in text.split("\n\n") if line.endswith("}")]
    entries = [choice["logprobs"]["top_logprobs"] for e in events for choice in json.loads(e)["choices"]]
    assert sum(map(len, entries)) == 400
    assert threading.get_ident() not in threads
    assert max(b - a for a, b in zip([0, *made_before], made_before, strict=False)) < 50


@pytest.mark.parametrize(("running", "share"), [(True, pacing.SHARE), (False, 1)])
def test_a_job_works_in_slices_and_for_only_its_share_of_the_time(monkeypatch, running, share):
    clock = SimpleNamespace(work=0.0, sleeps=[])
    fake = SimpleNamespace(
        monotonic=lambda: clock.work + sum(clock.sleeps),
        thread_time=lambda: clock.work,
        sleep=clock.sleeps.append,
    )
    monkeypatch.setattr(pacing, "time", fake)

    def work_a_millisecond():
        clock.work += 0.001

    def job(milliseconds):
        for _ in range(milliseconds):
            work_a_millisecond()

    pacer = pacing.Pacer(lambda: running)
    asyncio.run(pacer.run(lambda: job(4)))
    assert clock.sleeps == []
    asyncio.run(pacer.run(lambda: job(1000)))
    assert len(clock.sleeps) > 150
    assert clock.work / fake.monotonic() == pytest.approx(share, rel=0.02)


def test_a_small_job_does_not_wait_for_large_ones():
    async def main():
        pacer = pacing.Pacer(lambda: True)
        released = threading.Event()
        large = [pacer.run(lambda: released.wait(60), large=True) for _ in range(2 * pacing.THREADS)]
        return await asyncio.gather(*large, pacer.run(released.set))

    assert all(asyncio.run(main())[:-1])


def test_idle_connections_give_way_and_sigterm_ends_an_upload_with_503(model):
    limit = SEQUENCES + 4
    with serving(model, "--queue", "0", limits={"run.SPARE_CONNECTIONS": 4}) as server, ExitStack() as stack:
        upload = stack.enter_context(server.send(SHORT, cut=5))
        assert server.http.get("/health?api_key=secret", headers={"Connection": "close"}).is_success
        idle = [stack.enter_context(server.connect()) for _ in range(limit)]
        status, body = read_response(idle[0])
        assert (status, body["error"]["code"]) == (503, "too_many_connections")
        assert server.http.post("/v1/completions", json=SHORT).is_success
        assert not select.select([upload, *idle[3:]], [], [], 0)[0]

        server.process.send_signal(signal.SIGTERM)
        status, body = read_response(upload)
        assert (status, body["error"]["message"]) == (503, "the server is shutting down")
        assert server.process.wait(120) == 0
        assert '"GET /health HTTP/1.1" 200' in server.log()
        assert "Traceback" not in server.log()


@pytest.mark.slow
def test_connections_that_stay_idle_or_never_read_are_dropped(model):
    with serving(model, limits={"connections.IDLE_SECONDS": 1, "connections.UNREAD_SECONDS": 1}) as server:
        with server.connect() as silent, server.connect() as unfinished:
            unfinished.sendall(b"GET /health HTTP/1.1\r\n")
            assert (silent.recv(1), unfinished.recv(1)) == (b"", b"")
        server.http.headers["Connection"] = "close"
        with server.send(BULKY | {"n": 128}):
            while not server.metric("requests_total", outcome="length"):  # a call is counted when it ends
                select.select([], [], [], 0.1)
        assert "Traceback" not in server.log()


@pytest.mark.slow
def test_a_client_that_never_reads_does_not_hold_up_the_exit(model):
    with serving(model, limits={"run.LAST_WRITES_SECONDS": 1}) as server:
        with server.send(BULKY | {"n": 128}) as unread:
            unread.recv(1)
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(50) == 0
        assert "Traceback" not in server.log()


@pytest.fixture(scope="module")
def server(model):
    with serving(model, "--queue", "32") as server:
        yield server
        assert "Traceback" not in server.log()


def test_a_call_with_256_choices_neither_fills_the_queue_nor_keeps_others_behind_it(server):
    ended = server.metric("requests_total", outcome="cancelled")
    with server.send(ENDLESS | {"n": 256, "stream": False}):
        while not server.metric("requests_waiting"):
            select.select([], [], [], 0.01)
        assert server.http.post("/v1/completions", json=SHORT).is_success
    server.wait_for(running=0, waiting=0)
    assert server.metric("requests_total", outcome="cancelled") - ended == 256  # none had finished


def test_a_sample_of_the_soak(server):
    requests = soak.distinct_requests(12, seed=0)
    outcomes = soak.soak_round(server, requests, soak.solo_answers(server, requests), range(40), clients=8)
    assert set(outcomes) == {"same answer", "refused", "leave", "cut upload"}


@pytest.mark.slow
def test_a_sample_of_the_fairness_trial(server):
    """Another client and /health are answered beside each heavy request. Only the trial judges times."""
    requests = fairness.heavy_requests(len(tiny_models.TOKENS), 512, seed=0)
    for name, (path, body) in requests.items():
        result = fairness.measure(server, path, body, tokens=8, seconds=0)
        assert result.statuses <= {200, 400}, name
        assert result.health_seconds < float("inf"), name
