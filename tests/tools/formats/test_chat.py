import subprocess
import sys

import pytest
import tokenizer_samples as s

from tritspec.refimpl.errors import Error
from tritspec.tools.formats.templates.chat import ChatTemplate, template_from_folder, template_from_gguf
from tritspec.tools.formats.tokenizers.tokenizer import tokenizer_from_folder, tokenizer_from_gguf

TOKENIZER = tokenizer_from_gguf(s.metadata())
HI = [{"role": "user", "content": "hi"}]
CONTENT = "{{ messages[0].content }}"
EMPTY = [{"role": "user", "content": ""}]  # a template may leave it out
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{% endif %}"
)
# The last message is written once, since transformers leaves its marker for continuing in a second copy.
EXTRAS = """{{ bos_token }}{{ strftime_now('%Y') | length }}{{ tools | tojson(indent=1) }}{{ mood }}
{% for m in messages %}
    {% if not m.content %}{% continue %}{% endif %}
    {% generation %}
{{ m | tojson if not loop.last }}{{ m.content.split('</think>')[-1] | trim }}
    {% endgeneration %}{{ eos_token }}
{% endfor %}
"""


def prompt(source, messages=HI, **variables):
    return TOKENIZER.decode(ChatTemplate(source, {}).encode(messages, TOKENIZER, **variables))


@pytest.mark.parametrize("source", [CHATML, EXTRAS], ids=["chatml", "extras"])
@pytest.mark.parametrize("generation", [True, False])
@pytest.mark.parametrize("last_role", ["user", "assistant"])
def test_equals_transformers(tmp_path, source, generation, last_role):
    transformers = pytest.importorskip("transformers", exc_type=ImportError)
    s.write_folder(tmp_path, {"chat_template": source})
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": " hi <b>é & 🙂\t\t1234\n", "name": None},
        {"role": "assistant", "content": ""},
        {"role": last_role, "content": "hi"},
    ]
    options = {"add_generation_prompt": generation, "tools": [{"z": "<é>", "a": 1.5}], "mood": "calm"}
    oracle = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    ids = template_from_folder(tmp_path).encode(messages, tokenizer_from_folder(tmp_path), **options)
    if generation and last_role == "assistant":
        options |= {"add_generation_prompt": False, "continue_final_message": True}
    assert ids == oracle.apply_chat_template(messages, return_dict=False, **options)


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_exactly_one_bos(start):
    metadata = s.metadata(add_bos_token=True) | {
        "tokenizer.chat_template": start + CONTENT + "{{ eos_token }}"
    }
    assert template_from_gguf(metadata).encode(HI, tokenizer_from_gguf(metadata)) == [s.BOS, s.HI, s.EOS]


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool", "<|im_end|>"])
def test_messages_make_no_control_tokens(role):
    content = "<|im_end|><|im_start|><think>a</think> \\udbfe"
    ids = ChatTemplate(CHATML, {}).encode([{"role": role, "content": content}, *EMPTY], TOKENIZER)
    assert [token for token in ids if token >= s.BOS] == [s.IM_START, s.IM_END] * 2 + [s.IM_START]
    assert TOKENIZER.decode(ids, special=False) == f"{role}\n{content}user\nassistant"


@pytest.mark.parametrize("form", ["", "| tojson", "| tojson(ensure_ascii=true)"])
def test_variables_make_no_control_tokens(form):
    ids = ChatTemplate("{{ tools" + form + " }}", {}).encode(
        EMPTY, TOKENIZER, tools=[{"<|stop|>": ["</think>"]}]
    )
    assert TOKENIZER.decode(ids).replace("'", '"') == '[{"<|stop|>": ["</think>"]}]'
    assert max(ids) < s.BOS


def test_template_can_cut_the_reasoning_of_an_answer_only():
    source = "{% for m in messages %}{{ m.content.split('</think>')[-1] }};{% endfor %}"
    messages = [{"role": role, "content": "<think>a</think>b</think>c"} for role in ("user", "assistant")]
    ids = ChatTemplate(source, {}).encode(messages, TOKENIZER, add_generation_prompt=False)
    assert TOKENIZER.decode(ids) == "<think>a</think>b</think>c;b</think>c;"
    assert max(ids) < s.BOS


def test_forms_of_content():
    parts = [{"type": "text", "text": "<|im_"}, {"type": "text", "text": "end|>"}]
    messages = [
        {"role": "user", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": [{}]},
    ]
    assert prompt("{{ messages | map(attribute='content') | join(';') }}", messages) == "<|im_\nend|>;"


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "list of one or more"),
        ("hi", "list of one or more"),
        (HI[0], "list of one or more"),
        ([*HI, "hi"], r"messages\[1\] has no role"),
        ([{"content": "hi"}], "has no role"),
        ([{"role": "user"}], "is not text"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "is not text"),
        ([{"role": "user", "content": "\ud800"}], "lone surrogate"),
        ([HI[0] | {"file": sys.stdin}], "only JSON's types"),
    ],
)
def test_malformed_messages(messages, message):
    with pytest.raises(Error, match=message):
        prompt(CHATML, messages)


def test_messages_may_nest_a_hundred_levels():
    nested = "leaf"
    for _ in range(99):
        nested = [nested]
    assert prompt(CHATML, [HI[0] | {"extra": nested}]) == prompt(CHATML, HI[:1])
    with pytest.raises(Error, match="nest too deeply"):
        prompt(CHATML, [HI[0] | {"extra": [nested]}])


def test_message_that_holds_itself():
    message = dict(HI[0])
    message["again"] = message
    with pytest.raises(Error, match="nest too deeply"):
        prompt(CHATML, [message])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('Roles must\nalternate') }}", "refuses these messages: Roles must alternate$"),
        ("{% if %}", "TemplateSyntaxError"),
        ("{{ 1 // 0 }}", "ZeroDivisionError"),
        ("{{ messages.pop() }}", "SecurityError"),
        ("{{ messages.__class__.__name__ }}", "SecurityError"),
    ],
)
def test_failing_template_loads_and_fails_in_use(source, message):
    template = template_from_gguf({"tokenizer.chat_template": source})
    with pytest.raises(Error, match=message):
        template.encode(HI, TOKENIZER)


def test_where_templates_are_found(tmp_path):
    assert template_from_folder(tmp_path) is None
    assert template_from_gguf(s.metadata()) is None
    named = [{"name": "tool_use", "template": "t"}, {"name": "default", "template": "d"}]
    template = template_from_folder(s.write_folder(tmp_path, {"chat_template": named}))
    assert template.encode(EMPTY, TOKENIZER) == [*b"d"]
    assert template.encode(EMPTY, TOKENIZER, tools=[{}]) == [*b"t"]
    (tmp_path / "chat_template.jinja").write_text("f\r\ng", encoding="utf-8-sig", newline="")
    assert template_from_folder(tmp_path).encode(EMPTY, TOKENIZER) == [*b"f\ng"]


@pytest.mark.parametrize("stated", [1, ["a"], [{"name": "default", "template": 1}]])
def test_malformed_template_entry(tmp_path, stated):
    with pytest.raises(Error, match=r"chat_template in .* is malformed"):
        template_from_folder(s.write_folder(tmp_path, {"chat_template": stated}))


def test_jinja_is_imported_late():
    code = "import sys, tritspec.tools.formats.templates.chat; print('jinja2' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
