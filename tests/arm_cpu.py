"""An Arm CPU for the LLVM backend, in qemu. Python stays here, and every native call runs there.

The two processes share one block of memory. Each array whose address the backend takes has a twin in it,
which is filled before a call and read back after.
"""

import mmap
import shutil
import subprocess
import weakref
from subprocess import PIPE

import numpy as np
import pytest

from tritspec.backends.cancellation import current_cancellation
from tritspec.backends.codegen import call as kernel
from tritspec.backends.codegen import jit
from tritspec.backends.codegen.arena import aligned
from tritspec.backends.llvm import backend
from tritspec.backends.llvm.kernels import experts, trits
from tritspec.backends.llvm.kernels import sample as draw
from tritspec.backends.llvm.ngram import caches as ngram
from tritspec.backends.llvm.runtime import pool, program
from tritspec.backends.llvm.state import walk

QEMU, AS, LD, OBJCOPY = TOOLS = "qemu-aarch64", *(f"aarch64-linux-gnu-{x}" for x in ("as", "ld", "objcopy"))
needs_arm_tools = pytest.mark.skipif(
    not all(map(shutil.which, TOOLS)),
    reason="needs Debian's qemu-user and binutils-aarch64-linux-gnu",
)

# The block starts with a call's function and six arguments. Then come code, and the twins.
BASE, PAGE, TWINS, SIZE = 1 << 30, 1 << 16, 1 << 26, 1 << 29

# Map the block from an open file. Then make one call for each byte that is read, and echo the byte.
SERVER = """
    mov x0, {base}; mov x1, {size}; mov x2, 7; mov x3, 0x11; mov x4, {file}; mov x5, 0
    mov x8, 222; svc 0; mov x19, x0                             // mmap: RWX, shared and fixed
1:  mov x0, 0; add x1, x19, 56; mov x2, 1; mov x8, 63; svc 0    // read
    cbz x0, 2f
    ldp x9, x0, [x19]; ldp x1, x2, [x19, 16]; ldp x3, x4, [x19, 32]; ldr x5, [x19, 48]; blr x9
    mov x0, 1; add x1, x19, 56; mov x2, 1; mov x8, 64; svc 0    // write
    b 1b
2:  mov x8, 93; svc 0                                           // exit
"""


class ArmCpu:
    def __init__(self, model, folder):
        self.model, self._folder = model, folder
        self._functions, self._code_end, self._twins = {}, PAGE, {}
        with (folder / "memory").open("w+b") as file:
            file.truncate(SIZE)
            self._memory = np.frombuffer(mmap.mmap(file.fileno(), SIZE), np.uint8)
            source = SERVER.format(base=BASE, size=SIZE, file=file.fileno())
            subprocess.run([AS, "-o", folder / "server.o"], input=source, text=True, check=True)
            server = self._link("server", BASE // 2)
            command = ["prlimit", "--core=0", QEMU, "-cpu", model, server]  # one test makes it crash
            self._qemu = subprocess.Popen(
                command, bufsize=0, stdin=PIPE, stdout=PIPE, pass_fds=[file.fileno()]
            )

    def close(self):
        self._qemu.kill()
        self._qemu.communicate()

    def backend(self, name, monkeypatch):
        """The named target's backend, on this CPU. It must be given one thread."""
        for module in kernel, program, walk, experts, ngram:
            monkeypatch.setattr(module, "address", self._address)
        cancellation = current_cancellation()
        monkeypatch.setattr(cancellation, "address", self._address(cancellation.word))
        for module in program, ngram:
            monkeypatch.setattr(module, "function_address", self._function_address)
        for module in pool, ngram, draw, trits:
            monkeypatch.setattr(module, "bind", self._bind)
        monkeypatch.setattr(backend, "why_unavailable", lambda target: None)
        return backend.llvm_backend(name)

    def _link(self, name, address):
        path, start = self._folder / name, hex(address)
        subprocess.run([LD, "-Ttext", start, "-e", start, "-o", path, f"{path}.o"], check=True)
        return path

    def _function_address(self, target, call):
        key = target, call.emitter, call.constants
        if key not in self._functions:
            start, machine = self._code_end, jit.bare_machine(target)
            module = jit.optimized(kernel.build("kernel", *key), machine)
            (self._folder / "kernel.o").write_bytes(machine.emit_object(module))
            path = self._link("kernel", BASE + start)  # it fails if the code calls any library
            subprocess.run([OBJCOPY, "-O", "binary", path], check=True)
            code = np.fromfile(path, np.uint8)
            self._memory[start : start + len(code)] = code
            self._functions[key], self._code_end = BASE + start, aligned(start + len(code), PAGE)
        return self._functions[key]

    def _address(self, array):
        owner = array
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        if id(owner) not in self._twins:
            start = TWINS
            for other, size, _ in sorted(self._twins.values()):
                if start + owner.nbytes < other:
                    break
                start = aligned(other + size + 1)
            self._twins[id(owner)] = start, owner.nbytes, weakref.ref(owner)
            weakref.finalize(owner, self._twins.pop, id(owner))
        return BASE + self._twins[id(owner)][0] + array.ctypes.data - owner.ctypes.data

    def _bind(self, target, call, hold_gil=False):
        function, words = self._function_address(target, call), np.array(call.words(), np.int64)
        return lambda item=0, thread=0, alive=call: self._call(function, self._address(words), item, thread)

    def _call(self, *words):
        owners = [(start, owner()) for start, _, owner in list(self._twins.values())]
        arrays = [(start, owner.ravel("K").view(np.uint8)) for start, owner in owners if owner is not None]
        for start, array in arrays:
            self._memory[start : start + len(array)] = array
        self._memory[:56].view(np.int64)[:] = *words, 0, kernel.WHOLE, 0
        self._qemu.stdin.write(b".")
        if not self._qemu.stdout.read(1):
            raise ChildProcessError(f"the {self.model} stopped with status {self._qemu.wait()}")
        for start, array in arrays:
            if array.flags.writeable:
                array[:] = self._memory[start : start + len(array)]
