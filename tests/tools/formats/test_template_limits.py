"""A chat template is a program from a model's file, so it runs within limits."""

import tracemalloc

import jinja2
import pytest
import tokenizer_samples as s

from tritspec.refimpl.errors import Error
from tritspec.tools.formats.templates import limits as jinja_limits
from tritspec.tools.formats.templates import sandbox as jinja_sandbox
from tritspec.tools.formats.templates.chat import ChatTemplate
from tritspec.tools.formats.tokenizers.tokenizer import tokenizer_from_gguf

TOKENIZER = tokenizer_from_gguf(s.metadata())
EMPTY = [{"role": "user", "content": ""}]
SMALL_LIMIT = 2**14

# Each of these is under the small limit, and their products take hundreds of megabytes.
VALUES = (
    "{% set text = 'a' * 15000 %}{% set lines = 'a\n' * 7000 %}{% set items = ['a'] * 900 %}"
    "{% set n = 300000000 %}{% set space = namespace(text=text, held=[]) %}"
)
GROWING = [
    "'a' | center(n)",
    "'a' | center(width=n)",
    "'a' | batch(n, 'x') | list",
    "'a' | slice(n) | list",
    "'a'.center(n)",
    "'a'.ljust(n)",
    "'a'.rjust(n)",
    "'a'.zfill(n)",
    "'a'.encode().center(n)",
    "lines | indent(30000)",
    "lines | indent(text[:1000])",
    "lines | wordwrap(1, true, text[:1000])",
    "'a' * n",
    "n * [1]",
    "[text] * 900",
    "('a' | safe).center(n)",
    "'\t'.expandtabs(n)",
    "(1).to_bytes(n, 'big')",
    "'%300000000s' % 'a'",
    "'%*s' % (n, 'a')",
    "'%.300000000f' % 1.0",
    "('%(a)s' * 2000) % {'a': text}",
    "'%300000000s' | format('a')",
    "'%(a(b))300000000s' | format(**{'a(b)': 1})",
    "'%300000000ld' % 1",
    "'{:300000000}'.format(1)",
    "'{:{}{}}'.format(1, 30000, '0000')",
    "'{a:{n}}'.format_map({'a': 1, 'n': n})",
    "('{0.text}' * 1900).format(space)",
    "text[:8000] | replace('a', text[:8000])",
    "text[:8000] | replace(new=text[:8000], old='')",
    "text[:8000].replace('', text[:8000])",
    "text[:8000].translate({97: text[:8000]})",
    "text[:8000] | join(text[:8000])",
    "text[:8000].join(range(9000) | map('string'))",
    "range(9000) | join(text)",
    "([space] * 900) | join(attribute='text')",
    "items | map('center', n) | list",
    "range(90000) | map(attribute='x', default=text) | join",
    "{}.fromkeys(range(9000), text) | string",
    "[1] | tojson(indent=n)",
    "items[:400] | tojson(separators=(text[:9000], ''))",
    "('a.com ' * 900) | urlize(target=text[:9000])",
    "{text[:8000]: items[:400]} | pprint",
    "strftime_now('%999999999Y' * 999)",
    "('a' | attr('center'))(n)",
]
DOUBLING = "{% set n = namespace(x=START) %}{% for _ in range(99) %}{% set n.x = STEP %}{% endfor %}"
RUNAWAYS = [
    *(VALUES + "{{ " + expression + " }}" for expression in GROWING),
    *(
        DOUBLING.replace("START", "'a'").replace("STEP", step)
        for step in ("n.x ~ n.x", "n.x + n.x", "[n.x, n.x]")
    ),
    *(
        DOUBLING.replace("START", "'\"'").replace("STEP", step)
        for step in ("n.x | tojson", "{1: n.x, 2: n.x}")
    ),
    DOUBLING.replace("START", "[1]").replace("STEP", "[n.x, n.x] | sum(start=[])"),
    VALUES + "{% for _ in range(90000) %}{{ text }}{% endfor %}",
    VALUES + "{% set all %}{% for _ in range(90000) %}{{ text }}{% endfor %}{% endset %}",
    VALUES + "{% filter upper %}{% for _ in range(90000) %}{{ text }}{% endfor %}{% endfilter %}",
    VALUES + "{% macro m() %}{% for _ in range(90000) %}{{ text }}{% endfor %}{% endmacro %}{{ m()[0] }}",
    VALUES
    + "{% for i in range(90000) %}{% set space.held = namespace(a=space.held, b=text[1:]) %}{% endfor %}",
    "{% set long = range(9000) %}{% set list = [1] * 900 %}{% set all %}"
    "{% for a in long %}{% for b in long %}{{ list }}{% endfor %}{% endfor %}{% endset %}",
    "{% macro m(text) %}{{ m(text ~ text) }}{% endmacro %}{{ m('a') }}",
]


def prompt(source, messages=EMPTY):
    return TOKENIZER.decode(ChatTemplate(source, {}).encode(messages, TOKENIZER))


@pytest.mark.parametrize("source", RUNAWAYS, ids=lambda source: source.removeprefix(VALUES))
def test_growth_is_refused_before_it_takes_memory(monkeypatch, source):
    monkeypatch.setattr(jinja_limits, "MAX_SIZE", SMALL_LIMIT)
    assert prompt(VALUES) == ""
    tracemalloc.start()
    try:
        with pytest.raises(
            Error, match=r"the chat template failed .*(longer than|add up to over) [\d,]+ char"
        ):
            prompt(source)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2**23


def test_the_stated_size():
    assert prompt("{{ ('a' * 2**22) | length }}") == str(2**22)
    with pytest.raises(Error, match=r"longer than 4,19\d,\d+ characters"):
        prompt("{{ 'a' | center(2**22 + 2**14) }}")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            "{% set r = range(100000) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
            "ran for over",
        ),
        ("{% macro m(n) %}{{ m(n - 1) ~ m(n - 1) if n }}{% endmacro %}{{ m(60) }}", "ran for over"),
        (DOUBLING.replace("START", "3").replace("STEP", "n.x * n.x"), "bits"),
        ("{{ 9 ** (9 ** 9) }}", "bits"),
        ("{{ 1.5 | round(999999999, 'ceil') }}", "bits"),
        ("{{ ('f' * 99999) | int(base=16) > 0 }}", "bits"),
        ("{{ lipsum(999999999) }}", "'lipsum' is undefined"),
        pytest.param("a" * (jinja_sandbox.MAX_SOURCE + 1), "its source has over", id="long source"),
    ],
)
def test_other_limits(monkeypatch, source, message):
    monkeypatch.setattr(jinja_limits, "MAX_SECONDS", 0.05 if "ran" in message else 5)
    with pytest.raises(Error, match=f"the chat template failed .*{message}"):
        prompt(source)


def test_the_limits_grow_with_the_input(monkeypatch):
    monkeypatch.setattr(jinja_limits, "MAX_SIZE", 100)
    source = (
        "{% set all = namespace(text='') %}{% for m in messages %}"
        "{% set all.text = all.text + m.role + ': ' + m.content %}{% endfor %}{{ all.text }}"
    )
    assert prompt(source, [{"role": "user", "content": "x" * 100}] * 300) == ("user: " + "x" * 100) * 300


def test_the_limits_leave_a_templates_meaning_alone():
    source = (
        "{% set a, b = 2 ** 3, '-' * 2 %}{% set missing = nothing %}{% set n = namespace(sum=0) %}"
        "{% macro show(x) %}{% for y in x recursive %}{{ loop(y) if y is iterable else y * 2 }}{% endfor %}"
        "{% endmacro %}{% for i in range(4) if i %}{% set n.sum = n.sum + i * loop.length %}{% endfor %}"
        "{{ a }}{{ b }}{{ missing is defined }}{{ n.sum }}{{ show([1, [2]]) }}{{ 7 % 4 ~ nothing ~ none }}"
        "{% for k, v in {'a': (1, 2)} | items %}{{ '%s=%-8s|' % (k, v) }}"
        "{{ '{:>3}{x}'.format(k, x=v) }}{% endfor %}"
        "{{ 'abc'[::-1] | map('upper') | join('.') }}{{ ', '.join('ab' | reverse) }}{{ 'a\nb' | indent(2) }}"
        "{% set c | replace('a', 'b', 1) %}aa{% endset %}{{ c }}{{ [{'a': 1}] | pprint }}{{ nothing | join }}"
        "{{ [1, 2, 3] | batch(2, 0) | list }}{{ 2.55 | round(1) }}{{ '%s on 20240101123456' | format('x') }}"
    )
    assert prompt(source) == jinja2.Template(source).render()
