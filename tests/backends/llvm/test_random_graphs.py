"""Random forward functions give the reference's bits, with every buffer poisoned once it is free.

The decoder and the encoder are only two orders of operations. These try the stages and the arena on others.
"""

import math
import random

import numpy as np
import pytest

from tritspec.backends.checkpoint import Checkpoint
from tritspec.backends.codegen.arena import allocate
from tritspec.backends.codegen.jit import best_target
from tritspec.backends.codegen.panels import pack
from tritspec.backends.contract import ModelPlan
from tritspec.backends.graph import Tracer
from tritspec.backends.llvm.kernels import tiles
from tritspec.backends.llvm.lowering import Schedule, loops_of
from tritspec.backends.llvm.runtime.pool import Pool
from tritspec.backends.llvm.runtime.program import Program
from tritspec.backends.llvm.runtime.step import StepInputs
from tritspec.backends.llvm.state.cache import NativeCache
from tritspec.refimpl.decoder import DecoderConfig
from tritspec.refimpl.eager import EagerOps
from tritspec.refimpl.kv import KVCache, Row
from tritspec.refimpl.mlp import gelu_tanh_gate
from tritspec.refimpl.rope import Rotation
from tritspec.refimpl.scaling import soft_cap
from tritspec.refimpl.weights import quantize_q4_0, quantize_q8_0
from tritspec.tools.conform.compare import assert_same_bits

WIDTHS = (16, 32, 80)  # of keys, of queries, and a third
VOCABULARY = 50
LAYERS = 3
CONFIG = DecoderConfig(VOCABULARY, 32, LAYERS, 4, 2, 8, 80, 64, 1e-5, (1.0, 0.3, 0.1, 0.01))
FORMATS = {"f32": np.asarray, "q8_0": quantize_q8_0, "q4_0": quantize_q4_0}
OPTIONS = [{}, {"window": 2}, {"scale": 0.1}]
ROTATIONS = [None, Rotation((0.5, 0.2), 1.1, unrotated=4), Rotation((0.5,), growth=(0.2, 2))]
POISON = 0xFF  # a NaN as a float of any size


def make_weights():
    rng = np.random.default_rng(0)
    weights = {}
    for width in WIDTHS:
        weights[f"table {width}"] = rng.standard_normal((VOCABULARY, width), np.float32)
        weights[f"vector {width}"] = rng.standard_normal(width, np.float32)
        for columns in WIDTHS:
            for name, convert in FORMATS.items():
                matrix = rng.standard_normal((width, columns), np.float32) / np.float32(math.sqrt(columns))
                weights[f"{name} {width} {columns}"] = convert(matrix)
    return weights


WEIGHTS = make_weights()


def forward(ops, seed):
    """Apply random operations to earlier results, old ones included, and return a few of the results."""
    choose = random.Random(seed)
    layers = list(range(LAYERS))
    results = {width: [ops.embed(f"table {width}")] for width in WIDTHS}

    def pick(width):
        return choose.choice(results[width][-2:] if choose.random() < 0.6 else results[width])

    def operate(width, after_select):
        vector = f"vector {width}"
        columns = choose.choice(WIDTHS)
        matrix = f"{choose.choice(list(FORMATS))} {width} {columns}"
        if width == 32 and layers and not after_select and choose.random() < 0.3:
            return ops.attention(layers.pop(), pick(32), pick(16), pick(16), **choose.choice(OPTIONS))
        choices = [
            *[lambda: ops.linear(pick(columns), matrix)] * 4,
            lambda: ops.add(pick(width), pick(width)),
            lambda: ops.add_bias(pick(width), vector),
            lambda: ops.rms_norm(pick(width), "vector 16", 1e-5),
            lambda: ops.layer_norm(pick(width), vector, vector, 1e-5),
            lambda: ops.silu_gate(pick(width), pick(width)),
            lambda: ops.relu2_gate(pick(width), pick(width)),
            lambda: ops.gelu(pick(width)),
            lambda: ops.apply(gelu_tanh_gate, pick(width), pick(width)),
            lambda: ops.apply(soft_cap, pick(width), 2.0),
            lambda: ops.hadamard(pick(width)),
        ]
        if not after_select:
            choices.append(lambda: ops.rope(pick(width), rotation=choose.choice(ROTATIONS)))
        return choose.choice(choices)()

    outputs = []
    for after_select, operations in (False, 40), (True, 12):
        if after_select:
            results = {width: [ops.select(pick(width))] for width in WIDTHS}
        for _ in range(operations):
            width = choose.choice(WIDTHS)
            results[width].append(operate(width, after_select))
        outputs += [pick(width) for width in WIDTHS]
    return outputs


class NativeGraph:
    def __init__(self, seed, pool):
        target = pool.target
        plan = ModelPlan(Checkpoint(CONFIG, {}), CONFIG.context, sequences=2)
        packed = {name: pack(w, target.panel) if len(w.shape) == 2 else w for name, w in WEIGHTS.items()}
        self.pool = pool
        self.inputs = StepInputs(plan, pool.threads)
        tracer = Tracer(CONFIG, {name: weight.shape for name, weight in WEIGHTS.items()})
        outputs = forward(tracer, seed)
        self.schedule = Schedule(tracer.nodes, target, packed, self.inputs)
        self.outputs = [self.schedule.task_of[node] for node in outputs]
        for output in self.outputs:
            output.result.last = math.inf
        self.buffers = [task.result for task in self.schedule.tasks]
        allocate([*self.inputs.buffers(), *self.buffers])
        self.cache = NativeCache(self.inputs.state)
        self.stages = range(max(task.stage for task in self.schedule.tasks) + 1)

    def run_whole(self):
        """Run every stage in one call, where only the barriers keep the threads in order."""
        for buffer in self.buffers:
            buffer.array.view(np.uint8)[...] = POISON
        self._run(self.stages)

    def run_poisoned(self):
        """Run a stage at a time, and overwrite each buffer as soon as the graph says that it is free."""
        for stage in self.stages:
            self._run(range(stage, stage + 1))
            for buffer in self.buffers:
                if buffer.last == stage:
                    buffer.array.view(np.uint8)[...] = POISON

    def _run(self, stages):
        self.pool.run(Program(self.pool.target, loops_of(self.schedule.groups(stages))))


def random_rows(choose):
    """A tree in each of two sequences, some of whose rows want logits."""
    rows = []
    for sequence in range(2):
        for index in range(choose.randint(1, 9)):
            parent = choose.randrange(index) if index else -1
            token = choose.randrange(VOCABULARY)
            rows.append(Row(token, sequence=sequence, parent=parent, logits=choose.random() < 0.5))
    return rows


def check_graph(seed, pool):
    native = NativeGraph(seed, pool)
    cache = KVCache(CONFIG.context)
    choose = random.Random(seed)
    for _ in range(2):
        rows = random_rows(choose)
        with np.errstate(all="ignore"):
            expected = forward(EagerOps(CONFIG, WEIGHTS, cache, rows), seed)
        assert all(np.isfinite(each).all() for each in expected), "a NaN would hide the poison"
        native.inputs.describe(rows, native.cache.place(rows))
        for run in native.run_poisoned, native.run_whole:
            run()
            for output, each in zip(native.outputs, expected, strict=True):
                assert_same_bits(output.array[: len(each)], each)
        for sequence in range(2):
            cache.commit(sequence, [0])
            native.cache.commit(sequence, [0])
    return native


@pytest.fixture(scope="module")
def pool():
    return Pool(best_target(), 3)


@pytest.mark.parametrize("seed", range(20))
def test_a_random_graph_has_the_references_bits(seed, pool):
    native = check_graph(seed, pool)
    starts = [buffer.array.ctypes.data for buffer in native.buffers if buffer.size]
    assert len(set(starts)) < len(starts), "no buffer was used again, so the arena was not tested"


@pytest.mark.parametrize("seed", range(20, 23))
def test_a_random_graph_keeps_its_bits_when_its_items_are_cut_into_parts(seed, monkeypatch):
    monkeypatch.setattr(tiles, "SHORTEST_SPLIT", 0)
    native = check_graph(seed, Pool(best_target(), 48))
    assert native.inputs.state.groups[0].tiles.items(tiles.Phase.MIX)


def test_a_buffer_that_is_freed_a_stage_early_is_noticed(pool, monkeypatch):
    add = Schedule._add

    def free_early(schedule, task):
        add(schedule, task)
        for source in task.arguments:
            if isinstance(source, type(task)):
                source.result.last = max(source.stage, task.stage - 1)
        return task

    monkeypatch.setattr(Schedule, "_add", free_early)
    with pytest.raises(AssertionError, match="element"):
        check_graph(0, pool)
