"""The `cuda` backend. The host's LLVM backend ranks the logits and keeps the n-gram caches."""

from functools import partial

from ..contract import Backend
from ..llvm.backend import llvm_backend
from .device import open_device
from .kernels import ON_DEVICE, SingleKernels
from .model import load_cuda


def cuda_backend() -> Backend:
    device, host = open_device(), llvm_backend()
    single = SingleKernels(device)
    kernels = {kernel: getattr(single, kernel) for kernel in ON_DEVICE}
    loader = partial(load_cuda, device, host.kernels["top_k"])
    return Backend("cuda", kernels, single.prepare, loader, host.ngram_caches)
