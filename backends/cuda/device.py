"""Every call to CuPy: memory, copies and launches. None makes it compile, for it would flush denormals."""

from collections.abc import Hashable
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...refimpl.errors import Error
from ..codegen.call import Array, Call, check_pointer, parameters
from ..codegen.vector import F32, Pointer, Type
from .thread import CAPABILITY, ENTRY, build, ptx

BLOCK = 64  # threads. One row's product has only a few thousand, and small blocks spread them over the GPU.

DeviceArray = Any  # a contiguous `cupy.ndarray`


def open_device() -> "Device":
    """CuPy's current GPU, or an `Error` that says why there is none."""
    try:
        cupy = import_module("cupy")
    except ImportError as reason:
        state = "is not installed" if reason.name == "cupy" else f"did not load ({_one_line(reason)})"
        raise _unavailable(f"CuPy {state}; install tritspec[cuda12] or tritspec[cuda13]") from reason
    try:
        capability = int(cupy.cuda.Device().compute_capability)
    except RuntimeError as reason:
        raise _unavailable(f"CuPy finds no GPU ({_one_line(reason)}); check NVIDIA's driver") from reason
    if capability < CAPABILITY:
        raise _unavailable(
            f"the GPU has compute capability {capability / 10}; use one with {CAPABILITY / 10} or later"
        )
    return Device(cupy)


def _unavailable(reason: str) -> Error:
    return Error(f"backend cuda cannot run here: {reason}")


def _one_line(reason: BaseException) -> str:
    """CuPy wraps a failed import in a page of advice."""
    return " ".join(str(reason.__cause__ or reason).split())


class Device:
    """Copies and launches go to one stream, so each sees the results of those before it."""

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy
        self._functions: dict[Hashable, Any] = {}

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> DeviceArray:
        try:
            return self._cupy.empty(shape, dtype)
        except MemoryError as reason:
            raise Error("the GPU's memory is full; use a smaller model or context") from reason

    def upload(self, array: Array) -> DeviceArray:
        copy = self.empty(array.shape, array.dtype)
        copy.set(np.ascontiguousarray(array))
        return copy

    def download(self, array: DeviceArray) -> Array:
        """It waits for every launch so far."""
        return np.asarray(array.get())

    def lengthen(self, array: DeviceArray, rows: int) -> DeviceArray:
        """A copy with room for `rows`, if that is more."""
        if rows <= len(array):
            return array
        longer = self.empty((rows, *array.shape[1:]), array.dtype)
        longer.data.copy_from_device_async(array.data, array.nbytes)
        return longer

    def run(self, call: Call, items: int) -> None:
        """Start one thread for each item."""
        pairs = zip(call.arguments, parameters(call.emitter), strict=True)
        arguments = [self._argument(argument, *parameter) for argument, parameter in pairs]
        if items:
            self._function(call)((-(-items // BLOCK),), (BLOCK,), (np.int64(items), *arguments))

    def _argument(self, argument: Any, kind: type, element: Type) -> Any:
        """CuPy checks nothing against the kernel's parameters, and would pass a Python float as a double."""
        if kind is not Pointer:
            return np.float32(argument) if element == F32 else np.int64(argument)
        check_pointer(argument, element, self._cupy.ndarray)
        return argument

    def _function(self, call: Call) -> Any:
        key = call.emitter, call.constants
        if key not in self._functions:
            try:
                # CuPy takes PTX only from a file, which `get_function` reads. It remembers modules by path.
                with TemporaryDirectory(prefix="tritspec-") as folder:
                    path = Path(folder, "kernel.ptx")
                    path.write_text(ptx(build(*key)))
                    self._functions[key] = self._cupy.RawModule(path=str(path)).get_function(ENTRY)
            except (OSError, RuntimeError) as reason:
                raise Error(
                    f"a CUDA kernel did not load ({_one_line(reason)}); check TMPDIR and NVIDIA's driver"
                ) from reason
        return self._functions[key]
