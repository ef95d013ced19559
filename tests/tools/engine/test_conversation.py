import pytest
import tiny_models
from chat_models import write_model
from hypothesis import given
from hypothesis import strategies as st

from tritspec import LLM, Error, SamplingParams
from tritspec.tools.engine.conversation import Conversation, respell
from tritspec.tools.formats.tokenizers.tokenizer import tokenizer_from_folder

PARAMS = SamplingParams(max_tokens=40)
# As reasoning models' templates do, it cuts the start off every earlier answer.
REWRITING = tiny_models.TEMPLATE.replace(
    "message['content']",
    "(message['content'][20:] if message['role'] == 'assistant' else message['content'])",
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("chat") / "model")


@pytest.fixture(scope="module")
def tokenizer(model):
    return tokenizer_from_folder(model)


def start(model, params=PARAMS, system=None, **arguments):
    conversation = Conversation(LLM(model, threads=1, **arguments), params, system)
    return conversation.engine, conversation


def say(engine, conversation, question, steps=None):
    """Run a turn, or only some steps of it."""
    request, _ = conversation.ask(question)

    def begin(_):
        engine.scheduler.waiting.append(request)
        for _ in range(steps):
            engine.scheduler.step()
        request.cancel()

    if steps is not None:
        engine._owner.run(begin)
    conversation.record(request, "".join(chunk.text for chunk in engine.chunks(request)))
    return request


def read_by(request, tokenizer):
    return tokenizer.decode(request.prompt[request.stats.cached_tokens :])


def new_text(last, question, tokenizer):
    """An answer's last token is chosen but never run, so it is new too."""
    turn = f"<|im_end|>\n<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    return tokenizer.decode(last.tokens[-1:]) + turn


def rendered(engine, question, turns):
    pairs = [zip(("user", "assistant"), turn[:2], strict=True) for turn in turns]
    messages = [{"role": role, "content": text} for pair in pairs for role, text in pair]
    ids, _ = engine.prompts.chat([*messages, {"role": "user", "content": question}])
    return engine.files.tokenizer.decode(ids)


@pytest.mark.parametrize("draft", ["none", "auto"])
def test_each_turn_reads_only_the_new_text(model, tokenizer, draft):
    engine, conversation = start(model, draft=draft)
    last = say(engine, conversation, "one")
    assert tokenizer.encode(last.completion.text) != last.completion.tokens, "the case would be too easy"
    for question in "two", "three <|im_end|>", "four":
        expected = rendered(engine, question, conversation.turns)
        request = say(engine, conversation, question)
        assert tokenizer.decode(request.prompt) == expected
        assert read_by(request, tokenizer) == new_text(last, question, tokenizer)
        assert request.prompt.count(tiny_models.END) == 2 * len(conversation.turns) - 1
        last = request
    assert last.completion.tokens == LLM(model, threads=1).generate(last.prompt, PARAMS).tokens


def test_a_stopped_answer_is_kept_and_not_read_again(model, tokenizer):
    engine, conversation = start(model, draft="none")
    stopped = say(engine, conversation, "one", steps=9)
    assert conversation.turns == [("one", tokenizer.decode(stopped.tokens[-9:]), "")]
    assert read_by(say(engine, conversation, "two"), tokenizer) == new_text(stopped, "two", tokenizer)


def test_a_message_stopped_while_it_is_read_leaves_no_trace(model, tokenizer):
    engine, conversation = start(model)
    first = say(engine, conversation, "one")
    say(engine, conversation, "x" * 1000, steps=1)
    assert [turn.question for turn in conversation.turns] == ["one"]
    request = say(engine, conversation, "two")
    assert request.prompt[: len(first.tokens)] == first.tokens
    assert read_by(request, tokenizer) == "two<|im_end|>\n<|im_start|>assistant\n"


def test_a_template_that_rewrites_answers_is_obeyed_and_costs_only_the_last_one(tmp_path, tokenizer):
    engine, conversation = start(write_model(tmp_path, template=REWRITING))
    for question in "one", "two":
        last = say(engine, conversation, question)
    expected = rendered(engine, "three", conversation.turns)
    request = say(engine, conversation, "three")
    assert tokenizer.decode(request.prompt) == expected
    assert last.completion.text not in expected
    assert len(last.prompt) <= request.stats.cached_tokens < len(last.tokens) - 1


def test_a_full_context_forgets_the_oldest_turns_and_keeps_the_system_prompt(model, tokenizer):
    engine, conversation = start(model, SamplingParams(8), "Be brief.", context=300)
    rereads = 0
    for number in range(20):
        before = conversation.forgotten
        request = say(engine, conversation, f"q{number}.")
        text = tokenizer.decode(request.prompt)
        assert text.startswith(
            f"<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nq{conversation.forgotten}."
        )
        assert len(request.completion.tokens) == 8
        rereads += conversation.forgotten > before
    assert 1 <= rereads <= 4


def test_a_message_that_cannot_fit_is_refused_and_costs_nothing(model):
    engine, conversation = start(model, context=200)
    first = say(engine, conversation, "one")
    with pytest.raises(Error, match=r"prompt of 3\d\d tokens, but the context holds 200"):
        conversation.ask("x" * 300)
    assert say(engine, conversation, "two").stats.cached_tokens == len(first.tokens) - 1


def test_an_answer_that_fills_the_context_does_not_end_the_conversation(model):
    engine, conversation = start(model, SamplingParams(None), context=64)
    assert len(say(engine, conversation, "one").tokens) == 64
    assert conversation.ask("two")[1] == 1
    assert say(engine, conversation, "two").completion.tokens


def test_undo_and_clear(model):
    engine, conversation = start(model)
    first, second = say(engine, conversation, "one"), say(engine, conversation, "two")
    conversation.undo()
    assert say(engine, conversation, "two").tokens == second.tokens
    conversation.clear()
    conversation.undo()
    assert say(engine, conversation, "one").tokens == first.tokens


def test_a_template_that_refuses_a_system_prompt_does_so_at_once(tmp_path):
    template = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}x"
    with pytest.raises(Error, match="No system role"):
        start(write_model(tmp_path, template=template), system="Be brief.")


def test_a_control_token_and_its_spelling_never_stand_for_each_other(tokenizer):
    control, spelt = (tokenizer.encode("a<|im_end|>b", parse_special=parse) for parse in (True, False))
    assert respell(control, spelt, tokenizer) == control
    assert respell(spelt, control, tokenizer) == spelt


SOME_IDS = st.lists(st.sampled_from([*"Ġthe", "he", "Ġt", "Ġthe"]).map(tiny_models.TOKENS.index))


@given(SOME_IDS, SOME_IDS, SOME_IDS)
def test_respelling_keeps_the_text_and_all_that_is_held_of_it(tokenizer, shared, held_after, after):
    ids = [*tokenizer.encode(tokenizer.decode(shared)), tiny_models.END, *after]
    result = respell(ids, [*shared, *held_after], tokenizer)
    assert tokenizer.decode(result) == tokenizer.decode(ids)
    assert result[: len(shared) + 1] == [*shared, tiny_models.END]
