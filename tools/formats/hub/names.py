"""Parses the names of models on the hub, and chooses among a repository's GGUF files."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qs, unquote

from ....refimpl.errors import Error
from ..containers.gguf import PART_SUFFIX, READABLE_TYPES, TENSOR_TYPES, part_names

WEIGHTS = (".gguf", ".safetensors")
DEFAULT_TAGS = ("Q4_K_M", "Q8_0")  # llama.cpp's, in its order
COARSE = re.compile(r"(?:^|[-._/])(IQ\d_|Q[23]_K|MXFP4)", re.IGNORECASE)  # these would sort first
SIDECARS = ("mmproj", "imatrix", "mtp-", "dflash-", "eagle3-", "dspark-")  # GGUF files that are no model

_REPO = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[\w.%-]+))?"
_TAG = r":(?P<tag>[\w.-]+)"
_NAME = re.compile(rf"{_REPO}(?:{_TAG}|/(?P<path>(?:\w[^/]*/)*[^/]+\.(?:gguf|safetensors)))?")
_HOST = re.compile(r"hf://|(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/", re.IGNORECASE)
_PAGE = re.compile(rf"{_REPO}/(?P<view>tree|blob|resolve)/(?P<at>refs/pr/\d+|[^/]+)(?:/(?P<path>.+))?")
_REVISION = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")


@dataclass(frozen=True)
class HubName:
    repo: str
    revision: str | None = None
    folder: str = ""  # within the repository
    file: str | None = None  # within that folder
    tag: str | None = None

    def __str__(self) -> str:
        return self.repo + (f"@{self.revision}" if self.revision else "")


def parse_name(text: str, revision: str | None) -> HubName | None:
    """Read a hub name or a page's address. Return None for what is surely a mistyped path."""
    if not text.isprintable():
        return None
    host = _HOST.match(text)
    name = _parse_address(text, text[host.end() :]) if host else _parse_short_name(text)
    if name is None:
        return None
    if revision is not None and name.revision not in (None, revision):
        raise Error(f"{text} names the revision {name.revision!r}, not {revision!r:.80}: give only one")
    revision = name.revision or revision
    if revision is not None and not (isinstance(revision, str) and _REVISION.fullmatch(revision)):
        raise Error(f"{revision!r:.80} is not a revision: give a branch, a tag or a commit")
    return replace(name, revision=revision)


def _parse_short_name(text: str) -> HubName | None:
    match = _NAME.fullmatch(text)
    if not match or match["repo"].endswith(WEIGHTS) or (match["path"] and Path(text).parent.is_dir()):
        return None
    return _from_match(match)


def _parse_address(address: str, rest: str) -> HubName:
    path, _, query = rest.partition("#")[0].partition("?")
    path = path.rstrip("/")
    if page := _PAGE.fullmatch(path):
        place = PurePosixPath(unquote(page["path"] or ""))
        name = HubName(page["repo"], unquote(page["at"]))
        if page["view"] == "tree":
            name = replace(name, folder="/".join(place.parts))
        elif place.name.endswith(WEIGHTS):
            name = _with_file(name, str(place))
        else:
            raise Error(f"{address} is no .gguf or .safetensors file: give one, or the model's page")
    elif match := _NAME.fullmatch(path):
        name = _from_match(match)
    else:
        raise Error(f"{address} is not a model's page: give one such as huggingface.co/OWNER/REPO")
    for shown in parse_qs(query).get("show_file_info", []):  # the page has this file's details open
        if shown.endswith(".gguf"):
            name = _with_file(name, shown)
    if name.folder.startswith("/") or ".." in re.split(r"[/\\]", f"{name.folder}/{name.file}"):
        raise Error(f"{address} leads out of its repository: give the address of the model's page")
    return name


def _from_match(match: re.Match[str]) -> HubName:
    name = HubName(match["repo"], match["revision"] and unquote(match["revision"]))
    tag = match["tag"] or ""
    if file := match["path"] or (tag.endswith(".gguf") and tag):  # Ollama takes a file's name as a tag
        return _with_file(name, file)
    return name if tag in ("", "latest") else replace(name, tag=tag)


def _with_file(name: HubName, path: str) -> HubName:
    folder, _, file = path.rpartition("/")
    return replace(name, folder=folder, file=file)


def gguf_models(files: Iterable[str]) -> list[str]:
    """Return the first file of each GGUF model, shortest name first."""
    firsts = [file for file in files if file.endswith(".gguf") and part_names(file)[0] == file]
    models = [file for file in firsts if not any(word in PurePosixPath(file).name for word in SIDECARS)]
    return sorted(sorted(models), key=len)


def tagged(models: list[str], tag: str) -> str | None:
    """Find the name that ends in the tag, or else one that holds it as a word."""
    for pattern in rf"(^|[-._/]){re.escape(tag)}\.gguf$", rf"(^|[-./]){re.escape(tag)}[-.]":
        for model in models:
            if re.search(pattern, PART_SUFFIX.sub(".gguf", model), re.IGNORECASE):
                return model
    return None


def default_gguf(models: list[str]) -> str | None:
    """Choose as llama.cpp does, but pass over the types that cannot run, and leave the coarsest for last."""
    choices = [tagged(models, tag) for tag in DEFAULT_TAGS]
    coarse_last = sorted(models, key=lambda model: (bool(COARSE.search(model)), model))
    choices += [model for model in coarse_last if not unsupported_type(model)]
    return next(filter(None, choices), None)


def unsupported_type(file: str) -> str | None:
    """Return the tensor type in a file's name, if it is one that cannot be read."""
    quantized = [kind for kind in TENSOR_TYPES.values() if "Q" in kind or "FP4" in kind]
    lacking = [kind for kind in quantized if kind not in READABLE_TYPES]
    kinds = "|".join(["Q4_0_[48]_[48]", *lacking])  # Q4_0_8_8 is a withdrawn layout for Arm
    match = re.search(rf"(?:^|[-._])({kinds})[-._]", PurePosixPath(file).name, re.IGNORECASE)
    return match[1].upper() if match else None
