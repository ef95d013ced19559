"""Record what commit 28c934d does, for the tests in this folder. Its output is never edited by hand.

git worktree add ../release 28c934d
PYTHONPATH=../release/.editable python tests/released/record_release.py ../release
"""

import inspect
import json
import os
import pkgutil
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import MagicMock

import released_interface as interface
from off_by_one import FAILING
from released_files import write_decoder
from released_logits import CASES, CORPUS, QUANTIZED, SAMPLES, SMOL_QUANTS, smol_results, tiny_hash
from safetensors.numpy import load_file, save_file

import tritspec
from tritspec.tools.formats.model import open_tokenizer
from tritspec.tools.server.app import create_app

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# The docs show these without their modules.
SHOWN = ["tools.conform.suite.replay_of", "backends.checkpoint.StoredTensor"]
RESULTS = [  # users read these, and never make one
    "tools.engine.results.Stats",
    "tools.engine.results.Logprob",
    "tools.diffusion.results.Diffused",
    "tools.diffusion.results.DiffusionStats",
]


def describe_interface(release):
    pages = [*release.glob("spec/*.md"), *release.glob("docs/*.md"), release / "README.md"]
    text = "\n".join(page.read_text("utf-8") for page in pages)
    names = {*tritspec.__all__, *SHOWN}
    names |= set(re.findall(r"`(?:tritspec\.)?((?:refimpl|backends|tools)(?:\.\w+)+)`", text))
    for module, imported in re.findall(r"from tritspec\.([\w.]+) import ([\w, ]+)", text):
        names |= {f"{module}.{name}" for name in imported.split(", ")}
    names = {f"tritspec.{name}" for name in names}

    shown = set(re.findall(r"[`.](\w+)[`(,]", text)) - set(dir(tuple))
    classes = [name for name in names if inspect.isclass(pkgutil.resolve_name(name))]
    classes += [f"tritspec.{name}" for name in RESULTS]
    members = {name: sorted(interface.attributes(name) & shown) for name in sorted(classes)}
    for name in classes:
        kind = pkgutil.resolve_name(name)
        methods = {*members[name], *getattr(kind, "__abstractmethods__", ())}
        names |= {f"{name}.{method}" for method in methods if inspect.isfunction(getattr(kind, method, None))}

    paths = create_app(MagicMock(), MagicMock(), "model", None).openapi()["paths"]
    return {
        "signatures": {name: interface.parameters(name) for name in sorted(names)},
        "attributes": {name: found for name, found in members.items() if found},
        "commands": interface.commands(),
        "routes": {path: sorted(methods) for path, methods in paths.items()},
    }


def write_samples(scratch):
    def run(*arguments):
        subprocess.run([sys.executable, "-P", "-m", "tritspec", *arguments], check=True, capture_output=True)

    shutil.rmtree(SAMPLES, ignore_errors=True)
    SAMPLES.mkdir()
    model = write_decoder(scratch, "llama", "F16", layers=1, tie_word_embeddings=True)
    # A few large weights make the quantiser choose its rotation, which the samples should hold.
    weights = load_file(model / "model.safetensors")
    for name, weight in weights.items():
        if name.endswith("_proj.weight"):
            weight[:, 5::64] *= 16
    save_file(weights, model / "model.safetensors")
    for quant in QUANTIZED:
        run("quantize", "-m", model, "--quant", quant, "-o", SAMPLES / quant)
    (scratch / "corpus.txt").write_bytes(CORPUS.encode())
    run("ngram", "build", "-m", model, "-f", scratch / "corpus.txt", "-o", SAMPLES / "corpus.ngram")


def write_replays(scratch):
    (package := scratch / "off_by_one-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: off_by_one\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[tritspec.backends]\noff_by_one = off_by_one:backend")
    path = os.pathsep.join([str(scratch), str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    for contract in FAILING:
        command = [sys.executable, "-P", "-m", "tritspec", "conform", "off_by_one", "--json"]
        command += ["--only", f"contract/{contract}"]
        report = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONPATH": path}).stdout
        [check] = json.loads(report)["checks"]
        shutil.copy(check["replay"].split()[-1], SAMPLES / f"{contract}.replay")


def describe_results(scratch):
    return {
        "tiny": {case: tiny_hash(case, Path(tempfile.mkdtemp(dir=scratch))) for case in CASES},
        "smol": {quant: smol_results(SMOL, quant) for quant in SMOL_QUANTS},
        "tokenizers": {"smol": open_tokenizer(SMOL).fingerprint},
    }


def save(name, sections):
    """Write JSON with one line for each entry, so that it can be read."""
    blocks = []
    for title, entries in sections.items():
        lines = ",\n".join(f"    {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        blocks.append(f'  "{title}": {{\n{lines}\n  }}')
    Path(__file__).with_name(name).write_text("{\n" + ",\n".join(blocks) + "\n}\n")


if __name__ == "__main__":
    release = Path(sys.argv[1])
    running = Path(tritspec.__file__).parent
    for file in release.glob("tools/**/*.py"):
        assert file.read_bytes() == (running / file.relative_to(release)).read_bytes(), "set PYTHONPATH"
    save("interface.json", describe_interface(release))
    with tempfile.TemporaryDirectory() as scratch:
        write_samples(Path(scratch))
        write_replays(Path(scratch))
        save("results.json", describe_results(Path(scratch)))
