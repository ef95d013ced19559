"""Choosing an Arm target, and what its assembly must hold. None of this needs an Arm CPU."""

import re
from types import SimpleNamespace

import pytest

from tritspec import Error
from tritspec.backends.codegen import arm, jit
from tritspec.backends.codegen.call import Call
from tritspec.backends.codegen.targets import TARGETS
from tritspec.backends.llvm.kernels import linear
from tritspec.backends.llvm.runtime import workers
from tritspec.backends.registry import get_backend
from tritspec.refimpl.weights import LAYOUTS

OLD_CORE = "processor\t: 0\nFeatures\t: fp asimd evtstrm crc32 cpuid\nCPU part\t: 0xd08\n\n"
NEW_CORE = "processor\t: 1\nFeatures\t: fp asimd atomics asimdhp asimddp\nCPU part\t: 0xd0b\n\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [(NEW_CORE * 4, True), (OLD_CORE * 4, False), (NEW_CORE + OLD_CORE, False), ("", False), (None, False)],
    ids=["new", "old", "mixed", "empty", "missing"],
)
def test_linux_needs_the_dot_product_on_every_core(tmp_path, text, expected):
    if text is not None:
        (tmp_path / "cpuinfo").write_text(text)
    assert arm.every_core_has("asimddp", tmp_path / "cpuinfo") == expected


@pytest.mark.parametrize("present", [False, True])
@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_other_systems_are_asked_by_name(monkeypatch, platform, present):
    def sysctlbyname(name, value, *rest):
        if name == b"hw.optional.arm.FEAT_DotProd" or (present and name == b"hw.optional.arm.FEAT_I8MM"):
            value._obj.value = 1

    system = SimpleNamespace(
        sysctlbyname=sysctlbyname, IsProcessorFeaturePresent={43: 1, 66: int(present)}.get
    )
    monkeypatch.setattr(arm, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(arm.ctypes, "CDLL", lambda _: system)
    monkeypatch.setattr(arm.ctypes, "windll", SimpleNamespace(kernel32=system), raising=False)
    assert arm.arm_features() == {"neon": True, "dotprod": True, "i8mm": present}


@pytest.mark.parametrize("triple", ["aarch64-unknown-linux-gnu", "arm64-apple-darwin24.0.0"])
def test_an_arm_cpu_gets_the_best_target_that_it_runs(monkeypatch, triple):
    features = {"neon": True, "dotprod": True, "i8mm": True}
    monkeypatch.setattr(jit.llvm, "get_process_triple", lambda: triple)
    monkeypatch.setattr(jit, "arm_features", lambda: features)
    monkeypatch.setattr(jit, "host_features", jit.host_features.__wrapped__)
    assert get_backend().name == "llvm:i8mm"
    features["i8mm"] = False
    assert get_backend().name == "llvm:neondot"
    features["dotprod"] = False
    assert get_backend().name == "llvm:neon"
    with pytest.raises(Error, match="llvm:neondot cannot run here: this CPU lacks dotprod"):
        get_backend("llvm:neondot")


def instructions(target, call):
    return set(re.findall(r"^\t([a-z]\w*)", jit.assembly(TARGETS[target], call), re.MULTILINE))


@pytest.mark.parametrize(
    ("target", "wanted"), [("i8mm", {"smmla", "sdot"}), ("neondot", {"sdot"}), ("neon", {"smull", "sadalp"})]
)
def test_the_product_uses_its_instructions_and_fuses_nothing(target, wanted):
    used = instructions(target, Call(linear._emit_linear, format=LAYOUTS["q4_0"], only_height=3))
    assert used & {"smmla", "sdot", "smull", "sadalp", "fmla", "fmadd"} == wanted


@pytest.mark.parametrize("emitter", [workers.emit_lead, workers.emit_serve])
def test_every_atomic_of_the_pool_is_ordered(emitter):
    """qemu keeps its host's stronger order, so running the pool there cannot show this."""
    used = instructions("neon", Call(emitter))
    assert used & {"ldar", "ldaxr", "stlxr", "ldapr", "ldxr", "stxr"} == {"ldar", "ldaxr", "stlxr"}
