"""Small crystals in the published files' format, and the recipes in plain float64 NumPy."""

import io

import numpy as np
from numpy.fft import fftn, fftshift, ifftn, ifftshift


def crystal(seed, side=32):
    """A strained polyhedron of modulus about 1, in the middle of its box."""
    random = np.random.default_rng(seed)
    places = np.moveaxis(np.indices((side,) * 3), 0, -1) / side - 0.5
    normals = random.normal(size=(14, 3))
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    depth = np.maximum((places @ normals.T).max(axis=-1), np.abs(places).max(axis=-1) * 0.7)
    modulus = 1 / (1 + np.exp((depth - 0.25) * side * 3))
    return modulus * np.exp(1j * (places**2 @ random.normal(0, 10, 3)))


def diffraction(seed, side=32):
    return fftshift(fftn(crystal(seed, side))).astype(np.complex64)


def saved(values):
    stream = io.BytesIO()
    np.save(stream, values)
    return stream.getvalue()


def padded(values, size):
    before = [size // 2 - n // 2 for n in values.shape]
    return np.pad(values, [(b, size - n - b) for b, n in zip(before, values.shape, strict=True)])


def cropped(values, sides, centre=None):
    centre = np.array(values.shape) // 2 if centre is None else centre
    starts = np.array(centre) - np.array(sides) // 2
    return values[tuple(map(slice, starts, starts + sides))]


def noisy(data, size=64, threshold=0.1):
    """The mean of the counts, and the object."""
    found = ifftn(ifftshift(data.astype(complex)))
    found = padded(np.where(np.abs(found) < threshold, 0, found), size)
    return np.abs(fftshift(fftn(found))), found


def defect_free(data, size=64, crop=40, *, brightest=True, threshold=0, ratios=(1, 1, 1)):
    centre = np.unravel_index(np.abs(data).argmax(), data.shape) if brightest else None
    found = ifftshift(ifftn(ifftshift(cropped(data.astype(complex), (crop,) * 3, centre))))
    spectrum = cropped(fftshift(fftn(found, norm="forward")), [crop // r for r in ratios])
    found = ifftn(ifftshift(spectrum), norm="forward")
    found = padded(np.where(np.abs(found) < threshold, 0, found), size)
    scale = np.abs(found).max()
    return np.abs(fftshift(fftn(found))) / scale, found / scale
