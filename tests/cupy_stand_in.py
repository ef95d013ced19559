"""As much of CuPy as the `cuda` backend calls, with this CPU for its GPU.

A launch runs the very LLVM module that the PTX was made from, in a loop over the threads, last first. Each
plain load and store must be aligned, and inside an array of that launch. Arrays have no arithmetic and no
indexing, either of which would make the real CuPy compile a kernel.
"""

import ctypes
import re
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import llvmlite.binding as llvm
import numpy as np
import pytest

from tritspec.backends.codegen import jit
from tritspec.backends.codegen.targets import Hardware
from tritspec.backends.cuda import device, thread

HOST = jit.best_target()
needs_halves = pytest.mark.skipif(not isinstance(HOST, Hardware), reason="this CPU has no float16 conversion")

_MODULES = {}  # the LLVM module behind each PTX text
_ACCESS = re.compile(r"^(  (?:%\S+ = load|store) (<.*?>|\w+)[^,]*, ptr )(%\S+), align (\d+)$", re.MULTILINE)
_RUNTIME = """
@ctaid = internal global i32 0
@ntid = internal global i32 0
@tid = internal global i32 0
@arrays = internal global ptr null  ; a fault flag, then (start, end) pairs, then null
@sink = internal global [16 x i8] zeroinitializer

define void @launch(i32 %blocks, i32 %size, ptr %arrays, PARAMETERS) {
entry:
  store i32 %size, ptr @ntid
  store ptr %arrays, ptr @arrays
  %threads = mul i32 %blocks, %size
  br label %next
next:
  %left = phi i32 [%threads, %entry], [%index, %next]
  %index = sub i32 %left, 1
  %block = udiv i32 %index, %size
  %thread = urem i32 %index, %size
  store i32 %block, ptr @ctaid
  store i32 %thread, ptr @tid
  call void @kernel(PARAMETERS)
  %more = icmp ne i32 %index, 0
  br i1 %more, label %next, label %done
done:
  ret void
}

define internal ptr @checked(ptr %at, ptr %after, i64 %alignment) {
entry:
  %faults = load ptr, ptr @arrays
  %first = getelementptr ptr, ptr %faults, i64 1
  %address = ptrtoint ptr %at to i64
  %mask = sub i64 %alignment, 1
  %low = and i64 %address, %mask
  %aligned = icmp eq i64 %low, 0
  br i1 %aligned, label %next, label %fault
next:
  %pair = phi ptr [%first, %entry], [%later, %try]
  %start = load ptr, ptr %pair
  %none = icmp eq ptr %start, null
  br i1 %none, label %fault, label %try
try:
  %second = getelementptr ptr, ptr %pair, i64 1
  %later = getelementptr ptr, ptr %pair, i64 2
  %end = load ptr, ptr %second
  %above = icmp uge ptr %at, %start
  %below = icmp ule ptr %after, %end
  %inside = and i1 %above, %below
  br i1 %inside, label %good, label %next
good:
  ret ptr %at
fault:
  store i64 1, ptr %faults
  ret ptr @sink
}

define internal i32 @dp4a(i32 %a, i32 %b, i32 %total) {
  %a8 = bitcast i32 %a to <4 x i8>
  %b8 = bitcast i32 %b to <4 x i8>
  %a32 = sext <4 x i8> %a8 to <4 x i32>
  %b32 = sext <4 x i8> %b8 to <4 x i32>
  %products = mul <4 x i32> %a32, %b32
  %dot = call i32 @llvm.vector.reduce.add.v4i32(<4 x i32> %products)
  %sum = add i32 %total, %dot
  ret i32 %sum
}
"""


class StandIn:
    """The `cupy` module. It notes each copy's size in bytes, and each PTX text that it loads."""

    def __init__(self, capability="90", largest_array=2**30):
        self.cuda = SimpleNamespace(Device=lambda: SimpleNamespace(compute_capability=capability))
        self.ndarray, self.largest_array = Array, largest_array
        self.uploads, self.downloads, self.loaded = [], [], []

    def install(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "cupy", self)
        monkeypatch.setattr(device, "ptx", _remembered_ptx)
        return self

    def empty(self, shape, dtype):
        array = np.empty(shape, dtype)
        if array.nbytes > self.largest_array:
            raise MemoryError  # the base of CuPy's OutOfMemoryError
        array.reshape(-1).view(np.uint8)[:] = 0x7B  # large numbers, which show if they are ever used
        return Array(self, array)

    def RawModule(self, *, path):
        self.loaded.append(text := Path(path).read_text())
        return SimpleNamespace(get_function={re.search(r"\.entry (\w+)", text)[1]: _Kernel(text)}.__getitem__)


class Array:
    def __init__(self, cupy, host):
        self._cupy, self.host, self.data = cupy, host, _Memory(host.reshape(-1).view(np.uint8))
        for name in "shape", "size", "dtype", "itemsize", "nbytes", "flags":
            setattr(self, name, getattr(host, name))

    def __len__(self):
        return len(self.host)

    def reshape(self, *shape):
        return Array(self._cupy, self.host.reshape(*shape))

    def set(self, array):
        assert (type(array), array.dtype, array.shape) == (np.ndarray, self.dtype, self.shape)
        self._cupy.uploads.append(self.nbytes)
        self.host[...] = array

    def get(self):
        self._cupy.downloads.append(self.nbytes)
        return self.host.copy()


class _Memory:
    def __init__(self, raw):
        self._raw = raw

    def copy_from_device_async(self, source, size):
        assert size <= min(len(self._raw), len(source._raw))
        self._raw[:size] = source._raw[:size]


class _Kernel:
    def __init__(self, ptx):
        self._engine, self._types = _compile(_MODULES[ptx])

    def __call__(self, grid, block, args):
        [blocks], [size] = grid, block
        assert 0 < blocks < 2**31
        assert 0 < size <= 1024
        assert [type(argument) for argument in args] == self._types
        hosts = [argument.host for argument in args if isinstance(argument, Array)]
        ends = [end for host in hosts for end in (host.ctypes.data, host.ctypes.data + host.nbytes)]
        arrays = np.array([0, *ends, 0], np.int64)
        launch = ctypes.CFUNCTYPE(None)(self._engine.get_function_address("launch"))
        launch(blocks, size, ctypes.c_void_p(arrays.ctypes.data), *map(_c_value, args))
        assert not arrays[0], "a thread's access was unaligned, or outside the launch's arrays"


def _c_value(argument):
    if isinstance(argument, Array):
        return ctypes.c_void_p(argument.host.ctypes.data)
    return np.ctypeslib.as_ctypes_type(argument.dtype)(argument)


@cache
def _remembered_ptx(module):
    _MODULES[text := thread.ptx(module)] = module
    return text


@cache
def _compile(module):
    """The module for this CPU, with every access checked, and the types of its parameters."""

    def check(access):
        before, kind, at, alignment = access.groups()
        end, safe = f"%end{access.start()}", f"%safe{access.start()}"
        return (
            f"  {end} = getelementptr {kind}, ptr {at}, i64 1\n"
            f"  {safe} = call ptr @checked(ptr {at}, ptr {end}, i64 {alignment})\n"
            f"{before}{safe}, align 1"
        )

    text = _ACCESS.sub(check, str(jit.optimized(module, jit.bare_machine(thread.GPU))))
    text = re.sub(r"^(target|declare .*@llvm\.nvvm).*$|ptx_kernel", "", text, flags=re.MULTILINE)
    text = re.sub(r"call i32 @llvm\.nvvm\.read\.ptx\.sreg\.(\w+)\.x\(\)", r"load i32, ptr @\1", text)
    parameters = re.search(r"@kernel\((.*)\)", text)[1]
    parsed = llvm.parse_assembly(
        text.replace("@llvm.nvvm.idp4a.s.s", "@dp4a") + _RUNTIME.replace("PARAMETERS", parameters)
    )
    parsed.verify()
    features = ",".join(f"+{feature}" for feature in HOST.features)
    machine = llvm.Target.from_default_triple().create_target_machine(features=features, opt=1, jit=True)
    engine = llvm.create_mcjit_compiler(parsed, machine)
    engine.finalize_object()
    types = {"ptr": Array, "i64": np.int64, "float": np.float32}
    return engine, [types[parameter.split()[0]] for parameter in parameters.split(", ")]
