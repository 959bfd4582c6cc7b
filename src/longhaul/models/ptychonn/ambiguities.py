"""Removes ptychography's ambiguities: a shift, a scale, a constant phase and a phase ramp."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import fft, ndimage

from longhaul.models.ptychonn.angles import is_concentrated
from longhaul.models.ptychonn.probes import Probe, beam_centre, centre_of, shifted, similarity
from longhaul.models.ptychonn.reconstruction import Reconstruction

AMPLITUDE_PERCENTILE = 99.9
SAME_PROBE_SIMILARITY = 0.9
UPSAMPLE_FACTOR = 200

Image = NDArray[Any]
Mask = NDArray[np.bool_]


def normalised(found: Reconstruction, first_probe: Probe, *, is_given: bool) -> Reconstruction:
    """Returns an equivalent reconstruction whose values are in the range of the network's outputs.

    In the scanned region, the object gets zero mean phase, no ramp, and a peak amplitude of about
    1. The probe absorbs the difference. It is also centred in its window, unless it is still close
    to the probe that the user gave.
    """
    if similarity(found.probe, first_probe) < SAME_PROBE_SIMILARITY or not is_given:
        shift = np.nan_to_num(np.array(found.frame_shape) // 2 - centre_of(found.probe))
        found = replace(
            found, image=_shifted(found.image, shift), probe=shifted(found.probe, shift)
        )
    scanned = found.canvas.covered(found.positions, tuple(n // 4 for n in found.frame_shape))
    if is_concentrated(without_ramp(found.image, scanned)):
        slope, offset = _phase_plane(found.image, scanned)
    else:
        # A phase that spans many radians has no flat background to fit.
        slope, offset = _plane_from_probes(found.image, scanned, found.probe, first_probe)
    brightest = np.percentile(np.abs(found.image[scanned]), AMPLITUDE_PERCENTILE)
    factor = np.exp(1j * offset) * (brightest or 1)
    return replace(
        found,
        image=(found.image / (factor * _ramp(found.image.shape, slope))).astype(np.complex64),
        probe=(found.probe * factor * _ramp(found.frame_shape, slope)).astype(np.complex64),
    )


def without_ramp(image: Image, region: Mask) -> Image:
    """Returns the image's values in the region, with the best-fitting phase ramp removed."""
    return np.asarray((image / _ramp(image.shape, _phase_plane(image, region)[0]))[region])


def match_ambiguities(
    image: Image, first: Image, region: Mask, probes: tuple[Probe, Probe] | None
) -> Image:
    """Gives an image that was refined from `first` the scale, constant phase and ramp of `first`.

    If `probes` is (its own probe, an earlier one), the ramp is the one that the earlier probe
    implies.
    """
    difference = image * first.conj()
    slope, offset = (
        _plane_from_probes(difference, region, *probes)
        if probes
        else _phase_plane(difference, region)
    )
    scale = np.abs(first[region]).mean() / (np.abs(image[region]).mean() or 1)
    return np.asarray(image * scale / (np.exp(1j * offset) * _ramp(image.shape, slope)))


def _plane_from_probes(
    image: Image, region: Mask, probe: Probe, first_probe: Probe
) -> tuple[NDArray[np.float64], float]:
    """Returns the phase plane whose removal moves the far-field beam back to `first_probe`'s."""
    slope = np.nan_to_num(2 * np.pi * (beam_centre(first_probe) - beam_centre(probe)))
    return slope, float(np.angle((image / _ramp(image.shape, slope))[region].sum()))


def aligned(moving: Image, fixed: Image, region: Mask) -> Image:
    """Returns `moving` with its four ambiguities fitted to `fixed` in `region`.

    Shapes must match.
    """
    # The shift and ramp estimates bias each other, so alternate between them.
    shift = np.zeros(2)
    for _ in range(2):
        moved = _shifted(moving, shift)
        slope, _ = _phase_plane(fixed * moved.conj(), region)
        shift += _shift_between(moved * _ramp(moving.shape, slope), fixed, region)
    moved = _shifted(moving, shift)
    slope, offset = _phase_plane(fixed * moved.conj(), region)
    scale = np.abs(fixed[region]).mean() / np.abs(moved[region]).mean()
    fitted = moved * _ramp(moving.shape, slope) * scale * np.exp(1j * offset)
    return np.asarray(fitted, np.complex64)


def _ramp(shape: tuple[int, ...], slope: NDArray[np.float64]) -> Image:
    rows, columns = np.ogrid[: shape[0], : shape[1]]
    return np.asarray(np.exp(1j * (slope[0] * rows + slope[1] * columns)))


def _phase_plane(image: Image, region: Mask) -> tuple[NDArray[np.float64], float]:
    """Fits a plane to the phase. Returns radians per (row, column), and its value at [0, 0]."""
    # The spectrum's peak finds a ramp that wraps; least squares then fits the residual.
    size = [fft.next_fast_len(2 * n) for n in image.shape]
    spectrum = np.abs(fft.fft2(np.where(region, image, 0).astype(np.complex64), size))
    peak = np.unravel_index(spectrum.argmax(), size)
    slope = 2 * np.pi * np.array([fft.fftfreq(n)[k] for n, k in zip(size, peak, strict=True)])
    residual = (image / _ramp(image.shape, slope))[region]
    offset = np.angle(residual.mean())
    design = np.column_stack([np.argwhere(region), np.ones(len(residual))])
    fit = np.linalg.lstsq(design, np.angle(residual * np.exp(-1j * offset)), rcond=None)[0]
    return slope + fit[:2], float(offset + fit[2])


def _shift_between(moving: Image, fixed: Image, region: Mask) -> NDArray[np.float64]:
    """Returns the subpixel shift that aligns `moving` with `fixed`."""
    from skimage.registration import phase_cross_correlation  # here, because few jobs need it

    pair = [np.where(region, z - z[region].mean(), 0) for z in (fixed, moving)]
    if not all(each.any() for each in pair):
        return np.zeros(2)
    found = phase_cross_correlation(*pair, upsample_factor=UPSAMPLE_FACTOR, normalization=None)  # type: ignore[no-untyped-call]
    return np.asarray(found[0], np.float64)


def _shifted(image: Image, shift: NDArray[np.float64]) -> Image:
    return np.asarray(fft.ifft2(ndimage.fourier_shift(fft.fft2(image), shift)))
