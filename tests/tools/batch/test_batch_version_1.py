"""The files in version_1/ are a job that release 0.1.0 began, and that was killed inside its tenth row.

    tritspec batch requests.jsonl -o answers.jsonl -m example/tiny -n 8

The model is the `tiny` fixture, under a hub name because version 1 ids hash a local model's absolute path.
"""

import json
import shutil
from pathlib import Path

from tritspec.tools.formats import hub

SAMPLE = Path(__file__).parent / "version_1"


def test_a_version_1_job_resumes(run, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "fetch", lambda *_, **__: tiny)
    out = shutil.copyfile(SAMPLE / "answers.jsonl", tmp_path / "out")
    _, report, err = run(
        "batch", SAMPLE / "requests.jsonl", "-o", out, "-m", "example/tiny", "-n", 8, "--json"
    )
    assert (json.loads(report)["resumed"], json.loads(report)["rows"]) == (9, 11), err
