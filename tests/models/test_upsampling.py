import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from longhaul.errors import LonghaulError
from longhaul.formats.members import Files
from longhaul.models.autophasenn.centring import Centre
from longhaul.models.autophasenn.upsampling import PUBLISHED_RATIOS, Oversample, Upsample
from longhaul.prepare.images import FftShift
from longhaul.prepare.noise import poisson
from longhaul.prepare.step import Context, chain, shapes_after
from longhaul.schema import key_settings
from tests import volumes


def run(step, data, identities=None, field="diffraction", epoch=0):
    identities = np.array(identities or range(len(data)), np.uint64)
    transform = chain([step], Context(Files("d", {}), {}, epoch))
    return transform({field: np.array(data), "identity": identities})


def assert_matches(batch, row, expected):
    assert (batch["magnitude"].dtype, batch["object"].dtype) == (np.float32, np.complex64)
    for name, values in zip(("magnitude", "object"), expected, strict=True):
        np.testing.assert_allclose(batch[name][row], values, atol=1e-6 * np.abs(values).max())
    np.testing.assert_array_equal(batch["object"][row] == 0, expected[1] == 0)
    assert not np.angle(batch["object"][row][expected[1] == 0]).any()


def off_centre(seed, side, by):
    """As a simulation gives it: the object about the corner, and the peak off the middle."""
    wave = np.fft.fftshift(np.fft.fftn(np.fft.ifftshift(volumes.crystal(seed, side))))
    return np.roll(wave, by, (0, 1, 2))


def test_the_published_recipes_are_the_defaults():
    data = volumes.diffraction(0)
    assert_matches(run(Upsample(noise="none"), [data]), 0, volumes.noisy(data))
    data = off_centre(0, 64, (3, -5, 1))
    assert_matches(run(Upsample(recipe="defect_free"), [data]), 0, volumes.defect_free(data))
    batch = run(Oversample(), [data], [9])
    assert batch["identity"].tolist() == [9] * 7
    for row, ratios in enumerate(PUBLISHED_RATIOS):
        expected = volumes.defect_free(data, 64, 32, brightest=False, threshold=0.1, ratios=ratios)
        assert_matches(batch, row, expected)


@given(st.integers(0, 99), st.integers(7, 12), st.integers(0, 9), st.floats(0, 0.5))
def test_the_noisy_recipe_at_any_size_and_threshold(seed, side, padding, threshold):
    data, size = volumes.diffraction(seed, side), side + padding
    batch = run(Upsample(size=size, threshold=threshold, noise="none"), [data])
    assert_matches(batch, 0, volumes.noisy(data, size, threshold))


@given(
    st.integers(0, 99), st.integers(6, 11), st.integers(0, 5), st.tuples(*[st.integers(1, 3)] * 3)
)
def test_the_defect_free_recipe_at_any_size_and_ratio(seed, crop, padding, ratios):
    data, size = off_centre(seed, 20, (1, -2, 0)), crop + padding
    step = Oversample(size=size, crop=crop, about="brightest", ratios=[ratios], threshold=0.05)
    expected = volumes.defect_free(data, size, crop, threshold=0.05, ratios=ratios)
    assert_matches(run(step, [data]), 0, expected)


@pytest.mark.parametrize("recipe", ["noisy", "defect_free"])
def test_either_recipe_takes_an_object_at_the_middle_or_the_corner_if_it_is_told(recipe):
    settings = {"recipe": recipe, "size": 24, "crop": 12, "noise": "none", "threshold": 0.1}
    data = {"middle": volumes.diffraction(0, 12), "corner": off_centre(0, 12, 0)}
    objects = []
    for place, other in (("middle", "corner"), ("corner", "middle")):
        objects.append(run(Upsample(object_at=place, **settings), [data[place]])["object"])
        with pytest.raises(LonghaulError, match=f"cut it in pieces. Set object_at: {place}"):
            run(Upsample(object_at=other, **settings), [data[place]])
    np.testing.assert_allclose(*objects, atol=1e-5)


def test_a_voxel_at_the_threshold_falls_as_in_double_precision():
    crystal = volumes.crystal(0, 12)
    crystal[:2] = 0.1 + np.random.default_rng(0).uniform(-1e-8, 1e-8, (2, 12, 12))
    data = np.fft.fftshift(np.fft.fftn(crystal))
    assert_matches(run(Upsample(size=16, noise="none"), [data]), 0, volumes.noisy(data, 16))


def chi_squared_p(counts, mean):
    edges = np.unique(stats.poisson.ppf(np.r_[1e-5, 1e-4, 1e-3, 0.01:1:0.01, 0.999, 0.9999], mean))
    expected = np.diff(np.r_[0, stats.poisson.cdf(edges, mean), 1]) * counts.size
    found = np.bincount(np.searchsorted(edges, counts), minlength=len(expected))
    return stats.chisquare(found, expected).pvalue


def test_the_noise_follows_the_poisson_law_at_small_and_large_means():
    # On a row of the table and between rows, at both its ends, and far beyond it.
    means = np.float32([1e-4, 0.03, 0.0625, 0.31, 1, 2.56, 9.99, 41.3, 63.99, 64, 64.1, 900, 3e6])
    counts = poisson(np.tile(means, (400_001, 1)), np.random.default_rng(0))
    assert counts.dtype == np.float32
    for column, mean in zip(counts.T.astype(float), means.astype(float), strict=True):
        assert chi_squared_p(column, mean) > 1e-3, mean
        assert abs(column.mean() - mean) < 4 * np.sqrt(mean / len(column)), mean
    neighbours = np.corrcoef(counts.T) - np.eye(len(means))
    assert np.abs(neighbours).max() < 4.5 / np.sqrt(len(counts))
    assert not poisson(np.zeros(1001, np.float32), np.random.default_rng(0)).any()


def test_the_noise_follows_the_poisson_law_in_the_tails_of_every_row_of_the_table():
    random = np.random.default_rng(0)
    means = random.uniform(0, 66, 1_000_000).astype(np.float32)
    counts = poisson(means, random).astype(float)
    # Where the law holds, this is uniform. The outer bins are finer than a cell of the table.
    uniform = stats.poisson.cdf(counts, means) - random.random(len(means)) * stats.poisson.pmf(
        counts, means
    )
    lower = np.r_[0, 2e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 0.01:0.5:0.02]
    edges = np.r_[lower, 1 - lower[::-1]]
    found, _ = np.histogram(uniform.clip(0, 1), edges)
    assert stats.chisquare(found, np.diff(edges) * len(means)).pvalue > 1e-3


def test_other_noise_for_the_same_seed_needs_a_new_version_of_the_prepare_stage():
    means = np.arange(100_001, dtype=np.float32) / 1024
    counts = poisson(means, np.random.Generator(np.random.SFC64(0)))
    assert counts.astype(int) @ np.arange(len(means)) == 325705083396


def test_the_noisy_recipe_draws_counts_about_the_magnitude():
    data = volumes.diffraction(1)
    counts, (means, _) = run(Upsample(), [data])["magnitude"][0], volumes.noisy(data)
    # Where the law holds, this transform of the counts is uniform.
    jitter = np.random.default_rng(0).random(means.shape)
    uniform = stats.poisson.cdf(counts, means) - jitter * stats.poisson.pmf(counts, means)
    assert stats.kstest(uniform.ravel(), "uniform").pvalue > 1e-3


def test_noise_goes_by_identity_seed_copy_and_only_if_fresh_by_epoch():
    def noise(step, identities=(5,), epoch=0):
        data = [volumes.diffraction(0, 8)] * len(identities)
        return [each.tobytes() for each in run(step, data, identities, epoch=epoch)["magnitude"]]

    fixed, fresh = Upsample(size=16), Upsample(size=16, noise="fresh")
    (first,) = noise(fixed)
    assert noise(fixed, (2**64 - 1, 5))[1:] == noise(fixed, epoch=3) == noise(fresh) == [first]
    others = [*noise(fixed, (6,)), *noise(fresh, epoch=1), *noise(Upsample(size=16, seed=1))]
    others += noise(Oversample(recipe="noisy", size=16, ratios=[1, 1]))[1:]
    assert len({first, *others}) == 5


def test_a_recipes_default_spelled_out_is_the_same_setting():
    assert key_settings(Upsample()) == key_settings(Upsample(threshold=0.1, size=64, noise="fixed"))
    assert Upsample(recipe="defect_free", crop=None) == Upsample(recipe="defect_free", crop=40)
    with pytest.raises(ValueError, match="has about, which places a crop, and no crop"):
        Upsample(about="mass")


@pytest.mark.parametrize(
    ("step", "data", "message"),
    [
        (Upsample(size=6), volumes.diffraction(0, 8), "8×8×8 cannot be padded to 6×6×6"),
        (Upsample(recipe="defect_free"), volumes.diffraction(0, 8), "40×40×40 does not fit"),
        (Upsample(size=6), np.abs(volumes.diffraction(0, 8)), "without its phase"),
        (Upsample(), volumes.diffraction(0, 8)[0], "is 8×8, not a volume"),
        (Upsample(), volumes.diffraction(0, 8) / 512, "nothing is left of the object"),
        (Upsample(), volumes.diffraction(0, 8) * 1e20, "Scale it to about 1"),
        (Oversample(crop=4, ratios=[5]), volumes.diffraction(0, 8), "a ratio leaves nothing"),
        (Oversample(crop=8), volumes.diffraction(0, 8), "Set object_at: middle"),
        (Centre(), np.zeros((4, 4, 4)), "is no Bragg peak"),
    ],
)
def test_a_volume_that_a_step_cannot_take_is_refused(step, data, message):
    with pytest.raises(LonghaulError, match=rf"^datasets\.d\.prepare, step .*{message}"):
        run(step, [data])


def test_a_field_of_the_wrong_name_or_a_second_upsampling_is_refused_with_the_cure():
    with pytest.raises(LonghaulError, match=r"intensity is complex.*Call the field diffraction"):
        run(Centre(), [volumes.diffraction(0, 8)], field="intensity")
    with pytest.raises(LonghaulError, match="upsampled already"):
        shapes_after([Upsample(), Oversample()], {"diffraction": None}, Files("d", {}))
    with pytest.raises(LonghaulError, match="measured volume, and call that intensity"):
        shapes_after([Upsample()], {"diffraction": (80, 256, 256)}, Files("d", {}))


def test_a_peak_in_the_corner_is_refused_until_fftshift_has_moved_it():
    expected = volumes.noisy(volumes.diffraction(0, 8), 16)[0].astype(np.float32)
    batch = {"magnitude": np.fft.ifftshift(expected)[None]}
    context, steps = Context(Files("d", {}), {}), [FftShift(field="magnitude"), Centre(size=16)]
    with pytest.raises(LonghaulError, match=r"Put the step fftshift: \{field: magnitude\}"):
        chain(steps[1:], context)(batch)
    np.testing.assert_array_equal(chain(steps, context)(batch)["magnitude"][0], expected)


@given(st.tuples(*[st.integers(3, 14)] * 3), st.sampled_from(["brightest", "mass"]), st.data())
def test_centring_puts_the_peak_in_the_middle_of_any_volume(shape, about, data):
    peak = tuple(data.draw(st.integers(1, n - 1)) for n in shape)
    counts = np.full(shape, -1, np.int32)
    counts[peak], counts[peak[0] - 1, peak[1], peak[2]] = 400, 9
    expected = np.zeros((8, 8, 8), np.float32)
    expected[4, 4, 4], expected[3, 4, 4] = 20, 3
    batch = run(Centre(size=8, about=about), [counts], field="intensity")
    np.testing.assert_array_equal(batch["magnitude"][0], expected, strict=True)
