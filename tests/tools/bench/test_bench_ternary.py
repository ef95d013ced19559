from tiny_models import write_folder

from tritspec.refimpl.weights import LAYOUTS, ternary_layout
from tritspec.tools.bench import ternary
from tritspec.tools.formats.model import open_model


def test_every_kernel_is_timed_against_its_baseline(capsys):
    ternary.kernels(outputs=4096, columns=128, megabytes=1, rounds=1)
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines] == [
        "One",
        "NumPy",
        "add/subtract",
        "int8",
        "Two",
        "eight",
        "fused",
        "int8",
    ]
    assert lines[1].endswith("1.00x")


def test_the_synthetic_bitnet_loads_with_a_q8_0_head(tmp_path, monkeypatch):
    sizes = {"vocab_size": 300, "hidden_size": 80, "intermediate_size": 96, "num_hidden_layers": 1}
    monkeypatch.setattr(ternary, "BITNET_2B", ternary.BITNET_2B | sizes)
    ternary.bitnet(tmp_path / "bitnet", str(write_folder(tmp_path / "tokenizer")))
    tensors = open_model(tmp_path / "bitnet").checkpoint.tensors
    assert tensors["embedding"].format == LAYOUTS["q8_0"]
    assert tensors["0.up"].read(0, 96).layout == ternary_layout(96, scale_type="float32")
