import pytest

from tritspec import Error
from tritspec.tools.formats.hub.names import (
    HubName,
    default_gguf,
    gguf_models,
    parse_name,
    tagged,
    unsupported_type,
)


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("o/r", {}),
        ("o/r:latest", {}),
        ("hf://o/r", {}),
        ("https://www.huggingface.co/o/r/?library=transformers#usage", {}),
        ("hf.co/o/r:Q8_0", {"tag": "Q8_0"}),
        ("hf.co/o/r:m-Q8_0.gguf", {"file": "m-Q8_0.gguf"}),
        ("o/r@v1.0:Q8_0", {"revision": "v1.0", "tag": "Q8_0"}),
        ("o/r/q8/m.gguf", {"folder": "q8", "file": "m.gguf"}),
        ("huggingface.co/o/r/tree/refs%2Fpr%2F3", {"revision": "refs/pr/3"}),
        ("huggingface.co/o/r/tree/refs/pr/3/a/b/", {"revision": "refs/pr/3", "folder": "a/b"}),
        ("https://hf.co/o/r/blob/v2/my%20m.gguf", {"revision": "v2", "file": "my m.gguf"}),
        ("https://hf.co/o/r/resolve/main/m.gguf?download=true", {"revision": "main", "file": "m.gguf"}),
        ("https://huggingface.co/o/r?show_file_info=q8%2Fm.gguf", {"folder": "q8", "file": "m.gguf"}),
    ],
)
def test_names_and_addresses(text, fields):
    assert parse_name(text, None) == HubName("o/r", **fields)


@pytest.mark.parametrize(
    ("text", "revision", "message"),
    [
        ("hf.co/o/r/tree/v1", "v2", "names the revision 'v1', not 'v2'"),
        ("o/r", "../x", "is not a revision"),
        ("o/r", "", "is not a revision"),
        ("hf.co/o/r/discussions/1", None, "is not a model's page"),
        ("hf.co/datasets/o/r", None, "is not a model's page"),
        ("hf.co/o/r/blob/main/pytorch_model.bin", None, "is no .gguf or .safetensors file"),
        ("hf.co/o/r/blob/main/../m.gguf", None, "leads out of its repository"),
    ],
)
def test_names_that_are_refused(text, revision, message):
    with pytest.raises(Error, match=message):
        parse_name(text, revision)


def test_another_site_is_not_the_hub():
    assert parse_name("https://huggingface.co.example/o/r", None) is None


def test_a_tag_is_a_whole_word_of_a_models_first_file():
    files = ["mmproj-F16.gguf", "m-BF16.gguf", "m-F16-fixed.gguf"]
    files += ["Q8_0/m-00002-of-00002.gguf", "Q8_0/m-00001-of-00002.gguf"]
    models = gguf_models(files)
    assert tagged(models, "f16") == "m-F16-fixed.gguf"
    assert tagged(models, "Q8") is None
    assert tagged([*models, "m-Q4_K_M.gguf"], "Q4_K") is None
    assert default_gguf(models) == "Q8_0/m-00001-of-00002.gguf"


def test_the_default_file_is_one_that_can_run():
    assert default_gguf(["m-IQ1_S.gguf", "m-Q2_K.gguf", "m-Q6_K.gguf"]) == "m-Q6_K.gguf"
    assert default_gguf(["m-IQ1_S.gguf", "a-NVFP4.gguf"]) == "m-IQ1_S.gguf"
    assert default_gguf(["m-NVFP4.gguf"]) is None


@pytest.mark.parametrize(
    "tag", ["Q4_K_M", "Q8_0", "TQ1_0", "Q2_0", "i2_s", "BF16", "i1-Q5_K_S", "IQ3_M", "Q2_K"]
)
def test_a_type_that_runs_is_not_refused_by_name(tag):
    assert unsupported_type(f"IQ-Coder-I8-{tag}.gguf") is None
