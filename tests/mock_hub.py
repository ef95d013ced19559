"""A small Hugging Face hub on the loopback interface, for the real client library to talk to."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
from huggingface_hub import constants


def commit_of(branch):
    return hashlib.sha1(branch.encode()).hexdigest()


class Hub(ThreadingHTTPServer):
    """Serves owner/repo. Each folder in `root` is one of its branches."""

    def __init__(self, root, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root = root
        self.folder = root / "main"
        self.folder.mkdir(parents=True)
        self.cache = cache / "models--owner--repo"
        self.requests = []  # each is (kind, file), of the kinds HEAD, GET, RANGE and LIST
        self.failures = {}  # a status for each file that should fail
        self.absent = 404
        self.error_code = None
        self.lists = True
        self.ranges = True

    def downloads(self):
        """The files that were fetched whole since the last call."""
        files = [file for kind, file in self.requests if kind == "GET"]
        self.requests = []
        return files

    def branch(self, revision):
        names = (path.name for path in self.root.iterdir())
        return next((name for name in names if revision in (name, commit_of(name))), None)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        route = r"(/api/models)?/([^/]+/[^/]+)/(?:resolve|tree)/([^/]+)/?(.*)"
        listing, repo, revision, file = re.fullmatch(route, urlsplit(self.path).path).groups()
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        hub.requests.append(("LIST" if listing else "RANGE" if span else self.command, file))
        branch = hub.branch(unquote(revision))
        if hub.error_code or repo != "owner/repo":
            return self.reply(hub.absent, {"X-Error-Code": hub.error_code or "RepoNotFound"})
        if branch is None:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        folder = hub.root / branch
        if listing and not hub.lists:
            return self.reply(403, {})
        if listing:
            paths = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
            entries = [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in paths]
            return self.reply(200, {}, json.dumps(entries).encode())
        path = folder / unquote(file)
        if file in hub.failures or not path.is_file():
            return self.reply(hub.failures.get(file, hub.absent), {})
        body = path.read_bytes()
        headers = {"X-Repo-Commit": commit_of(branch), "ETag": hashlib.sha1(body).hexdigest()}
        if span and hub.ranges:
            return self.reply(206, headers, body[int(span[1]) : int(span[2]) + 1])
        return self.reply(200, headers, body)

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        warning = {"X-HF-Warning": "unauthenticated; Please log in"}
        for name, value in (headers | warning | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving_hub(folder, monkeypatch):
    """Point huggingface_hub at a new `Hub`, and at an empty cache."""
    hub = Hub(folder / "remote", folder / "cache")
    endpoint = f"http://127.0.0.1:{hub.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", huggingface_hub.HfApi(endpoint).list_repo_files)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield hub
    finally:
        hub.shutdown()
        hub.server_close()
