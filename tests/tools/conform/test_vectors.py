"""The golden vectors are the reference's, and the safetensors library reads them."""

import json
import re
import shutil

import numpy as np
import pytest
from safetensors import safe_open

from tritspec import Error
from tritspec.backends.contract import Backend
from tritspec.backends.features import EVERY_FEATURE
from tritspec.refimpl.operations import REFERENCE
from tritspec.tools.conform import make_vectors
from tritspec.tools.conform.check import check_vector
from tritspec.tools.conform.compare import assert_same_bits
from tritspec.tools.conform.contracts import CONTRACTS
from tritspec.tools.conform.large import large_entries, large_entry
from tritspec.tools.conform.models import check_model, tiny_model, tiny_model_names
from tritspec.tools.conform.replay import read_replay
from tritspec.tools.conform.vector_file import read_values
from tritspec.tools.conform.vectors import BY_NAME, FOLDER, golden_vector

THE_REFERENCE = Backend("reference", REFERENCE, supports=EVERY_FEATURE)
STORED = sorted(path.relative_to(FOLDER) for path in FOLDER.glob("*/*"))


@pytest.mark.parametrize("contract", CONTRACTS, ids=lambda contract: contract.name)
def test_the_reference_gives_each_stored_result(contract):
    vector = golden_vector(contract)
    check_vector(THE_REFERENCE, vector)
    if contract.kernel == "sample":  # it gives one token
        assert vector.results[0][0] != vector.arguments[0].argmax()
    else:
        assert len(np.unique(vector.results[0][0])) > 2


@pytest.mark.parametrize("name", tiny_model_names())
def test_the_reference_gives_each_models_stored_outputs(name):
    tiny = tiny_model(name)
    check_model(THE_REFERENCE, tiny)
    assert [len(outputs.logits) for outputs in tiny.expected] == [0, 7, 4, 1, 2]
    assert 0.1 < tiny.expected[-1].logits.std() < 5

    config, stored = tiny.checkpoint.config, read_values(FOLDER / "models" / f"{name}.safetensors")
    assert_same_bits(config.rotation.table(range(config.context)), stored["rope_table"])


@pytest.mark.slow
@pytest.mark.parametrize("contract", CONTRACTS, ids=lambda contract: contract.name)
def test_the_reference_gives_each_large_vectors_hashes(contract):
    assert json.loads(json.dumps(large_entry(contract))) == large_entries()[contract.name]


def test_the_command_writes_what_is_missing_and_nothing_else(tmp_path):
    shutil.copytree(FOLDER, tmp_path, dirs_exist_ok=True)
    missing = "kernels/pack_trits.safetensors"
    (tmp_path / missing).unlink()
    (tmp_path / "kernels" / "add.safetensors").write_bytes(b"pinned")
    make_vectors.write_missing(tmp_path)
    names = [*STORED, "large.json"]
    changed = [str(name) for name in names if (tmp_path / name).read_bytes() != (FOLDER / name).read_bytes()]
    assert set(changed) - {missing} == {"kernels/add.safetensors"}  # a header's order varies between saves
    np.testing.assert_equal(read_values(tmp_path / missing), read_values(FOLDER / missing))
    assert sum((FOLDER / name).stat().st_size for name in names) < 2_750_000


def test_the_safetensors_library_reads_what_the_readme_describes():
    path = FOLDER / "kernels" / "linear-q4_k.safetensors"
    vector = golden_vector(BY_NAME["linear-q4_k"])
    (x, matrix), [result] = vector.arguments, vector.results
    with safe_open(path, "numpy") as file:
        assert json.loads(file.metadata()["clause"]) == "LINEAR-1"
        assert json.loads(file.metadata()["matrix.layout"])["sub_group"] == 32
        assert_same_bits(file.get_tensor("x"), x)
        assert_same_bits(file.get_tensor("matrix.0.sub_offsets"), matrix.planes[0].sub_offsets)
        assert_same_bits(file.get_tensor("result.0"), result)


def test_the_readmes_examples_run():
    page = (FOLDER / "README.md").read_text("utf-8")
    from_scratch, from_the_package = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(from_scratch, {"LARGE": large_entries()})
    exec(from_the_package, {})


@pytest.mark.parametrize("length", [0, 5, 100, -1])
def test_a_file_cut_short_is_refused(tmp_path, length):
    (path := tmp_path / "cut").write_bytes((FOLDER / "kernels" / "add.safetensors").read_bytes()[:length])
    with pytest.raises(Error, match="cut is not a kernel's vector"):
        read_replay(path)
