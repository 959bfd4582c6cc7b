import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, special

from longhaul.report.frc import RingCorrelation, _window, ring_correlation
from tests.studies import agreeing_below, noise


def everywhere(image):
    return np.ones(image.shape, bool)


def ragged(shape):
    """As the frames of a jittered scan cover it."""
    random, mask = np.random.default_rng(0), np.zeros(shape, bool)
    for top in range(8, shape[0] - 30, 8):
        for left in range(8, shape[1] - 30, 8):
            row, column = random.integers(-5, 6, 2) + np.array([top, left])
            mask[row : row + 24, column : column + 24] = True
    return mask


@given(st.integers(16, 24), st.integers(16, 24), st.integers(0, 99))
def test_it_is_the_plain_sum_over_each_ring(rows, columns, seed):
    first = noise(seed, (rows, columns))
    second, side = first + noise(seed + 100, first.shape), min(rows, columns)
    window = _window(everywhere(first))
    a, b = (np.fft.fft2((x - (x * window).sum() / window.sum()) * window) for x in (first, second))
    sums = np.zeros((3, 2 * side))
    for row, down in enumerate(np.fft.fftfreq(rows)):
        for column, across in enumerate(np.fft.fftfreq(columns)):
            p, q = a[row, column], b[row, column]
            ring = round(float(np.hypot(down, across) * side))
            sums[:, ring] += (p * q.conjugate()).real, abs(p) ** 2, abs(q) ** 2
    cross, own, other = sums[:, 1 : side // 2 + 1]
    found = ring_correlation(first, second, everywhere(first))
    assert found.correlations == pytest.approx(cross / np.sqrt(own * other))
    assert found.frequencies == pytest.approx(np.arange(1, side // 2 + 1) / side)


def test_scale_and_offset_do_not_count_and_a_negative_agrees_nowhere():
    image = noise(0)
    same = ring_correlation(3 * image + 7, image, everywhere(image))
    assert (same.correlations == pytest.approx(1), same.resolution_px) == (True, 2)
    negative = ring_correlation(-image, image, everywhere(image))
    assert (negative.correlations == pytest.approx(-1), negative.resolution_px) == (True, None)


@pytest.mark.parametrize("ratio", [0.25, 1, 4])
def test_noise_in_both_gives_the_signals_share_of_the_power(ratio):
    first, second = (np.sqrt(ratio) * noise(0, (256, 256)) + noise(n, (256, 256)) for n in (1, 2))
    found = ring_correlation(first, second, everywhere(first))
    assert found.correlations[20:].mean() == pytest.approx(ratio / (1 + ratio), abs=0.02)


def test_a_shift_gives_the_bessel_function():
    image = noise(0, (256, 256))
    found = ring_correlation(np.roll(image, 2, axis=1), image, everywhere(image))
    assert found.correlations[20:] == pytest.approx(
        special.j0(4 * np.pi * found.frequencies[20:]), abs=0.2
    )


@pytest.mark.parametrize("slope", [0, 2])
@pytest.mark.parametrize("period_px", [3, 5, 10])
@pytest.mark.parametrize(("shape", "mask"), [((200, 200), np.ones), ((130, 301), ragged)])
def test_it_finds_where_two_images_part(period_px, shape, mask, slope):
    found = ring_correlation(*agreeing_below(1 / period_px, shape, slope), mask(shape) > 0)
    assert found.resolution_px == pytest.approx(period_px, rel=0.15)


@pytest.mark.parametrize("blur_px", [0, 1.5])
def test_unrelated_images_do_not_agree_by_their_common_outline(blur_px):
    region = ragged((100, 160))
    for seed in range(0, 40, 2):
        images = (noise(seed + n, region.shape) for n in (0, 1))
        blurred = (ndimage.gaussian_filter(x, blur_px) + 9 for x in images)
        first, second = (x + 0.02 * noise(seed + n, x.shape) for n, x in enumerate(blurred, 500))
        assert ring_correlation(first, second, region).resolution_px is None


def test_only_finite_pixels_of_the_region_count():
    first, second = agreeing_below(0.2, (160, 160), 0)
    region = everywhere(first)
    region[:60] = False
    alone = ring_correlation(first[60:, :150], second[60:, :150], region[60:, :150])
    second[:60], first[:, 150:] = first[:60], np.nan
    assert ring_correlation(first, second, region).correlations == pytest.approx(alone.correlations)


def test_the_threshold_is_half_a_bit():
    # Half a bit, log2(1 + SNR), over both images gives each the ratio (√2 − 1) / 2.
    image, ratio = noise(0, (512, 512)), (np.sqrt(2) - 1) / 2
    found = ring_correlation(image, image, everywhere(image))
    window = _window(everywhere(image))
    n = 2 * np.pi * 200 * (window**2).mean() ** 2 / (window**4).mean()
    chance = 2 * np.sqrt(ratio / n)
    expected = (ratio + chance + 1 / np.sqrt(n)) / (ratio + chance + 1)
    assert found.thresholds[199] == pytest.approx(expected, rel=0.01)


def test_a_stack_is_summed_before_it_is_divided():
    first, second = noise(0, (2, 128, 128)), noise(0, (2, 128, 128))
    # One image of three times the power agrees, and the other is a negative.
    first[0], second[0], second[1] = np.sqrt(3) * first[0], np.sqrt(3) * first[0], -first[1]
    found = ring_correlation(first + np.array([[[5]], [[9]]]), second, everywhere(first[0]))
    assert found.correlations[10:].mean() == pytest.approx((3 - 1) / (3 + 1), abs=0.02)


def test_a_single_ring_decides_nothing():
    frequencies, thresholds = np.arange(1, 13) / 24, np.full(12, 0.5)
    correlations = np.array([0.1, 0.9, 0.9, 0.9, 0.4, 0.9, 0.7, 0.3, 0.2, 0.1, 0.9, 0.1])
    found = RingCorrelation(frequencies, correlations, thresholds)
    assert found.resolution_px == pytest.approx(24 / 7.5)


def test_a_flat_image_and_a_sliver_have_none():
    image = noise(0)
    assert ring_correlation(np.ones(image.shape), image, everywhere(image)) is None
    assert ring_correlation(image[:15], image[:15], everywhere(image[:15])) is None
    assert ring_correlation(image, image, ~everywhere(image)) is None
