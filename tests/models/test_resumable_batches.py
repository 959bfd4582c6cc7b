import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from longhaul.errors import LonghaulError
from longhaul.models import resumable_batches
from longhaul.models.resumable_batches import ResumableBatches
from longhaul.preemption import Paused, Preemption
from longhaul.store.arrays import load_arrays, save_arrays
from tests.preemptions import StopAt, in_attempts

VALUES = np.random.default_rng(0).normal(size=(23, 2, 3, 4))


class Work:
    """Two sweeps whose bits depend on where the batches begin."""

    def __init__(self, folder, batch_size=3):
        self.folder, self.batch_size = Path(folder), batch_size
        self.made, self.added = [], []

    def __call__(self, preemption):
        total, found = np.zeros(VALUES.shape[1:]), np.zeros_like(VALUES)

        def make(rows):
            self.made.append(rows.start)
            return {"file": VALUES[rows] - VALUES[rows].mean()}

        def add(rows):
            self.added.append(rows.start)
            total[...] += computed.read(rows)["file"].sum(axis=0)

        job = ResumableBatches(self.folder, "test", preemption, lambda: None)
        computed = job.compute("volumes", len(VALUES), self.batch_size, make)
        job.accumulate("sum", len(VALUES), self.batch_size, {"total": total}, add)
        for rows, piece in computed.pieces():
            found[rows] = piece["file"]
        assert (computed.read(slice(1, 22))["file"] == found[1:22]).all()
        return found.tobytes(), total.tobytes()


@given(st.integers(1, 25), st.lists(st.integers(1, 12), max_size=6))
def test_stops_anywhere_change_no_bit_and_repeat_no_batch(batch_size, stops):
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        work = Work(one, batch_size)
        result, paces = in_attempts(work, stops)
        assert result == Work(other, batch_size)(Preemption())
    assert work.made == work.added == list(range(0, len(VALUES), batch_size))
    assert paces[-1].done == 2 * len(VALUES)


@pytest.mark.parametrize("damage", [b"", b"PK\x03\x04", None])
def test_a_damaged_or_purged_part_costs_only_itself(damage, tmp_path, caplog):
    work = Work(tmp_path / "work")
    for _ in range(3):
        with pytest.raises(Paused):
            work(StopAt(3))
    part = work.folder / "volumes" / "6-12.npz"
    part.unlink() if damage is None else part.write_bytes(damage)
    work.made.clear()
    assert work(Preemption()) == Work(tmp_path / "other")(Preemption())
    assert sorted(work.made) == [6, 9, 18, 21]
    assert (f"{part} is damaged" in caplog.text) == (damage is not None)


def test_damaged_totals_are_added_up_again(tmp_path):
    work = Work(tmp_path)
    result = work(Preemption())
    (tmp_path / "sum" / "0-23.npz").write_bytes(b"?")
    assert work(Preemption()) == result
    assert work.added == 2 * work.made


def test_no_altered_byte_of_a_part_goes_unseen(tmp_path):
    path, arrays = tmp_path / "part", {"a": VALUES[0, 0], "b": np.arange(3)}
    save_arrays(path, "sweep", 1, arrays, lambda: None)
    whole = path.read_bytes()
    for at in range(0, len(whole), 3):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
        if (found := load_arrays(path, "sweep", 1)) is not None:
            np.testing.assert_equal(found, arrays)
    path.write_bytes(whole)
    with pytest.raises(LonghaulError, match="Upgrade longhaul"):
        load_arrays(path, "sweep", 0)


def test_memory_does_not_grow_with_the_samples(tmp_path, monkeypatch):
    monkeypatch.setattr(resumable_batches, "PART_BYTES", 2**18)
    job = ResumableBatches(tmp_path, "test", Preemption(), lambda: None)
    tracemalloc.start()
    try:
        computed = job.compute("big", 100, 1, lambda _: {"x": np.ones((1, 2**17), np.uint8)})
        total = sum(int(piece["x"].sum()) for _, piece in computed.pieces())
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert total == 100 * 2**17
    assert peak_bytes < total / 4
