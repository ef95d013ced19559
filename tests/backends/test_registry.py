import sys

import pytest
from tiny_models import write_folder

from tritspec import Error
from tritspec.backends.contract import Backend, ModelPlan
from tritspec.backends.registry import BUILT_IN, backend_names, get_backend, load_models
from tritspec.refimpl.kv import chain
from tritspec.tools.conform.compare import assert_same_bits
from tritspec.tools.conform.models import tiny_model
from tritspec.tools.formats.model import open_model

PLUGIN = """
from tritspec import Error
from tritspec.backends.contract import Backend

shapes = []

def add(x, y):
    shapes.append(x.shape)
    return y + x

def make():
    return Backend("outside", {"add": add})

def unfit():
    raise Error("this machine has no abacus")
"""
ENTRIES = """
[tritspec.backends]
outside = outside_plugin:make
unfit = outside_plugin:unfit
numpy = outside_plugin:make
missing = no_such_module:make
not_a_backend = builtins:dict
"""


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """A package on the path, laid out as pip would install it."""
    info = tmp_path / "outside_plugin-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: outside-plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(ENTRIES)
    (tmp_path / "outside_plugin.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("outside_plugin", None)


def test_a_model_runs_through_an_outside_backends_one_kernel(plugin, tmp_path):
    plan = ModelPlan(open_model(write_folder(tmp_path / "model")).checkpoint, context=8)
    [outside], [reference] = (load_models(get_backend(name), [plan]) for name in ("outside", "numpy"))
    assert_same_bits(outside.step(chain([5, 6, 7])).logits, reference.step(chain([5, 6, 7])).logits)
    assert sys.modules["outside_plugin"].shapes == [(3, 64)] * 4  # two residuals in each of two layers


def test_names_are_listed_once_without_importing_anything(plugin):
    names = backend_names()
    assert names[: len(BUILT_IN)] == list(BUILT_IN)
    assert (names.count("outside"), names.count("numpy")) == (1, 1)
    assert "outside_plugin" not in sys.modules


def test_an_entry_cannot_replace_a_built_in_name(plugin):
    assert get_backend("numpy") == Backend("numpy")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("abacus", "unknown backend 'abacus'; choose one of llvm, .*numpy, .*outside"),
        ("llvm:z80", "unknown backend 'llvm:z80'"),
        ("missing", "backend missing did not load: No module named 'no_such_module'"),
        ("not_a_backend", "must be a function that returns a Backend"),
        ("unfit", "this machine has no abacus"),
    ],
)
def test_a_backend_that_cannot_run_says_why(plugin, name, message):
    with pytest.raises(Error, match=message):
        get_backend(name)


def test_only_the_default_falls_back_to_numpy(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "tritspec.backends.llvm.backend", None)
    with pytest.raises(Error, match="backend llvm needs llvmlite"):
        get_backend("llvm")
    assert get_backend().name == "numpy"
    assert "using the slow numpy backend" in caplog.text


def test_a_loader_gets_the_plans_the_threads_and_the_progress():
    backend = Backend("whole", loader=lambda *arguments: list(arguments))
    plans = [tiny_model("llama").plan, tiny_model("qwen2").plan]
    assert load_models(backend, plans, 3, print) == [plans, 3, print]


def test_an_unknown_kernel_is_refused():
    with pytest.raises(Error, match=r"registers 'matmul'; the kernels are .*linear"):
        Backend("typo", {"matmul": print})


def test_prepare_needs_a_linear():
    with pytest.raises(Error, match="must register a linear"):
        Backend("half", prepare=print)
