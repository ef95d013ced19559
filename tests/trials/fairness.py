"""Measure how much one client's heavy options delay /health, and slow another client's stream.

    python tests/trials/fairness.py HuggingFaceTB/SmolLM2-135M-Instruct

Run it on an idle machine. It starts its own server on loopback. For each option, one client repeats a heavy
request, while another streams greedy answers and a third polls /health. The slowdown compares the streams'
whole time, waiting included, with that of the same streams just before, alone. It is the worse of two spans:
until the heavy request's answer begins, and the seconds after that.
"""

import argparse
import json
import random
import socket
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))
from server_process import serving

from tritspec.tools.formats.model import open_tokenizer

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
MAX_SLOWDOWN = 3
MAX_HEALTH_SECONDS = 1


class Result(NamedTuple):
    statuses: set[int]  # of the heavy requests that were answered before the measurement ended
    health_seconds: float
    slowdown: float


def heavy_requests(vocabulary, context, seed):
    """Each option's name, with its route and its body."""
    rng = random.Random(seed)

    def ids(count):
        return rng.choices(range(vocabulary), k=count)

    def words(count):
        return " ".join(rng.choices(["the", "rain", "in", "Spain", "stays", "mainly"], k=count))

    prompt = ids(min(500, context // 2))
    endless = {"prompt": "Once", "max_tokens": -1, "ignore_eos": True, "stream": True}
    scoring = {"echo": True, "logprobs": 20, "max_tokens": 1}
    message = {"role": "user", "content": "Hello"}
    completions = {
        "n": endless | {"n": 256, "top_p": 0.99},
        "n, echo, logprobs": scoring | {"prompt": prompt, "n": 256},
        "echo of many prompts": scoring | {"prompt": [ids(len(prompt)) for _ in range(64)]},
        "long prompt": {"prompt": ids(min(context - 2, 8000)), "max_tokens": 1, "cache_prompt": False},
        "logprobs": endless | {"logprobs": 20},
        "logit_bias": endless | {"logit_bias": {token: rng.random() for token in range(vocabulary)}},
        "stop": endless | {"stop": [f"{words(400):.1020}{number}" for number in range(64)]},
        "penalties": endless | {"prompt": prompt, "repetition_penalty": 1.1, "frequency_penalty": 0.1},
        "prediction": endless
        | {"prediction": {"type": "content", "content": words(min(context, 8000) // 8)}},
        "16 MiB of text": {"prompt": words(3_200_000)[: (16 << 20) - 100]},
        "2 million ids": {"prompt": ids(2_000_000)},
        "500,000 lists": {"prompt": "Once", "max_tokens": 1, "metadata": [[]] * 500_000},
    }
    return {name: (COMPLETIONS, body) for name, body in completions.items()} | {
        "10,000 messages": (CHAT, {"messages": [message] * 10_000, "max_tokens": 0}),
        "/tokenize": ("/tokenize", {"prompt": words(250_000)[:1_000_000]}),
        "/detokenize": ("/detokenize", {"tokens": ids(1_000_000)}),
    }


@contextmanager
def repeating(server, path, data):
    """Send a request again and again, reading and dropping each answer. Yield the set of their statuses."""
    statuses = set()
    stopping = threading.Event()
    connections = [server.send(data, path=path)]

    def repeat():
        with suppress(OSError, HTTPException):
            while True:
                with connections[-1] as connection:
                    response = HTTPResponse(connection)
                    response.begin()
                    statuses.add(response.status)
                    while response.read(1 << 16):
                        pass
                if stopping.is_set():
                    return
                connections.append(server.send(data, path=path))

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield statuses
    finally:
        stopping.set()
        while thread.is_alive():
            with suppress(OSError):
                connections[-1].shutdown(socket.SHUT_RDWR)
            thread.join(0.1)


@contextmanager
def polling_health(server):
    """Yield the list of /health's latencies, which grows until the block ends."""
    latencies = []
    stopping = threading.Event()

    def poll():
        while not latencies or not stopping.wait(0.1):
            start = time.perf_counter()
            healthy = server.http.get("/health").is_success
            latencies.append(time.perf_counter() - start if healthy else float("inf"))

    thread = threading.Thread(target=poll)
    thread.start()
    try:
        yield latencies
    finally:
        stopping.set()
        thread.join()


def stream_seconds(server, tokens, seconds, until=lambda: False):
    """The mean time of the streams that start within `seconds`, and before `until`. None reuses a cache."""
    body = {"prompt": "Once upon a time", "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    start = time.perf_counter()
    streams = 0
    while not streams or (time.perf_counter() < start + seconds and not until()):
        response = server.http.post(COMPLETIONS, json=body | {"stream": True, "cache_prompt": False})
        assert '"finish_reason":"length"' in response.text, response.text
        streams += 1
    return (time.perf_counter() - start) / streams


def measure(server, path, body, tokens, seconds):
    data = json.dumps(body).encode()
    server.wait_for(running=0, waiting=0)
    with polling_health(server):
        alone = stream_seconds(server, tokens, seconds / 2)
    with polling_health(server) as latencies, repeating(server, path, data) as statuses:
        before = stream_seconds(server, tokens, 8 * seconds, until=lambda: statuses)
        after = stream_seconds(server, tokens, seconds)
    return Result(statuses, max(latencies), max(before, after) / alone)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--seconds", type=float, default=5, help="of the second span; the first gets 8 times")
    parser.add_argument("--tokens", type=int, default=64, help="of each stream")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", action="append", help="the name of an option")
    flags = parser.parse_args()

    fair = True
    with serving(flags.model, threads=flags.threads) as server:
        context = server.http.get("/tokenizer_info").json()["model_max_length"]
        requests = heavy_requests(open_tokenizer(flags.model).size, context, flags.seed)
        stream_seconds(server, flags.tokens, 0)  # to warm up
        print("| Option | Statuses | Worst /health | Slowdown |\n|---|---|---|---|")
        for name in flags.only or requests:
            result = measure(server, *requests[name], flags.tokens, flags.seconds)
            statuses = ", ".join(map(str, sorted(result.statuses))) or "none yet"
            figures = f"{result.health_seconds * 1e3:.0f} ms | {result.slowdown:.2f}"
            print(f"| {name} | {statuses} | {figures} |", flush=True)
            fair &= result.slowdown < MAX_SLOWDOWN and result.health_seconds < MAX_HEALTH_SECONDS
    return 0 if fair else 1


if __name__ == "__main__":
    sys.exit(main())
