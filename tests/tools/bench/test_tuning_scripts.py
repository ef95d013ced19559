import json
from pathlib import Path

import pytest
import tiny_models

from tritspec.tools.bench import breakdown, replay, runtime, scaling
from tritspec.tools.bench.harness.workload import read_workload
from tritspec.tools.engine.drafting import settings
from tritspec.tools.engine.drafting.settings import DraftSettings
from tritspec.tools.engine.loading import LoadOptions, load

pytestmark = pytest.mark.slow

ROWS = [
    {"category": "stem", "turns": ["the rain is on the rise " * 3]},
    {"category": "qa", "turns": ["hello", "more"]},
]


@pytest.fixture
def prompts(tmp_path):
    (path := tmp_path / "prompts.jsonl").write_text("\r\n\r\n".join(map(json.dumps, ROWS)), "utf-16")
    return path


def test_a_workload_is_grouped_by_task_and_thinned_evenly(prompts):
    assert read_workload(prompts) == {"chat": ROWS[0]["turns"], "qa": ["hello"]}
    prompts.write_text("".join(json.dumps({"turns": [str(i)]}) + "\n" for i in range(8)))
    assert read_workload(prompts, limit=2) == {"all": ["2", "6"]}


def test_a_replay_finds_nothing_in_no_drafter_and_much_in_a_perfect_one(tiny, prompts):
    loaded = load(LoadOptions(tiny, draft_model=tiny))
    recordings = replay.record(loaded, read_workload(prompts))
    gains, examples = replay.replay(loaded, recordings, DraftSettings(()))
    assert (gains, examples) == (pytest.approx({"chat": 1, "qa": 1}), {False: [], True: []})
    gains, _ = replay.replay(loaded, recordings, replay.fit(loaded, recordings, DraftSettings(("model",))))
    assert min(gains.values()) > 1.3


def test_the_script_fits_every_table_that_is_shipped(tiny, prompts, capsys, monkeypatch):
    monkeypatch.setattr(replay, "MAX_TOKENS", 4)
    replay.main(tiny, tiny, prompts)
    shipped = json.loads(Path(settings.__file__).with_name("priors.json").read_bytes())
    assert list(json.loads(capsys.readouterr().out)) == list(shipped)


def test_the_runtime_report(tiny, tmp_path, prompts, capsys):
    runtime.main(tiny, tiny, tiny_models.write_folder(tmp_path / "other", seed=1), prompts)
    report = json.loads(capsys.readouterr().out)
    assert list(report["rollback_us"]) == ["64", "248"]
    assert [
        report[name]["identical"] for name in ("draft model", "draft model, apart", "other draft model")
    ] == [2] * 3


def test_the_scaling_report_has_each_thread_count(tiny, capsys, monkeypatch):
    monkeypatch.setattr("tritspec.backends.llvm.runtime.bandwidth.SIZE", 1 << 22)
    monkeypatch.setattr("tritspec.tools.bench.harness.timing.SETTLE_SECONDS", 0)
    scaling.main(str(tiny), [3, 1], prompt=8, depth=16, rounds=1)
    report = json.loads(capsys.readouterr().out)["threads"]
    assert list(report) == ["1", "3"]
    assert report["1"]["decode"]["scaling"] == 1
    prefills = [figures["prefill"] for figures in report.values()]
    assert prefills[1]["scaling"] == pytest.approx(prefills[1]["rate"] / prefills[0]["rate"])


def test_a_breakdown_finds_time_in_every_part(tiny, prompts, capsys):
    breakdown.main(str(tiny), prompts, max_tokens=8, top_p=0.9)
    decode = json.loads(capsys.readouterr().out)["decode"]
    assert list(decode) == ["seconds", *breakdown.PARTS, "barriers", "drafting", "sampling", "Python"]
    assert min(decode.values()) > 0
