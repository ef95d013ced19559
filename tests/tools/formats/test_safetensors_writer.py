import os

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from tritspec import Error
from tritspec.backends.files import new_folder
from tritspec.tools.formats.containers.safetensors import SINGLE, write_safetensors

ARRAYS = {
    "transposed": np.arange(6, dtype=np.float32).reshape(2, 3).T,
    "long": np.ones(100_000, ml_dtypes.bfloat16),
}


def test_the_file_has_the_values_and_the_mode_of_any_new_file(tmp_path):
    umask = os.umask(0o022)
    try:
        write_safetensors(tmp_path / SINGLE, ARRAYS)
        (tmp_path / "other").touch()
    finally:
        os.umask(umask)
    np.testing.assert_equal(load_file(tmp_path / SINGLE), ARRAYS)
    assert (tmp_path / SINGLE).stat().st_mode == (tmp_path / "other").stat().st_mode


def test_a_failed_write_names_its_cause_and_leaves_nothing(tmp_path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def write_past_a_limit(folder):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            write_safetensors(folder / SINGLE, ARRAYS)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with pytest.raises(Error, match=r"write .*out .*too large"), new_folder(tmp_path / "out") as folder:
        write_past_a_limit(folder)
    assert not any(tmp_path.iterdir())
