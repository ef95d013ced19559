"""A kernel that is derived from a formula has NumPy's bits, and a formula that could not is refused."""

import operator
import random

import numpy as np
import pytest
from cupy_stand_in import StandIn, needs_halves

from tritspec import Error
from tritspec.backends.codegen.formulas import expression_of
from tritspec.backends.codegen.jit import best_target
from tritspec.backends.cuda.device import open_device
from tritspec.backends.cuda.kernels import rowwise
from tritspec.backends.cuda.program import Program
from tritspec.backends.llvm.standalone import SingleKernels
from tritspec.refimpl import elementwise
from tritspec.refimpl.arithmetic import Floats, exp
from tritspec.refimpl.operations import Operation
from tritspec.tools.conform.compare import assert_same_bits

EDGES = np.float32([0, -0.0, 1, -1, 0.3, -7, 88.5, -104, 1e-40, -1e-45, 3e38, np.inf, -np.inf, np.nan])
X, Y = (np.ascontiguousarray(grid) for grid in np.meshgrid(EDGES, EDGES))
UNARY = (operator.neg, np.abs, np.sqrt, exp)
BINARY = (operator.add, operator.sub, operator.mul, operator.truediv)
COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge)
CONSTANTS = (np.float32(0.1), -0.0, 0.0, 3, 1e-42, 1 / 3)


@pytest.fixture
def declare(monkeypatch):
    monkeypatch.setattr(elementwise, "CLAUSES", {})
    return elementwise.elementwise("TEST-1")


def random_formula(seed):
    def formula(x: Floats, y: Floats, setting: float) -> Floats:
        choose = random.Random(seed)

        def term(depth):
            if not depth:
                return choose.choice([x, y])
            a = term(depth - 1)
            b = term(depth - 1) if choose.random() < 0.6 else choose.choice([*CONSTANTS, setting])
            pair = choose.sample([a, b], 2)
            match choose.randrange(4):
                case 0:
                    return choose.choice(UNARY)(a)
                case 1:
                    return np.where(choose.choice(COMPARISONS)(*pair), *pair)
            return choose.choice(BINARY)(*pair)

        return term(3)

    return formula


@pytest.mark.parametrize("seed", range(25))
def test_a_random_formula_has_numpys_bits(seed, declare):
    formula = declare(random_formula(seed))
    kernel = SingleKernels(best_target())._kernel(Operation(formula, "TEST-1", "elements"))
    with np.errstate(all="ignore"):
        assert_same_bits(kernel(X, Y, 0.7), formula(X, Y, 0.7))


@needs_halves
@pytest.mark.parametrize("seed", range(5))
def test_so_does_its_gpu_kernel(seed, declare, monkeypatch):
    StandIn().install(monkeypatch)
    device = open_device()
    formula = declare(random_formula(seed))
    program = Program()
    result = rowwise.elementwise(formula, program, device.upload(X), device.upload(Y), 0.7)
    program.run(device)
    with np.errstate(all="ignore"):
        assert_same_bits(device.download(result.array), formula(X, Y, 0.7))


def test_code_is_keyed_by_what_a_formula_computes_and_not_by_its_name():
    assert expression_of(lambda x: x * 2, 1) == expression_of(lambda y: y * np.float32(2), 1)
    assert expression_of(lambda x: x + 0.0, 1) != expression_of(lambda x: x + -0.0, 1)
    assert expression_of(operator.add, 1, [0.0]) != expression_of(operator.add, 1, [-0.0])


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (np.exp, "cannot use np.exp"),
        (lambda x: np.maximum(x, 0), "cannot use np.maximum"),
        (lambda x: np.sum(x), "cannot use np.sum"),
        (lambda x: np.add.reduce(x), "plainly"),
        (lambda x: operator.iadd(x, 1), "never in place"),
        (lambda x: x * np.sqrt(2), "must be float32 numbers, unlike np.float64"),
        (lambda x: x * (x > 0), "only as the condition"),
        (lambda x: np.where(x > 0, 1.0, 0.0), "needs an array or a np.float32"),
        (lambda x: np.asarray(x), "cannot convert"),
        (lambda x: x if x > 0 else -x, "use np.where"),
        (lambda x: 1.0, "must return a function of its arrays"),
    ],
)
def test_what_could_give_other_bits_is_refused(formula, message):
    with pytest.raises(Error, match=message):
        expression_of(formula, 1)
