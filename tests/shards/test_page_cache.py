import mmap
import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from longhaul.errors import LonghaulError
from longhaul.shards import Dataset, arena, free_memory, page_cache, write

PAGE = mmap.PAGESIZE


@pytest.fixture
def asked(monkeypatch):
    """Makes the cache seem cold, and records each madvise as (advice, bytes, in the background)."""
    calls, madvise = [], page_cache.madvise

    def recording(address, size, advice):
        calls.append((advice, size, threading.current_thread().name == "longhaul-read-ahead"))
        return madvise(address, size, advice)

    monkeypatch.setattr(page_cache, "madvise", recording)
    monkeypatch.setattr(page_cache.DiskReads, "are_recent", lambda _: True)
    return calls


@pytest.fixture
def short_of_memory(monkeypatch):
    monkeypatch.setattr(free_memory, "cgroup_memory_free", lambda: 0)


def total(calls, advice, in_background=False):
    for thread in threading.enumerate():
        if thread.name == "longhaul-read-ahead":
            thread.join(30)
    sizes = [size for kind, size, where in calls if (kind, where) == (advice, in_background)]
    return sum(sizes)


def frames(folder, count, **options):
    """Frames of 16 KiB, four to a block."""
    values = np.random.default_rng(0).random((count, 4096), "f4")
    return values, write(folder, {"x": values}, progress=False, **options)


@given(st.lists(st.tuples(st.integers(0, 30 * PAGE), st.integers(1, 4 * PAGE)), min_size=1))
def test_merged_ranges_cover_just_the_pages_that_are_touched(ranges):
    starts, sizes = np.array(ranges).T
    merged = page_cache.merged(starts, starts + sizes)
    touched = {n for at, size in ranges for n in range(at // PAGE, (at + size - 1) // PAGE + 1)}
    pages = [at for start, stop in merged for at in range(start, stop, PAGE)]
    assert pages == [PAGE * n for n in sorted(touched)]
    assert not {start for start, _ in merged} & {stop for _, stop in merged}


@pytest.mark.parametrize("free", [None, 0])
@pytest.mark.parametrize("codec", [None, "zstd", {"x": "lzf"}])
def test_a_cold_cache_changes_no_sample(tmp_path, asked, monkeypatch, free, codec):
    monkeypatch.setattr(free_memory, "cgroup_memory_free", lambda: free)
    monkeypatch.setattr(arena, "HUGE_PAGE_BYTES", 2**17)
    rng = np.random.default_rng(0)
    samples = [
        {"x": rng.random(1500), "big": rng.random(n % 3 * 9000), "name": "a" * (n % 2)}
        for n in range(50)
    ]
    write(tmp_path, samples, shards=3, compression=codec, progress=False)
    for _ in range(5):
        dataset = Dataset(tmp_path)
        for indices in [[0], *rng.integers(0, 50, (4, 6))]:
            batch = dataset.read(indices)
            for name, values in batch.items():
                for row, index in enumerate(indices):
                    np.testing.assert_array_equal(values[row], samples[index][name])
    assert total(asked, mmap.MADV_WILLNEED if free == 0 else page_cache.MADV_POPULATE_READ)


def test_a_damaged_block_that_was_read_ahead_fails_only_its_own_samples(tmp_path, asked):
    values, dataset = frames(tmp_path, 16)
    content = bytearray(dataset.files[0].read_bytes())
    content[content.index(values[9].tobytes())] ^= 1
    dataset.files[0].write_bytes(content)
    for indices in ([0], [7, 12, 15]):
        np.testing.assert_array_equal(dataset.read(indices)["x"], values[indices])
    for each in (dataset, Dataset(tmp_path)):
        with pytest.raises(LonghaulError, match="altered in samples 8 to 11"):
            each.read([8])


def test_only_a_long_read_makes_the_rest_be_read_ahead(tmp_path, asked, monkeypatch):
    monkeypatch.setattr(arena, "HUGE_PAGE_BYTES", 2**17)
    values, dataset = frames(tmp_path, 256, shards=2)
    dataset.read([3, 200])
    assert total(asked, page_cache.MADV_POPULATE_READ) == pytest.approx(2 * 2**17, abs=2 * PAGE)
    assert not total(asked, page_cache.MADV_POPULATE_READ, in_background=True)
    for indices in ([30, 60, 230], [90, 250]):
        dataset.read(indices)
        ahead = total(asked, page_cache.MADV_POPULATE_READ, in_background=True)
        assert ahead == pytest.approx(values.nbytes, abs=2 * PAGE)


def test_without_room_only_a_batchs_own_bytes_are_asked_for(tmp_path, asked, short_of_memory):
    _, dataset = frames(tmp_path, 64, shards=2)
    # Whole blocks while they are to be checked, then only the samples, and nothing in file order.
    for indices, size in [([50, 3, 21], 3 * 2**16), ([1, 49, 22], 3 * 2**14), ([8, 9], 0)]:
        asked.clear()
        dataset.read(indices)
        assert size <= total(asked, mmap.MADV_WILLNEED) <= size + 3 * PAGE
        assert {advice for advice, *_ in asked} <= {mmap.MADV_WILLNEED}


def test_an_old_kernel_is_advised_in_pieces_that_it_does_not_cut(tmp_path, asked, monkeypatch):
    monkeypatch.setattr(page_cache, "MADV_POPULATE_READ", 9999)
    values, dataset = frames(tmp_path, 32)
    np.testing.assert_array_equal(dataset[5]["x"], values[5])
    assert total(asked, mmap.MADV_WILLNEED) == pytest.approx(values.nbytes, abs=PAGE)
    assert max(size for advice, size, _ in asked if advice == mmap.MADV_WILLNEED) == 2**17


def test_a_cache_counts_as_cold_for_a_while_after_a_read_from_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(page_cache, "COLD_FOR_S", 0.05)
    (path := tmp_path / "file").write_bytes(b"x" * PAGE)
    reads, deadline_s = page_cache.DiskReads(), time.monotonic() + 10
    if subprocess.check_output(["stat", "-f", "-c", "%T", path], text=True) == "tmpfs\n":
        pytest.skip("the temporary folder is in memory")
    with path.open("rb") as file:
        while not reads.are_recent():
            assert time.monotonic() < deadline_s
            # This starts to write the page out, and drops it once that is done.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            time.sleep(0.01)
            path.read_bytes()
    while reads.are_recent():
        assert time.monotonic() < deadline_s
        time.sleep(0.01)


def test_closing_a_dataset_ends_its_read_ahead(tmp_path, asked, monkeypatch):
    closed, load, steps = threading.Event(), page_cache.load, []

    def held(start, stop):
        if threading.current_thread().name == "longhaul-read-ahead":
            steps.append(closed.wait(30))
        load(start, stop)

    monkeypatch.setattr(page_cache, "load", held)
    monkeypatch.setattr(page_cache, "READ_AHEAD_STEP_BYTES", 2**16)
    with frames(tmp_path, 32)[1] as dataset:
        dataset.read([0])
    closed.set()
    assert total(asked, page_cache.MADV_POPULATE_READ, in_background=True) <= 2**16 + PAGE
    assert steps in ([], [True])


def test_a_process_exits_without_waiting_for_its_read_ahead():
    script = (
        "import time; from longhaul.shards import page_cache as cache\n"
        "cache.load = lambda *_: time.sleep(600)\n"
        "(ahead := cache.ReadAhead()).add(0, 1)\n"
        "time.sleep(0.05)"
    )
    assert subprocess.run([sys.executable, "-c", script], timeout=120).returncode == 0
