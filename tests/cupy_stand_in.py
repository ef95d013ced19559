"""As much of CuPy as the `cuda` backend calls, with this CPU for its GPU.

A launch runs the very LLVM module that the PTX would be made from. Each thread is a coroutine that runs from
one barrier to the next, in rising order in one block and falling order in the next, so a missing barrier
shows. Each plain load and store must be aligned, and inside shared memory or an array of that launch. Arrays
have no arithmetic and no indexing, either of which would make the real CuPy compile a kernel.
"""

import ctypes
import itertools
import math
import re
import sys
import weakref
from contextlib import AbstractContextManager
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import llvmlite.binding as llvm
import numpy as np
import pytest

from tritspec.backends.codegen import jit
from tritspec.backends.codegen.targets import Hardware
from tritspec.backends.cuda import device, program, thread
from tritspec.backends.cuda.kernels import attention, linear

HOST = jit.best_target()
needs_halves = pytest.mark.skipif(not isinstance(HOST, Hardware), reason="this CPU has no float16 conversion")

# Small blocks and tiles compile several times faster, and make even a tiny input take several rounds.
_SMALL_BLOCKS = {
    program: {"ROW_THREADS": 64},
    linear: {"TILES": {2: 64}, "FEWEST_THREADS": 64, "TABLE_SIZE": 2048},
    attention: {"SCORE_THREADS": 32, "SCORE_BLOCKS": 16, "MIX_THREADS": 64},
}
_ACCESS = re.compile(
    r"^(  (?:%\S+ = load|store) (<.*?>|\w+)(?: <.*?>|[^,])*, ptr )(?!@)(.+), align (\d+)$", re.MULTILINE
)
_FRAME_BYTES = 8192  # of one thread's coroutine
_FRAMES = np.empty(1024 * _FRAME_BYTES + 64, np.uint8)

_START = """
  %id = call token @llvm.coro.id(i32 0, ptr null, ptr null, ptr null)
  %frame_bytes = call i64 @llvm.coro.size.i64()
  call void @check_frame(i64 %frame_bytes)
  %handle = call ptr @llvm.coro.begin(token %id, ptr %frame)
"""
_WAIT = """
  %state{0} = call i8 @llvm.coro.suspend(token none, i1 false)
  switch i8 %state{0}, label %leave [i8 0, label %resumed{0}]
resumed{0}:
"""
_END = """
  call void @finish()
  br label %leave
leave:
  call void @llvm.coro.end(ptr %handle, i1 false, token none)
  ret void
"""
_RUNTIME = """
@ctaid = internal global i32 0
@tid = internal global i32 0
@finished = internal global i32 0  ; threads of this block
@registers = internal global [1024 x i32] zeroinitializer  ; what each thread offers to a shuffle
@arrays = internal global ptr null  ; a fault flag, then (start, end) pairs, then null
@sink = internal global [256 x i8] zeroinitializer

define void @launch(i32 %blocks, i32 %threads, ptr %arrays, ptr %frames, PARAMETERS) {
entry:
  store ptr %arrays, ptr @arrays
  %shared_start = getelementptr ptr, ptr %arrays, i64 1
  %shared_end = getelementptr ptr, ptr %arrays, i64 2
  store ptr @shared, ptr %shared_start
  store ptr getelementptr (i8, ptr @shared, i64 SHARED_BYTES), ptr %shared_end
  %last = sub i32 %threads, 1
  br label %block
block:
  %left = phi i32 [%blocks, %entry], [%index, %block_done]
  %index = sub i32 %left, 1
  %falling = trunc i32 %index to i1
  %flip = select i1 %falling, i32 %last, i32 0
  store i32 %index, ptr @ctaid
  store i32 0, ptr @finished
  call void @llvm.memset.p0.i64(ptr @shared, i8 123, i64 SHARED_BYTES, i1 false)
  br label %pass
pass:
  %started = phi i1 [false, %block], [true, %pass_done]
  br label %turn
turn:
  %count = phi i32 [0, %pass], [%following, %turn_done]
  %thread = xor i32 %count, %flip
  store i32 %thread, ptr @tid
  %frame = getelementptr [FRAME_BYTES x i8], ptr %frames, i32 %thread
  br i1 %started, label %resume, label %start
start:
  call void @kernel(ptr %frame, PARAMETERS)
  br label %turn_done
resume:
  call void @llvm.coro.resume(ptr %frame)
  br label %turn_done
turn_done:
  %following = add i32 %count, 1
  %more_threads = icmp ne i32 %following, %threads
  br i1 %more_threads, label %turn, label %pass_done
pass_done:
  %finished = load i32, ptr @finished
  %all_wait = icmp eq i32 %finished, 0
  br i1 %all_wait, label %pass, label %block_done
block_done:
  %diverged = icmp ne i32 %finished, %threads
  call void @fault_if(i1 %diverged, i64 2)
  %more_blocks = icmp ne i32 %index, 0
  br i1 %more_blocks, label %block, label %done
done:
  ret void
}

define internal void @finish() {
  %before = load i32, ptr @finished
  %after = add i32 %before, 1
  store i32 %after, ptr @finished
  ret void
}

define internal void @fault_if(i1 %faulty, i64 %fault) {
  %flag = load ptr, ptr @arrays
  %before = load i64, ptr %flag
  %after = select i1 %faulty, i64 %fault, i64 %before
  store i64 %after, ptr %flag
  ret void
}

define internal void @check_frame(i64 %bytes) {
  %too_large = icmp ugt i64 %bytes, FRAME_BYTES
  call void @fault_if(i1 %too_large, i64 3)
  ret void
}

define internal void @offer(i32 %value) {
  %thread = load i32, ptr @tid
  %own = getelementptr i32, ptr @registers, i32 %thread
  store i32 %value, ptr %own
  ret void
}

define internal i32 @fetch(i32 %distance) {
  %thread = load i32, ptr @tid
  %within_a_warp = and i32 %distance, 31
  %other = xor i32 %thread, %within_a_warp
  %theirs = getelementptr i32, ptr @registers, i32 %other
  %value = load i32, ptr %theirs
  ret i32 %value
}

define internal i32 @prmt(i32 %low, i32 %high, i32 %choices) {
  %words = insertelement <2 x i32> poison, i32 %low, i32 0
  %both = insertelement <2 x i32> %words, i32 %high, i32 1
  %bytes = bitcast <2 x i32> %both to i64
  %one = insertelement <1 x i64> poison, i64 %bytes, i32 0
  %copies = shufflevector <1 x i64> %one, <1 x i64> poison, <4 x i32> zeroinitializer
  %nibbles = trunc i32 %choices to i16
  %four = bitcast i16 %nibbles to <4 x i4>
  %numbers = zext <4 x i4> %four to <4 x i64>
  %shifts = shl <4 x i64> %numbers, splat (i64 3)
  %shifted = lshr <4 x i64> %copies, %shifts
  %picked = trunc <4 x i64> %shifted to <4 x i8>
  %result = bitcast <4 x i8> %picked to i32
  ret i32 %result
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
_FAULTS = {
    1: "a thread's access was unaligned, or outside the launch's arrays",
    2: "some threads of a block missed a barrier",
    3: "a thread's variables do not fit the stand-in's frame",
}


class StandIn:
    """The `cupy` module. It notes each copy's size in bytes, each module that it loads, and each launch."""

    def __init__(self, capability="90"):
        self.cuda = SimpleNamespace(
            Device=lambda: SimpleNamespace(compute_capability=capability),
            Stream=lambda *, non_blocking: _Stream(self),
            alloc_pinned_memory=bytearray,
        )
        self.ndarray, self.arrays_left = Array, math.inf
        self.uploads, self.downloads, self.loaded, self.launches = [], [], [], []
        self.capturing = None

    def install(self, monkeypatch, *, small_blocks=True):
        monkeypatch.setitem(sys.modules, "cupy", self)
        monkeypatch.setattr(device, "ptx", lambda module: module)
        monkeypatch.setattr(device, "build", _build)
        for module, constants in _SMALL_BLOCKS.items() if small_blocks else ():
            for name, value in constants.items():
                monkeypatch.setattr(module, name, value)
        return self

    def empty(self, shape, dtype):
        size = math.prod(shape) * np.dtype(dtype).itemsize
        self.arrays_left -= 1
        if self.arrays_left < 0:
            raise MemoryError  # the base of CuPy's OutOfMemoryError
        raw = np.full(size + 64, 0x7B, np.uint8)  # large numbers, which show if they are ever used
        return Array(shape, dtype, _Memory(self, raw[-raw.ctypes.data % 64 :][:size]))

    def RawModule(self, *, path):
        self.loaded.append(text := Path(path).read_text())
        functions = {re.search(r'ptx_kernel void @"(\w+)"', text)[1]: _Kernel(self, text)}
        return SimpleNamespace(get_function=functions.__getitem__)


class Array:
    def __init__(self, shape, dtype, memptr):
        self.data = memptr
        self.host = memptr.raw[: math.prod(shape) * np.dtype(dtype).itemsize].view(dtype).reshape(shape)
        for name in "shape", "size", "dtype", "itemsize", "nbytes", "flags":
            setattr(self, name, getattr(self.host, name))

    def __len__(self):
        return len(self.host)

    def set(self, array):
        assert (type(array), array.dtype, array.shape) == (np.ndarray, self.dtype, self.shape)
        self.data.cupy.uploads.append(self.nbytes)
        self.host[...] = array

    def get(self, *, out):
        assert (type(out), out.dtype, out.shape) == (np.ndarray, self.dtype, self.shape)
        self.data.cupy.downloads.append(self.nbytes)
        out[...] = self.host
        return out


class _Memory:
    def __init__(self, cupy, raw):
        self.cupy, self.raw = cupy, raw

    def __add__(self, offset):
        return _Memory(self.cupy, self.raw[offset:])

    def copy_from_device_async(self, source, size):
        assert size <= min(len(self.raw), len(source.raw))
        self.raw[:size] = source.raw[:size]


class _Stream(AbstractContextManager):
    def __init__(self, cupy):
        self._cupy = cupy

    def __exit__(self, *exception):
        pass

    def begin_capture(self):
        self._cupy.capturing = []

    def end_capture(self):
        launches, self._cupy.capturing = self._cupy.capturing, None
        return SimpleNamespace(launch=lambda: [launch() for launch in launches])


class _Kernel:
    def __init__(self, cupy, module):
        self._cupy = cupy
        self._engine, self._types = _compile(module)
        self._threads = int(re.search(r'"maxntidx", i32 (\d+)', module)[1])

    def __call__(self, grid, block, args):
        """Like a real graph, a captured launch has only the addresses of its arrays."""
        [blocks], [threads] = grid, block
        assert 0 < blocks < 2**31
        assert threads == self._threads <= 1024
        assert [type(argument) for argument in args] == self._types
        hosts = [argument.host for argument in args if isinstance(argument, Array)]
        owners = [weakref.ref(host.base) for host in hosts]
        ends = [end for host in hosts for end in (host.ctypes.data, host.ctypes.data + host.nbytes)]
        launch = partial(self._launch, blocks, owners, ends, [_c_value(argument) for argument in args])
        if self._cupy.capturing is None:
            launch()
        else:
            self._cupy.capturing.append(launch)

    def _launch(self, blocks, owners, ends, values):
        assert all(owner() is not None for owner in owners), "a graph outlived one of its arrays"
        self._cupy.launches.append(blocks)
        arrays = np.array([0, 0, 0, *ends, 0], np.int64)  # the first pair is for shared memory
        addresses = arrays.ctypes.data, _FRAMES.ctypes.data + -_FRAMES.ctypes.data % 64
        launch = ctypes.PYFUNCTYPE(None)(self._engine.get_function_address("launch"))
        launch(blocks, self._threads, *map(ctypes.c_void_p, addresses), *values)
        assert not arrays[0], _FAULTS[arrays[0]]


def _c_value(argument):
    if isinstance(argument, Array):
        return ctypes.c_void_p(argument.host.ctypes.data)
    return np.ctypeslib.as_ctypes_type(argument.dtype)(argument)


_build = cache(thread.build)


def _as_coroutine(module):
    """The module with the GPU's own instructions replaced. It must have no phi, since blocks are split."""
    waits = (_WAIT.format(number) for number in itertools.count())

    def shuffle(call):
        result, value, distance = call.groups()
        return f"call void @offer({value}){next(waits)}{result} = call i32 @fetch({distance}){next(waits)}"

    for pattern, replacement in {
        r'^(target|!nvvm|!\d.*maxntid|declare .*@"llvm\.nvvm).*$': "",
        r"ptx_kernel|addrspace\(3\)": "",
        r'addrspacecast .* @"shared" to ptr': 'getelementptr i8, ptr @"shared", i64 0',
        r'call i32 @"llvm\.nvvm\.read\.ptx\.sreg\.(\w+)\.x"\(\)': r"load i32, ptr @\1",
        r'call void @"llvm\.nvvm\.barrier.*': lambda _: next(waits),
        r'(%\S+) = call i32 @"llvm\.nvvm\.shfl\.sync\.bfly\.i32"\(i32 -1, (.*), (.*), i32 31\)': shuffle,
        r'@"llvm\.nvvm\.idp4a\.s\.s"': "@dp4a",
        r'@"llvm\.nvvm\.prmt"': "@prmt",
        r"  ret void": _END,
        r'@"kernel"\((.*)\) nounwind\n\{\n.*:': r"@kernel(ptr %frame, \1) presplitcoroutine {" + _START,
    }.items():
        module = re.sub(pattern, replacement, module, flags=re.MULTILINE)
    return module


def _with_checks(access):
    before, kind, at, alignment = access.groups()
    end, safe = f"%end{access.start()}", f"%safe{access.start()}"
    return (
        f"  {end} = getelementptr {kind}, ptr {at}, i64 1\n"
        f"  {safe} = call ptr @checked(ptr {at}, ptr {end}, i64 {alignment})\n"
        f"{before}{safe}, align 1"
    )


@cache
def _compile(module):
    """The module for this CPU, with every access checked, and the types of its parameters."""
    parameters = re.search(r'@"kernel"\((.*)\)', module)[1]
    shared_bytes = re.search(r'@"shared" = .*\[(\d+) x i8\]', module)[1]
    runtime = _RUNTIME.replace("PARAMETERS", parameters).replace("SHARED_BYTES", shared_bytes)
    features = ",".join(f"+{feature}" for feature in HOST.features)
    machine = llvm.Target.from_default_triple().create_target_machine(features=features, opt=0, jit=True)

    text = str(
        jit.optimized(_as_coroutine(module) + runtime.replace("FRAME_BYTES", str(_FRAME_BYTES)), machine)
    )
    kernel = re.search(r"^define void @kernel.*?^}", text, re.MULTILINE | re.DOTALL)[0]
    parsed = llvm.parse_assembly(text.replace(kernel, _ACCESS.sub(_with_checks, kernel)))
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=0))
    builder.getModulePassManager().run(parsed, builder)  # even at level 0, it cuts the coroutine up
    parsed.verify()
    engine = llvm.create_mcjit_compiler(parsed, machine)
    engine.finalize_object()
    types = {"ptr": Array, "i64": np.int64, "float": np.float32}
    return engine, [types[parameter.split()[0]] for parameter in parameters.split(", ")]
