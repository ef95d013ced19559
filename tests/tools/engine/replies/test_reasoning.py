"""Reasoning is set apart from the answer, can be switched, and is never constrained."""

from functools import cache

import pytest
from reply_templates import BRACKETS, OPENED, RESPONSE, SWITCHED, turns
from scripted_replies import USER, load, outcome, play, played, prompt_text, request_for, write_model
from server_process import serving

from tritspec import LLM, Error, SamplingParams

every_kind = pytest.mark.parametrize("markers", ["added", "control", "plain"])
STYLES = {
    "switched": (SWITCHED, "<think>\n{}\n</think>\n\n{}", None),
    "opened": (OPENED, "{}\n</think>\n\n{}", None),
    "brackets": (BRACKETS, "[THINK]{}[/THINK]{}", None),
    "response": (RESPONSE, "<think>{}</think><response>{}", True),
}
THOUGHT = 'So {"a": 1} <\n\n/think é'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return cache(lambda markers: write_model(tmp_path_factory.mktemp(markers), markers))


@pytest.fixture(scope="module")
def engine(folder):
    return cache(lambda template, markers="added": load(folder(markers), template))


@every_kind
@pytest.mark.parametrize("style", STYLES)
def test_reasoning_is_free_and_only_the_answer_is_constrained(engine, style, markers):
    template, script, thinking = STYLES[style]
    model = engine(template, markers)
    spaced = SamplingParams(None, regex=r"\n [a-z]+ ")
    for seed in range(3):
        free = played(model, script.format(THOUGHT, "Yes.\n"), seed=seed, thinking=thinking)
        assert free == (THOUGHT, "Yes.\n", [], "stop")
        held = played(model, script.format(THOUGHT, "\n yes "), spaced, seed, thinking=thinking)
        assert held == (THOUGHT, "\n yes ", [], "stop")
    assert not played(model, script.format(THOUGHT, "Yes."), spaced, thinking=thinking)
    assert not played(model, script.partition("{}")[0] + THOUGHT, spaced, thinking=thinking)


@every_kind
def test_a_model_may_answer_without_reasoning(engine, markers):
    model = engine(SWITCHED, markers)
    assert played(model, " \n<thin air") == ("", " \n<thin air", [], "stop")
    assert played(model, "<b>", SamplingParams(None, regex="<.>")) == ("", "<b>", [], "stop")
    assert played(model, "\n<think></think>Hi") == ("", "Hi", [], "stop")


def test_the_tags_around_a_response_are_dropped(engine):
    script = "<think>Hmm</think> <response>Yes.</response>"
    assert played(engine(RESPONSE, "plain"), script, thinking=True) == ("Hmm", "Yes.", [], "stop")


@every_kind
def test_thinking_can_be_switched_off_whatever_the_template(engine, markers):
    for template in SWITCHED, OPENED:
        model = engine(template, markers)
        assert prompt_text(model, thinking=False).replace("»", "").endswith("</think>\n\n")
        assert played(model, "Yes", thinking=False) == ("", "Yes", [], "stop")
    if markers != "plain":
        assert not played(engine(BRACKETS, markers), "[THINK]Hmm[/THINK]Yes", thinking=False)


def test_markers_are_text_for_a_template_that_knows_none_and_in_a_raw_prompt(engine):
    script = "<think>a</think>b"
    assert played(engine(turns()), script, thinking=True) == ("", script, [], "stop")
    model = engine(SWITCHED)
    request = model.request([20], SamplingParams(None))
    assert play(model, request, script)
    assert outcome(request) == ("", script, [], "stop")


def test_a_quoted_marker_does_not_end_the_reasoning(engine):
    assert played(engine(OPENED), "a \\</think> b</think>c")[:2] == ("a </think> b", "c")


def test_reasoning_that_is_cut_short_is_not_an_answer(engine):
    model = engine(OPENED)
    request = request_for(model, SamplingParams(5))
    play(model, request, "xxxxxxxxx")
    assert outcome(request) == ("xxxxx", "", [], "length")
    assert request.stats.reasoning_tokens == 5


def test_a_stop_string_applies_to_the_answer_only(engine):
    model = engine(OPENED)
    request = request_for(model, SamplingParams(None, stop="."))
    play(model, request, "a. b.</think>c. d")
    assert (*outcome(request), request.completion.stop_string) == ("a. b.", "c", [], "stop", ".")


@pytest.mark.parametrize(("begun", "parts"), [("<think>So", (" a", "b")), ("Well", ("", " a</think>b"))])
def test_a_continued_message_goes_on_where_it_was(engine, begun, parts):
    messages = [*USER, {"role": "assistant", "content": begun}]
    assert played(engine(SWITCHED), " a</think>b", messages=messages)[:2] == parts


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"thinking": "yes"}, "thinking must be"),
        ({"template_options": ["a"]}, "must map names"),
        ({"template_options": {"messages": []}}, "cannot set messages"),
    ],
)
def test_bad_options_are_refused(engine, options, cause):
    with pytest.raises(Error, match=cause):
        request_for(engine(SWITCHED), **options)


@pytest.mark.parametrize(
    ("template", "cause"), [("chat.jinja", "text of a Jinja"), ("{% for %}", "not valid Jinja: .* line 1")]
)
def test_a_users_bad_template_is_refused_at_load(folder, template, cause):
    with pytest.raises(Error, match=cause):
        LLM(folder("added"), chat_template=template)


def test_chat_options_need_a_conversation(folder):
    with LLM(folder("added"), backend="numpy") as llm, pytest.raises(Error, match="need a conversation"):
        llm.stream("Hello", thinking=True)


def test_the_command_prints_reasoning_apart_from_the_answer(run, folder, tmp_path):
    template = tmp_path / "own.jinja"
    template.write_bytes(OPENED.replace("\n", "\r\n").encode("utf-8-sig"))
    command = ("generate", "Hi", "-m", folder("added"), "--chat-template-file", template, "-n", "8")
    status, out, err = run(*command, "--choice", "yes", "--no-think")
    assert (status, out) == (0, "yes\n")
    status, out, err = run(*command, "--choice", "yes", "--think")
    assert (status, out) == (0, "\n")
    assert err.rindex("prompt:") > 2


def test_the_servers_flags_are_defaults_that_a_request_overrides(folder, tmp_path):
    template = tmp_path / "own.jinja"
    template.write_text(OPENED)
    flags = ("--chat-template-file", template, "--choice", "yes", "--no-think", "-n", "8")
    with serving(folder("added"), *flags) as server:

        def message(**fields):
            reply = server.http.post("/v1/chat/completions", json={"messages": USER, **fields})
            return reply.json()["choices"][0]["message"]

        assert server.http.get("/page/main.js").status_code == 200
        assert message()["content"] == "yes"
        assert message(guided_choice=["no"])["content"] == "no"
        assert message(enable_thinking=True)["reasoning_content"]
        assert f"browser at {server.url}/\n" in server.log()
        assert "/v1/chat/completions" in server.log()
        assert "/page/" not in server.log()
