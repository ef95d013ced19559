"""Interrupts every public call at random times, and checks that no later bit changes.

    PYTHONPATH=tests python tests/trials/interrupts.py [--model MODEL] [--predictor MODEL] [--count 1000]

With no models named, it makes tiny ones. A hang ends the process with every thread's stack.
"""

import argparse
import faulthandler
import json
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import tiny_models
import tiny_predictors

from tritspec import LLM, Diffuser, SamplingParams

HANG_SECONDS = 300
OPEN_STREAMS = 10
TEXT = "the rain in the north is on the rise, and the river is at the wall. "
MESSAGES = [{"role": "user", "content": TEXT}]
PARAMS = SamplingParams(12, temperature=1, seed=1, ignore_eos=True, logprobs=1)
LONG = SamplingParams(90, temperature=1, seed=2, ignore_eos=True)


def public_calls(model, predictor):
    """Return an LLM, and each call by its name. Every call returns something that must never change."""
    llm = LLM(model, context=256)
    budgeted = LLM(model, context=256, draft_model=model, memory_budget="400MB")
    diffuser = Diffuser(predictor)
    ids = llm.tokenize(TEXT * 8)[:96]

    def load_and_close():
        with LLM(model, context=64) as another:
            return another.logits(ids[:2]).tobytes()

    return llm, {
        "generate": lambda: llm.generate(ids, PARAMS).logprobs,
        "chat": lambda: llm.chat(MESSAGES, PARAMS).logprobs,
        "stream": lambda: [chunk.text for chunk in llm.stream(TEXT, PARAMS)],
        "generate_many": lambda: [one.logprobs for one in llm.generate_many([ids[:9], MESSAGES], PARAMS)],
        "logits": lambda: llm.logits(ids).tobytes(),
        "perplexity": lambda: llm.perplexity(TEXT * 8, window=32, chunks=2),
        "tokenize and detokenize": lambda: llm.detokenize(llm.tokenize(TEXT * 8)),
        "LLM and close": load_and_close,
        "generate, with a draft model and a budget": lambda: budgeted.generate(ids, PARAMS).logprobs,
        "Diffuser": lambda: Diffuser(predictor, context=16).fill("a <mask>").tokens,
        "Diffuser.fill": lambda: diffuser.fill("the <mask> is <mask> on the <mask>.").tokens,
        "Diffuser.generate": lambda: diffuser.generate("the rain", 6).tokens,
    }


class Bystander:
    """A stream that stays open through the interrupts, and must give its solo tokens."""

    def __init__(self, llm, index):
        self._open = lambda: llm.stream(TEXT[index:], LONG)
        self._expected = [chunk.tokens for chunk in self._open()]
        self._stream = iter(())
        self._position = len(self._expected)

    def reads_right(self):
        if self._position == len(self._expected):
            self._stream = self._open()
            self._position = 0
        self._position += 1
        return next(self._stream).tokens == self._expected[self._position - 1]


@contextmanager
def signal_after(seconds):
    """Raise KeyboardInterrupt from a signal handler, as Ctrl-C does."""
    armed = True

    def handler(*_):
        if armed:
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, max(seconds, 1e-6))
        yield
    finally:
        armed = False
        signal.setitimer(signal.ITIMER_REAL, 0)


@contextmanager
def interrupt_at_line(target):
    """Raise KeyboardInterrupt before the given line of the package that this thread runs, counted from 0.

    A timer nearly always finds the caller waiting. This reaches the lines around the wait.
    """
    lines = [0]

    def trace(frame, event, _):
        if not frame.f_globals.get("__name__", "").startswith("tritspec"):
            return None
        if event == "line":
            lines[0] += 1
            if lines[0] - 1 == target:
                raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield lines
    finally:
        sys.settrace(before)


def run_trial(model, predictor, count, seed=0):
    """Return how often each call was interrupted, and what then went wrong."""
    rng = random.Random(seed)
    llm, calls = public_calls(model, predictor)
    bystanders = [Bystander(llm, index) for index in range(OPEN_STREAMS)]
    expected, seconds, lines = {}, {}, {}
    for name, call in calls.items():
        expected[name] = call()
        start = time.perf_counter()
        with interrupt_at_line(None) as counted:
            call()
        seconds[name] = time.perf_counter() - start
        lines[name] = counted[0]

    interrupted = Counter()
    faults = []
    kept = []  # as a notebook keeps them, with every frame that they refer to
    while interrupted.total() < count:
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=sys.__stderr__)
        name = min(calls, key=lambda name: (interrupted[name], rng.random()))
        timed = rng.random() < 0.5
        try:
            with (
                signal_after(rng.random() * seconds[name])
                if timed
                else interrupt_at_line(rng.randrange(lines[name]))
            ):
                calls[name]()
            continue
        except KeyboardInterrupt as interrupt:
            kept = [*kept[-9:], interrupt]
            interrupted[name] += 1
        faults += [f"{later} after {name}" for later in (name, "logits") if calls[later]() != expected[later]]
        faults += [f"an open stream after {name}" for bystander in bystanders if not bystander.reads_right()]
    faulthandler.cancel_dump_traceback_later()
    return interrupted, faults


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model")
    parser.add_argument("--predictor")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = flags.model or tiny_models.write_folder(Path(folder, "model"))
        predictor = flags.predictor or tiny_predictors.write_llada(Path(folder, "predictor"))
        interrupted, faults = run_trial(model, predictor, flags.count, flags.seed)
    print(json.dumps({"interrupts": interrupted, "faults": faults}, indent=2))
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
