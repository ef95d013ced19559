"""The `cuda` backend. The host's LLVM backend packs trits, ranks the logits and keeps the n-gram caches."""

from functools import partial

from ..codegen.jit import best_target
from ..contract import Backend
from ..llvm.backend import llvm_backend
from ..llvm.kernels.trits import packing_kernels
from .device import open_device
from .model import load_cuda
from .standalone import ON_DEVICE, SingleKernels


def cuda_backend() -> Backend:
    device, host = open_device(), llvm_backend()
    packing = packing_kernels(best_target())
    single = SingleKernels(device, packing)
    kernels = {**packing, **{kernel: getattr(single, kernel) for kernel in ON_DEVICE}}
    loader = partial(load_cuda, device, host.kernels)
    return Backend("cuda", kernels, single.prepare, loader, host.ngram_caches)
