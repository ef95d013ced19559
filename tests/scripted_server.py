"""A server inside this process, whose tiny model writes the replies that a test gives it."""

import json
import threading
import time
from collections import deque
from contextlib import contextmanager

import anthropic
import httpx
import numpy as np
import openai
import pydantic
import tiny_models
import uvicorn
from server_process import KEY, Routes

from tritspec import LLM
from tritspec.tools.engine.llm import engine_of
from tritspec.tools.engine.request import Request
from tritspec.tools.server.run import listen, url_of

CONTEXT = 2048
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
FIM_TAGS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "\n</tool_call>{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
OSLO = {"city": "Oslo"}
LIMA = {"city": "Lima"}


class Place(pydantic.BaseModel):
    city: str


def written_calls(*arguments, name="weather"):
    """Return the calls as the template and its model write them."""
    objects = (json.dumps({"name": name, "arguments": each}) for each in arguments)
    return "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in objects)


FULL_REPLY = "<think>Two cities.</think>\n\nLet me look.\n" + written_calls(OSLO, LIMA)


def write_model(path, tags=(*TAGS, *FIM_TAGS)):
    first = len(tiny_models.TOKENS)
    tiny_models.write_folder(path, vocab_size=first + len(tags), max_position_embeddings=CONTEXT)
    file = json.loads((path / "tokenizer.json").read_text())
    like = file["added_tokens"][0] | {"special": False}
    file["added_tokens"] += [like | {"id": token, "content": tag} for token, tag in enumerate(tags, first)]
    (path / "tokenizer.json").write_text(json.dumps(file))
    (path / "chat_template.jinja").write_text(TEMPLATE)
    return path


class Script:
    """Replaces the logits, so that each request tries to write the next reply. Its grammar still applies."""

    def __init__(self, tokenizer, monkeypatch):
        self.requests = []
        self._tokenizer = tokenizer
        self._spellings = [tokenizer.token_bytes(token) for token in range(tokenizer.size)]
        self._waiting = deque()
        self._replies = {}
        self._pause = 0
        choose = Request.choose
        monkeypatch.setattr(
            Request, "choose", lambda request, _, sample: choose(request, self._logits(request), sample)
        )

    def say(self, *replies, pause=0):
        """Queue replies. The last is repeated for any further requests. Each token takes `pause` seconds."""
        self._pause = pause
        self._waiting = deque(replies)

    @property
    def prompt(self):
        """Return the text of the last request's prompt."""
        return self._tokenizer.decode(self.requests[-1].prompt)

    def _logits(self, request):
        time.sleep(self._pause)
        if request not in self._replies:
            self.requests.append(request)
            self._replies[request] = self._waiting.popleft() if len(self._waiting) > 1 else self._waiting[0]
        written = b"".join(self._spellings[token] for token in request.tokens[request.stats.prompt_tokens :])
        reply = self._replies[request].encode()
        rest = reply[len(written) :] if reply.startswith(written) else b""
        logits = [100 + 50 * len(text) if rest.startswith(text) else 0 for text in self._spellings]
        logits[tiny_models.END] = 50
        return np.array(logits, np.float32)


class Clients:
    def __init__(self, url):
        self.url = url
        self.http = httpx.Client(base_url=url, headers={"x-api-key": KEY}, trust_env=False)
        self.openai = self.of(openai.OpenAI)
        self.anthropic = self.of(anthropic.Anthropic)

    def of(self, kind):
        """Make a client of either SDK, which refuses a response that does not fit the SDK's own types."""
        sdk = openai if kind in (openai.OpenAI, openai.AsyncOpenAI) else anthropic
        is_async = kind.__name__.startswith("Async")
        direct = (sdk.DefaultAsyncHttpxClient if is_async else sdk.DefaultHttpxClient)(trust_env=False)
        base = f"{self.url}/v1" if sdk is openai else self.url
        return kind(
            base_url=base, api_key=KEY, max_retries=0, http_client=direct, _strict_response_validation=True
        )


@contextmanager
def scripted_server(folder):
    """Yield the model and the clients of a server on a free port."""
    with LLM(write_model(folder), threads=1, draft="none") as llm, listen("127.0.0.1", 0) as listener:
        app = Routes(llm, keys=[KEY, "sk-other"]).app
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", ws="none"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield engine_of(llm), Clients(url_of(listener))
        finally:
            server.should_exit = True
            thread.join()


def events_of(response):
    """Return the data of a stream's events, and check that any that has a name is named by its type."""
    events = []
    for lines in map(str.splitlines, response.text.removesuffix("\n\n").split("\n\n")):
        fields = dict(line.split(": ", 1) for line in lines)
        events.append(json.loads(fields["data"]))
        assert fields.get("event") == events[-1].get("type")
    return events
