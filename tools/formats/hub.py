"""Models by Hugging Face name: from the shared cache if they are whole there, or else file by file."""

import logging
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from ...backends.checkpoint import Progress
from ...refimpl.errors import Error
from .config import config_from_json, require_kind
from .gguf import PART_SUFFIX, part_names
from .safetensors import INDEX, shard_names
from .text import read_json
from .tokenizer_folder import vocabulary_files

NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<tag>[\w.-]+)|/(?P<file>(?:\w[^/]*/)*[^/]+\.gguf))?")

# Optional files come first, so a cache that holds the others has been offered them all.
OPTIONAL = (
    "generation_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    INDEX,
)
TOKENIZER_CONFIG = "tokenizer_config.json"
REQUIRED = (TOKENIZER_CONFIG, "tokenizer.json")  # by every model that writes left to right


def is_hub_name(name: str) -> bool:
    """False for what is surely a mistyped path, such as models/x.gguf."""
    match = NAME.fullmatch(name)
    if not match or not name.isprintable():
        return False
    if match["file"]:
        return not Path(name).parent.is_dir()
    return not name.endswith((".gguf", ".safetensors"))


def fetch(name: str, progress: Progress, mask_predictor: bool = False, revision: str | None = None) -> Path:
    """The local folder or GGUF file for owner/repo, owner/repo/file.gguf or owner/repo:TAG."""
    match = NAME.fullmatch(name)
    assert match
    repo = _Repository(match["repo"], progress, revision)
    if match["tag"]:
        return repo.gguf(repo.find(match["tag"]))
    return repo.gguf(match["file"]) if match["file"] else repo.folder(mask_predictor)


def fetch_tokenizer(name: str, progress: Progress, revision: str | None = None) -> Path:
    """Like `fetch`, but a folder's weights stay on the hub. A GGUF file has to come whole."""
    match = NAME.fullmatch(name)
    assert match
    return (
        fetch(name, progress, revision=revision)
        if name != match["repo"]
        else _Repository(name, progress, revision).tokenizer()
    )


class _Repository:
    def __init__(self, name: str, progress: Progress, revision: str | None) -> None:
        self.name, self.progress = name, progress
        self.cached = None if revision else _cached_snapshot(name)
        self.commit = revision  # then that of the first download, so that the others match it

    def folder(self, mask_predictor: bool) -> Path:
        cached = self.cached
        if cached and _holds(cached, ["config.json", *_tokenizer_files(cached), *shard_names(cached)]):
            return cached
        folder = self.download("config.json")
        config = config_from_json(Path(self.name), read_json(folder / "config.json"))
        require_kind(Path(self.name), config, mask_predictor)  # refuse before the gigabytes
        self.download_small_files()
        for file in shard_names(folder):
            self.download(file)
        return folder

    def tokenizer(self) -> Path:
        cached = self.cached
        return cached if cached and _holds(cached, _tokenizer_files(cached)) else self.download_small_files()

    def download_small_files(self) -> Path:
        for file in OPTIONAL:
            try:
                self.download(file)
            except Error as error:
                if _status(error) not in (403, 404):  # some mirrors say 403 for a file they lack
                    raise
        folder = self.download(TOKENIZER_CONFIG)
        for file in vocabulary_files(folder):
            self.download(file)
        return folder

    def gguf(self, file: str) -> Path:
        parts = part_names(file)
        if self.cached and _holds(self.cached, parts):
            return self.cached / file
        for part in parts:
            folder = self.download(part)
        return folder / file

    def find(self, tag: str) -> str:
        """The GGUF file for a tag such as Q4_K_M."""
        if self.cached:
            cached = (path.relative_to(self.cached).as_posix() for path in self.cached.rglob("*.gguf"))
            if file := _tagged(cached, tag):
                return file
        from huggingface_hub import list_repo_files

        try:
            with _quiet():
                files = list_repo_files(self.name)
        except Exception as error:
            remedy = f"check the name, or name the file as {self.name}/FILE.gguf"
            raise Error(f"cannot list {self.name} ({_reason(error)}): {remedy}") from error
        if file := _tagged(files, tag):
            return file
        offered = ", ".join(file for file in files if file.endswith(".gguf")) or "none"
        raise Error(f"{self.name} has no {tag} file; its GGUF files are: {offered:.400}")

    def download(self, file: str) -> Path:
        """Return the snapshot's folder. The library puts a file there only when it is whole."""
        from huggingface_hub import hf_hub_download

        bar = _bar(f"Downloading {file}", self.progress)
        try:
            with _quiet():
                path = Path(hf_hub_download(self.name, file, revision=self.commit, tqdm_class=bar))
        except Exception as error:  # the HTTP and Xet clients' errors share no base class
            raise Error(self.failure(file, error)) from error
        folder = path.parents[file.count("/")]
        self.commit = folder.name
        return folder

    def failure(self, file: str, error: Exception) -> str:
        from huggingface_hub.errors import GatedRepoError

        if isinstance(error, GatedRepoError):
            return f"{self.name} is gated: accept its terms on the hub, then run `hf auth login`"
        if _status(error) not in (401, 403, 404):
            remedy = "check the name, the network and the disk"
        elif file == "config.json":
            remedy = "check the name, run `hf auth login` if it is private, or add :Q4_K_M if it holds GGUF"
        else:
            remedy = "check the name, or choose a repository that has this file"
        return f"{self.name} is not on disk, and its {file} cannot be downloaded ({_reason(error)}): {remedy}"


def _cached_snapshot(repo: str) -> Path | None:
    """Follow the cache's documented layout, since the library's own look-up imports its HTTP client."""
    from huggingface_hub.constants import HF_HUB_CACHE

    root = Path(HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")
    try:
        return root / "snapshots" / (root / "refs" / "main").read_text(errors="replace").strip()
    except OSError:
        return None


def _tokenizer_files(folder: Path) -> list[str]:
    return [TOKENIZER_CONFIG, *vocabulary_files(folder)]


def _holds(folder: Path, files: Iterable[str]) -> bool:
    return all((folder / file).is_file() for file in files)


def _tagged(files: Iterable[str], tag: str) -> str | None:
    """The shortest name that ends in the tag. An mmproj file is an image encoder."""
    ending = re.compile(rf"(^|[-._/]){re.escape(tag)}\.gguf$", re.IGNORECASE)
    found = [file for file in files if ending.search(PART_SUFFIX.sub(".gguf", file)) and "mmproj" not in file]
    return min(sorted(found), key=len, default=None)


def _status(error: BaseException | None) -> int | None:
    """The HTTP status behind an error."""
    if error is None:
        return None
    return getattr(getattr(error, "response", None), "status_code", None) or _status(error.__cause__)


def _reason(error: BaseException) -> str:
    if status := _status(error):
        return f"HTTP {status}"
    return " ".join(str(error.__cause__ or error).split())[:160] or type(error).__name__


@contextmanager
def _quiet() -> Iterator[None]:
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def _bar(task: str, progress: Progress) -> Any:
    """A class with as much of tqdm as the library uses."""

    class Bar:
        def __init__(self, total: int | None = None, initial: int = 0, **_: Any) -> None:
            self.n, self.total = initial, total or 0

        def __enter__(self) -> Self:
            self.update(0)
            return self

        def update(self, count: int) -> None:
            self.n += count
            progress(task, self.n, max(self.n, self.total))

        def ignore(self, *_: Any, **__: Any) -> None:
            pass

        # Having update_transfer stops Xet downloads from making a second bar.
        __exit__ = close = refresh = set_postfix_str = update_transfer = set_transfer_postfix_str = ignore

    return Bar
