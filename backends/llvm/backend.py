"""The `llvm` backends, one for each target."""

from functools import partial

from ...refimpl.eager import REFERENCE
from ...refimpl.errors import Error
from ..codegen.jit import best_target, why_unavailable
from ..codegen.targets import TARGETS, Target
from ..contract import Backend, Streamer
from .ngram.caches import NativeCaches
from .runtime.memory import least_memory, load_within
from .runtime.model import load_native
from .standalone import SingleKernels


def llvm_backend(target_name: str = "") -> Backend:
    """The backend for the named target, or for the best one that this CPU runs."""
    return backend_for(TARGETS[target_name] if target_name else best_target())


def backend_for(target: Target) -> Backend:
    name = f"llvm:{target.name}"
    if reason := why_unavailable(target):
        raise Error(f"backend {name} cannot run here: {reason}")
    single = SingleKernels(target)
    kernels = {kernel: single.packing.get(kernel) or getattr(single, kernel) for kernel in REFERENCE}
    streamer = Streamer(partial(least_memory, target), partial(load_within, target))
    return Backend(
        name, kernels, single.prepare, partial(load_native, target), partial(NativeCaches, target), streamer
    )
