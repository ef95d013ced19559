"""Time decoding, prefill and a warm start against another installation of tritspec, taking turns.

    python tests/trials/against_release.py OTHER_PYTHON HuggingFaceTB/SmolLM2-135M-Instruct

Run it on an idle machine. Install both sides with a plain `pip install`, since an editable one may lack its
bytecode. They are timed by the wall clock through the public interface, so the hand-off to the engine's
thread counts. Each figure is the median of this side's speed over the other's, round by round.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time

PROMPT_TOKENS, NEW_TOKENS = 256, 32
REST_SECONDS = 0.05  # for the other side's threads to stop spinning


def serve(model, draft):
    """For each seed on standard input, print the seconds of a prefill and of the streaming after it."""
    from tritspec import LLM, SamplingParams

    llm = LLM(model, draft=draft)
    for seed in sys.stdin:
        prompt = random.Random(seed).choices(range(100, 30000), k=PROMPT_TOKENS)
        start = time.perf_counter()
        times = [time.perf_counter() for _ in llm.stream(prompt, SamplingParams(NEW_TOKENS, ignore_eos=True))]
        print(json.dumps({"prefill": times[0] - start, "decode": times[-1] - times[0]}), flush=True)


class Side:
    def __init__(self, python, cache, options):
        self.environment = os.environ | {"TRITSPEC_CACHE": cache}
        self.start_command = [
            python,
            "-P",
            "-m",
            "tritspec",
            "generate",
            "Hi",
            "-n",
            "1",
            "-m",
            options.model,
        ]
        command = [python, "-P", __file__, "-", options.model, "--draft", options.draft]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=self.environment)

    def request(self, seed):
        time.sleep(REST_SECONDS)
        print(seed, file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def start(self, _):
        start = time.perf_counter()
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(self.start_command, env=self.environment, **streams) as process:
            process.stdout.read(1)
            first_token = time.perf_counter() - start
            _, errors = process.communicate()
        assert process.returncode == 0, errors
        return {"warm start": first_token, "warm start and exit": time.perf_counter() - start}


def compare(measure, ours, theirs, rounds):
    """The first round fills the caches, and is left out."""
    results = {ours: [], theirs: []}
    for number in range(rounds + 1):
        for side in (ours, theirs)[:: (-1) ** number]:
            results[side].append(measure(side, number))
    for name in results[ours][0]:
        mine, other = ([each[name] for each in results[side][1:]] for side in (ours, theirs))
        low, median, high = statistics.quantiles([b / a for a, b in zip(mine, other, strict=True)])
        seconds = f"{statistics.median(mine):.3f} s against {statistics.median(other):.3f} s"
        print(f"{name}: {median:.3f}x (quartiles {low:.3f} to {high:.3f}); {seconds}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("python", help="the interpreter of the other installation")
    parser.add_argument("model")
    parser.add_argument("--draft", default="none")
    parser.add_argument("--rounds", type=int, default=40)
    options = parser.parse_args()
    if options.python == "-":
        return serve(options.model, options.draft)

    with tempfile.TemporaryDirectory() as folder:
        ours = Side(sys.executable, f"{folder}/ours", options)
        theirs = Side(options.python, f"{folder}/theirs", options)
        compare(Side.request, ours, theirs, options.rounds)
        for side in ours, theirs:
            side.process.communicate()
        compare(Side.start, ours, theirs, options.rounds // 2)
    return None


if __name__ == "__main__":
    main()
