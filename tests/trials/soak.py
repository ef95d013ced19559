"""Soak a server with mixed clients, disconnects and bad requests, and report its memory over time.

    python tests/trials/soak.py HuggingFaceTB/SmolLM2-135M-Instruct

It starts its own servers on loopback. First one with no drafter answers each distinct request alone, with no
cache. Then every answer of the soak must equal that solo run, in its text and its log probabilities.
"""

import argparse
import json
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))
from server_process import read_response, serving

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
WORDS = ["the", "rain", "in", "Spain", "stays", "mainly", "plain", "é", "12", "\n"]
BAD_BODIES = [
    b"{",
    b"[" * 100_000,
    b'{"prompt": "\\ud800"}',
    b'{"prompt": [-1]}',
    b'{"prompt": "a", "n": 257}',
    b'{"prompt": "a", "mirostat": 2}',
    json.dumps({"prompt": "word " * 200_000}).encode(),
]


def distinct_requests(count, seed):
    """Routes with their bodies. Many share a prefix, and each has one right answer."""
    rng = random.Random(seed)
    openings = [" ".join(rng.choices(WORDS, k=length)) for length in (0, 10, 60)]
    requests = []
    for number in range(count):
        text = rng.choice(openings) + " ".join(rng.choices(WORDS, k=rng.randint(1, 12)))
        body = {"max_tokens": rng.randint(1, 24), "temperature": rng.choice([0, 0.8]), "seed": number}
        body |= rng.choice(
            [
                {},
                {"n": 3},
                {"stop": ["e", " the"]},
                {"top_p": 0.9, "repetition_penalty": 1.2},
                {"logit_bias": {"70": 3}, "min_tokens": 1},
                {"prediction": {"type": "content", "content": text}},
            ]
        )
        if rng.random() < 0.5:
            requests.append(
                (CHAT, body | {"messages": [{"role": "user", "content": text}], "logprobs": True})
            )
        else:
            requests.append((COMPLETIONS, body | {"prompt": text, "logprobs": 1, "echo": rng.random() < 0.3}))
    return requests


def ask(server, path, body):
    """Each choice's text, log probabilities and finish reason, whether they came whole or streamed."""
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    events = [line[6:] for line in response.text.split("\n") if line.startswith("data: {")]
    answers = {}
    for event in map(json.loads, events if body.get("stream") else [response.text]):
        for choice in event["choices"]:
            answer = answers.setdefault(choice["index"], {"text": "", "logprobs": []})
            answer["text"] += (choice.get("message") or choice.get("delta") or {}).get("content", "")
            answer["text"] += choice.get("text", "")
            answer["logprobs"] += choice["logprobs"]["content" if path == CHAT else "token_logprobs"]
            answer["finish_reason"] = choice["finish_reason"]
    return answers


def solo_answers(server, requests):
    return [ask(server, path, body | {"cache_prompt": False}) for path, body in requests]


def visit(server, requests, solo, seed):
    """Act as one client, and return what happened. Most visits have a scope of their own."""
    rng = random.Random(seed)
    number = rng.randrange(len(requests))
    path, body = requests[number]
    body = body | {"stream": rng.random() < 0.5, "user": rng.choice(["a", "b", *[str(seed)] * 3])}
    kind = rng.choices(["answer", "leave", "cut upload", "bad request"], [7, 1, 1, 1])[0]
    if kind == "answer":
        return "same answer" if ask(server, path, body) == solo[number] else "WRONG answer"
    if kind == "bad request":
        with server.send(rng.choice(BAD_BODIES)) as connection:
            status, _ = read_response(connection)
        return "refused" if status == 400 else "WRONG status"
    endless = body | {"max_tokens": -1, "ignore_eos": True, "stop": []}
    with server.send(endless, cut=5 if kind == "cut upload" else 0, path=path):
        time.sleep(rng.random() / 10)
    return kind


def soak_round(server, requests, solo, seeds, clients):
    with ThreadPoolExecutor(clients) as threads:
        outcomes = Counter(threads.map(partial(visit, server, requests, solo), seeds))
    server.wait_for(running=0, waiting=0)
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--visits", type=int, default=100, help="of each round")
    parser.add_argument("--seconds", type=float, default=900, help="after which no round starts")
    parser.add_argument("--clients", type=int, default=24)
    parser.add_argument("--distinct", type=int, default=100, help="requests")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()

    requests = distinct_requests(flags.distinct, flags.seed)
    with serving(flags.model, "--draft", "none", threads=flags.threads) as server:
        solo = solo_answers(server, requests)

    outcomes = Counter()
    with serving(flags.model, threads=flags.threads) as server:
        process = psutil.Process(server.process.pid)
        start = time.monotonic()
        print("| Visits | Seconds | Resident MB | Threads |\n|---|---|---|---|")
        for number in range(flags.rounds):
            seeds = [f"{flags.seed}/{number}/{each}" for each in range(flags.visits)]
            outcomes += soak_round(server, requests, solo, seeds, flags.clients)
            seconds = time.monotonic() - start
            memory = f"{process.memory_info().rss / 1e6:.1f} | {process.num_threads()}"
            print(f"| {outcomes.total()} | {seconds:.0f} | {memory} |", flush=True)
            if seconds > flags.seconds:
                break
        tracebacks = server.log().count("Traceback")
    print(f"\n{dict(outcomes)}, and {tracebacks} tracebacks in the server's log")
    return 1 if tracebacks or any("WRONG" in outcome for outcome in outcomes) else 0


if __name__ == "__main__":
    sys.exit(main())
