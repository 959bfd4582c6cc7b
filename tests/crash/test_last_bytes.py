"""NumPy's `tofile`, and all that builds on it, takes a file without its last bytes for written."""

import errno
import resource
from contextlib import contextmanager

import numpy as np
import pytest

from longhaul import durable
from longhaul.models.autophasenn.simulation import SimulatedCrystals
from longhaul.models.ptychonn.simulation import SimulatedScan
from longhaul.models.resumable_batches import ResumableBatches
from longhaul.preemption import Preemption
from longhaul.report.tiff import write_tiff


@contextmanager
def room_for(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def scan(folder):
    source = SimulatedScan(name="ptychography", grid=(2, 2), step_px=8, frame_px=8)
    return source.write(folder, lambda: None)


def crystal(folder):
    sweeps = ResumableBatches(folder / "work", "test", Preemption(), lambda: None)
    return SimulatedCrystals(name="crystals", count=1, size=16).write(folder, lambda: None, sweeps)


def tiff(folder):
    with durable.replacing(folder / "phase.tif") as aside:
        write_tiff(aside, np.ones((50, 50)), None)
    return [folder / "phase.tif"]


@pytest.mark.parametrize("write", [scan, crystal, tiff])
def test_a_file_whose_last_byte_finds_no_room_is_an_error(tmp_path, write):
    largest = max(write(tmp_path / "whole"), key=lambda path: path.stat().st_size)
    with pytest.raises(OSError, match=largest.name) as caught, room_for(largest.stat().st_size - 1):
        write(tmp_path / "full")
    assert caught.value.errno == errno.EFBIG
    assert not (tmp_path / "full" / largest.name).exists()
