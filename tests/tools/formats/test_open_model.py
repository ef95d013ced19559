import json
import os
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tiny_models import END, FAMILIES, KINDS, make_config, make_weights, write_folder, write_gguf

from tritspec import Error
from tritspec.refimpl.decoder import weight_shapes
from tritspec.refimpl.weights import LAYOUTS, QUANTIZERS, dequantize
from tritspec.tools.formats.containers.gguf import read_gguf
from tritspec.tools.formats.model import open_model

UP = "model.layers.1.mlp.up_proj.weight"


def values(model, quant=None):
    tensors = open_model(model, quant).checkpoint.tensors
    return {name: dequantize(tensor.read(0, tensor.shape[0])) for name, tensor in tensors.items()}


def replace_tensor(folder, name, tensor):
    tensors = load_file(folder / "model.safetensors") | {name: tensor}
    save_file({name: t for name, t in tensors.items() if t is not None}, folder / "model.safetensors")


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "model")


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_safetensors_read_as_they_were_written(tmp_path, dtype, shards):
    path = write_folder(tmp_path, "qwen3", shards=shards, torch_dtype=dtype, attention_bias=True)
    checkpoint = open_model(path, "none").checkpoint
    written = make_weights(make_config("qwen3", attention_bias=True))
    assert {name: t.shape for name, t in checkpoint.tensors.items()} == weight_shapes(checkpoint.config)
    for name, file_name, kind in [
        ("1.up", UP, dtype),
        ("head", "lm_head.weight", dtype),
        ("0.key_norm", "model.layers.0.self_attn.k_norm.weight", "float32"),
        ("1.output_bias", "model.layers.1.self_attn.o_proj.bias", "float32"),
    ]:
        assert checkpoint.tensors[name].format == kind
        expected = written[file_name][3:11].astype(dtype).astype(kind)
        np.testing.assert_array_equal(checkpoint.tensors[name].read(3, 11), expected, strict=True)


@pytest.mark.parametrize(("quant", "used"), [(None, "q8_0"), ("q8_0", "q8_0"), ("q4_0", "q4_0")])
def test_matrices_of_any_width_are_quantised(tmp_path, quant, used):
    path = write_folder(tmp_path, hidden_size=40, intermediate_size=50)
    assert open_model(path, quant).checkpoint.tensors["1.down"].format == LAYOUTS[used]
    expected = {
        n: dequantize(QUANTIZERS[used](w)) if w.ndim == 2 else w for n, w in values(path, "none").items()
    }
    np.testing.assert_equal(values(path, quant), expected)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("kind", "quant"), [("F32", "none"), ("Q8_0", "q8_0"), ("Q4_0", "q4_0")])
def test_a_split_gguf_holds_the_same_model_as_its_folder(tmp_path, family, kind, quant):
    biases = {"attention_bias": True, "mlp_bias": True} if family == "llama" else {}
    path = write_gguf(tmp_path / "m.gguf", family, kind, part_tensors=9, **biases)
    np.testing.assert_equal(values(path), values(write_folder(tmp_path, family, **biases), quant))


@pytest.mark.parametrize("kind", KINDS)
def test_any_rows_of_a_permuted_matrix_from_several_threads(tmp_path, kind):
    path = write_gguf(tmp_path / "m.gguf", kind=kind)
    stored = next(tensor for tensor in gguf.GGUFReader(path).tensors if tensor.name == "blk.1.attn_q.weight")
    heads = np.split(gguf.dequantize(stored.data, stored.tensor_type), 4)
    expected = np.concatenate([head[parity::2] for head in heads for parity in (0, 1)])
    query = open_model(path).checkpoint.tensors["1.query"]
    with ThreadPoolExecutor(3) as pool:
        pieces = pool.map(lambda start: query.read(start, start + 7), range(0, len(expected), 7))
    np.testing.assert_array_equal(np.concatenate([dequantize(piece) for piece in pieces]), expected)


def test_quant_converts_only_the_dense_matrices_of_a_gguf(tmp_path):
    def formats(quant, kind, **options):
        tensors = open_model(write_gguf(tmp_path / "m.gguf", kind=kind, **options), quant).checkpoint.tensors
        return tensors["0.up"].format, tensors["head"].format

    def add_dense_head(writer):
        writer.add_tensor("output.weight", np.ones((272, 64), np.float16))

    assert formats(None, "F16") == formats("none", "F16") == (np.float16, np.float16)
    assert formats("q4_0", "F16") == formats("q4_0", "Q4_0") == (LAYOUTS["q4_0"],) * 2
    assert formats("q8_0", "Q5_0", family="llama3", edit=add_dense_head) == (LAYOUTS["q5_0"], LAYOUTS["q8_0"])
    with pytest.raises(Error, match="is already Q8_0: leave out --quant"):
        formats("q4_0", "Q8_0")
    with pytest.raises(Error, match="unknown quant 'q3': choose from q8_0, q4_0, fairy2i, none"):
        formats("q3", "F16")


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (UP, None, f"lacks the tensor '{UP}'"),
        (UP, np.ones((96, 32), "f4"), r"has shape \(96, 32\), not the configuration's \(96, 64\)"),
        (UP, np.ones((96, 64), "i1"), f"'{UP}' of .* has the unsupported type 'I8'"),
        ("model.layers.0.sub_norm.weight", np.ones(4, "f4"), "sub_norm.weight' of .* has no place"),
    ],
)
def test_tensors_must_be_exactly_the_architectures(folder, name, tensor, message):
    replace_tensor(folder, name, tensor)
    with pytest.raises(Error, match=message):
        open_model(folder)


@pytest.mark.parametrize(
    ("number", "message"),
    [
        (40, "type 'NVFP4': use a file with .*IQ4_XS, MXFP4"),
        (43, "type 'F8_E4M3': use a file with .*Q8_0"),
        (999, "type 'number 999': use a file with .*Q8_0"),
        (12, "not whole Q4_K blocks"),
    ],
)
def test_a_gguf_type_that_cannot_be_read_is_named(tmp_path, number, message):
    path = write_gguf(tmp_path / "m.gguf")
    entry = b"blk.1.ffn_up.weight" + struct.pack("<IQQ", 2, 64, 96)
    path.write_bytes(
        path.read_bytes().replace(entry + struct.pack("<I", 8), entry + struct.pack("<I", number))
    )
    with pytest.raises(Error, match=rf"blk\.1\.ffn_up\.weight.*{message}"):
        open_model(path)


@pytest.mark.parametrize(
    ("value", "dtype", "quant", "message"),
    [
        (np.nan, "float32", "q8_0", "a NaN"),
        (-np.inf, "float16", "none", "an infinity"),
        (np.nan, "bfloat16", "none", "a NaN"),
        (1e300, "float64", "q4_0", "an infinity"),
    ],
)
def test_a_bad_weight_is_refused_when_it_is_read(folder, value, dtype, quant, message):
    weights = np.ones((96, 64), dtype)
    weights[50, 9] = value
    replace_tensor(folder, UP, weights)
    tensor = open_model(folder, quant).checkpoint.tensors["1.up"]
    assert tensor.read(0, 50).shape == (50, 64)
    with pytest.raises(Error, match=f"{UP}.*{message}"):
        tensor.read(50, 96)


@pytest.mark.parametrize(("kind", "byte"), [("Q8_0", 0), ("Q4_K", 2), ("Q6_K", 208)])
def test_a_bad_scale_is_refused_when_it_is_read(tmp_path, kind, byte):
    path = write_gguf(tmp_path / "m.gguf", kind=kind)
    with path.open("r+b") as file:
        file.seek(read_gguf(path)[1][0].offset + byte)
        file.write(np.float16(np.inf).tobytes())
    with pytest.raises(Error, match=r"token_embd\.weight.*an infinity"):
        values(path)


def test_a_file_that_shrinks_or_goes_after_opening(folder):
    tensor, path = open_model(folder).checkpoint.tensors["1.up"], folder / "model.safetensors"
    os.truncate(path, 100)
    with pytest.raises(Error, match="cut short"):
        tensor.read(0, 96)
    path.unlink()
    with pytest.raises(Error, match=r"cannot read .*model\.safetensors"):
        tensor.read(0, 96)


def with_header(text):
    return struct.pack("<Q", len(text)) + text


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda whole: whole[:-10], r"cut short: expected at least \d+ bytes, found \d+"),
        (lambda whole: whole[:20], "cut short: .* found 20"),
        (lambda whole: b"", "is empty"),
        (lambda whole: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (lambda whole: with_header(b"[1]"), "is not a safetensors file"),
        (lambda whole: with_header(b'{"a":' * 100_000), "header is not JSON"),
        (lambda whole: with_header(b'{"a":{"dtype":"F32","shape":[-1],"data_offsets":[4,0]}}'), "for 'a'"),
        (lambda whole: with_header(b'{"a":{"dtype":"F32","shape":[2],"data_offsets":[0,4]}}'), "for 'a'"),
    ],
)
def test_damaged_safetensors(folder, damage, message):
    path = folder / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(Error, match=message):
        open_model(folder)


def test_shards_must_be_in_the_folder(tmp_path):
    write_folder(tmp_path, shards=2)
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(Error, match=r"00002-of-00002\.safetensors is missing"):
        open_model(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../b.safetensors"}}')
    with pytest.raises(Error, match="weight_map"):
        open_model(tmp_path)


def test_ways_to_name_a_local_model(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    monkeypatch.setenv("HOME", str(folder.parent))
    for name in (folder, "model", "~/model"):
        assert open_model(name).path == folder
    assert open_model("model/model.safetensors").path == folder / "model.safetensors"
    path = write_gguf(folder.parent / "no-suffix")
    assert open_model("no-suffix").path == path
    write_gguf(folder.parent / "m.gguf")
    with pytest.raises(Error, match=r"has no config\.json: give .*m\.gguf"):
        open_model(".")


def test_end_tokens_come_from_the_tokenizer_and_the_generation_config(tmp_path):
    write_folder(tmp_path, eos_token_id=7)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [8, 9, 999]}), "utf-16")
    model = open_model(tmp_path)
    assert model.end_tokens == model.tokenizer.end_tokens | {END, 8, 9}
    assert END in open_model(write_gguf(tmp_path / "m.gguf")).end_tokens
    with pytest.raises(Error, match="eos_token_id is '</s>'"):
        open_model(write_folder(tmp_path / "spelt", eos_token_id="</s>"))


def test_opening_bfloat16_for_quantising_skips_the_slow_imports(tmp_path):
    script = "import sys, tritspec.tools.formats.model as m; m.open_model(sys.argv[1]); print(*sys.modules)"
    path = write_folder(tmp_path, torch_dtype="bfloat16")
    modules = subprocess.check_output([sys.executable, "-c", script, path], text=True).split()
    assert {"numpy", "ml_dtypes", "huggingface_hub.file_download"} & set(modules) == {"numpy"}
