"""Iterative reconstruction by rPIE, of the ePIE family (Maiden, Johnson and Li, 2017)."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from longhaul.models.ptychonn.canvas import Canvas
from longhaul.models.ptychonn.reconstruction import Reconstruction
from longhaul.prepare.step import UnfitError

# The probe is held until the object has some structure to explain the frames with.
PROBE_FROM_PASS = 2
# (regularisation, object step, probe step). The last passes take small steps, so that the
# result does not keep the noise of whichever frames came last.
SEARCHING = (0.25, 1.0, 0.5)
SETTLING = (1.0, 0.5, 0.1)
SETTLING_SHARE = 0.25
# With counting noise, no live pixel repeats itself this often.
STUCK_AFTER_FRAMES = 8


def magnitudes_of(frames: NDArray[np.generic]) -> NDArray[np.float32]:
    """√counts of centred frames (n, rows, columns), with the zero frequency in the corner."""
    return np.asarray(fft.ifftshift(np.sqrt(frames.astype(np.float32).clip(min=0)), axes=(1, 2)))


def check_frames(magnitudes: NDArray[np.float32]) -> None:
    """Refuse frames that would reconstruct to nonsense, with a low error."""
    mean = magnitudes.mean(axis=0)
    middle = tuple(slice(n // 4, n - n // 4) for n in mean.shape)
    if not mean.any():
        raise UnfitError("the frames hold no counts. Check the member, and any threshold")
    brightest = magnitudes.reshape(len(magnitudes), -1)[:, mean.argmax()]
    if len(brightest) > STUCK_AFTER_FRAMES and np.ptp(brightest) == 0:
        raise UnfitError(
            f"the brightest pixel reads {brightest[0] ** 2:.6g} in every frame, so it is masked or "
            "saturated. Clear such pixels first, with a threshold step that has `above`"
        )
    if mean[middle].sum() > fft.fftshift(mean)[middle].sum():
        raise UnfitError(
            "the beam is in the frames' corners, and must be in their centre. Add an fftshift "
            "step before this one, or remove the one that is there"
        )


def first_guess(
    magnitudes: NDArray[np.float32], positions: NDArray[np.float64], probe: NDArray[np.generic]
) -> Reconstruction:
    """A clear object, and the probe scaled to the mean counts."""
    guess = probe.astype(np.complex64)
    scale = np.sqrt(_counts(magnitudes) / len(magnitudes) / np.sum(np.abs(guess) ** 2))
    image = np.ones(Canvas.around(positions, probe.shape).shape, np.complex64)
    return Reconstruction(image, (guess * scale).astype(np.complex64), positions, np.zeros(0))


def refine(
    state: Reconstruction,
    magnitudes: NDArray[np.float32],
    passes: int,
    seed: int,
    between_frames: Callable[[], None] = lambda: None,
) -> Iterator[Reconstruction]:
    """Yield the state after each pass that `state` still lacks. Any of them can be resumed."""
    windows = state.canvas.windows(state.positions, state.probe.shape)
    counts = _counts(magnitudes)
    for number in range(len(state.errors), passes):
        settling = number >= passes * (1 - SETTLING_SHARE)
        alpha, object_step, probe_step = SETTLING if settling else SEARCHING
        image, probe, error = state.image.copy(), state.probe.copy(), 0.0
        for frame in np.random.default_rng([seed, number]).permutation(len(windows)):
            between_frames()
            patch = image[windows[frame]]
            far_field = fft.fft2(patch * probe, norm="ortho", overwrite_x=True)
            modulus = np.abs(far_field)
            misfit = magnitudes[frame] - modulus
            error += float(np.square(misfit).sum())
            far_field *= misfit / (modulus + np.float32(1e-9))
            change = fft.ifft2(far_field, norm="ortho", overwrite_x=True)
            light = np.square(np.abs(probe))
            weight = object_step / ((1 - alpha) * light + alpha * light.max())
            object_change = probe.conj() * change * weight
            if number >= PROBE_FROM_PASS:
                probe += patch.conj() * change * (probe_step / np.abs(patch).max() ** 2)
            patch += object_change
        state = Reconstruction(
            image, probe, state.positions, np.append(state.errors, error / counts)
        )
        yield state


def _counts(magnitudes: NDArray[np.float32]) -> float:
    return sum(float(np.square(frame).sum()) for frame in magnitudes)
