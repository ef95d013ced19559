import threading
from dataclasses import replace

import numpy as np
import pytest
import tiny_models

from tritspec import LLM, Error, SamplingParams
from tritspec.refimpl.sampling import penalize
from tritspec.tools.engine.llm import engine_of
from tritspec.tools.engine.scoring import log_softmax, logprob
from tritspec.tools.engine.stops import StopFilter

PARAMS = SamplingParams(max_tokens=24, ignore_eos=True)
SAMPLED = replace(PARAMS, temperature=1.0, seed=7)
PROMPTS = [
    np.random.default_rng(size).integers(3, 272, size).tolist()
    for size in (1, 2, 31, 140, 200, *range(3, 20))
]


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny)


def test_a_real_model_answers(smol):
    llm = LLM(smol)
    answer = llm.chat([{"role": "user", "content": "What is the capital of France?"}])
    assert (answer.text, answer.finish_reason) == ("The capital of France is Paris.", "stop")
    assert llm.detokenize(answer.tokens) == answer.text


def test_greedy_tokens_are_the_highest_logits(llm):
    completion = llm.generate(PROMPTS[2], PARAMS)
    logits = llm.logits(PROMPTS[2] + completion.tokens)
    assert (logits.dtype, logits.shape) == (np.float32, (31 + 24, 272))
    assert completion.tokens == logits[30:-1].argmax(axis=1).tolist()
    assert (completion.finish_reason, completion.stats.generated_tokens) == ("length", 24)


def test_the_numpy_backend_writes_the_same(tiny, llm):
    assert (
        LLM(tiny, backend="numpy").generate("hello", SAMPLED).tokens == llm.generate("hello", SAMPLED).tokens
    )


def test_a_seed_repeats_and_no_seed_does_not(llm):
    def tokens(seed):
        return llm.generate("hello", replace(SAMPLED, seed=seed)).tokens

    assert tokens(1) == tokens(1) != tokens(2)
    assert tokens(None) != tokens(None)


def test_a_stream_adds_up_to_the_completion(llm):
    messages = [{"role": "user", "content": "hello"}]
    chunks, completion = list(llm.stream(messages, SAMPLED)), llm.chat(messages, SAMPLED)
    assert "".join(chunk.text for chunk in chunks) == completion.text == chunks[-1].completion.text
    assert [token for chunk in chunks for token in chunk.tokens] == completion.tokens


@pytest.mark.parametrize("params", [PARAMS, SAMPLED], ids=["greedy", "sampled"])
def test_each_of_many_prompts_gets_its_solo_tokens(llm, tiny, params):
    alone = LLM(tiny, draft="none")
    together = llm.generate_many(PROMPTS, params)
    assert [one.tokens for one in together] == [alone.generate(prompt, params).tokens for prompt in PROMPTS]


def test_requests_queue_when_the_cache_is_small(tiny, llm, monkeypatch):
    monkeypatch.setattr("tritspec.tools.engine.loading.position_bytes", lambda states: 2**60)
    together = LLM(tiny).generate_many(PROMPTS, PARAMS)
    assert [one.tokens for one in together] == [one.tokens for one in llm.generate_many(PROMPTS, PARAMS)]


def test_threads_and_interleaved_streams_do_not_disturb_each_other(llm):
    expected, got = {i: llm.generate(PROMPTS[i], SAMPLED).tokens for i in range(6)}, {}
    first, second = (llm.stream(PROMPTS[i], SAMPLED) for i in range(2))
    got[0], got[1] = (
        [t for chunk in side for t in chunk.tokens]
        for side in zip(*zip(first, second, strict=True), strict=True)
    )
    threads = [
        threading.Thread(target=lambda i=i: got.update({i: llm.generate(PROMPTS[i], SAMPLED).tokens}))
        for i in range(2, 6)
    ]
    for thread in threads:
        thread.start()
    llm.logits(PROMPTS[4])
    for thread in threads:
        thread.join()
    assert got == expected


def test_a_later_request_reads_only_what_is_new(tiny):
    llm, fresh = LLM(tiny), LLM(tiny)
    first = llm.generate(PROMPTS[3], PARAMS)
    for prompt, cached in [
        (PROMPTS[3] + first.tokens + [5], 163),
        ([*PROMPTS[3][:70], 0, 1], 70),
        (PROMPTS[3][:9], 8),
    ]:
        completion = llm.generate(prompt, PARAMS)
        engine_of(fresh).scheduler.forget()
        assert (completion.stats.cached_tokens, completion.tokens) == (
            cached,
            fresh.generate(prompt, PARAMS).tokens,
        )


def test_an_abandoned_stream_frees_its_place(llm):
    for _ in range(20):
        stream = llm.stream("hello", replace(PARAMS, max_tokens=None))
        next(stream)
        stream.close()
    llm.generate("hello", SamplingParams(1))
    assert engine_of(llm).scheduler.idle


@pytest.mark.parametrize("failing_step", [0, 1, 4])
def test_the_model_is_usable_after_ctrl_c(tiny, llm, monkeypatch, failing_step):
    interrupted = LLM(tiny, draft_model=tiny)
    settle, calls = engine_of(interrupted).scheduler._verify, iter(range(100))

    def verify(*arguments):
        path = settle(*arguments)
        if next(calls) == failing_step:
            raise KeyboardInterrupt
        return path

    monkeypatch.setattr(engine_of(interrupted).scheduler, "_verify", verify)
    longer = replace(PARAMS, max_tokens=100)
    with pytest.raises(KeyboardInterrupt):
        interrupted.generate(PROMPTS[3], longer)
    monkeypatch.undo()
    assert interrupted.generate(PROMPTS[3], longer).tokens == llm.generate(PROMPTS[3], longer).tokens


@pytest.mark.parametrize(("prompt", "written"), [(250, 6), (255, 1), (256, 0)])
def test_a_full_context_ends_the_output(llm, prompt, written):
    completion = llm.generate([5] * prompt, PARAMS)
    assert (len(completion.tokens), completion.finish_reason) == (written, "length")


def test_an_end_token_stops_and_is_left_out(llm):
    completion = llm.generate("hello", SamplingParams(logit_bias={tiny_models.END: 100}))
    assert (completion.text, completion.tokens, completion.finish_reason) == ("", [], "stop")


def test_logprobs_are_the_models_own(llm):
    completion = llm.generate(PROMPTS[2], replace(SAMPLED, logprobs=3, repetition_penalty=1.5))
    rows = llm.logits(PROMPTS[2] + completion.tokens)[30:-1]
    for entry, token, row in zip(completion.logprobs, completion.tokens, rows, strict=True):
        exact = row.astype(np.float64) - np.logaddexp.reduce(row.astype(np.float64))
        assert (entry.token, entry.logprob) == (token, pytest.approx(exact[token]))
        assert list(entry.top) == np.argsort(-row)[:3].tolist()


def test_perplexity_scores_the_second_half_of_each_window(llm):
    text = "the rain in the north is on the rise " * 12
    ids, result = llm.tokenize(text), llm.perplexity(text, window=64, chunks=2)
    losses = [
        -log_softmax(llm.logits(ids[start : start + 64])[i])[ids[start + i + 1]]
        for start in (0, 64)
        for i in range(32, 63)
    ]
    assert (result.perplexity, result.tokens) == (pytest.approx(np.exp(np.mean(losses))), 62)


@pytest.mark.parametrize(
    ("pieces", "released", "stopped"),
    [
        (["a<", "/", "b", "</s", ">x"], ["a", "", "</b", "", ""], True),
        (["<<", "/s>"], ["<", ""], True),
        (["xEND</s>"], ["x"], True),
        (["plain", "E"], ["plain", ""], False),
    ],
)
def test_text_waits_only_while_it_could_be_a_stop_string(pieces, released, stopped):
    stops = StopFilter(["</s>", "END"])
    assert ([stops.push(piece) for piece in pieces], bool(stops.found)) == (released, stopped)
    assert stops.push("", last=True) == ("" if stopped else "E")


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda llm: llm.generate([5] * 300), "has 300 tokens, but the context holds 256"),
        (lambda llm: llm.stream([5] * 300), "has 300 tokens"),
        (lambda llm: llm.logits([5] * 300), "has 300 tokens"),
        (lambda llm: llm.generate([272]), "272 is outside the vocabulary"),
        (lambda llm: llm.logits([-1]), "-1 is outside the vocabulary"),
        (lambda llm: llm.detokenize([1.5]), "1.5 is outside the vocabulary"),
        (lambda llm: llm.generate("a", prediction=[999]), "999 is outside the vocabulary"),
        (lambda llm: llm.generate("a", SamplingParams(logit_bias={999: 1})), "999 is outside the vocabulary"),
        (
            lambda llm: llm.generate("a", SamplingParams(logit_bias=dict.fromkeys(range(272), -np.inf))),
            "bans every",
        ),
        (lambda llm: llm.generate(""), "prompt is empty"),
        (lambda llm: llm.generate([]), "prompt is empty"),
        (lambda llm: llm.generate(None), "list of token ids"),
        (lambda llm: llm.generate("a", {"max_tokens": 3}), "must be a SamplingParams"),
        (lambda llm: llm.generate_many("abc"), "list of prompts"),
        (lambda llm: llm.generate_many(["a"], [PARAMS] * 2), "1 prompts but 2"),
        (lambda llm: llm.chat([{"content": "a"}]), "no role"),
        (lambda llm: llm.perplexity("short", window=64), "fewer than one window"),
    ],
)
def test_bad_requests_are_named_and_the_next_one_works(llm, call, complaint):
    with pytest.raises(Error, match=complaint):
        call(llm)
    assert len(llm.generate("hello", PARAMS).tokens) == 24


@pytest.mark.parametrize(
    "field",
    [
        {"max_tokens": -1},
        {"max_tokens": 1.5},
        {"temperature": -0.1},
        {"temperature": float("nan")},
        {"top_k": -2},
        {"top_p": 1.1},
        {"min_p": "0"},
        {"seed": 2**64},
        {"stop": [""]},
        {"repetition_penalty": 0},
        {"logit_bias": {1: float("inf")}},
        {"logprobs": True},
    ],
)
def test_bad_sampling_params_are_named(field):
    with pytest.raises(Error, match=next(iter(field))):
        SamplingParams(**field)


@pytest.mark.parametrize(
    "argument",
    [
        {"threads": 0},
        {"context": 0},
        {"context": 2**40},
        {"backend": "x"},
        {"quant": "x"},
        {"draft": "x"},
        {"inputs": "x"},
    ],
)
def test_bad_arguments_are_named(tiny, argument):
    with pytest.raises(Error, match=next(iter(argument))):
        LLM(tiny, **argument)


def test_penalties_see_the_prompt_and_count_the_output(llm):
    prompt, output, penalties = [5, 6, 7, 5], [], (1.2, 0.3, -0.4)
    for _ in range(24):
        output.append(int(penalize(llm.logits(prompt + output)[-1], prompt, output, *penalties).argmax()))
    names = "repetition_penalty", "presence_penalty", "frequency_penalty"
    params = SamplingParams(24, ignore_eos=True, **dict(zip(names, penalties, strict=True)))
    assert llm.generate(prompt, params).tokens == output
    assert len(set(output)) < len(output)
    assert llm.generate(prompt, SamplingParams(24, ignore_eos=True)).tokens != output


@pytest.mark.parametrize("vocabulary", [3, 1024, 2500])
@pytest.mark.parametrize("alternatives", [0, 1, 20, 2000])
def test_a_logprob_has_the_bits_of_the_whole_softmax(vocabulary, alternatives):
    logits = np.random.default_rng(0).normal(size=vocabulary).round(1).astype(np.float32)  # with many ties
    logits[[0, -1]] = -np.inf, 9
    whole = log_softmax(logits)
    scored = logprob(logits, 1, alternatives)
    assert scored.logprob == whole[1]
    assert list(scored.top.items()) == [
        (i, whole[i]) for i in np.argsort(-logits, kind="stable")[:alternatives]
    ]
