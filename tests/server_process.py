"""A real `tritspec serve` on a free port of this machine, and its routes inside this process."""

import asyncio
import http.client
import json
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from tritspec.tools.engine.llm import engine_of
from tritspec.tools.server.access import access_from_flags
from tritspec.tools.server.app import create_app
from tritspec.tools.server.calls import Calls

KEY = "sk-test"


class Routes:
    """The application with no socket, so that a test can choose its clients' addresses."""

    def __init__(self, llm, keys=(), hosts=(), origins=(), loopback=True, **sampling):
        engine = engine_of(llm)
        access = access_from_flags(keys, hosts, origins).bound_to("127.0.0.1", loopback)
        self.app = create_app(engine, Calls(engine, queue=8), "tiny", access, sampling)

    def client(self, address="127.0.0.1"):
        transport = httpx.ASGITransport(self.app, client=(address, 50000))
        return httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1:8080")

    def request(self, method, path, address="127.0.0.1", **arguments):
        return asyncio.run(self.client(address).request(method, path, **arguments))

    def complete(self, body, **arguments):
        return self.request("POST", "/v1/completions", json=body, **arguments)


class Server:
    def __init__(self, process, log):
        self.process = process
        self._log = log
        announcement = process.stdout.readline()
        assert announcement.startswith("Serving "), self.log()
        self.port = int(announcement.strip().removesuffix("/v1").rpartition(":")[2])
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(
            base_url=self.url, headers={"Authorization": f"Bearer {KEY}"}, timeout=120, trust_env=False
        )
        self.client = self.client_with(KEY)

    def client_with(self, key):
        direct = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, http_client=direct)

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=120)

    def send(self, body, cut=0, path="/v1/completions"):
        """Open a connection, and send a request that lacks its last `cut` bytes."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        head = [f"POST {path} HTTP/1.1", "Host: localhost", f"Authorization: Bearer {KEY}"]
        head += [f"Content-Length: {len(data)}", "", ""]
        connection = self.connect()
        connection.sendall("\r\n".join(head).encode() + data[: len(data) - cut])
        return connection

    def log(self):
        with open(self._log.name, encoding="utf-8") as file:
            return file.read()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if (s.name, s.labels) == (f"tritspec_{name}", labels))

    def wait_for(self, running, waiting):
        deadline = time.monotonic() + 120
        while (self.metric("requests_running"), self.metric("requests_waiting")) != (running, waiting):
            assert time.monotonic() < deadline, f"never saw {running} running and {waiting} waiting"
            time.sleep(0.01)


def read_response(connection):
    """The status and the JSON body of the next response on a socket."""
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, json.loads(response.read())


@contextmanager
def serving(model, *flags, threads=1, limits=None):
    """`limits` replaces constants of tools/server, such as {"uploads.UPLOAD_SECONDS": 1}."""
    program = ["from importlib import import_module", "from tritspec.tools.cli import main"]
    for name, value in (limits or {}).items():
        module, constant = name.split(".")
        program.append(f"import_module('tritspec.tools.server.{module}').{constant} = {value!r}")
    start = ["-c", "\n".join([*program, "main()"])] if limits else ["-m", "tritspec"]
    threading = ["-t", str(threads)] if threads else []
    command = [sys.executable, *start, "serve", "-m", str(model), *threading, "--port", "0", *flags]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            yield Server(process, log)
        finally:
            process.kill()
