"""Iterative reconstruction with cdtools, using its FancyPtycho model and Adam reconstructor."""

import importlib.util
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.models.ptychonn.canvas import Canvas

BATCH_FRAMES = 16
# Decays along a cosine, so that the result does not keep the noise of the last batches.
LEARNING_RATE = 0.03
# The positions' learning rate factor. They start to move once the object has some structure.
POSITION_LR_FACTOR = 10.0
POSITIONS_FROM_FRACTION = 0.1
# cdtools rounds a window's position down, and longhaul to the nearest pixel. Shifting positions
# forwards and the probe backwards by this much makes the two models equal.
HALF_PX = 0.5
# Stays below the next pixel, even in float32.
ALMOST_ONE_PX = 0.99
MISSING = -1.0


def solve(
    counts: NDArray[np.float32],
    valid: NDArray[np.bool_],
    positions: NDArray[np.float64],
    probe: NDArray[np.complex64],
    *,
    passes: int,
    seed: int,
    refine_positions: bool,
    device: torch.device | str,
    between_passes: Callable[[], None],
) -> tuple[NDArray[np.complex64], NDArray[np.complex64], NDArray[np.float64]]:
    """Reconstructs a scan, and returns the object, the probe and the positions.

    `counts` and `valid` are (n, rows, columns), `positions` is (n, 2) in pixels, and `probe` is
    (modes, rows, columns), at any scale. Frames and probes are centred. The object is on the canvas
    around the given positions, and refined positions keep their windows inside it.
    """
    if not importlib.util.find_spec("cdtools"):
        raise LonghaulError(
            "The engine cdtools needs longhaul's extra `cdtools`, which is missing. Install it: "
            f"{sys.executable} -m pip install cdtools-py"
        )
    from cdtools.reconstructors import AdamReconstructor

    size = counts.shape[1:]
    canvas = Canvas.around(positions, size)
    corners = positions - np.array(size) // 2 - canvas.origin + HALF_PX
    start = _shifted(probe * _scale(counts, valid, probe), -HALF_PX)
    model = _model(start, canvas, len(counts)).to(device)
    offsets = model.translation_offsets
    places = torch.tensor(corners, dtype=torch.float32, device=device)
    last = torch.tensor(np.subtract(canvas.shape, size) + ALMOST_ONE_PX).to(places)
    places = places.minimum(last)
    translations = torch.nn.functional.pad(places, (0, 1))

    def keep_on_canvas(*_: Any) -> None:
        offsets.data.clamp_(-places, last - places)

    def batch(frames: NDArray[np.int64]) -> tuple[list[torch.Tensor], torch.Tensor]:
        index = torch.as_tensor(frames, device=device)
        measured = np.where(valid[frames], counts[frames].clip(min=0), np.float32(MISSING))
        return [index, translations[index]], torch.as_tensor(measured, device=device)

    reconstructor = AdamReconstructor(
        model, None, lr_factors={"translation_offsets": POSITION_LR_FACTOR}
    )
    reconstructor.optimizer.register_step_post_hook(keep_on_canvas)
    for number in range(passes):
        offsets.requires_grad = refine_positions and number >= POSITIONS_FROM_FRACTION * passes
        order = np.random.default_rng([seed, number]).permutation(len(counts))
        batches = map(batch, np.array_split(order, math.ceil(len(order) / BATCH_FRAMES)))
        rate = LEARNING_RATE * (1 + math.cos(math.pi * number / passes)) / 2
        for _ in reconstructor.optimize(
            1, lr=rate, custom_data_loader=batches, thread=False, calculation_width=BATCH_FRAMES
        ):
            between_passes()
    image, found, moved = (
        each.detach().cpu().numpy() for each in (model.obj, model.probe * model.probe_norm, offsets)
    )
    if refine_positions:
        kept = (corners + moved).clip(1 - ALMOST_ONE_PX, last.cpu().numpy())
        positions = positions + (kept - corners)
    return image, _shifted(found, HALF_PX), positions


def _model(probe: NDArray[np.complex64], canvas: Canvas, frames: int) -> Any:
    """Builds a model with lengths in pixels, and with no fitted background or per-frame flux."""
    from cdtools.models import FancyPtycho
    from cdtools.tools.losses import amplitude_mse

    basis = torch.eye(3, 2)
    model = FancyPtycho(
        wavelength=1.0,
        detector_geometry={"basis": basis},
        obj_basis=basis,
        probe_guess=probe,
        obj_guess=torch.ones(canvas.shape),
        background=torch.zeros(probe.shape[1:]),
        translation_offsets=torch.zeros(frames, 2),
        weights=torch.ones(frames),
    )
    model.background.requires_grad = model.weights.requires_grad = False

    # cdtools has one mask for all frames, so derive a per-frame mask from the data.
    def loss(measured: torch.Tensor, simulated: torch.Tensor, mask: None) -> Any:
        return amplitude_mse(measured, simulated, mask=measured != MISSING, use_sum=True)

    model.loss, model.loss_normalizer = loss, None
    return model


def _scale(
    counts: NDArray[np.float32], valid: NDArray[np.bool_], probe: NDArray[np.complex64]
) -> float:
    """Returns the factor at which the probe, through an empty object, gives the mean counts."""
    mean = counts.sum(axis=0, where=valid, dtype=np.float64) / valid.sum(axis=0).clip(min=1)
    return float(np.sqrt(mean.clip(min=0).sum() / np.square(np.abs(probe), dtype=np.float64).sum()))


def _shifted(probe: NDArray[Any], by_px: float) -> NDArray[np.complex64]:
    """Shifts a probe by `by_px` along both axes."""
    frequencies = np.add.outer(*map(np.fft.fftfreq, probe.shape[-2:]))
    ramp = np.exp(-2j * np.pi * by_px * frequencies)
    return np.fft.ifft2(np.fft.fft2(probe) * ramp).astype(np.complex64)
