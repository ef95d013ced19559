"""A backend that was written for the contract of release 0.1.0 still passes the kit and runs a model."""

import pytest
import released_backends
from tiny_ternary import write_bitnet

from tritspec import LLM, SamplingParams
from tritspec.backends import registry
from tritspec.tools.conform.suite import matching, run_check

CHECKS = {
    "with_kernels": ["*/top_k", "*/add", "*/linear-f16", "model/*", "tree/*"],
    "with_a_loader": ["machine/[!n]*", "model/*", "tree/*"],
}
RELEASED = ("bitnet", "complex", "llada", "llama", "qwen2", "qwen3", "roberta", "verify")
LACKED = ("gpt_oss", "llama_kv_q8")


@pytest.mark.parametrize(("name", "pattern"), [(name, each) for name in CHECKS for each in CHECKS[name]])
def test_it_passes_the_kit(name, pattern):
    backend = getattr(released_backends, name)()
    for check in matching(pattern):
        # The loader's cache is the reference's, and gpt-oss's matrices have a table.
        is_unsupported = check.subject not in RELEASED if backend.loader else check.subject in LACKED
        assert run_check(backend, check, examples=4).status == ("unsupported" if is_unsupported else "pass")


@pytest.mark.parametrize("name", CHECKS)
def test_it_runs_a_model_whose_trits_it_has_no_kernel_to_unpack(name, monkeypatch, tmp_path):
    monkeypatch.setattr(registry, "_outside_backend", lambda name: getattr(released_backends, name)())
    model = write_bitnet(tmp_path)
    params = SamplingParams(max_tokens=8, ignore_eos=True)
    with LLM(model, backend=name) as outside, LLM(model, backend="numpy", draft="none") as reference:
        assert outside.generate([5, 6] * 4, params).tokens == reference.generate([5, 6] * 4, params).tokens
