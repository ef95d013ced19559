"""CI's guard against tests that skip unnoticed."""

import shutil
import subprocess
import sys
from pathlib import Path

TESTS = """
import pytest

def test_listed():
    pytest.skip("this CPU has no such instruction")

def test_unlisted():
    pytest.skip("needs torch")
"""


def test_only_listed_skips_pass(tmp_path):
    for helper in "conftest.py", "tiny_models.py":
        shutil.copy(Path(__file__).with_name(helper), tmp_path)
    (tmp_path / "test_in_a_test.py").write_text(TESTS)
    (tmp_path / "test_at_import.py").write_text("import pytest\npytest.importorskip('absent_module')")
    command = [sys.executable, "-m", "pytest", "-q", "--strict-skips", "--continue-on-collection-errors"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "1 failed, 1 skipped, 1 error" in report
