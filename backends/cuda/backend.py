"""The `cuda` backend. The host's LLVM backend packs trits, ranks the logits and keeps the n-gram caches."""

from functools import partial

from ..codegen.jit import best_target
from ..contract import Backend
from ..features import EVERY_FEATURE
from ..llvm.backend import llvm_backend
from ..llvm.kernels.trits import packing_kernels
from .device import open_device
from .model import load_cuda
from .standalone import SingleKernels

# Partial RoPE and code tables would need new kernels, and none is added until the others run on a GPU.
SUPPORTS = EVERY_FEATURE - {"unrotated", "rope.unrotated", "table", "attention.kv", "kv.q8"}


def cuda_backend() -> Backend:
    device, host = open_device(), llvm_backend()
    packing = packing_kernels(best_target())
    single = SingleKernels(device, packing)
    kernels = {**packing, **single.kernels()}
    loader = partial(load_cuda, device, host.kernels)
    return Backend("cuda", kernels, single.prepare, loader, host.ngram_caches, supports=SUPPORTS)
