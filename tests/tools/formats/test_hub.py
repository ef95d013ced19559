"""The real hub client, against a small hub on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants
from tiny_models import write_folder, write_gguf

from tritspec import Error
from tritspec.tools.formats.model import open_model, open_tokenizer

COMMIT = "c0ffee" + "0" * 34


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        repo, _, rest = urlsplit(self.path).path.partition("/resolve/")
        file = rest.partition("/")[2]
        hub.requests.append((self.command, file))
        exists = repo == "/owner/repo" and (hub.folder / file).is_file()
        status = hub.failures.get(file, 200 if exists else hub.absent)
        body = (hub.folder / file).read_bytes() if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-HF-Warning", "unauthenticated; Please log in")
        if hub.error_code:
            self.send_header("X-Error-Code", hub.error_code)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.folder, server.requests, server.failures = tmp_path / "remote", [], {}
    server.absent, server.error_code = 404, None
    server.folder.mkdir()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", huggingface_hub.HfApi(endpoint).list_repo_files)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def downloads(hub):
    requests, hub.requests = hub.requests, []
    return [file for method, file in requests if method == "GET"]


@pytest.mark.parametrize(("absent", "shards"), [(404, 1), (403, 2)])
def test_a_folder_downloads_once_with_only_our_progress(hub, capfd, caplog, absent, shards):
    hub.absent = absent
    write_folder(hub.folder, shards=shards)
    reports = []
    model = open_model("owner/repo", progress=lambda *report: reports.append(report))
    assert model.path.name == COMMIT
    assert sorted(downloads(hub)) == sorted(path.name for path in hub.folder.iterdir())
    for path in hub.folder.glob("*.safetensors"):
        task, size = f"Downloading {path.name}", path.stat().st_size
        assert {(task, 0, size), (task, size, size)} <= set(reports)
    assert capfd.readouterr() == ("", "")
    assert not caplog.records

    assert open_model("owner/repo").checkpoint.fingerprint == model.checkpoint.fingerprint
    assert hub.requests == []


@pytest.mark.parametrize("file", ["generation_config.json", "model-00002-of-00002.safetensors"])
def test_an_interrupted_download_is_finished(hub, file):
    def interrupt(task, done, total):
        if task.endswith(file):
            raise KeyboardInterrupt

    write_folder(hub.folder, shards=2)
    (hub.folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 9}))
    with pytest.raises(KeyboardInterrupt):
        open_model("owner/repo", progress=interrupt)
    before = downloads(hub)
    assert 9 in open_model("owner/repo").end_tokens
    assert set(before) & set(downloads(hub)) == {file}


def test_a_failure_on_an_optional_file_is_not_taken_for_its_absence(hub):
    write_folder(hub.folder)
    hub.failures["chat_template.jinja"] = 400
    with pytest.raises(Error, match=r"chat_template\.jinja cannot be downloaded \(HTTP 400\)"):
        open_model("owner/repo")


def test_the_architecture_is_checked_before_the_weights_download(hub):
    write_folder(hub.folder, model_type="gemma3")
    with pytest.raises(Error, match="owner/repo: model_type = 'gemma3' is not supported"):
        open_model("owner/repo")
    assert downloads(hub) == ["config.json"]


def test_a_tokenizer_comes_without_the_weights_which_can_follow(hub):
    write_folder(hub.folder)
    assert open_tokenizer("owner/repo").size == 272
    assert sorted(downloads(hub)) == ["tokenizer.json", "tokenizer_config.json"]
    assert open_model("owner/repo").checkpoint.config.layers == 2


def test_a_split_gguf_by_file_and_then_by_tag_from_the_cache(hub):
    (hub.folder / "q8").mkdir()
    write_gguf(hub.folder / "q8" / "m-Q8_0.gguf", part_tensors=12)
    path = open_model("owner/repo/q8/m-Q8_0-00002-of-00002.gguf").path
    assert downloads(hub) == ["q8/m-Q8_0-00001-of-00002.gguf", "q8/m-Q8_0-00002-of-00002.gguf"]
    assert open_model("owner/repo:q8_0").path == path
    assert hub.requests == []


def test_a_tag_lists_the_repository(hub, monkeypatch):
    write_gguf(hub.folder / "tiny.F16.gguf", kind="F16")
    with pytest.raises(Error, match=r"cannot list owner/repo \(HTTP 404\).* owner/repo/FILE\.gguf"):
        open_model("owner/repo:F16")
    files = ["README.md", "t.BF16.gguf", "mmproj-F16.gguf", "tiny.F16.gguf"]
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repo: files)
    assert open_model("owner/repo:F16").path.name == "tiny.F16.gguf"
    with pytest.raises(Error, match=r"has no Q4_0 file; its GGUF files are: t\.BF16\.gguf, "):
        open_model("owner/repo:Q4_0")


def test_unknown_gated_and_offline_repositories(hub, monkeypatch):
    with pytest.raises(Error, match=r"modles/tiny is not on disk, and its config\.json .*HTTP 404"):
        open_model("modles/tiny")
    hub.absent, hub.error_code = 403, "GatedRepo"
    with pytest.raises(Error, match="owner/repo is gated"):
        open_model("owner/repo")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(Error, match=r"offline mode is enabled.*check the name, the network"):
        open_model("owner/repo")


@pytest.mark.parametrize(
    "name",
    ["", "tiny", "./a/b", "../a", "/a/b", "~/a/b", "a/b/", "a/b/c", "a/m.gguf", "remote/q8/m.gguf", "a/b\0"],
)
def test_a_mistyped_path_never_reaches_the_hub(hub, monkeypatch, name):
    (hub.folder / "q8").mkdir()
    monkeypatch.chdir(hub.folder.parent)
    with pytest.raises(Error, match=r"no model at .*: give a folder"):
        open_model(name)
    assert hub.requests == []
