"""Phase unwrapping, and integrating a phase from its gradients."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import fft, ndimage

Mask = NDArray[np.bool_]

# The mean resultant length at which an image's phases lie within about a radian.
CONCENTRATED = 0.6


def wrapped(phase: NDArray[Any]) -> NDArray[Any]:
    return np.asarray((phase + np.pi) % (2 * np.pi) - np.pi)


def is_concentrated(values: NDArray[Any]) -> bool:
    """Returns whether complex values have roughly the same phase."""
    return bool(abs(values.sum()) >= CONCENTRATED * np.abs(values).sum())


def unwrapped(image: NDArray[Any]) -> NDArray[np.float32]:
    """Returns a complex image's unwrapped phase, centred on its mean. NaN stays NaN."""
    known = np.isfinite(image)
    mean = np.angle(image[known].sum(dtype=np.complex128))
    phase = np.angle(image * np.exp(-1j * mean))
    if any((np.abs(np.diff(phase, axis=axis)) > np.pi).any() for axis in (0, 1)):
        from skimage.restoration import unwrap_phase  # here, because it is slow to import

        masked = np.ma.array(np.nan_to_num(phase), mask=~known)
        smooth = unwrap_phase(masked, rng=0)  # type: ignore[no-untyped-call]
        turns = np.round((smooth.filled(0) - masked.data) / (2 * np.pi))
        islands, count = ndimage.label(known)
        usual = ndimage.median(turns, islands, np.arange(count + 1))
        phase += 2 * np.pi * (turns - np.round(np.nan_to_num(usual))[islands])
    return np.asarray(phase + mean, np.float32)


def integrated(down: NDArray[Any], across: NDArray[Any], known: Mask) -> NDArray[np.float64]:
    """Returns the phase whose row and column differences best fit `down` and `across`.

    All arrays have one shape. The result is defined up to a constant for each connected region of
    `known`. It is weighted least squares, solved by conjugate gradients with the cosine transform
    as the preconditioner (Ghiglia and Romero, 1994).
    """
    from scipy.sparse.linalg import LinearOperator, cg

    pairs = known[1:] & known[:-1], known[:, 1:] & known[:, :-1]
    rows, columns = (2 - 2 * np.cos(np.pi * np.arange(n) / n) for n in known.shape)
    eigenvalues = np.add.outer(rows, columns)
    eigenvalues[0, 0] = np.inf

    def divergence(*steps: NDArray[Any]) -> NDArray[Any]:
        gradients = (np.where(pair, step, 0.0) for pair, step in zip(pairs, steps, strict=True))
        first, second = (np.diff(x, axis=n, prepend=0, append=0) for n, x in enumerate(gradients))
        return np.asarray(-first - second).ravel()

    def laplacian(phase: NDArray[Any]) -> NDArray[Any]:
        return divergence(*(np.diff(phase.reshape(known.shape), axis=axis) for axis in (0, 1)))

    def solved_unmasked(gradients: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(fft.idctn(fft.dctn(gradients.reshape(known.shape)) / eigenvalues)).ravel()

    matrix, inverse = (
        LinearOperator((known.size,) * 2, each, dtype=float)
        for each in (laplacian, solved_unmasked)
    )
    phase, _ = cg(matrix, divergence(down[:-1], across[:, :-1]), rtol=1e-5, maxiter=300, M=inverse)
    return np.asarray(phase).reshape(known.shape)
