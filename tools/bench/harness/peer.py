"""Runs llama.cpp through llama-cpp-python's batch calls, so that none of its Python sampling is timed."""

import ctypes
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

from ....refimpl.arithmetic import Floats
from ....refimpl.errors import Error

PEERS = ("llama.cpp",)
BATCH = 512


class Setting(NamedTuple):
    flash_attention: bool
    repack: bool


SETTINGS = [Setting(*choice) for choice in product((False, True), (True, False))]


def require_peer(name: str) -> str:
    """Check that the peer is installed, and return its version."""
    if name not in PEERS:
        raise Error(f"unknown peer {name!r}; choose {' or '.join(PEERS)}")
    return f"llama-cpp-python {_library().__version__}"


def _library() -> Any:
    try:
        import llama_cpp
    except ImportError as reason:
        raise Error("--peer llama.cpp needs llama-cpp-python: install tritspec's `peer` extra") from reason
    return llama_cpp


def open_settings(path: Path, threads: int, context: int) -> dict[Setting, "LlamaCpp"]:
    """Load the model in four ways. Flash attention and repacking each help some figures and harm others."""
    return {setting: LlamaCpp(path, threads, context, *setting) for setting in SETTINGS}


def every_setting(path: Path, threads: int, context: int, kv: str = "f16") -> list["LlamaCpp"]:
    """List the peers for a KV format. Against q8 they may use their own too, which needs flash attention."""
    peers = list(open_settings(path, threads, context).values())
    if kv == "q8":
        with_flash = [setting for setting in SETTINGS if setting.flash_attention]
        peers += [LlamaCpp(path, threads, context, *setting, q8_kv=True) for setting in with_flash]
    return peers


class LlamaCpp:
    def __init__(
        self,
        path: Path,
        threads: int,
        context: int,
        flash_attention: bool,
        repack: bool = True,
        q8_kv: bool = False,
    ) -> None:
        if path.is_dir():
            raise Error(f"llama.cpp needs a GGUF file, and {path} is a folder: give a .gguf model")
        self.name = f"llama.cpp -fa {'on' if flash_attention else 'off'}{'' if repack else ' --no-repack'}"
        library = _library()
        model_settings = library.llama_model_default_params()
        model_settings.use_extra_bufts = repack  # `Llama` has no keyword for it
        settings = {"n_ctx": context, "n_batch": BATCH, "n_threads": threads, "n_threads_batch": threads}
        if q8_kv:
            self.name += " -ctk q8_0 -ctv q8_0"
            settings |= {"type_k": library.GGML_TYPE_Q8_0, "type_v": library.GGML_TYPE_Q8_0}
        try:
            with patch.object(library.llama_cpp, "llama_model_default_params", return_value=model_settings):
                self._llama = library.Llama(str(path), flash_attn=flash_attention, verbose=False, **settings)
        except ValueError as reason:
            raise Error(f"llama.cpp could not load {path}: {reason}") from reason

    @property
    def vocabulary(self) -> Any:
        return self._llama._model.vocab

    def use_threads(self, threads: int) -> None:
        self._llama._ctx.set_n_threads(threads, threads)

    def run(self, tokens: Sequence[int], position: int, every_row: bool = False) -> list[Floats]:
        """Drop the cache from `position` on, run the tokens, and return the last logits or all of them."""
        context = self._llama._ctx
        batch = self._llama._batch
        context.kv_cache_seq_rm(-1, position, -1)
        logits: list[Floats] = []
        for first in range(0, len(tokens), BATCH):
            piece = list(tokens[first : first + BATCH])
            batch.set_batch(piece, position + first, every_row)
            context.decode(batch)
            rows = range(len(piece)) if every_row else [-1]
            logits = [
                np.ctypeslib.as_array(context.get_logits_ith(i), (self._llama.n_vocab(),)) for i in rows
            ]
        return logits

    def copy_cache_from(self, other: "LlamaCpp") -> None:
        library = _library()
        source = other._llama._ctx.ctx
        size = library.llama_state_seq_get_size(source, 0)
        state = (ctypes.c_uint8 * size)()
        library.llama_state_seq_get_data(source, state, size, 0)
        if not library.llama_state_seq_set_data(self._llama._ctx.ctx, state, size, 0):
            raise Error("llama.cpp could not copy its KV cache from one context to another")
