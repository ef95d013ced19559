"""CI's guard against tests that skip unnoticed."""

import os
import subprocess
import sys
from pathlib import Path

TESTS = """
import pytest

def test_passing():
    pass

@pytest.mark.slow
def test_slow():
    pass

def test_listed():
    pytest.skip("this CPU has no such instruction")

def test_unlisted():
    pytest.skip("needs torch")
"""


def test_the_second_run_takes_the_rest_and_lets_only_listed_skips_pass(tmp_path):
    def run(*flags):
        command = [sys.executable, "-m", "pytest", "-q", "-p", "skips", "--continue-on-collection-errors"]
        settings = {"PYTHONPATH": str(Path(__file__).parent), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        result = subprocess.run(
            [*command, *flags], cwd=tmp_path, env=os.environ | settings, capture_output=True
        )
        return result.stdout.decode()

    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = slow")
    (tmp_path / "test_in_a_test.py").write_text(TESTS)
    (tmp_path / "test_at_import.py").write_text("import pytest\npytest.importorskip('absent_module')")
    assert "1 passed, 3 skipped, 1 deselected" in run("-m", "not slow")
    assert "1 failed, 1 passed, 1 skipped, 1 deselected, 1 error" in run("--strict-skips", "--the-rest")
