"""lm-evaluation-harness scores a task through the server. Its command may come from another environment."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest

from tritspec import LLM, SamplingParams

pytestmark = pytest.mark.slow
pytest.importorskip("fastapi")
pytest.importorskip("openai")
from server_process import serving  # noqa: E402

QUESTIONS = [
    {"text": "The capital of France is", "choices": ["Paris", "a kind of cheese", "Köln"], "label": 0},
    {"text": "One, two, three,", "choices": ["banana", "four, five", "\N{SNOWMAN}"], "label": 1},
    {"text": "Water freezes when it is very", "choices": ["loud", "polite", "cold"], "label": 2},
]
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[label]}}",
        "generation_kwargs": {"until": ["."], "max_gen_toks": 8, "do_sample": False},
    },
}


def evaluate(command, url, folder):
    """Each task's responses, by question."""
    (folder / "questions.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    data = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "questions.jsonl")}},
    }
    for name, task in TASKS.items():
        metric = {"metric": "acc" if name == "choose" else "exact_match"}
        common = {"task": name, "test_split": "test", "doc_to_text": "text", "metric_list": [metric]}
        (folder / f"{name}.yaml").write_text(json.dumps(data | common | task))

    offline = {"HF_HOME": str(folder / "hf"), "HF_HUB_OFFLINE": "1", "NO_PROXY": "127.0.0.1"}
    arguments = ["--model", "local-completions", "--model_args", f"model=any,base_url={url}/v1/completions"]
    arguments += ["--tasks", ",".join(str(folder / f"{name}.yaml") for name in TASKS), "--batch_size", "4"]
    arguments += ["--log_samples", "--output_path", folder / "out"]
    result = subprocess.run([command, *arguments], cwd=folder, env=os.environ | offline, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()

    def responses(name):
        (path,) = (folder / "out").rglob(f"samples_{name}_*.jsonl")
        samples = map(json.loads, path.read_text("utf-8").splitlines())
        return [sample["filtered_resps"] for sample in sorted(samples, key=lambda sample: sample["doc_id"])]

    return {name: responses(name) for name in TASKS}


def test_the_harness_agrees_with_the_logits(smol, tmp_path):
    if not (command := shutil.which("lm_eval")):
        pytest.skip("lm_eval is not on the PATH")
    with serving(smol) as server:
        responses = evaluate(command, server.url, tmp_path)

    llm, greedy = LLM(smol), []
    for question, scores, written in zip(QUESTIONS, responses["choose"], responses["write"], strict=True):
        start = len(llm.tokenize(question["text"]))
        for choice, (score, is_greedy) in zip(question["choices"], scores, strict=True):
            ids = llm.tokenize(f"{question['text']} {choice}")
            logits = llm.logits(ids)[start - 1 : -1].astype(np.float64)
            logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
            assert float(score) == pytest.approx(logprobs[range(len(logits)), ids[start:]].sum(), abs=1e-9)
            greedy.append(logits.argmax(axis=1).tolist() == ids[start:])
            assert str(is_greedy) == str(greedy[-1])
        assert written == [llm.generate(question["text"], SamplingParams(8, stop=".")).text]
    assert set(greedy) == {False, True}
