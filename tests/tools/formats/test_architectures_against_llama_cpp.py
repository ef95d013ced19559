"""The GGUF files of the hybrids, the mixtures of experts and Gemma 4 have llama.cpp's logits."""

import gguf
import pytest
import tiny_converter
from tiny_architectures import GPT_OSS, PROMPT, reference_logits
from tiny_families import worst_error

from tritspec.tools.formats.model import open_model

llama_cpp = pytest.importorskip("llama_cpp", reason="llama-cpp-python, the `peer` extra, is not installed")

VERSION = tuple(int(part) for part in llama_cpp.__version__.split(".")[:3])
# llama.cpp reads neither of these settings, so the files get the values that it assumes.
ASSUMED = {
    "lfm2-moe": {"routed_scaling_factor": 1.0},
    "gpt-oss": {"rope_scaling": GPT_OSS["rope_scaling"] | {"truncate": True}},
}


def widen_experts(keys, tensors):
    """MXFP4 takes int8 inputs, whose rounding sends some rows of so small a model to other experts."""
    for name, tensor in tensors.items():
        if tensor.dtype == "uint8":
            tensors[name] = gguf.dequantize(tensor, gguf.GGMLQuantizationType.MXFP4)


# No release of llama-cpp-python up to 0.3.38 knows Bonsai 2's rotation.
@pytest.mark.parametrize("name", [name for name in tiny_converter.ARCHITECTURES if name != "bonsai2"])
def test_logits_are_within_one_percent_of_llama_cpp(name, tmp_path):
    if VERSION <= (0, 3, 16) and name not in ("qwen3-moe", "lfm2", "gpt-oss"):  # as conda-forge's build is
        pytest.skip(f"this llama.cpp predates {name}")
    path = tiny_converter.write_gguf(tmp_path / "m.gguf", name, edit=widen_experts, **ASSUMED.get(name, {}))
    peer = llama_cpp.Llama(str(path), n_ctx=256, n_threads=1, logits_all=True, verbose=False)
    peer.eval(PROMPT)
    assert worst_error(reference_logits(open_model(path).checkpoint), peer.scores[: len(PROMPT)]) < 0.01
