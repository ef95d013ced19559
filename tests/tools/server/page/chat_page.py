"""The chat page in a browser's tab, driven as a user would drive it."""

import json
from pathlib import Path
from urllib.parse import urljoin

from playwright.sync_api import expect
from server_process import KEY

# Only this name resolves. It is not localhost, so the page lacks a secure context, as on a home network.
HOST = "chat.test"
FLAGS = [
    f"--host-resolver-rules=MAP {HOST} 127.0.0.1, MAP * ~NOTFOUND",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
]
CHAT = "**/v1/chat/completions"

# Playwright can only answer a request whole. This lets a test write the stream, and cut it anywhere.
HELD_STREAM = """() => {
    const realFetch = fetch;
    window.fetch = async (path, options) => {
        if (!path.endsWith("completions")) return realFetch(path, options);
        return new Response(new ReadableStream({ start: (stream) => (window.stream = stream) }));
    };
}"""

CLEAR_STORAGE = """() => {
    localStorage.clear();
    sessionStorage.clear();
    return new Promise((resolve) => (indexedDB.deleteDatabase("tritspec").onsuccess = () => resolve()));
}"""


def event(content="", reasoning="", finish=None, sources=(), **fields):
    delta = {"content": content, "reasoning_content": reasoning}
    choice = {"delta": delta, "finish_reason": finish, "sources": list(sources)}
    return f"data: {json.dumps({'model': 'tiny', 'choices': [choice], **fields}, ensure_ascii=False)}\n\n"


def ending(finish="stop", **fields):
    return event(finish=finish, **fields) + "data: [DONE]\n\n"


class Tab:
    def __init__(self, page, url):
        self.page = page
        self.requests = []
        self.faults = []
        self.prompt = page.get_by_role("textbox", name="Message", exact=True)
        self.questions = page.locator(".user .content")
        self.answers = page.locator(".assistant .content")
        self.note = page.locator(".note:visible")
        self.titles = page.locator("#conversations a")
        self.notices = page.locator("#notices")
        self.failure = page.locator("#failure")
        self._listeners = {
            "request": lambda request: self.requests.append(request),
            "pageerror": lambda error: self.faults.append(error),
            "console": lambda line: "Content Security" in line.text and self.faults.append(line.text),
        }
        for name, listener in self._listeners.items():
            page.on(name, listener)
        page.add_init_script(f"localStorage['tritspec.api_key'] ??= '{KEY}'")
        page.goto(url)
        self._loaded()

    @property
    def bodies(self):
        return [request.post_data_json for request in self.requests if request.url.endswith("completions")]

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True).last

    def reload(self):
        self.page.reload()
        self._loaded()

    def leave(self):
        """Leave the page as a new one, with nothing stored."""
        self.page.unroute_all()
        self.page.goto(urljoin(self.page.url, "health"))
        self.page.evaluate(CLEAR_STORAGE)
        for name, listener in self._listeners.items():
            self.page.remove_listener(name, listener)

    def script(self, *replies):
        """Answer the next requests in the server's place: with a text, or with Playwright's arguments."""
        for reply in reversed(replies):
            given = {"body": event(reply) + ending()} if isinstance(reply, str) else reply
            self.page.route(CHAT, lambda route, _, given=given: route.fulfill(**given), times=1)

    def hold_streams(self):
        self.page.evaluate(HELD_STREAM)

    def feed(self, data):
        data = data.encode() if isinstance(data, str) else data
        self.page.evaluate("(bytes) => stream.enqueue(Uint8Array.from(bytes))", list(data))

    def send(self, text):
        self.prompt.fill(text)
        self.prompt.press("Enter")

    def say(self, text):
        self.send(text)
        self.idle()

    def idle(self):
        expect(self.page.locator("#stop")).to_be_hidden()

    def configure(self, settings):
        self.button("Settings").click()
        for label, value in settings.items():
            self.page.get_by_role("dialog").get_by_label(label).fill(value)
        self.button("Save").click()

    def pasted(self):
        self.prompt.fill("")
        self.prompt.press("ControlOrMeta+v")
        return self.prompt.input_value()

    def export(self):
        with self.page.expect_download() as download:
            self.button("Export").click()
        return json.loads(Path(download.value.path()).read_text("utf-8"))

    def import_(self, data):
        file = {"name": "chats.json", "mimeType": "application/json", "buffer": json.dumps(data).encode()}
        self.page.locator("#import-file").set_input_files(file)

    def stored(self, text):
        """Wait until a message in the database holds the text."""
        read = "async () => JSON.stringify(await (await import('./page/data/database.js')).readEverything())"
        for _ in range(200):
            if text in self.page.evaluate(read):
                return
            self.page.wait_for_timeout(50)
        raise AssertionError(f"{text!r} was never stored")

    def _loaded(self):
        expect(self.page.locator("#chat")).to_have_attribute("aria-busy", "false")
