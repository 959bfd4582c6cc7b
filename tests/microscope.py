"""Scans with a known object, to be spoiled in the ways that real ones are."""

import h5py
import numpy as np
from scipy import ndimage

from longhaul.models.ptychonn.canvas import Canvas
from longhaul.models.ptychonn.reconstruction import FILE, Reconstruction
from tests.planned import Planned

SIDE, STEP, POINTS = 32, 4, 16
WIDTH = SIDE + STEP * POINTS + 8
OVERFLOW = 2**32 - 1
PROBE = {"file": "f", "member": "probe"}
OBJECT = {"file": "f", "member": "object"}


def blobs(seed=0, radians=1.0):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(WIDTH, WIDTH)), 3)
    thickness = ndimage.gaussian_filter(1.0 * (noise > 0), 1.2)
    return (1 - 0.25 * thickness) * np.exp(-1j * radians * (thickness - 0.5))


def hills(seed=0, radians=8.0):
    heights = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(WIDTH, WIDTH)), 7)
    return 0.9 * np.exp(1j * radians * heights / np.ptp(heights[20:-20, 20:-20]))


def beam(focus=1.0, modes=1):
    rows, columns = np.mgrid[:SIDE, :SIDE] / SIDE - 0.5
    squares = rows**2 + columns**2
    first = np.exp(-((squares / 0.09) ** 3) + 0.9j * np.pi * SIDE * focus * squares)
    probe = np.stack([first, 5 * first * rows][:modes])
    return probe / np.linalg.norm(probe)


def scan(image=None, probe=None, photons=1e6, seed=0, fractional=False):
    """Centred frames of uint32, with their positions, object and probe."""
    image, probe = blobs(seed) if image is None else image, beam() if probe is None else probe
    random = np.random.default_rng(seed)
    whole = np.indices((POINTS, POINTS)).reshape(2, -1).T * STEP + SIDE // 2 + 4
    whole += random.integers(-1, 2, whole.shape)
    fractions = random.uniform(-0.5, 0.5, whole.shape) * fractional
    moved = [np.fft.ifft2(ndimage.fourier_shift(np.fft.fft2(probe), (0, *at))) for at in fractions]
    waves = patches(image, whole, SIDE)[:, np.newaxis] * moved
    means = photons * (np.abs(np.fft.fft2(waves, norm="ortho")) ** 2).sum(axis=1)
    frames = random.poisson(np.fft.fftshift(means, (1, 2))).astype("uint32")
    return {"frames": frames, "positions": whole + fractions, "object": image, "probe": probe}


def patches(image, positions, side):
    windows = Canvas((0, 0), image.shape).windows(1.0 * positions, (side, side))
    return np.stack([image[window] for window in windows])


def dataset(path, arrays, prepare=None, **more):
    np.savez(path, **arrays)
    fields = {name: {"file": "f", "member": name} for name in ("frames", "positions")}
    if "mask" in arrays:
        fields["frames"]["mask"] = {"file": "f", "member": "mask"}
    steps = {} if prepare is None else {"prepare": prepare}
    return {"files": {"f": {"path": str(path)}}, "fields": fields} | steps | more


def reconstructed(folder, arrays, **step):
    """The reconstruction, and its task's facts."""
    step = {"probe": PROBE, "passes": 16} | step
    prepare = [{"reconstruct": step}, {"patches": {"size": 8}}]
    project = Planned(folder, {"datasets": {"d": dataset(folder / "d.npz", arrays, prepare)}})
    facts = project.run("labels", "d")[-1].facts
    return Reconstruction.load(folder / "results" / "d.labels" / FILE), facts


def agreement(phase, truth):
    """Of phases with complex values: the error in radians, and the share of the contrast."""
    apart = np.exp(1j * phase) * truth.conj()
    error = np.angle(apart / apart.mean())
    true = np.angle(truth / truth.mean())
    return error.std(), np.polyfit(true.ravel(), (true + error).ravel(), 1)[0]


def against_truth(found, arrays):
    """As `agreement`, over a small patch at each position, less that patch's mean phase."""
    ours = np.stack([found.image[each] for each in found.canvas.windows(found.positions, (8, 8))])
    truth = patches(arrays["object"], arrays["positions"][found.frames], 8)
    ours, truth = (each / each.mean((1, 2), keepdims=True) for each in (ours, truth))
    return agreement(np.angle(ours), truth)


def picture(folder, group, image):
    """A group's phase, and the true object on the same pixels, less a ramp between them."""
    with h5py.File(folder / "predictions.h5") as file:
        phase, origin = file[f"{group}/phase"][:], tuple(file.attrs["origin_px"])
    known, truth = (
        np.isfinite(phase),
        Canvas(origin, phase.shape).take(image, Canvas((0, 0), image.shape)),
    )
    apart = np.exp(1j * phase[known]) * truth[known].conj()
    places = np.column_stack([np.argwhere(known), np.ones(known.sum())])
    plane = places @ np.linalg.lstsq(places, np.angle(apart / apart.mean()), rcond=None)[0]
    return phase[known] - plane, truth[known]
