"""Outside backends that use only what the spec and the guide of release 0.1.0 show. Never update them."""

import numpy as np

from tritspec.backends.contract import Backend, Model, Outputs
from tritspec.refimpl.arithmetic import sum_in_order
from tritspec.refimpl.decoder import decoder, head
from tritspec.refimpl.eager import EagerOps
from tritspec.refimpl.kv import KVCache
from tritspec.refimpl.linear import linear as reference_linear
from tritspec.refimpl.weights import embed


def top_k(logits, k):
    k = min(k, logits.shape[1])
    costs = np.where(np.isnan(logits), np.inf, -logits)
    top = np.empty((len(logits), k), np.int32)
    for row, cost in enumerate(costs):
        ids = np.flatnonzero(cost <= np.partition(cost, k - 1)[k - 1])
        top[row] = ids[np.argsort(cost[ids], kind="stable")[:k]]
    return top


def add(x, y, out=None):
    return np.add(x, y, out=out)


def prepare(matrix):
    return {"columns": matrix.astype(np.float32).T} if isinstance(matrix, np.ndarray) else matrix


def linear(x, matrix):
    if not isinstance(matrix, dict):
        return reference_linear(x, matrix)
    return sum_in_order(x[:, [c]] * column for c, column in enumerate(matrix["columns"]))


def with_kernels():
    return Backend("kernels", {"top_k": top_k, "add": add, "linear": linear}, prepare)


class WholeSteps(Model):
    def __init__(self, plan):
        super().__init__(plan, KVCache(plan.context))
        self.weights = {name: each.read(0, each.shape[0]) for name, each in plan.checkpoint.tensors.items()}

    def _step(self, rows):
        states, logits = decoder(EagerOps(self.config, self.weights, self.cache, rows), self.config)
        return Outputs(logits, top_k(logits, 8), tuple(states[layer] for layer in self.plan.taps))

    def _head(self, hidden):
        logits = head(EagerOps(self.config, self.weights, self.cache, []), self.config, hidden)
        return Outputs(logits, top_k(logits, 8))

    def _embed(self, tokens):
        return embed(self.weights["embedding"], tokens)


def with_a_loader():
    return Backend("loader", {}, None, lambda plans, threads, progress: [WholeSteps(plan) for plan in plans])
