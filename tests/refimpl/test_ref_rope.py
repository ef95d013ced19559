import math

import numpy as np

from tritspec.refimpl.rope import llama3_frequencies, rope, rope_frequencies, rope_table

POSITIONS = [0, 1, 77, 131_071]


def test_frequencies_are_the_textbooks():
    expected = [1 / 10_000 ** (2 * i / 80) for i in range(40)]
    np.testing.assert_allclose(rope_frequencies(80, 10_000), expected, rtol=1e-15)


def test_llama3_frequencies_follow_the_three_bands_of_wavelength():
    frequencies = rope_frequencies(128, 500_000)
    wavelengths = 2 * np.pi / frequencies
    short, long = wavelengths < 8192 / 4, wavelengths > 8192 / 1
    smooth = (8192 / wavelengths - 1) / (4 - 1)
    blend = (1 - smooth) * frequencies / 8 + smooth * frequencies
    assert (short.sum(), long.sum()) == (29, 29)
    expected = np.select([short, long], [frequencies, frequencies / 8], blend)
    np.testing.assert_allclose(llama3_frequencies(frequencies, 8, 1, 4, 8192), expected, rtol=1e-14)


def test_the_table_is_rounded_once_even_at_far_positions():
    frequencies = rope_frequencies(16, 10_000)
    table = rope_table(frequencies, POSITIONS)
    expected = [[[wave(p * f) for f in frequencies] for wave in (math.cos, math.sin)] for p in POSITIONS]
    assert table.dtype == np.float32
    np.testing.assert_allclose(table, expected, rtol=2**-24)


def test_rope_is_a_complex_product_within_three_roundings():
    x = np.random.default_rng(0).standard_normal((4, 3, 2, 8), np.float32)  # [rows, heads, halves, pairs]
    frequencies = rope_frequencies(16, 10_000)
    y = rope(x.reshape(4, -1), rope_table(frequencies, POSITIONS)).reshape(x.shape)
    turned = (x[:, :, 0] + 1j * x[:, :, 1]) * np.exp(1j * np.outer(POSITIONS, frequencies))[:, None]
    assert (np.abs(y[:, :, 0] + 1j * y[:, :, 1] - turned) <= 3 * 2**-24 * np.abs(turned)).all()


def test_rope_is_not_fused():
    """4097^2 loses its last bit. Fusing either product would leave that bit as the difference."""
    y = rope(np.float32([[4097, 4097, 4097, -4097]]), np.float32([[[4097], [4097]]]))
    assert y[0, [0, 3]].tolist() == [0, 0]
