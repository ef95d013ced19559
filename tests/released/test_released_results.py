"""Model files give the logits that commit 28c934d gave, and the files that it wrote still open."""

import json
from pathlib import Path

import numpy as np
import pytest
from off_by_one import FAILING, backend
from released_logits import CASES, CORPUS, SAMPLES, SMOL_QUANTS, smol_results, tiny_hash

from tritspec.backends.registry import get_backend
from tritspec.tools.conform.suite import replay_of, run_check
from tritspec.tools.formats.model import open_tokenizer
from tritspec.tools.formats.ngram.files import CacheFile
from tritspec.tools.formats.ngram.native import Stamp

RELEASED = json.loads(Path(__file__).with_name("results.json").read_text())


def test_every_case_is_pinned():
    assert list(RELEASED["tiny"]) == list(CASES)


@pytest.mark.parametrize("case", CASES)
def test_a_tiny_model_keeps_its_logits(tmp_path, case):
    assert tiny_hash(case, tmp_path) == RELEASED["tiny"][case]


@pytest.mark.parametrize(
    "quant", [SMOL_QUANTS[0], *(pytest.param(q, marks=pytest.mark.slow) for q in SMOL_QUANTS[1:])]
)
def test_smollm2_keeps_its_ids_and_logits(smol, quant):
    assert smol_results(smol, quant) == RELEASED["smol"][quant]


def test_smollm2_keeps_the_fingerprint_that_its_ngram_files_hold(smol):
    assert open_tokenizer(str(smol)).fingerprint == RELEASED["tokenizers"]["smol"]


def test_an_ngram_file_opens_with_its_tokenizer_and_holds_its_counts():
    tokenizer = open_tokenizer(str(SAMPLES / "ternary3"))
    pairs = np.concatenate(list(CacheFile(SAMPLES / "corpus.ngram", Stamp.of(tokenizer)).blocks())).tolist()
    ids = tokenizer.encode(CORPUS)
    assert pairs
    for *key, follower, count in pairs:
        ngram = [token for token in key if token >= 0] + [follower]
        assert count == sum(ids[start : start + len(ngram)] == ngram for start in range(len(ids)))


@pytest.mark.parametrize("contract", FAILING)
def test_a_replay_file_fails_the_backend_that_it_was_saved_for_and_passes_ours(contract):
    check = replay_of(SAMPLES / f"{contract}.replay")
    assert run_check(get_backend("llvm"), check).status == "pass"
    with pytest.raises(AssertionError, match=rf"{check.clause}: element \["):
        run_check(backend(), check)
