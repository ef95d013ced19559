import json

import pytest
from tiny_predictors import write_roberta

from tritspec import Error
from tritspec.tools.bench import diffusion
from tritspec.tools.bench.figures.diffusion_passages import LENGTH, passages
from tritspec.tools.bench.harness import timing
from tritspec.tools.formats.model import open_model

TEXT = "".join(f" = A heading = \n\n {'the rain , it is well @-@ known ' * 7}{n} \n" for n in range(6))


def test_the_report_counts_agreement_and_recovery():
    def trial(baseline, other):
        runs = {
            diffusion.BASELINE: {"tokens": baseline, "passes": 4, "rows": 40, "seconds": 3},
            "threshold": {"tokens": other, "passes": 2, "rows": 20, "seconds": 2},
        }
        return {"truth": [1, 2, 3, 4], "runs": runs}

    table = diffusion.report("gaps", [trial([1, 2, 3, 9], [1, 2, 3, 4]), trial([1, 9, 9, 9], [1, 9, 9, 9])])
    assert table.endswith("| threshold | 2.0 | 20 | 2.000 | 1.50x | 87.5% | 62.5% | +12.5 (+0.0 to +25.0) |")


def test_passages_are_plain_text_with_masks_of_both_kinds(tmp_path):
    tokenizer = open_model(write_roberta(tmp_path), mask_predictor=True).tokenizer
    chosen = passages(TEXT, tokenizer, 6)
    assert tokenizer.decode(chosen[0].tokens).startswith("the rain, it is well-known the")
    assert [len(set(passage.masks["scattered"])) for passage in chosen] == [7, 14] * 3
    gaps = [set(passage.masks["gaps"]) for passage in chosen]
    assert [sum(p - 1 not in masks for p in masks) for masks in gaps] == [4, 2, 1] * 2
    assert all(len(masks) == 8 and masks < set(range(1, LENGTH - 1)) for masks in gaps)


def test_a_run_goes_on_from_its_record(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(timing, "SETTLE_SECONDS", 0)
    (text := tmp_path / "text").write_text(TEXT)
    arguments = text, str(write_roberta(tmp_path / "model")), 2, 1, False, tmp_path / "record"
    diffusion.main(*arguments)
    report = capsys.readouterr().out
    assert all(report.count(f"| {name} |") == 2 for name in diffusion.METHODS)
    assert len(json.loads((tmp_path / "record").read_text())["trials"]) == 4

    monkeypatch.setattr(diffusion, "run_trial", lambda *_: pytest.fail("the trial is on record"))
    diffusion.main(*arguments)
    assert capsys.readouterr().out == report

    with pytest.raises(Error, match="with these settings"):
        diffusion.main(*arguments[:2], 3, *arguments[3:])
    config = tmp_path / "model" / "config.json"
    with pytest.raises(Error, match="not a record of this benchmark"):
        diffusion.main(*arguments[:-1], config)
