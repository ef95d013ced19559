"""Replace, rewrite or cut a model file at a random moment of its load.

Each load must give the logits of one of the two models or an `Error`, and the cache must be right afterwards.

    PYTHONPATH=tests python tests/trials/changing_model.py [TRIALS] [SEED]
"""

import os
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

from tiny_models import write_folder, write_gguf

from tritspec import Error
from tritspec.backends.contract import ModelPlan
from tritspec.backends.registry import get_backend, load_models
from tritspec.refimpl.kv import chain
from tritspec.tools.formats.containers.pinned import PinnedFile
from tritspec.tools.formats.model import open_model


def rename_over(path, content):
    """As `rsync -t` does."""
    new = path.with_name("new")
    new.write_bytes(content)
    os.utime(new, ns=(0, path.stat().st_mtime_ns))
    new.replace(path)


def write_in_place(path, content):
    """As `cp -p` does, but with no moment at which the file is short."""
    modified = path.stat().st_mtime_ns
    with path.open("r+b") as file:
        file.write(content)
    os.utime(path, ns=(0, modified))


def cut(path, content):
    os.truncate(path, len(content) // 2)


def logits(model, backend="llvm", budget=None):
    plan = ModelPlan(open_model(model).checkpoint, 16)
    [loaded] = load_models(get_backend(backend), [plan], 1, memory_budget=budget)
    return loaded.step(chain([5, 6, 7])).logits.tobytes()


def load_while_changing(model, change, moment, **options):
    """Call `change` just before the read of that number. Return the logits or the error, and the reads."""
    reads = []
    read = PinnedFile.read

    def changing_read(*arguments):
        if len(reads) == moment:
            change()
        reads.append(arguments)
        return read(*arguments)

    with mock.patch.object(PinnedFile, "read", changing_read):
        try:
            return logits(model, **options), len(reads)
        except Error as error:
            return error, len(reads)


def trial(folder, rng):
    """Return which of "old", "new" and "error" the disturbed load gave."""
    is_gguf = rng.random() < 0.5
    model = folder / "model.gguf" if is_gguf else folder / "model"
    file = model if is_gguf else model / "model.safetensors"
    options = rng.choice([{}, {"budget": "100MB"}, {"backend": "numpy"}])
    change = rng.choice([rename_over, write_in_place, cut])

    contents = {}
    expected = {}
    for version in "new", "old":
        (write_gguf if is_gguf else write_folder)(model, seed=rng.randrange(2**32))
        contents[version] = file.read_bytes()
        # Another cache, so that the disturbed load has everything to do.
        with mock.patch.dict(os.environ, TRITSPEC_CACHE=str(folder / "other")):
            expected[version], reads = load_while_changing(model, None, None, backend="numpy")

    moment = rng.randrange(reads)
    outcome, _ = load_while_changing(model, lambda: change(file, contents["new"]), moment, **options)
    found = [version for version in expected if expected[version] == outcome]
    assert found or isinstance(outcome, Error), "the load mixed two models"
    for version in "new", "old":
        write_in_place(file, contents[version])
        assert logits(model) == expected[version], f"the cache does not hold the {version} model"
    return found[0] if found else "error"


def run(folder, trials, seed):
    rng = random.Random(seed)
    with mock.patch.dict(os.environ, TRITSPEC_CACHE=str(folder / "cache")):
        return Counter(trial(folder, rng) for _ in range(trials))


if __name__ == "__main__":
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 300
    first_seed = int(sys.argv[2]) if len(sys.argv) > 2 else 0
    with tempfile.TemporaryDirectory() as temporary:
        print(dict(run(Path(temporary), count, first_seed)))
