"""The chat page in Chromium, against a real server. Where the words matter, a test scripts the answer."""

import json
import random
import re
import shutil
from pathlib import Path
from urllib.parse import urljoin

import chat_models
import pytest
import tiny_models

pytest.importorskip("fastapi")
pytest.importorskip("openai")
playwright = pytest.importorskip("playwright.sync_api")
from chat_page import CHAT, FLAGS, HOST, Tab, ending, event  # noqa: E402
from server_process import KEY, serving  # noqa: E402

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="there is no chromium on PATH")
expect = playwright.expect
expect.set_options(timeout=20_000)

CONTEXT = 100_000
TEMPLATE = tiny_models.TEMPLATE + "{% if add_generation_prompt and enable_thinking %}<think>{% endif %}"
SAMPLE = json.loads(Path(__file__).with_name("chats-1.json").read_text())
PHONE = {"viewport": {"width": 360, "height": 640}, "is_mobile": True, "has_touch": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """At temperature 0, this model never ends an answer."""
    model = chat_models.write_model(
        tmp_path_factory.mktemp("page") / "tiny", template=TEMPLATE, context=CONTEXT
    )
    with serving(model, "--api-key", KEY, "--allow-host", HOST, "--temp", "0") as server:
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture(scope="module")
def browser():
    """It lasts only for this module, since `asyncio.run` fails while Playwright's loop is open."""
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=FLAGS)


@pytest.fixture(scope="module")
def shared_page(browser):
    """A new page takes a second to open, so most tests use this one."""
    return browser.new_context().new_page()


@pytest.fixture
def new_tab(server):
    """Open the chat in a page. An uncaught error or a blocked load fails the test."""
    tabs = []

    def new_tab(page, path=""):
        tabs.append(Tab(page, f"http://{HOST}:{server.port}/{path}"))
        return tabs[-1]

    yield new_tab
    for tab in tabs:
        tab.leave()
    assert [fault for tab in tabs for fault in tab.faults] == []


@pytest.fixture
def tab(new_tab, shared_page):
    return new_tab(shared_page)


def turns(body):
    return [message["content"] for message in body["messages"]]


# With the real model


def test_a_chat_shows_the_apis_answer_and_continues_it(tab, server):
    tab.configure({"API key": "wrong"})
    tab.reload()
    tab.page.get_by_role("dialog", name="Enter the API key").get_by_label("API key").fill(KEY)
    tab.page.keyboard.press("Enter")
    expect(tab.page.get_by_role("heading", level=1)).to_have_text("tiny")
    tab.configure({"System prompt": "Be brief.", "Max tokens": "40", "Top-k": "0"})
    tab.say("hello")

    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hello"}]
    fields = {"messages": messages, "max_tokens": 40, "top_k": 0}
    (body,) = tab.bodies
    assert body == fields | {"stream": True, "return_sources": True, "cache_salt": body["cache_salt"]}
    expected = server.http.post("/v1/chat/completions", json=fields).json()["choices"][0]["message"][
        "content"
    ]
    expect(tab.answers).to_have_text([expected])
    expect(tab.page.locator(".speed:visible")).to_have_text(re.compile(r"^\d+\.\d tokens/s · 40 tokens$"))
    expect(tab.page.locator("#announcer")).to_contain_text(f"{expected} This answer was cut off")

    tab.button("Continue").click()
    tab.idle()
    assert tab.bodies[1]["messages"] == [*messages, {"role": "assistant", "content": expected}]
    tab.button("Drafts").click()
    expect(tab.page.locator(".tokens span")).to_have_count(80)
    assert tab.answers.text_content().startswith(expected)


def test_reasoning_is_switched_on_and_folded(tab, server):
    tab.button("Settings").click()
    tab.page.get_by_role("combobox", name="Reasoning").select_option("On")
    tab.page.get_by_label("Max tokens").fill("5")
    tab.button("Save").click()
    tab.say("hello")
    expect(tab.note).to_contain_text("This answer was cut off")
    expect(tab.answers).to_have_text([""])
    tab.button("Drafts").click()
    tab.page.locator(".assistant summary").click()
    whole = server.http.post("/v1/chat/completions", json=tab.bodies[0] | {"stream": False}).json()
    reasoning = whole["choices"][0]["message"]["reasoning_content"]
    expect(tab.page.locator(".reasoning .tokens")).to_have_text(reasoning)


def test_escape_stops_the_model_and_keeps_its_words(tab, server):
    tab.send("hello")
    expect(tab.answers).to_have_text([re.compile(r"\w")])
    tab.page.keyboard.press("Escape")
    server.wait_for(running=0, waiting=0)
    expect(tab.note).to_contain_text("You stopped this answer.")
    tab.stored('"stopped"')
    words = tab.export()["messages"]
    tab.reload()
    expect(tab.answers).to_have_text([each["content"] for each in words if each["role"] == "assistant"])


def test_a_message_past_the_context_can_be_shortened(tab):
    tab.configure({"Max tokens": "3"})
    tab.say("x" * CONTEXT)
    expect(tab.failure).to_contain_text("too long for the model's context")
    tab.prompt.press("ArrowUp")
    tab.page.get_by_label("Edited message").fill("x")
    tab.page.keyboard.press("Enter")
    expect(tab.page.locator(".speed:visible")).to_contain_text("3 tokens")
    expect(tab.failure).to_be_hidden()


def test_each_browser_has_its_own_salt(tab):
    tab.script("A", "B", "C")
    tab.say("a")
    tab.reload()
    tab.say("b")
    tab.page.evaluate("localStorage.clear()")  # as in another browser
    tab.reload()
    tab.say("c")
    first, same, other = (body["cache_salt"] for body in tab.bodies)
    assert first == same != other
    assert re.fullmatch("[0-9a-f]{32}", other)


# What an answer looks like


def test_an_answer_shows_as_it_arrives(tab):
    tab.hold_streams()
    tab.send("hello")
    expect(tab.page.get_by_text("Reading the prompt").last).to_be_visible()
    tab.feed(": keep-alive\n\n" + event(reasoning="Let me *see*"))
    expect(tab.page.locator(".reasoning em")).to_be_visible()

    data = event("# Café\n\n```python\nif a < b:").encode()
    inside_a_letter = data.index("é".encode()) + 1
    tab.feed(data[:inside_a_letter])
    tab.feed(data[inside_a_letter:])
    expect(tab.answers.get_by_role("heading")).to_have_text("Café")
    expect(tab.answers.locator("pre .keyword")).to_have_text("if")
    expect(tab.page.locator(".reasoning em")).to_be_hidden()

    tab.feed(event("\n\tpass  # 'c\n```\n\n| a |\n|--:|\n| $x_*^*$ |") + ending())
    expect(tab.answers.locator("td.right")).to_have_text("$x_*^*$")
    assert not tab.page.evaluate("isSecureContext")
    tab.button("Copy the code").click()
    assert tab.pasted() == "if a < b:\n\tpass  # 'c"
    tab.page.get_by_text("Reasoning", exact=True).first.click()
    expect(tab.page.locator(".reasoning em")).to_be_visible()


def test_a_text_that_grew_looks_like_one_that_came_whole(tab):
    lines = [
        "",
        "",
        "a *b*",
        "1. c",
        "22. d",
        "- e",
        "  f",
        "    g",
        "```",
        "> h",
        "---",
        "|i|",
        "|-|",
        "# 😀\r",
    ]
    rng = random.Random(0)
    texts = ["\n".join(rng.choices(lines, k=16)) for _ in range(40)]
    compare = """async (texts) => {
        const { MarkdownView } = await import("./page/views/markdown.js");
        const shown = async (text, step) => {
            const view = new MarkdownView();
            for (let end = step; end < text.length + step; end += step) {
                view.show([...text].slice(0, end).join(""), false);
                await view.caughtUp();
            }
            return view.root.innerHTML;
        };
        return Promise.all(texts.map((text) => Promise.all([shown(text, 2), shown(text, text.length)])));
    }"""
    for text, (grown, whole) in zip(texts, tab.page.evaluate(compare, texts), strict=True):
        assert grown == whole, text
        assert "tail" not in whole


def test_a_models_text_never_becomes_html_and_fetches_nothing(tab):
    bait = urljoin(tab.page.url, "bait")
    html = (
        f'<img src="{bait}" onerror="alert(1)"><script>alert(1)</script><link rel="prefetch" href="{bait}">'
    )
    links = f"![cat]({bait}) [a](javascript:alert(1)) [b](/bait) [c](data:image/png;,) [d](tel:1) <a@{HOST}>"
    text = f'{html}\n\n{links} ({bait}/bare).\n\n```"><b>\n{html}\n```'
    sources = [{"text": text, "reasoning": False, "drafter": html}]
    tab.script({"body": event(text, html, sources=sources) + ending(model=html)})
    tab.say(html)
    expect(tab.answers.locator("pre")).to_have_text(html)
    expect(tab.answers.locator("p").first).to_have_text(html)
    addresses = tab.answers.locator("a").evaluate_all("(links) => links.map((link) => link.href)")
    assert set(addresses) == {bait, f"mailto:a@{HOST}", f"{bait}/bare"}

    tab.page.locator(".assistant summary").click()
    expect(tab.page.locator(".reasoning p")).to_have_text(html)
    planted = tab.page.locator(":is(#messages, #sidebar) :is(img, script, link, b)")
    expect(planted).to_have_count(0)
    tab.button("Drafts").click()
    expect(tab.answers.locator(".tokens")).to_have_text(text)
    expect(planted).to_have_count(0)
    assert [request.url for request in tab.requests if "bait" in request.url] == []
    with pytest.raises(playwright.Error, match="TrustedHTML"):
        tab.page.evaluate("() => { document.body.innerHTML = 'x'; }")


def test_a_text_past_the_parsers_limit_shows_plain_and_spoils_no_other(tab):
    long = "**a** " * 40_000
    tab.script(long, "**short**")
    tab.say("one")
    tab.say("two")
    tab.stored("short")
    tab.reload()
    expect(tab.answers.locator("strong")).to_have_text(["short"])
    assert tab.answers.first.text_content() == long


def test_the_view_follows_an_answer_until_the_user_scrolls_up(tab):
    tab.hold_streams()
    tab.send("hello")
    tab.feed(event("line\n\n" * 60 + "first end\n\n"))
    expect(tab.answers.locator("p", has_text="first end")).to_be_in_viewport()
    tab.page.locator("#scroller").press("Home")
    expect(tab.questions).to_be_in_viewport()
    tab.feed(event("second end."))
    expect(tab.answers.locator("p", has_text="second end")).to_be_attached()
    expect(tab.questions).to_be_in_viewport()
    tab.button("Go to the end").click()
    expect(tab.answers.locator("p", has_text="second end")).to_be_in_viewport()


# What the user can do


def test_regenerating_and_editing_keep_every_version(tab):
    tab.script({"body": event("A1", "Hmm") + ending()}, "B1", "B2", "A2")
    tab.say("a")
    tab.say("b")
    assert tab.bodies[1]["messages"][1] == {"role": "assistant", "content": "A1", "reasoning_content": "Hmm"}
    tab.button("Regenerate").click()
    expect(tab.answers).to_have_text(["A1", "B2"])
    tab.page.get_by_role("button", name="Edit").first.click()
    tab.page.get_by_role("textbox", name="Edited message").fill("c")
    tab.page.keyboard.press("Enter")
    expect(tab.answers).to_have_text(["A2"])
    assert [turns(body) for body in tab.bodies[2:]] == [["a", "A1", "b"], ["c"]]

    tab.button("Previous version").click()
    expect(tab.answers).to_have_text(["A1", "B2"])
    tab.button("Previous version").press("Enter")
    expect(tab.answers).to_have_text(["A1", "B1"])
    expect(tab.button("Next version")).to_be_focused()
    tab.stored("B1")
    tab.reload()
    expect(tab.answers).to_have_text(["A1", "B1"])


def test_enter_sends_only_outside_a_composition(tab):
    tab.script("Hi")
    tab.page.keyboard.type("a")
    tab.page.keyboard.press("Shift+Enter")
    input_method = tab.page.context.new_cdp_session(tab.page)
    input_method.send("Input.imeSetComposition", {"text": "に", "selectionStart": 1, "selectionEnd": 1})
    input_method.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter"})
    input_method.send("Input.insertText", {"text": "日"})
    tab.reload()  # which keeps the draft
    tab.page.keyboard.press("Enter")
    expect(tab.answers).to_have_text(["Hi"])
    assert [turns(body) for body in tab.bodies] == [["a\n日"]]


def test_each_failure_is_explained_and_can_be_retried(tab):
    refusal = {"error": {"message": "a step failed", "code": None}}
    failures = {
        "The server is busy": {"status": 429, "json": refusal},
        "The server answered with status 502.": {"status": 502, "body": "<h1>Bad Gateway</h1>"},
        "A step failed.": {"body": f"data: {json.dumps(refusal)}\n\ndata: [DONE]\n\n"},
        "The connection to the server was lost.": {"body": event("Half")},
    }
    tab.page.route(CHAT, lambda route: route.abort(), times=1)
    tab.say("hello")
    expect(tab.failure).to_contain_text("The server cannot be reached")
    for explanation, reply in failures.items():
        tab.script(reply)
        tab.button("Try again").click()
        expect(tab.failure).to_contain_text(explanation)
    expect(tab.answers).to_have_text(["Half"])

    tab.script({"status": 401, "json": refusal}, "Whole")
    tab.button("Try again").click()
    tab.page.get_by_role("dialog").get_by_label("API key").fill(KEY)
    tab.button("Use this key").click()
    expect(tab.answers).to_have_text(["Whole"])
    expect(tab.page.locator(".versions:visible")).to_have_text("2 / 2")  # the empty failures left nothing


def test_a_phone_in_dark_mode(new_tab, browser):
    tab = new_tab(browser.new_page(color_scheme="dark", **PHONE))
    tab.script(f"{'w' * 200}\n\n```\n{'x' * 200}\n```\n\n{'|column' * 20}\n{'|-' * 20}")
    tab.send("hello")
    expect(tab.prompt).to_have_value("hello\n")
    tab.button("Send").tap()
    expect(tab.answers.locator("table")).to_be_visible()
    assert tab.page.locator("#scroller").evaluate("(box) => [box.scrollWidth, innerWidth]") == [360, 360]
    expect(tab.page.locator("body")).to_have_css("background-color", "rgb(23, 24, 27)")

    expect(tab.titles).to_be_hidden()
    tab.button("Conversations").tap()
    tab.page.get_by_role("link", name="New chat").tap()
    expect(tab.titles).to_be_hidden()
    expect(tab.answers).to_have_count(0)


# Saved conversations


def test_the_first_stored_format_still_opens(tab):
    tab.import_(SAMPLE)
    tab.titles.click()
    expect(tab.answers.locator("strong")).to_have_text("4")
    tab.button("41.5 tokens/s · 4 tokens").click()
    expect(tab.page.get_by_text("Context: 16 of 100,000 tokens")).to_be_visible()
    tab.button("Drafts").click()
    expect(tab.answers.locator("[data-drafter=lookup]")).to_have_text("is")
    expect(tab.page.locator(".legend li")).to_have_text(["not drafted 2", "lookup 1", "n-gram 1"])
    assert tab.export() == SAMPLE


def test_what_cannot_be_read_is_left_as_it_is(tab):
    (header,), (first, *_) = SAMPLE.values()
    strange = {
        "conversations": [header | {"version": 2}, header | {"id": "c2", "title": "Damaged"}],
        "messages": [first | {"version": 2}, first | {"id": "m9", "conversation": "c2", "content": 7}],
    }
    tab.import_(strange)
    expect(tab.titles).to_have_text(["Damaged"])
    tab.reload()
    expect(tab.notices).to_contain_text("cannot read 1 of the saved conversations")
    tab.titles.click()
    expect(tab.notices).to_contain_text("cannot read that conversation")

    tab.script("Hi")
    tab.say("hello")
    tab.import_({"conversations": [header], "messages": [first]})  # these ids are taken
    expect(tab.page.locator("#announcer")).to_have_text("Imported")
    tab.import_({"conv": header})
    expect(tab.notices).to_contain_text("Nothing was imported")
    kept = tab.export()
    assert all(record in kept[store] for store, records in strange.items() for record in records)


def test_a_reload_in_mid_answer_keeps_what_had_arrived(tab):
    tab.hold_streams()
    tab.send("hello")
    tab.feed(event("So "))
    tab.stored("So ")
    tab.feed(event("far"))
    expect(tab.answers).to_have_text(["So far"])
    tab.reload()
    expect(tab.answers).to_have_text(["So far"])
    expect(tab.note).to_contain_text("This answer is unfinished.")
    tab.script(", so good")
    tab.button("Continue").click()
    expect(tab.answers).to_have_text(["So far, so good"])


def test_two_tabs_that_answer_at_once_lose_nothing(tab, new_tab):
    tab.script("A")
    tab.say("a")
    tab.stored('"A"')
    other = new_tab(tab.page.context.new_page(), tab.titles.get_attribute("href"))
    for each in tab, other:
        each.hold_streams()
        each.button("Regenerate").click()
    other.titles.hover()
    other.button("Rename a").click()
    other.page.keyboard.type("Renamed\n")
    expect(tab.titles).to_have_text(["Renamed"])
    tab.feed(event("B") + ending())
    other.feed(event("C") + ending())
    for each, text, place in (tab, "B", "2 / 3"), (other, "C", "3 / 3"):
        expect(each.page.locator(".versions:visible")).to_have_text(place)
        expect(each.answers).to_have_text([text])
        expect(each.titles).to_have_text(["Renamed"])

    tab.send("b")
    tab.feed(event("Under way"))
    other.titles.hover()
    other.button("Delete Renamed").click()
    other.button("Delete").click()
    expect(tab.answers).to_have_count(0)
    tab.feed(event(" still") + ending())
    assert tab.export() == {"conversations": [], "messages": []}


def test_full_storage_is_reported_and_loses_nothing(new_tab, browser):
    tab = new_tab(browser.new_page())  # Chromium remembers for a while that a used profile had room
    devtools = tab.page.context.new_cdp_session(tab.page)
    origin = {"origin": tab.page.evaluate("origin")}
    devtools.send("Storage.overrideQuotaForOrigin", origin | {"quotaSize": 1})
    tab.script("A", "B")
    tab.say("a")
    expect(tab.notices).to_contain_text("storage is full")
    assert sorted(message["content"] for message in tab.export()["messages"]) == ["A", "a"]

    devtools.send("Storage.overrideQuotaForOrigin", origin)
    tab.say("b")
    expect(tab.notices).to_be_empty()
    tab.stored('"B"')
    tab.reload()
    expect(tab.answers).to_have_text(["A", "B"])
