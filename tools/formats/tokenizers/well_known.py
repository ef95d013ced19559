"""Recognises published vocabularies, and supplies the settings that their files may lack.

A vocabulary is known by a few landmarks: tokens at fixed ids, which fine-tunes leave in place.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .vocabulary import SPACE, SpacePrefix

Landmarks = Mapping[int, str]


@dataclass(frozen=True)
class Corrections:
    """What a model's tokenizer.json says, where its GGUF file is silent or says otherwise."""

    control: Sequence[int] = ()  # ids that are control tokens, whatever their type
    lstrip: Sequence[int] = ()  # ids that swallow the white space before them
    rstrip: Sequence[int] = ()  # ids that swallow the white space after them
    space_prefix: SpacePrefix | None = None  # for a file that states no prepend scheme
    pre_tokenizer: str | None = None


_GEMMA3 = {2: "<bos>", 105: "<start_of_turn>", 106: "<end_of_turn>"}
_GRANITE3_3 = {49152: "<|start_of_role|>", 49155: "<|start_of_cite|>"}
_GRANITE4 = {100264: "<|start_of_role|>", 100274: "<think>", 100280: "<tools>"}
_MISTRAL_V1 = {272: f"{SPACE}the", 28705: SPACE, 31999: "\u68a6"}
_MISTRAL_V3 = {3: "[INST]", 4: "[/INST]", 1040: f"{SPACE}the"}
_PHI3 = {32001: "<|assistant|>", 32007: "<|end|>", 32010: "<|user|>"}
_PHI4 = {100256: "<|dummy_0|>", 100264: "<|im_start|>", 100266: "<|im_sep|>"}
_PHI4_MINI = {200019: "<|assistant|>", 200020: "<|end|>", 200021: "<|user|>"}

_PRE_TOKENIZERS: list[tuple[Landmarks, str]] = [
    ({128000: "<|begin_of_text|>", 128001: "<|end_of_text|>"}, "llama-bpe"),
    ({151643: "<|endoftext|>", 151644: "<|im_start|>"}, "qwen2"),
    ({3: "[INST]", 4: "[/INST]", 999: "<SPECIAL_999>"}, "tekken"),
    ({0: "<|endoftext|>", 3: "<repo_name>", 4: "<reponame>"}, "smollm"),
    ({0: "<|endoftext|>", 1: "<fim_prefix>", 4: "<fim_pad>"}, "starcoder"),
    ({262: "\u0120the", 50255: "\u0120gazed", 50256: "<|endoftext|>"}, "gpt-2"),
    ({0: "<|endoftext|>", 1: "<|padding|>", 253: "\u0120the"}, "mpt"),
    ({290: "\u0120the", 199997: "\u0120cocos"}, "gpt-4o"),
    (_GRANITE4, "dbrx"),
    (_PHI4, "dbrx"),
]

_CORRECTIONS: list[tuple[Landmarks, Corrections]] = [
    # Typed as normal tokens, the marks of a turn would reach the model as text.
    (_GEMMA3, Corrections(control=(105, 106))),
    # The converter names `refact`, which splits "\n\n1" otherwise: its test text cannot tell the two apart.
    (_GRANITE3_3, Corrections(pre_tokenizer="gpt-2")),
    # Mistral's templates write their own space after a control token. Older templates for the first
    # vocabulary do not, and need one added.
    (_MISTRAL_V1, Corrections(space_prefix=SpacePrefix.ALWAYS)),
    (_MISTRAL_V3, Corrections(space_prefix=SpacePrefix.FIRST)),
    (_PHI3, Corrections(rstrip=(2, *range(32001, 32011)))),
    (_PHI4, Corrections(lstrip=range(100256, 100352), rstrip=range(100256, 100352))),
    (_PHI4_MINI, Corrections(rstrip=range(200019, 200029))),
]


def recognise_pre_tokenizer(spellings: Sequence[str]) -> str | None:
    """Return the name of the pre-tokenizer that goes with a well-known vocabulary."""
    return next((name for landmarks, name in _PRE_TOKENIZERS if _has(spellings, landmarks)), None)


def corrections_for(spellings: Sequence[str]) -> Corrections:
    """Return the corrections to a GGUF file with this vocabulary. An unknown one gets none."""
    return next((found for landmarks, found in _CORRECTIONS if _has(spellings, landmarks)), Corrections())


def _has(spellings: Sequence[str], landmarks: Landmarks) -> bool:
    return all(token < len(spellings) and spellings[token] == text for token, text in landmarks.items())
