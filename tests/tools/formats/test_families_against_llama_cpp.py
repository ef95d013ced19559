"""Each family's GGUF file has the logits that llama.cpp gives it."""

import numpy as np
import pytest
import tiny_families
from tiny_models import TOKENS

from tritspec import LLM

llama_cpp = pytest.importorskip("llama_cpp", reason="llama-cpp-python, the `peer` extra, is not installed")

PROMPT = np.random.default_rng(0).integers(len(TOKENS), size=100).tolist()
VERSION = tuple(int(part) for part in llama_cpp.__version__.split(".")[:3])


@pytest.mark.parametrize("name", tiny_families.GGUF_ARCHITECTURES)
def test_logits_are_within_one_percent_of_llama_cpp(name, tmp_path):
    is_old = VERSION <= (0, 3, 16)  # as conda-forge's build is
    if is_old and name == "ministral3":
        pytest.skip("this llama.cpp predates Ministral 3")
    # That one also reads neither of these keys.
    unread = {"rope_local_base_freq": 1e4, "final_logit_softcapping": 0.0} if is_old else {}
    path = tiny_families.write_gguf(tmp_path / "model.gguf", name, **unread)
    # llama.cpp ignores Phi's window, and we follow transformers.
    prompt = PROMPT[: tiny_families.WINDOW] if name == "phi3" else PROMPT
    peer = llama_cpp.Llama(str(path), n_ctx=256, n_threads=1, logits_all=True, verbose=False)
    peer.eval(prompt)
    with LLM(path, draft="none", threads=1) as llm:
        assert tiny_families.worst_error(llm.logits(prompt), peer.scores[: len(prompt)]) < 0.01
