"""Entry points for the runner's worker process."""

import os
import signal
import time

import numpy as np

from tritspec import Error
from tritspec.backends.contract import Backend
from tritspec.refimpl.eager import REFERENCE


def mixed():
    def add(x, y):
        print("debugging")
        return np.where(np.arange(x.shape[1]) == 2, np.float32(7), x + y)

    def rope(x, table):
        os.kill(os.getpid(), signal.SIGTERM)  # as a segmentation fault, but with no core file

    def silu_gate(gate, up):
        time.sleep(600)

    def hadamard(x):
        return 1 // 0

    kernels = {kernel.__name__: kernel for kernel in (add, rope, silu_gate, hadamard, REFERENCE["top_k"])}
    return Backend("mixed", kernels, ngram_caches=lambda static: None)


def unavailable():
    raise Error("backend unavailable needs a quantum computer")


def dying():
    os._exit(3)
