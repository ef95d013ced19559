"""The kit bites: at its default effort it rejects the mistakes that fast kernels tend to make."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from faulty_backends import forgetful
from numpy.lib.stride_tricks import as_strided

from tritspec.backends.contract import Backend
from tritspec.backends.features import EVERY_FEATURE
from tritspec.backends.ngram import ReferenceCaches
from tritspec.refimpl import ngram
from tritspec.refimpl.arithmetic import split, sum_in_order
from tritspec.refimpl.attention import attention
from tritspec.refimpl.inputs import quantize_inputs
from tritspec.refimpl.linear import _group_terms, linear
from tritspec.refimpl.norm import rms_norm
from tritspec.refimpl.packing import pack_trits, unpack_trits
from tritspec.refimpl.sampling import top_k
from tritspec.refimpl.weights import LowBit, dequantize, look_up
from tritspec.tools.conform.suite import matching, run_check

pytestmark = pytest.mark.slow

DIFFERS = r"element \["


def rejected(backend, pattern, complaint):
    with pytest.raises((AssertionError, ValueError), match=complaint):  # noqa: PT012
        for check in matching(pattern):
            run_check(backend, check, shrink=False)


def drops_the_tail(x, matrix):
    x = x.copy()
    x[:, max(32, x.shape[1] // 32 * 32) :] = 0
    return linear(x, matrix)


def saturates_at_int16(x, matrix, limit=2**15):
    """As vpmaddubsw does: unsigned weights times signed inputs, summed in pairs."""
    [plane], (codes, scales) = matrix.planes, quantize_inputs(x, 32)
    products = codes[:, None].astype(int) * (split(plane.codes, 32).astype(int) + 128)
    pairs = np.clip(split(products, 2).sum(axis=-1), -limit, limit - 1)
    dots = pairs.sum(axis=-1) - 128 * codes.sum(axis=-1)[:, None]  # [rows, outputs, groups]
    return sum_in_order(np.moveaxis((plane.scales * scales[:, None]) * dots.astype(np.float32), -1, 0))


def saturates_a_table(x, matrix, limit=2**15):
    """The same, on the table's values."""
    [plane] = matrix.planes
    levels = replace(plane, codes=look_up(matrix.layout, plane.codes))
    return saturates_at_int16(x, LowBit(matrix.layout, (levels,)), limit)


def ignores_the_table(x, matrix):
    return linear(x, LowBit(replace(matrix.layout, table=None), matrix.planes))


def swaps_a_trit_code(x, matrix):
    """Reads 01 for 10 in the last place of each word."""
    [plane] = matrix.planes
    words = pack_trits(plane.codes)
    words = np.where(words >> 30, words ^ np.uint32(3 << 30), words)
    return linear(x, LowBit(matrix.layout, (replace(plane, codes=unpack_trits(words, matrix.shape[1])),)))


def misses_the_conjugate(x, matrix, sign=1):
    """U x + W x"""
    real, imaginary = (_group_terms(part, matrix) for part in np.hsplit(x, 2))
    return sum_in_order(
        np.hstack([(a, b), (-b, a), (a, sign * b), (-sign * b, a)][plane % 4])
        for plane, (a, b) in enumerate(zip(real, imaginary, strict=True))
    )


def sums_backwards(x, matrix):
    return linear(x[:, ::-1], matrix[:, ::-1])


def fuses_multiply_and_add(x, matrix):
    y = np.zeros((len(x), len(matrix)), np.float32)
    for inputs, weights in zip(x.T, matrix.T, strict=True):
        y = (y + np.outer(inputs.astype(np.float64), weights)).astype(np.float32)
    return y


def sums_squares_in_index_order(x, gain, epsilon):
    runs = split(x, len(gain))
    mean_square = sum_in_order(np.moveaxis(runs * runs, -1, 0)) / len(gain)
    return (runs * (1 / np.sqrt(mean_square + epsilon))[..., None] * gain).reshape(x.shape)


def gives_negative_zero(table, tokens):
    values = dequantize(table[tokens])
    return np.where(values == 0, np.float32(-0.0), values)


def flushes_subnormals(x, y):
    return np.where(np.abs(x + y) < 2.0**-126, 0 * (x + y), x + y)


def rounds_ties_up(x, group):
    scales = quantize_inputs(x, group)[1]
    codes = np.floor((split(x, group) / scales[..., None]).astype(np.float64) + 0.5)
    return np.nan_to_num(codes).astype(np.int8), scales


def gives_ties_to_the_highest_id(logits, k):
    return logits.shape[1] - 1 - top_k(logits[:, ::-1], k)


def ranks_nan_below_minus_infinity(logits, k):
    return np.argsort(-logits, kind="stable")[:, :k].astype(np.int32)


def ignores_the_branch(queries, keys, values, views):
    views = [view._replace(prefix=len(view.slots()), branch=()) for view in views]
    return attention(queries, keys, values, views)


def sees_a_sibling(queries, keys, values, views):
    """A node also sees the slot just before its own."""

    def leaky(view):
        before = {slot - 1 for slot in view.branch[-1:] if slot > view.prefix}
        return view._replace(branch=tuple(sorted({*view.branch, *before})))

    return attention(queries, keys, values, list(map(leaky, views)))


def skips_the_last_element(x, y, out):
    out.flat[:-1] = (x + y).flat[:-1]
    return out


def writes_past_the_end(x, y, out):
    as_strided(out, (out.size + 1,), (4,))[:] = np.append(x + y, 0)
    return out


def writes_before_the_start(x, y, out):
    as_strided(out, (2,), (-4,))[1] = 0
    return np.add(x, y, out=out)


def adds_in_place(x, y):
    x += y
    return x


def ignores_strides(x, y):
    return as_strided(x, strides=(4 * x.shape[1], 4)) + y


def reuses_its_result(x, y, results={}):  # noqa: B006
    return np.add(x, y, out=results.setdefault(x.shape, np.empty_like(x)))


def needs_a_row(x, gain, epsilon):
    return np.concatenate([rms_norm(row[None], gain, epsilon) for row in x])


@pytest.mark.parametrize(
    ("contract", "kernel", "complaint"),
    [
        ("linear-q4_0", drops_the_tail, f"LINEAR-1: {DIFFERS}"),
        ("linear-q8_0", saturates_at_int16, f"LINEAR-1: {DIFFERS}"),
        ("linear-iq4_nl", saturates_a_table, f"LINEAR-1: {DIFFERS}"),
        ("linear-iq2_xs", ignores_the_table, f"LINEAR-1: {DIFFERS}"),
        ("linear-tq2_0", swaps_a_trit_code, f"LINEAR-1: {DIFFERS}"),
        ("linear-complex", misses_the_conjugate, f"COMPLEX-4: {DIFFERS}"),
        ("linear-f32", sums_backwards, f"LINEAR-2: {DIFFERS}"),
        ("linear-f32", fuses_multiply_and_add, f"LINEAR-2: {DIFFERS}"),
        ("rms_norm", sums_squares_in_index_order, f"NORM-1: {DIFFERS}"),
        ("embed-q4_0", gives_negative_zero, f"WEIGHT-4: {DIFFERS}"),
        ("quantize_inputs", rounds_ties_up, f"INPUT-1: {DIFFERS}"),
        ("top_k", gives_ties_to_the_highest_id, f"SAMPLE-1: {DIFFERS}"),
        ("top_k", ranks_nan_below_minus_infinity, f"SAMPLE-1: {DIFFERS}"),
        ("attention-6", ignores_the_branch, f"ATTN-1: {DIFFERS}"),
        ("attention-6", sees_a_sibling, f"ATTN-1: {DIFFERS}"),
        ("add", flushes_subnormals, f"LINEAR-3: {DIFFERS}"),
        ("add", skips_the_last_element, f"LINEAR-3: {DIFFERS}"),
        ("add", writes_past_the_end, "BACKEND-2: the kernel wrote outside its output"),
        ("add", writes_before_the_start, "BACKEND-2: the kernel wrote outside its output"),
        ("add", adds_in_place, "BACKEND-2: the kernel changed its argument x"),
        ("add", ignores_strides, "BACKEND-2: it fails only with arguments that are not contiguous"),
        ("add", reuses_its_result, "BACKEND-2: after a later call"),
        ("rms_norm", needs_a_row, "need at least one array"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_wrong_kernel_is_rejected(contract, kernel, complaint):
    rejected(
        Backend("wrong", {contract.partition("-")[0]: kernel}, supports=EVERY_FEATURE),
        f"*/{contract}",
        complaint,
    )


@pytest.mark.parametrize(
    ("contract", "kernel"),
    [
        ("linear-q8_0", lambda x, matrix: saturates_at_int16(x, matrix, limit=2**31)),
        ("linear-iq4_nl", lambda x, matrix: saturates_a_table(x, matrix, limit=2**31)),
        ("linear-complex", lambda x, matrix: misses_the_conjugate(x, matrix, sign=-1)),
    ],
)
def test_a_rewritten_kernel_passes_without_its_one_mistake(contract, kernel):
    for check in matching(f"*/{contract}"):
        run_check(Backend("right", {"linear": kernel}, supports=EVERY_FEATURE), check, examples=5)


def test_a_stale_row_after_a_rollback_is_rejected():
    rejected(forgetful(), "machine/kv", rf"KV-2: call \d+, hidden: {DIFFERS}")


class WantsMoreThanThePercentage(ReferenceCaches):
    """`>` for `>=`: counts are whole, so a slightly higher percentage differs only at equality."""

    def start(self):
        context = super().start()
        higher = {
            cache: {order: (total, percentage + 1e-11) for order, (total, percentage) in lines.items()}
            for cache, lines in ngram.THRESHOLDS.items()
        }
        strictly = mock.patch.object(ngram, "THRESHOLDS", higher)
        draft, replay = strictly(context.draft), strictly(context.replay)
        return SimpleNamespace(extend=context.extend, finish=context.finish, draft=draft, replay=replay)


def test_a_strict_threshold_is_rejected():
    rejected(Backend("wrong", ngram_caches=WantsMoreThanThePercentage), "machine/ngram", "NGRAM-[67]: got")


@pytest.mark.parametrize(
    ("kernel", "function", "complaint"),
    [
        ("attention", sees_a_sibling, f"DECODER-1: step 1, hidden: {DIFFERS}"),
        ("top_k", lambda logits, k: top_k(-logits, k), f"DECODER-1: step 1, top: {DIFFERS}"),
    ],
)
def test_a_tiny_model_alone_rejects_a_wrong_kernel(kernel, function, complaint):
    rejected(Backend("wrong", {kernel: function}), "model/llama", complaint)
