"""The files in version_1/ are a job that release 0.1.0 began, and that was killed inside its tenth row.

    tritspec batch requests.jsonl -o answers.jsonl -m example/tiny -n 8

The model is the `tiny` fixture, under a hub name because version 1 ids hash a local model's absolute path.
Rows 4 to 8 are of kinds that later releases answer otherwise.
"""

import json
from pathlib import Path
from unittest.mock import Mock

import pytest
import tiny_models

from tritspec.tools.batch.rows import Entry
from tritspec.tools.batch.version_1 import Answered, differing_row
from tritspec.tools.formats import hub
from tritspec.tools.formats.lines import Line

SAMPLE = Path(__file__).parent / "version_1"
BEGUN = (SAMPLE / "answers.jsonl").read_bytes()
WHOLE_ROWS = BEGUN.splitlines(keepends=True)[:9]


@pytest.fixture
def resume(run, tiny, tmp_path, monkeypatch):
    """Run the job over these earlier bytes. It gives the status, the output's bytes and the errors."""

    def resume(earlier, *flags, model=tiny, source=SAMPLE / "requests.jsonl"):
        monkeypatch.setattr(hub, "fetch", lambda *_, **__: hub.Located(model))
        out = tmp_path / "out"
        out.write_bytes(earlier)
        status, _, err = run("batch", source, "-o", out, "-m", "example/tiny", "-n", 8, "-t", 1, *flags)
        return status, out.read_bytes(), err

    return resume


def with_row(index, edit):
    """The whole rows, with one as another model, context or release would have written it."""
    row = json.loads(WHOLE_ROWS[index])
    edit(row)
    return b"".join([*WHOLE_ROWS[:index], json.dumps(row).encode() + b"\n", *WHOLE_ROWS[index + 1 :]])


def with_choice(index, change):
    def edit(row):
        [choice] = row["response"]["body"]["choices"]
        choice |= change(choice["text"])

    return with_row(index, edit)


def test_the_old_rows_stay_and_the_new_ones_are_those_of_a_new_job(resume):
    new_rows = resume(b"")[1].splitlines(keepends=True)[9:]
    status, finished, err = resume(BEGUN)
    assert (status, finished) == (0, b"".join(WHOLE_ROWS + new_rows))
    assert "rows: 11, 9 from an earlier run" in err
    assert resume(finished[:-20])[:2] == (0, finished)


def test_another_model_under_the_same_name_is_refused(resume, tmp_path):
    other = tiny_models.write_folder(tmp_path / "other", seed=1)
    for earlier in BEGUN, resume(BEGUN)[1]:
        status, after, err = resume(earlier, model=other)
        assert (status, after) == (1, earlier)
        assert "was begun with another model" in err


def test_another_template_is_refused_if_no_row_confirms_the_model(resume, tmp_path):
    other = tiny_models.write_folder(tmp_path / "other")
    (other / "chat_template.jinja").write_text(tiny_models.TEMPLATE + "Well,")
    assert resume(WHOLE_ROWS[0], model=other)[:2] == (1, WHOLE_ROWS[0])


def test_other_flags_and_other_requests_are_refused(resume, tmp_path):
    assert resume(BEGUN, "--temp", 1)[:2] == (1, BEGUN)
    assert "other flags" in resume(BEGUN, "--kv", "q8")[2]
    (tmp_path / "in").write_text((SAMPLE / "requests.jsonl").read_text().replace("north", "south"))
    status, after, err = resume(BEGUN, source=tmp_path / "in")
    assert (status, after, "row 9 does not answer line 9" in err) == (1, BEGUN, True)


def test_rows_that_a_shorter_context_cut_or_failed_are_refused(resume):
    error = {"code": "context_length_exceeded", "message": "line 9: too long", "line": 9}
    cut = with_choice(8, lambda text: {"text": text[:2]})
    failed = with_row(8, lambda row: row.update(response=None, error=error))
    for earlier in cut, failed:
        status, after, err = resume(earlier)
        assert (status, after, "another model or context (its row 9" in err) == (1, earlier, True)


def test_corrected_results_do_not_stop_the_job(resume):
    spaced = with_choice(8, lambda text: {"text": " " + text})
    ended_early = with_choice(8, lambda text: {"text": text[:2], "finish_reason": "stop"})
    retokenized = with_row(8, lambda row: row["response"]["body"]["usage"].update(prompt_tokens=7))
    for earlier in spaced, ended_early, retokenized:
        status, after, _ = resume(earlier)
        assert (status, after.startswith(earlier), after.count(b"\n")) == (0, True, 11)


@pytest.mark.parametrize(
    ("content", "reason", "differs"),
    [
        ("<think>\nOne and one.\n</think>\n\nTwo.", "stop", False),
        ("One and one.\n</think>\n\nTwo.", "stop", False),  # the template had opened it
        ("<think>\nOne", "stop", False),  # at a stop string
        ("<think>\nOne and two.\n</think>\n\nTwo.", "stop", True),
        ("<think>\nOne and one.\n</think>\n\nSix.", "stop", True),
        ("<think>\nOne", "length", True),
    ],
)
def test_reasoning_that_was_left_in_the_content_is_compared_too(content, reason, differs):
    def row(reason, **message):
        choice = {"message": message, "finish_reason": reason}
        return {"error": None, "response": {"body": {"choices": [choice], "usage": {"prompt_tokens": 5}}}}

    answerer = Mock(**{"engine.files.chat_template": None})
    answerer.answer.return_value = [json.dumps(row("stop", reasoning_content="One and one.", content="Two."))]
    old = Answered(Entry(1, Line(1, "{}")), row(reason, content=content))
    assert differing_row(answerer, [old]) == (1 if differs else None)
