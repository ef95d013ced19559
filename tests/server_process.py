"""A real `tritspec serve`, on a free port of this machine."""

import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

KEY = "sk-test"


class Server:
    def __init__(self, process, log):
        self.process, self._log = process, log
        announcement = process.stdout.readline()
        assert announcement.startswith("Serving "), self.log()
        self.url = announcement.split()[-1].removesuffix("/v1")
        self.port = int(self.url.rpartition(":")[2])
        self.http = httpx.Client(
            base_url=self.url, headers={"Authorization": f"Bearer {KEY}"}, timeout=120, trust_env=False
        )
        self.client = self.client_with(KEY)

    def client_with(self, key):
        direct = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, http_client=direct)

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


@contextmanager
def serving(model, *flags):
    command = [sys.executable, "-m", "tritspec", "serve", "-m", str(model), "-t", "1", "--port", "0", *flags]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            yield Server(process, log)
        finally:
            process.kill()
