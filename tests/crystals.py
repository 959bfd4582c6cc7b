"""Refinement and alignment of one NumPy volume, and the textbook iterations in plain NumPy."""

import numpy as np
import torch
from scipy import fft, ndimage

from longhaul.models.autophasenn import refinement, scoring


def batch_of(volume):
    if volume is None:
        return None
    dtype = {"c": np.complex64, "f": np.float32, "b": bool}[volume.dtype.kind]
    return torch.from_numpy(np.array(volume[None], dtype))


def refine(start, magnitude, settings, valid=None):
    found = refinement.refine(batch_of(start), batch_of(magnitude), settings, batch_of(valid))
    return tuple(each[0].numpy() for each in found)


def aligned_errors(crystal, truth):
    crystals, truths = batch_of(crystal + 0j), batch_of(truth)
    found = scoring.errors(scoring.aligned(crystals, truths), truths)
    return {name: value.item() for name, value in found.items()}


def textbook(start, magnitude, settings, valid=True):
    """The crystal, and χ² after each iteration, in the precision of `start`. It cannot average."""
    box, measured = tuple(map(slice, start.shape)), fft.ifftshift(magnitude * valid)
    valid = fft.ifftshift(np.broadcast_to(valid, magnitude.shape))
    guess = np.pad(start, [(0, side) for side in start.shape])
    support, own, chi2 = guess != 0, fft.fftn(guess), []
    kinds = "e" * settings.er + ("h" * settings.hio + "e" * settings.er) * settings.cycles
    for number, kind in enumerate(kinds, 1):
        wave = fft.fftn(guess) if kind == "h" else own
        fitted = fft.ifftn(np.where(valid, wave * (measured / np.abs(wave).clip(1e-12)), own))
        if settings.shrink_every and number % settings.shrink_every == 0:
            blurred = ndimage.gaussian_filter(abs(fitted[box]), settings.blur_px, mode="constant")
            support[box] = blurred >= settings.threshold * blurred.max()
        crystal = fitted * support
        guess = (
            np.where(support, fitted, guess - settings.beta * fitted) if kind == "h" else crystal
        )
        own = fft.fftn(crystal)
        chi2.append(np.square(np.abs(own) * valid - measured).sum() / np.square(measured).sum())
    return crystal[box], chi2
