"""Options that end or steer the output, control tokens in them included."""

import json
from dataclasses import replace

import numpy as np
import pytest
import tiny_models
from tiny_models import END, TOKENS

from tritspec import LLM, Error, SamplingParams
from tritspec.refimpl.sampling import penalize
from tritspec.tools.engine.output_text import OutputText
from tritspec.tools.formats.tokenizers.tokenizer import tokenizer_from_folder

PLAIN = SamplingParams(12, ignore_eos=True)
START = TOKENS.index("<|im_start|>")


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny, threads=1)


def with_generation_settings(folder, **settings):
    tiny_models.write_folder(folder)
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return LLM(folder, threads=1)


@pytest.mark.parametrize(
    ("stops", "written", "text", "stopped"),
    [
        (["<|im_start|>"], "a<|im_start|>b", "a", True),
        (["\n<|im_start|>user"], "a\n<|im_start|>user: b", "a", True),
        (["\n<|im_start|>user"], "a\n<|im_start|>usual", "a\nusual", False),
        (["<|im_end|><|im_start|>"], "a<|im_start|>b<|im_end|><|im_start|>c", "ab", True),
        (["start", "|"], "a<|im_start|>b", "ab", False),
        (["ab"], "a<|im_start|>b", "", True),
    ],
)
def test_a_stop_string_may_name_a_control_token(tiny, stops, written, text, stopped):
    tokenizer = tokenizer_from_folder(tiny)
    output = OutputText(tokenizer, (), stops)
    pieces = [*map(output.push, tokenizer.encode(written)), output.finish()]
    assert ("".join(piece.text for piece in pieces), output.text, bool(output.stop_string)) == (
        text,
        text,
        stopped,
    )


@pytest.mark.parametrize(("token", "ignore_eos"), [(START, False), (END, True)])
def test_a_named_control_token_ends_the_output(llm, token, ignore_eos):
    params = SamplingParams(12, logit_bias={token: 100}, ignore_eos=ignore_eos)
    assert len(llm.generate("a", params).tokens) == 12
    completion = llm.generate("a", replace(params, stop=TOKENS[token]))
    assert (completion.text, completion.tokens, completion.finish_reason) == ("", [token], "stop")


def test_a_stop_token_is_an_end_token_that_is_never_ignored(llm):
    tokens = llm.generate("hello", PLAIN).tokens
    completion = llm.generate("hello", replace(PLAIN, stop_token_ids=np.array([tokens[-1]])))
    assert (completion.tokens, completion.finish_reason) == (tokens[: tokens.index(tokens[-1])], "stop")


@pytest.mark.parametrize(
    "ending", [{"logit_bias": {END: 100}}, {"logit_bias": {9: 100}, "stop_token_ids": [9]}]
)
def test_no_end_token_comes_before_min_tokens(llm, ending):
    completion = llm.generate("hello", SamplingParams(12, min_tokens=5, **ending))
    assert (len(completion.tokens), completion.finish_reason) == (5, "stop")


def test_no_stop_string_counts_before_min_tokens(llm):
    params = SamplingParams(12, min_tokens=3, stop="a", logit_bias={TOKENS.index("a"): 100})
    assert llm.generate("hello", params).text == "aaa"


@pytest.mark.parametrize("field", [{"stop_token_ids": "a"}, {"stop_token_ids": [-1]}, {"min_tokens": -1}])
def test_bad_values_are_named(field):
    with pytest.raises(Error, match=next(iter(field))):
        SamplingParams(**field)


def test_a_stop_token_outside_the_vocabulary_is_refused(llm):
    with pytest.raises(Error, match="999 is outside the vocabulary"):
        llm.generate("a", SamplingParams(stop_token_ids=[999]))


def test_a_bias_for_every_token_is_the_references(llm):
    bias = dict(enumerate(np.random.default_rng(0).normal(0, 2, len(TOKENS)).tolist()))
    params = replace(PLAIN, logit_bias=bias, repetition_penalty=1.3)
    output = []
    for _ in range(12):
        logits = llm.logits([5, *output])[-1]
        output.append(int(penalize(logits, [5], output, 1.3, bias=bias).argmax()))
    bias.clear()  # which the params must not notice
    assert llm.generate([5], params).tokens == output


def test_the_models_own_bans_are_obeyed(llm, tmp_path):
    first, second, *_ = llm.generate([5], PLAIN).tokens

    def tokens(**settings):
        return with_generation_settings(tmp_path, **settings).generate([5], PLAIN).tokens

    def without(prompt, token):
        return llm.generate(prompt, replace(PLAIN, logit_bias={token: -np.inf})).tokens

    assert tokens(suppress_tokens=[first]) == without([5], first)
    assert tokens(bad_words_ids=[[first, second]])[:2] == [first, without([5, first], second)[0]]
    opening, *rest = tokens(begin_suppress_tokens=[first])
    assert (opening, rest) == (without([5], first)[0], llm.generate([5, opening], PLAIN).tokens[:-1])


class Table:
    """As a DataFrame does, it iterates over its column names."""

    columns = ("prompt", "label")

    def __iter__(self):
        return iter(self.columns)


@pytest.mark.parametrize("table", [Table(), {"prompt": ["a", "b"]}], ids=["table", "dict"])
def test_generate_many_refuses_a_table(llm, table):
    with pytest.raises(Error, match="give one column"):
        llm.generate_many(table)


def test_generate_many_takes_any_sequence(llm):
    expected = [one.tokens for one in llm.generate_many(["a", "b"], PLAIN)]
    for prompts in np.array(["a", "b"]), iter("ab"), np.array([llm.tokenize("a"), llm.tokenize("b")]):
        assert [one.tokens for one in llm.generate_many(prompts, np.array([PLAIN, PLAIN]))] == expected


@pytest.mark.parametrize("bad", [None, float("nan"), [999], [5] * 300, ""])
def test_generate_many_names_the_bad_row(llm, bad):
    with pytest.raises(Error, match=r"^prompts\[1\]: "):
        llm.generate_many(["a", bad, "c"])


def test_perplexity_says_how_many_tokens_were_scored_of_how_many(llm):
    result = llm.perplexity("x" * 150, window=64)
    assert (result.tokens, result.text_tokens) == (62, 150)
