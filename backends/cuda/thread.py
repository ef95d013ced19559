"""A kernel as one GPU thread sees it, and its PTX.

Emitters are declared as in `llvm.kernel`. Each thread takes one item and shares nothing with the others,
so the same code gives the same bits in a loop on a CPU.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from llvmlite import ir

from ..codegen.call import Emitter, Kernel, parameters
from ..codegen.jit import bare_machine, optimized
from ..codegen.targets import Hardware
from ..codegen.vector import I32, I64, POINTER, VOID, Builder, Pointer, Type, Value, bits_of

ENTRY = "kernel"
CAPABILITY = 61  # the first with dp4a. The driver compiles this PTX for any later GPU.


@dataclass(frozen=True)
class Gpu(Hardware):
    triple = "nvptx64-nvidia-cuda"


# Weights are packed as for a CPU whose vector is a warp, so a warp's reads of them are contiguous.
GPU = Gpu("cuda", lanes=32)


class Thread(Kernel):
    """The function's parameters are the number of items, and then the emitter's."""

    def __init__(self, types: Sequence[Type]) -> None:
        Builder.__init__(self, ENTRY, ir.FunctionType(VOID, [I64, *types]))
        self.function.calling_convention, self.target = "ptx_kernel", GPU
        block, size, thread = (
            self.index(self.call(f"llvm.nvvm.read.ptx.sreg.{name}.x", I32))
            for name in ("ctaid", "ntid", "tid")
        )
        self.item = block * size + thread

    def alignment(self, element: Type) -> int:
        """A GPU has no unaligned access, so without this promise LLVM would move single bytes."""
        return bits_of(element) // 8

    def row_and_column(self, width: Value | int) -> tuple[Value, Value]:
        return self.item // width, self.item % width

    def dot_bytes(self, total: Value, left: Value, right: Value) -> Value:
        """total + a0 * b0 + ... + a3 * b3, for the signed bytes of two words."""
        return self.call("llvm.nvvm.idp4a.s.s", I32, left, right, total)


def build(emitter: Emitter, constants: Sequence[tuple[str, Hashable]]) -> str:
    """The LLVM module of one kernel."""
    declared = parameters(emitter)
    k = Thread([POINTER if kind is Pointer else element for kind, element in declared])
    items, *raws = k.function.args
    arguments = [
        Pointer(k, raw, element) if kind is Pointer else Value(k, raw)
        for raw, (kind, element) in zip(raws, declared, strict=True)
    ]
    with k.when(k.item < Value(k, items)):  # the last block has threads to spare
        emitter(k, *arguments, **dict(constants))
    return k.finish()


def ptx(module: str) -> str:
    """LLVM names the rounding of each float operation, which forbids the driver to fuse them."""
    machine = bare_machine(GPU, f"sm_{CAPABILITY}")
    return str(machine.emit_assembly(optimized(module, machine)))
