import itertools

import numpy as np
import pytest

from tritspec import Error
from tritspec.refimpl.packing import pack_base3, pack_trits, unpack_base3, unpack_trits


@pytest.mark.parametrize(
    ("pack", "unpack", "each"), [(pack_trits, unpack_trits, 16), (pack_base3, unpack_base3, 5)]
)
def test_any_width_round_trips(pack, unpack, each):
    rng = np.random.default_rng(0)
    for width in range(1, 83):
        trits = rng.integers(-1, 2, (2, 3, width), np.int8)
        assert pack(trits).shape == (2, 3, -(-width // each))
        np.testing.assert_array_equal(unpack(pack(trits), width), trits, strict=True)


def test_words_are_fairyfuses():
    assert pack_trits(np.int8([[1] * 16, [-1] * 16, [0] * 15 + [1]])).tolist() == [
        [0xAAAAAAAA],
        [0x55555555],
        [2**31],
    ]


def test_five_trits_use_each_of_243_bytes_once():
    every = np.int8([trits[::-1] for trits in itertools.product((-1, 0, 1), repeat=5)])
    assert pack_base3(every).ravel().tolist() == list(range(243))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pack_trits(np.int8([0, 2])), "2 is no trit"),
        (lambda: pack_base3(np.int8([-128])), "-128 is no trit"),
        (lambda: unpack_trits(np.uint32([0b11_00]), 2), "code 11 is no trit"),
        (lambda: unpack_base3(np.uint8([0, 243]), 6), "byte 243"),
    ],
)
def test_what_is_no_trit_is_refused(call, message):
    with pytest.raises(Error, match=message):
        call()
