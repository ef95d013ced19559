"""The weight cache gives the model that the files hold, keeps one copy of it, and stays within its limit."""

import functools
import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
from tiny_models import write_folder, write_gguf
from tiny_ternary import edit_quantization, write_bitnet
from trials import changing_model
from trials.changing_model import rename_over, write_in_place

from tritspec import Error
from tritspec.backends import cache
from tritspec.backends.checkpoint import Checkpoint, no_progress, weights_digest
from tritspec.backends.codegen.repack import Image, load_weights
from tritspec.backends.llvm.runtime.weight_file import WeightFile
from tritspec.tools.formats.containers import pinned
from tritspec.tools.formats.containers.gguf import read_gguf
from tritspec.tools.formats.model import open_model

PANEL = 16


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITSPEC_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def bytes_read(monkeypatch):
    """The size of each read of a model file."""
    sizes = []
    read = pinned.PinnedFile.read
    monkeypatch.setattr(pinned.PinnedFile, "read", lambda *given: sizes.append(given[2]) or read(*given))
    return sizes


def packed(checkpoint, progress=no_progress, beside=()):
    weights = load_weights(checkpoint, PANEL, 2, progress, beside)
    return b"".join(getattr(weight, "panels", weight).tobytes() for weight in weights.values())


def uncached(checkpoint):
    return packed(replace(checkpoint, fingerprint=None))


def is_repacked(checkpoint, **options):
    tasks = []
    packed(checkpoint, lambda task, *_: tasks.append(task), **options)
    return "Repacking weights" in tasks


def opened(path, **options):
    return open_model(path, **options).checkpoint


def with_one_weight_changed(path):
    content = bytearray(path.read_bytes())
    content[read_gguf(path)[1][-1].end - 1] ^= 1  # where none of the note's samples reaches
    return content


def with_tensor(checkpoint, name, **changes):
    tensors = {**checkpoint.tensors, name: replace(checkpoint.tensors[name], **changes)}
    return replace(checkpoint, tensors=tensors)


@pytest.mark.parametrize("change", [rename_over, write_in_place])
def test_a_file_of_the_same_size_and_time_is_another_model(tmp_path, change):
    path = write_gguf(tmp_path / "m.gguf")
    before = packed(opened(path))
    change(path, with_one_weight_changed(path))
    assert packed(opened(path)) == uncached(opened(path)) != before


@pytest.mark.parametrize("tick", [pinned.SECOND // 100, 2 * pinned.SECOND])
def test_a_change_within_one_tick_of_the_file_systems_clock_is_seen(tmp_path, monkeypatch, tick):
    now = 1000 * pinned.SECOND + (tick if tick < pinned.SECOND else 0)
    path = write_gguf(tmp_path / "m.gguf")
    changed = with_one_weight_changed(path)
    written = now
    real_stamp = pinned.Stamp.of

    class Clock:
        """Time passes only while the code sleeps."""

        def time_ns(self):
            return now

        def sleep(self, seconds):
            nonlocal now
            now += round(seconds * pinned.SECOND)

    def coarse_stamp(file):
        return real_stamp(file)._replace(modified=0, changed=written - written % tick)

    monkeypatch.setattr(pinned, "time", Clock())
    monkeypatch.setattr(pinned.Stamp, "of", coarse_stamp)
    before = packed(opened(path))
    write_in_place(path, changed)
    written = now
    assert packed(opened(path)) != before


def test_a_write_that_is_still_under_way_is_seen(tmp_path, monkeypatch):
    """One call of `write` sets the times as it starts, and no more as its bytes arrive."""
    path = write_gguf(tmp_path / "m.gguf")
    changed = with_one_weight_changed(path)
    with path.open("rb") as file:
        stamp = pinned.Stamp.of(file)
    monkeypatch.setattr(pinned.Stamp, "of", lambda file: stamp)
    with pytest.raises(Error, match="changed while it was being read"):
        pinned.PinnedFile(path).digest(lambda *_: write_in_place(path, changed))


def test_files_with_one_stamp_are_told_apart(tmp_path, monkeypatch):
    """As are those of two read-only images that are mounted in turn."""
    paths = [write_gguf(tmp_path / f"{seed}.gguf", seed=seed) for seed in range(2)]
    monkeypatch.setattr(pinned.Stamp, "of", lambda file: pinned.Stamp(1, 1, paths[0].stat().st_size, 0, 0))
    assert packed(opened(paths[0])) != packed(opened(paths[1]))


def test_a_file_that_changes_during_its_load_gives_one_model_or_an_error(tmp_path):
    outcomes = changing_model.run(tmp_path, trials=8, seed=0)
    assert outcomes["error"]


def test_one_content_has_one_copy(tmp_path, folder):
    path = write_folder(tmp_path / "model")
    assert is_repacked(opened(path))
    os.utime(path / "model.safetensors", (1, 1))
    assert not is_repacked(opened(path))
    moved = path.rename(tmp_path / "moved")
    assert not is_repacked(opened(moved))
    assert not is_repacked(opened(shutil.copytree(moved, path), quant="q8_0"))
    assert len(list(folder.glob("weights/*"))) == 1


def test_a_warm_start_reads_only_the_header(tmp_path, bytes_read):
    path = write_folder(tmp_path / "model")
    packed(opened(path))
    header = int.from_bytes((path / "model.safetensors").read_bytes()[:8], "little")
    bytes_read.clear()
    checkpoint = opened(path)
    packed(checkpoint)
    weights_digest(checkpoint)
    assert sum(bytes_read) < header + 100


def test_the_fingerprint_follows_the_weights_and_their_meaning(tmp_path):
    path = write_folder(tmp_path / "model")
    checkpoints = [opened(path), opened(path, quant="q4_0"), opened(path, quant="none")]
    checkpoints.append(replace(checkpoints[0], config=replace(checkpoints[0].config, norm_epsilon=1.0)))
    fingerprints = [checkpoint.fingerprint for checkpoint in checkpoints]
    fingerprints.append(opened(write_folder(path, seed=1)).fingerprint)
    for linear_class in "bitlinear", "autobitlinear":  # one divides by the scale, and the other multiplies
        bitnet = write_bitnet(tmp_path / "bitnet")
        edit_quantization(bitnet, linear_class=linear_class)
        fingerprints += [opened(bitnet, inputs=inputs).fingerprint for inputs in ("int8", "float")]
    assert None not in fingerprints
    assert len(set(fingerprints)) == len(fingerprints)


def other_read(checkpoint):
    return with_tensor(checkpoint, "0.up", read=lambda *rows: checkpoint.tensors["0.gate"].read(*rows))


def wrapped_read(checkpoint):
    read = functools.wraps(checkpoint.tensors["0.up"].read)(other_read(checkpoint).tensors["0.up"].read)
    return with_tensor(checkpoint, "0.up", read=read)


def borrowed_tensor(checkpoint):
    return replace(checkpoint, tensors={**checkpoint.tensors, "0.up": checkpoint.tensors["1.up"]})


def copied_fingerprint(checkpoint):
    return Checkpoint(checkpoint.config, other_read(checkpoint).tensors, checkpoint.fingerprint)


def assigned_tensor(checkpoint):
    assert checkpoint.fingerprint
    checkpoint.tensors["0.up"] = checkpoint.tensors["1.up"]
    return checkpoint


@pytest.mark.parametrize("real_first", [False, True])
@pytest.mark.parametrize(
    "edit", [other_read, wrapped_read, borrowed_tensor, copied_fingerprint, assigned_tensor]
)
def test_an_experiment_and_the_real_model_never_share_an_entry(tiny, edit, real_first):
    real = opened(tiny)
    experiment = edit(opened(tiny))
    assert experiment.fingerprint != real.fingerprint
    assert weights_digest(experiment) != weights_digest(real)
    for checkpoint in (real, experiment) if real_first else (experiment, real):
        assert packed(checkpoint) == uncached(checkpoint)


def test_a_program_may_vouch_for_its_own_tensors(tiny):
    own = other_read(opened(tiny))
    assert own.fingerprint is None
    assert is_repacked(own)
    assert is_repacked(own)
    vouched = Checkpoint(own.config, own.tensors, "mine")
    assert vouched.fingerprint == "mine"
    assert is_repacked(vouched)
    assert not is_repacked(vouched)
    assert replace(vouched, tensors=wrapped_read(own).tensors).fingerprint is None
    assert replace(opened(tiny), fingerprint=None).fingerprint is None


@pytest.fixture
def three(tmp_path, monkeypatch):
    """Three models, and a cache that has room for two."""
    models = [opened(write_gguf(tmp_path / f"{seed}.gguf", seed=seed)) for seed in range(3)]
    monkeypatch.setenv("TRITSPEC_CACHE_LIMIT", str(Image(models[0], PANEL).size * 5 // 2))
    return models


def test_the_least_recently_used_weights_are_evicted(three):
    first, second, third = three
    assert [is_repacked(model) for model in (first, second, first, third)] == [True, True, False, True]
    assert [is_repacked(model) for model in (first, third, second)] == [False, False, True]
    assert len(cache.stored_entries("weights")) == 2


def test_models_that_load_together_stay_even_beyond_the_limit(three, monkeypatch):
    monkeypatch.setenv("TRITSPEC_CACHE_LIMIT", "0")
    packed(three[2])
    pair = three[:2]
    assert [is_repacked(model, beside=pair) for model in pair * 2] == [True, True, False, False]
    assert len(cache.stored_entries("weights")) == 2


@pytest.mark.skipif(sys.platform == "win32", reason="Windows removes no open file")
def test_use_and_eviction_do_not_disturb_a_streaming_model(three):
    image = Image(three[0], PANEL)
    file = WeightFile(image, 1, 10**8, no_progress)
    for model in three:
        packed(model)
    assert not image.entry.path.exists()
    streamed = np.empty(image.size, np.uint8)
    file.read(0, streamed)
    assert streamed.tobytes() == b"".join(image.make(1, no_progress))


def test_a_streamed_image_that_is_evicted_as_it_is_stored_is_made_again(tiny, monkeypatch):
    image = Image(opened(tiny), PANEL)
    store = image.entry.store
    monkeypatch.setattr(image.entry, "store", lambda *given: (store(*given), image.entry.path.unlink()))
    streamed = np.empty(image.size, np.uint8)
    WeightFile(image, 1, 10**8, no_progress).read(0, streamed)
    assert streamed.tobytes() == b"".join(image.make(1, no_progress))


@pytest.mark.parametrize(("kind", "limit"), [("weights", 32e9), ("code", 256e6), ("notes", 16e6)])
def test_old_entries_count_towards_the_limits_and_other_files_are_left_alone(folder, kind, limit):
    (folder / kind).mkdir(parents=True)
    names = ["mine.bin", "a" * 32, "linear_" + "b" * 32]
    for age, name in enumerate(reversed(names), 1):
        with (folder / kind / name).open("wb") as sparse:
            sparse.truncate(int(limit) // 2)
        os.utime(folder / kind / name, (time.time() - 100 * age,) * 2)
    cache.Entry(kind, "c" * 32, "key").write(memoryview(b"payload"))
    assert {path.name for path in (folder / kind).iterdir()} == {names[0], names[2], "c" * 32}


def test_a_limit_that_is_no_size_is_refused(tiny, monkeypatch):
    monkeypatch.setenv("TRITSPEC_CACHE_LIMIT", "plenty")
    with pytest.raises(Error, match="TRITSPEC_CACHE_LIMIT is 'plenty': set it to a size"):
        packed(opened(tiny))


def test_new_source_replaces_an_entry(tiny, folder, monkeypatch):
    packed(opened(tiny))
    monkeypatch.setattr("tritspec.backends.codegen.repack.WEIGHT_SOURCE", "edited")
    assert is_repacked(opened(tiny))
    assert len(list(folder.glob("weights/*"))) == 1


def test_the_source_digest_reaches_into_subfolders_and_must_cover_something(tmp_path):
    with pytest.raises(Error, match="holds no Python source"):
        cache.source_digest(tmp_path)
    nested = tmp_path / "llvm" / "kernels" / "linear.py"
    nested.parent.mkdir(parents=True)
    nested.write_text("TILE = 4")
    before = cache.source_digest(tmp_path)
    nested.write_text("TILE = 8")
    assert cache.source_digest(tmp_path) != before


@pytest.mark.parametrize(
    ("package", "folders"),
    [("backends.llvm", cache.CODE_FOLDERS), ("tools.formats", (*cache.CODE_FOLDERS, cache.READER_FOLDER))],
)
def test_the_keys_cover_every_module_that_emitters_and_readers_import(package, folders):
    script = f"""
import importlib, pkgutil, sys, tritspec.{package} as package
for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
    importlib.import_module(module.name)
for name, module in list(sys.modules.items()):
    if name.startswith("tritspec.") and name != "tritspec.tools":
        print(module.__file__)
"""
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    covered = [name for folder in folders for name in cache.source_files(cache.PACKAGE / folder)]
    assert len(imported) > 30
    assert set(map(os.path.realpath, imported)) <= set(map(os.path.realpath, covered))
