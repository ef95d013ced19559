"""Builds the prompt from which a code model writes the text between a prefix and a suffix.

The layout is llama.cpp's. The parts in brackets are tokens, and the first two lines are for the models that
have theirs:

    [repository]myproject
    [file]a snippet's file name, its text, and so on; last, a name for the file being edited
    [prefix]the text before the cursor[suffix]the text after it[middle]
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from ...refimpl.errors import Error
from ..formats.tokenizers.tokenizer import Tokenizer
from ..formats.tokenizers.vocabulary import SPACE
from .engine import Engine

# Each family's prefix, suffix and middle tokens.
_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, Granite 4
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    tuple(f"<\uff5cfim{SPACE}{part}\uff5c>" for part in ("begin", "hole", "end")),  # DeepSeek
    (f"{SPACE}<PRE>", f"{SPACE}<SUF>", f"{SPACE}<MID>"),  # Code Llama
    ("<PRE>", "<SUF>", "<MID>"),
)
_REPOSITORY_MARKERS = ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>")
_FILE_MARKER = "<|file_sep|>"


class CannotInfill(Error):
    """The model's vocabulary lacks the tokens that mark a prefix, a suffix and a middle."""


class Snippet(NamedTuple):
    """Holds text from elsewhere in the project."""

    file_name: str
    text: str


def infill_ids(engine: Engine, prefix: str, suffix: str, snippets: Sequence[Snippet] = ()) -> list[int]:
    """Return the prompt's ids. A marker that any of the texts spells stays text."""
    tokenizer = engine.files.tokenizer
    markers = next((family for family in _MARKERS if _has(tokenizer, *family)), None)
    if markers is None:
        raise CannotInfill(
            "this model has no tokens for filling in the middle (FIM): use a code model, such as Granite"
        )
    parts = [*_context(tokenizer, snippets), *zip(markers, (prefix, suffix, ""), strict=True)]
    whole = "".join(marker + text for marker, text in parts)
    engine.prompts.check_text(whole)

    starts = accumulate((len(marker) + len(text) for marker, text in parts), initial=0)
    spans = [
        (start, start + len(marker)) for start, (marker, _) in zip(starts, parts, strict=False) if marker
    ]
    return tokenizer.with_bos(tokenizer.encode_with_reserved(whole, spans))


def _context(tokenizer: Tokenizer, snippets: Sequence[Snippet]) -> Iterator[tuple[str, str]]:
    """Yield what comes before the prefix, as pairs of a marker, which may be empty, and the text after it."""
    if repository := next((marker for marker in _REPOSITORY_MARKERS if _has(tokenizer, marker)), None):
        yield repository, "myproject\n"
    if _has(tokenizer, _FILE_MARKER):
        for snippet in *snippets, Snippet("filename", ""):
            yield _FILE_MARKER, f"{snippet.file_name}\n{snippet.text}"
    else:
        for snippet in snippets:
            yield "", f"\n\n--- snippet ---\n\n{snippet.text}"


def _has(tokenizer: Tokenizer, *spellings: str) -> bool:
    return all(tokenizer.added_token(spelling) is not None for spelling in spellings)
