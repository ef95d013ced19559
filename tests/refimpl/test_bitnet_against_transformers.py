import numpy as np
import pytest
from tiny_ternary import BITNET, PROMPT, edit_quantization, logits, write_bitnet

from tritspec.tools.formats.model import open_model

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

AUTO = {"linear_class": "autobitlinear"}
# Logits have a spread of 2. Our attention rounds to float16, which moves a few int8 codes by one.
BOUND = 0.15


def pack(trits):
    return transformers.integrations.bitnet.pack_weights(torch.tensor(trits)).numpy()


def difference(folder, mistake=()):
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        theirs = model(torch.tensor([PROMPT])).logits[0].numpy()
    return np.abs(
        logits(open_model(edit_quantization(folder, **dict(mistake)), "none").checkpoint) - theirs
    ).max()


@pytest.mark.parametrize("family", [BITNET, {}, {"attention_bias": True}], ids=["bitnet", "llama", "biases"])
@pytest.mark.parametrize(
    ("quantization", "stored"),
    [
        ({}, pack),
        (AUTO, pack),
        (AUTO, np.float32),
        (AUTO | {"quantization_mode": "online"}, None),
        ({"use_rms_norm": True, "rms_norm_eps": 0.01}, pack),
    ],
    ids=["bitlinear", "packed", "unpacked", "online", "norms"],
)
def test_logits_agree(tmp_path, family, quantization, stored):
    assert difference(write_bitnet(tmp_path, quantization, stored, **family)) < BOUND


def test_the_comparison_notices_the_other_meaning_of_the_scale(tmp_path):
    assert difference(write_bitnet(tmp_path, {}, pack, **BITNET), mistake=AUTO) > 10 * BOUND
