"""Entry points for the runner's worker process."""

import os
import signal
import time

import numpy as np

from tritspec import Error
from tritspec.backends.contract import Backend
from tritspec.backends.eager import EagerModel
from tritspec.refimpl.kv import KVCache, Ledger
from tritspec.refimpl.operations import REFERENCE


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

    def gelu(x):
        return x.tolist()

    def relu2_gate(gate, up):
        return np.square(np.where(gate < 0, np.float32(0), gate)) * up

    ours = add, rope, silu_gate, hadamard, gelu, relu2_gate, REFERENCE["top_k"]
    return Backend("mixed", {kernel.__name__: kernel for kernel in ours}, ngram_caches=lambda static: None)


def inexact():
    def rms_norm(x, gain, epsilon):
        runs = x.reshape(len(x), x.shape[1] // len(gain), len(gain))
        return (runs / np.sqrt(np.mean(runs * runs, -1, keepdims=True) + epsilon) * gain).reshape(x.shape)

    return Backend("inexact", {"rms_norm": rms_norm})


def stale():
    widest = [0]

    def add(x, y):
        """Wrong on a narrow call that follows a wide one."""
        widest[0] = max(widest[0], x.shape[1])
        return x + y + np.float32(1) if widest[0] > 100 > x.shape[1] else x + y

    return Backend("stale", {"add": add})


class KeepsRolledBackRows(KVCache):
    def rollback(self, sequence):
        Ledger._resize(self, sequence, self.length(sequence))


def forgetful():
    def loader(plans, threads, progress):
        model = EagerModel(plans[0], Backend("numpy"), progress)
        model.cache = KeepsRolledBackRows(model.plan.context)
        return [model]

    return Backend("forgetful", loader=loader)


def unavailable():
    raise Error("backend unavailable needs a quantum computer")


def dying():
    os._exit(3)
