"""Random objects from the dead leaves model: shapes of many sizes that occlude one another."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

# A leaf's radius, as a fraction of a frame's side. Each octave of sizes covers about equal area.
RADII = (0.012, 0.4)
COVERINGS = 2.5
PHASE_RAD = (0.5, 2.0)
MAX_ABSORPTION = 0.35
BLUR_PX = (0.5, 1.2)


def dead_leaves(side: int, frame_px: int, random: np.random.Generator) -> NDArray[np.complex64]:
    """Returns a complex (side, side) object: ellipses and bars of one material, of varied
    thickness."""
    smallest, largest = (max(fraction * frame_px, 1.5) for fraction in RADII)
    smallest *= random.uniform(1, 3)
    # Half of the objects have only two thicknesses, as test patterns and circuits do.
    is_binary = random.random() < 0.5
    thickness, covered = np.full((side, side), 0.5, np.float32), 0.0
    while covered < COVERINGS * side**2:
        radius = random.uniform(largest**-2, smallest**-2) ** -0.5
        length = radius * 4 ** random.random()
        centre, angle = random.uniform(0, side, 2), random.uniform(0, np.pi)
        reach = np.hypot(length, radius)
        window = tuple(
            slice(max(int(at - reach), 0), min(int(at + reach) + 1, side)) for at in centre
        )
        y, x = (
            (np.arange(w.start, w.stop) - at).astype("f4")
            for w, at in zip(window, centre, strict=True)
        )
        cos, sin = float(np.cos(angle)), float(np.sin(angle))
        along = np.abs(np.add.outer(cos * y, sin * x)) / length
        across = np.abs(np.add.outer(-sin * y, cos * x)) / radius
        inside = (
            np.maximum(along, across) if random.random() < 0.5 else np.hypot(along, across)
        ) < 1
        thickness[window][inside] = random.integers(2) if is_binary else random.random()
        covered += inside.sum()
    thickness = ndimage.gaussian_filter(thickness, random.uniform(*BLUR_PX))
    # Programs differ in their sign convention for the phase.
    phase = random.choice((-1, 1)) * random.uniform(*PHASE_RAD) * (thickness - thickness.mean())
    amplitude = 1 - random.uniform(0, MAX_ABSORPTION) * thickness
    return np.asarray(amplitude * np.exp(1j * phase), np.complex64)
