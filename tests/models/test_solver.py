"""The iterative solver's batches and arithmetic, against plain NumPy."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from longhaul.models.ptychonn import batching, pie
from longhaul.models.ptychonn.diffraction import MISSING, Frames
from longhaul.models.ptychonn.updates import Steps, Unknowns
from tests.simulated_gpu import CPU, GPU, simulated_gpu

FRAME = (12, 9)
SEEDS = st.integers(0, 2**16)


def estimate(random, count, modes):
    def waves(*shape):
        return random.normal(size=(*shape, 2)).astype("f4").view("c8")[..., 0]

    # Users' probes may be stored by columns.
    start = pie.Estimate.clear(random.uniform(-20, 20, (count, 2)), waves(*FRAME[::-1], modes).T)
    return start.with_object(1 + 0.2 * waves(*start.canvas.shape), start.canvas)


def unknowns(start):
    image, probe = (torch.tensor(x).contiguous() for x in (start.image, start.probe))
    return Unknowns(image, probe, start.canvas, None, lambda: None)


def shifted(probe, by):
    return np.fft.ifft2(ndimage.fourier_shift(np.fft.fft2(probe), (0, *by)))


@settings(max_examples=30)
@given(SEEDS, st.integers(1, 400), st.integers(1, 40), st.sampled_from([1, 0.5, 1e-9]))
def test_batches_hold_each_frame_once_near_its_position(seed, count, size, grid):
    random = np.random.default_rng(seed)
    positions = (random.uniform(-30, 30, (count, 2)) / grid).round() * grid
    batches = batching.by_shift(np.arange(count), positions, size, random)
    assert sorted(batches.rows) == list(range(count))
    assert max(batches.sizes) <= 1.5 * size
    errors = batches.pixels + batches.shifts.repeat(batches.sizes, 0) - positions[batches.rows]
    assert np.abs(errors).max() < (1e-12 if grid >= 0.5 else 1 / batching.MIN_BINS)


@settings(max_examples=15)
@given(SEEDS, st.integers(1, 13), st.integers(1, 3), st.booleans())
def test_a_batch_moves_the_object_and_the_probe_down_the_gradient(seed, count, modes, is_exact):
    random = np.random.default_rng(seed)
    start = estimate(random, count, modes)
    measured = np.where(random.random((count, *FRAME)) < 0.1, MISSING, 2).astype("f4")
    positions = start.positions if is_exact else start.positions.round() + np.array([0.3, -0.2])
    rows = np.argsort(positions[:, 0])
    batches = batching.in_order(rows, positions[rows], count)
    if not is_exact:
        batches = batching.Batches(rows, batches.pixels, [count], batches.shifts[:1])
    image, probe, misfits = 0 * start.image, 0 * start.probe, []
    for number, window in enumerate(start.canvas.windows(positions[rows], FRAME)):
        shift, wanted = batches.shifts[number * is_exact], measured[rows[number]]
        waves = np.fft.fft2(start.image[window] * shifted(start.probe, shift), norm="ortho")
        magnitudes = np.linalg.norm(waves, axis=0)
        residual = (wanted - magnitudes) * (wanted >= 0)
        changes = np.fft.ifft2(waves * residual / magnitudes, norm="ortho")
        image[window] += (shifted(start.probe, shift).conj() * changes).sum(axis=0)
        probe += shifted(start.image[window].conj() * changes, -shift) * (number % 2 == 0)
        misfits.append(np.linalg.norm(residual))

    # With α = 1 and a probe so small that no two overlap, every pixel has the same weight.
    ours, frames = unknowns(start), Frames.held(torch.from_numpy(measured), CPU)
    ours_found = ours.fit(frames, batches, Steps(probe=1, regularisation=1), 1e-9)
    np.testing.assert_allclose(ours_found[:, 0], misfits, rtol=1e-4)
    moves = [(ours.probe.numpy() - start.probe, probe)]
    if batches.overlaps(1e-9).max() == 1:
        moves.append((ours.image.numpy() - start.image, image))
    for move, gradient in moves:
        np.testing.assert_allclose(*(x / np.linalg.norm(x) for x in (move, gradient)), atol=1e-4)


def test_frames_on_one_spot_share_its_correction():
    random = np.random.default_rng(0)
    probe = estimate(random, 1, 1).probe
    start = pie.Estimate.clear(np.zeros((400, 2)), probe)
    magnitudes = 0.5 * torch.fft.fft2(torch.tensor(probe), norm="ortho").abs().repeat(400, 1, 1)
    solver = pie.Solver(start, Frames.held(magnitudes, CPU))
    first, *_, last = (solver.run_pass(pie.STARTING, 0) for _ in range(3))
    assert last < 0.1 * first < 0.1


@pytest.mark.parametrize(("modes", "exact_shifts"), [(1, False), (2, True)])
def test_on_a_gpu_a_pass_waits_only_at_its_ends_and_gives_the_same(modes, exact_shifts):
    start = estimate(np.random.default_rng(0), 12, modes)
    magnitudes, known = torch.ones(12, *FRAME), start.image.real > 1
    steps, waits = Steps(probe=0.3, positions=1, exact_shifts=exact_shifts), []

    def after_a_pass(device, between):
        solver = pie.Solver(start, Frames.held(magnitudes, device), between, known)
        solver.run_pass(steps, 0)
        return vars(solver.estimate())

    with simulated_gpu() as gpu:
        found = after_a_pass(GPU, lambda: waits.append(len(gpu.waits)))
    assert len(waits) > 2
    assert waits[0] == waits[-1] < len(gpu.waits)
    np.testing.assert_equal(found, after_a_pass(CPU, lambda: None))
