"""Only what is completely written is read, whatever a writer leaves on disk in between."""

import io
import os
import sys
import time
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

from longhaul.errors import LonghaulError
from longhaul.models.ptychonn.settings import PtychoNNSettings
from longhaul.prepare.origin import Origin
from longhaul.watch import folder_frames, hdf5_frames, positions, scan, written
from longhaul.watch.files import ScanChanged
from longhaul.watch.settings import ScanSettings
from tests.watching import started

FRAMES = np.random.default_rng(0).integers(1, 900, (12, 8, 8)).astype("uint16")
PLACES = np.arange(24).reshape(12, 2) * 1.25 + 101
MODEL = SimpleNamespace(origin=Origin(grid=()), settings=PtychoNNSettings(name="ptychonn"))
# HDF5 lets no process read a file in SWMR mode while it writes it.
WRITER = """
import sys, h5py, numpy as np
from numpy import nan
for line in sys.stdin:
    exec(line)
    print(flush=True)
"""


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """It moves only with `wait`."""
    clock = SimpleNamespace(now_s=0.0, time=time.time, monotonic=lambda: clock.now_s)
    clock.wait = lambda seconds: setattr(clock, "now_s", clock.now_s + seconds)
    for module in (folder_frames, hdf5_frames, scan):
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture(scope="module")
def writer():
    with started(sys.executable, "-c", WRITER) as process:

        def run(*lines):
            process.stdin.write("; ".join(lines) + "\n")
            assert process.stdout.readline() == "\n"

        run(f"F = np.array({FRAMES.tolist()}, 'uint16')", f"P = np.array({PLACES.tolist()})")
        yield run


class Reader:
    def __init__(self, clock, frames, places=None, /, count=None, **config):
        if places is None:
            np.save(places := frames.parent / "places.npy", PLACES)
        paths = {"frames": frames, "positions": places}
        self.scan = scan.GrowingScan(ScanSettings.of(MODEL, paths, config), count, 60)
        self.clock, self.frames = clock, []

    def takes(self, seconds=0.4):
        """The number of frames that have been read after so long, each of them right."""
        for _ in range(3):
            self.scan.poll()
            while (done := len(self.frames)) < self.scan.count:
                if not (batch := self.scan.read(done, self.scan.count)):
                    break
                np.testing.assert_array_equal(batch[1], PLACES[done : done + len(batch[1])])
                self.frames += list(batch[0])
            self.clock.wait(seconds / 3)
        assert all(not f.any() or (f == F).all() for f, F in zip(self.frames, FRAMES, strict=False))
        return len(self.frames)

    @property
    def blank(self):
        return [number for number, frame in enumerate(self.frames) if not frame.any()]

    @property
    def has_ended(self):
        return self.scan.has_ended(len(self.frames))

    def finish(self):
        return self.scan.finish(len(self.frames))


def swmr(writer, path, *datasets):
    writer(f"f = h5py.File({str(path)!r}, 'w', libver='latest')", *datasets, "f.swmr_mode = True")


GROWING = "d = f.create_dataset('d', (0, 8, 8), 'u2', maxshape=(None, 8, 8), chunks=(1, 8, 8))"


def test_a_dataset_that_is_extended_before_it_is_filled(writer, clock, tmp_path):
    reader = Reader(clock, path := tmp_path / "scan.h5")
    assert (reader.takes(500), reader.has_ended) == (0, False)
    swmr(writer, path, GROWING)
    assert (reader.takes(500), reader.has_ended) == (0, False)
    writer("d.resize(9, 0)", "d[:3] = F[:3]", "d.flush()")
    assert reader.takes(5) == 3
    writer("d[5] = F[5]", "d.flush()")
    assert reader.takes() == 3
    writer("d[3] = F[3]", "d.flush()")
    assert reader.takes() == 4
    assert (reader.takes(5), reader.blank, reader.has_ended) == (6, [4], False)
    writer("d.resize(12, 0)", "d[6:] = F[6:]", "f.close()")
    assert (reader.takes(5), reader.has_ended, reader.finish()) == (12, True, 12)


@pytest.mark.parametrize(
    "options",
    ["chunks=(5, 8, 8)", "chunks=(1, 4, 8), fillvalue=7", "chunks=(4, 8, 8), compression=1"],
)
def test_a_dataset_that_is_made_whole_at_the_start(writer, clock, tmp_path, options):
    swmr(
        writer, path := tmp_path / "scan.h5", f"d = f.create_dataset('d', F.shape, 'u2', {options})"
    )
    reader = Reader(clock, path)
    assert reader.takes(5) == 0
    writer("d[:3] = F[:3]", "d[3, :4] = F[3, :4]", "d.flush()")
    assert reader.takes(5) == reader.takes(5) == 3
    writer("d[3:7] = F[3:7]", "f.close()")
    assert (reader.takes(5), reader.blank, reader.has_ended) == (7, [], True)
    # It was aborted. As for inference, the rest is blank.
    assert reader.finish() == 12
    assert reader.scan.screened(12).frames(0, 12)[1].any(axis=(1, 2)).sum() == 7


def test_a_mask_that_is_written_after_the_frames_is_applied(writer, clock, tmp_path):
    groups = {"entry": "NXentry", "entry/i": "NXinstrument", "entry/i/detector": "NXdetector"}
    classes = [f"f.create_group({name!r}).attrs['NX_class'] = {c!r}" for name, c in groups.items()]
    swmr(
        writer,
        path := tmp_path / "scan.h5",
        *classes,
        GROWING.replace("'d'", "'entry/i/detector/data'"),
    )
    writer("d.resize(12, 0)", "d[:] = F", "d.flush()")
    reader = Reader(clock, path)
    assert (reader.takes(5), reader.scan.masks) == (12, [])
    writer("f.close()")
    with h5py.File(path, "r+") as file:
        file["entry/i/detector/pixel_mask"] = np.eye(8, dtype="u4")
    assert reader.finish() == 12
    assert (reader.scan.screened(12).frames(0, 12)[1] == ~np.eye(8, dtype=bool)).all()


@given(st.integers(0, 70), st.integers(0, 70), st.data())
def test_the_last_begun_sample_is_found(count, spare, data):
    with h5py.File(io.BytesIO(), "w") as file:
        dataset = file.create_dataset("d", (count + spare, 2), float, fillvalue=np.nan)
        dataset[:count] = 0
        assert written.begun(dataset, 1, data.draw(st.integers(0, count))) == count


def test_a_writer_that_dies_is_an_error_unless_the_frames_are_counted(writer, clock, tmp_path):
    swmr(writer, tmp_path / "open.h5", GROWING)
    writer("d.resize(12, 0)", "d[:] = F", "d.flush()")
    (path := tmp_path / "scan.h5").write_bytes((tmp_path / "open.h5").read_bytes())
    writer("f.close()")
    reader = Reader(clock, path)
    assert (reader.takes(50), reader.has_ended) == (12, False)
    assert (reader.takes(20), reader.has_ended) == (12, True)
    with pytest.raises(LonghaulError, match=r"stopped at 12 frames.*not closed.*--count 12\.$"):
        reader.finish()
    reader = Reader(clock, path, count=10)
    assert (reader.takes(), reader.has_ended, reader.finish()) == (10, True, 10)


@pytest.mark.parametrize("virtual", [False, True])
def test_data_files_that_are_late_cut_off_or_still_open(writer, clock, tmp_path, virtual):
    names = [f"data_{number:06}" for number in (1, 2, 3)]
    with h5py.File(tmp_path / "master.h5", "w") as file:
        layout = h5py.VirtualLayout(FRAMES.shape, FRAMES.dtype)
        for number, name in enumerate(names):
            layout[4 * number : 4 * number + 4] = h5py.VirtualSource(name, "d", (4, 8, 8))
            if not virtual:
                file[f"entry/data/{name}"] = h5py.ExternalLink(f"/gone/{name}", "d")
        if virtual:
            file.create_virtual_dataset("entry/data/data", layout)
    contents = []
    for part in np.split(FRAMES, 3):
        with h5py.File(content := io.BytesIO(), "w") as file:
            file["d"] = part
        contents.append(content.getvalue())
    reader = Reader(clock, tmp_path / "master.h5")
    (tmp_path / names[2]).write_bytes(contents[2])
    assert (reader.takes(500), reader.has_ended) == (0, False)
    (tmp_path / names[0]).write_bytes(contents[0][:-40])
    assert reader.takes(5) == 0
    (tmp_path / names[0]).write_bytes(contents[0])
    assert (reader.takes(100), reader.has_ended) == (4, True)
    with pytest.raises(LonghaulError, match=f"stopped at 4 .*{names[1]} is not there"):
        reader.finish()
    writer(f"f = h5py.File({str(tmp_path / names[1])!r}, 'w')", "f['d'] = F[4:8] + 1", "f.flush()")
    assert reader.takes(5) == 4
    writer("f['d'][:] = F[4:8]", "f.close()")
    assert (reader.takes(), reader.has_ended, reader.finish()) == (12, True, 12)


def tiff(frame, **options):
    tifffile.imwrite(content := io.BytesIO(), frame, **options)
    return content.getvalue()


@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}])
def test_files_that_are_half_written_or_out_of_order(clock, tmp_path, options):
    def write(*numbers, cut=None):
        for number in numbers:
            (folder / f"f_{number + 1}.TIF").write_bytes(tiff(FRAMES[number], **options)[:cut])

    reader = Reader(clock, folder := tmp_path / "frames")
    assert (reader.takes(500), reader.has_ended) == (0, False)
    folder.mkdir()
    for other in ("dark.tif", "f_3.TIF.part", ".f_3.TIF", "scan_1.log"):
        (folder / other).write_bytes(tiff(FRAMES[0] + 1))
    write(1)
    assert reader.takes() == 0
    write(0)
    assert reader.takes(5) == 2
    for cut in (0, 5, 100, -10):
        write(2, cut=cut)
        assert reader.takes(5) == 2
    write(2, 4, 5)
    assert reader.takes(5) == 3
    assert "no file between f_3.TIF and f_5.TIF" in str(reader.scan.problem)
    write(3, *range(6, 12))
    assert (reader.takes(), reader.has_ended) == (12, False)
    assert (reader.takes(100), reader.has_ended, reader.finish()) == (12, True, 12)
    (folder / "f_0.TIF").write_bytes(tiff(FRAMES[0]))
    with pytest.raises(ScanChanged):
        reader.takes()


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([f"f_{n}" for n in range(12) if n != 5], r"between f_4\.npy and f_6\.npy.* --count 5\."),
        (["dark_0", *(f"f_{n}" for n in range(12))], r"dark_0\.npy and f_0\.npy.*members"),
    ],
)
def test_a_count_does_not_let_frames_slip_against_their_positions(clock, tmp_path, names, message):
    (folder := tmp_path / "frames").mkdir()
    for name in names:
        np.save(folder / name, FRAMES[int(name.split("_")[1])])
    reader = Reader(clock, folder, count=10)
    reader.takes(200)
    assert reader.has_ended
    with pytest.raises(LonghaulError, match=message):
        reader.finish()


def test_an_overtaken_file_is_found_without_listing_the_folder_again(clock, tmp_path, monkeypatch):
    def slow_listing(path, listdir=os.listdir):
        clock.wait(10)
        return listdir(path)

    def write(*numbers):
        for number in numbers:
            (folder / f"f_{number}.tif").write_bytes(tiff(FRAMES[number]))

    monkeypatch.setattr(folder_frames.os, "listdir", slow_listing)
    (folder := tmp_path / "frames").mkdir()
    write(0, 1, 4)
    reader = Reader(clock, folder)
    assert reader.takes() == 2
    write(3, 2, 5)
    assert reader.takes() == 6


def test_writers_may_finish_their_files_during_the_last_step(writer, clock, tmp_path):
    swmr(writer, path := tmp_path / "scan.h5", GROWING)
    writer("d.resize(10, 0)", "d[:] = F[:10]", "f.flush()")
    np.savetxt(table := tmp_path / "p.csv", PLACES[:10], delimiter=",")
    reader = Reader(clock, path, table, count=10)
    assert reader.takes() == 10
    np.savetxt(table, PLACES[:10] + 0.5, delimiter=",")
    assert reader.finish() == 10
    np.testing.assert_array_equal(reader.scan.positions.values, PLACES[:10] + 0.5)
    with reader.scan.unchanged(10):
        writer("d.resize(12, 0)", "d[:] = F", "f.close()")
        np.savetxt(table, PLACES + 0.5, delimiter=",")
    with pytest.raises(LonghaulError, match="have changed since"), reader.scan.unchanged(10):
        np.savetxt(table, PLACES[:11], delimiter=",")


def test_a_result_is_not_kept_for_other_linked_positions_or_a_stated_refine(clock, tmp_path):
    def identity(places):
        with h5py.File(tmp_path / "linked.h5", "w") as file:
            file["p"] = places
        return Reader(clock, path, path, positions={"array": "p"}).scan.identity_now()

    with h5py.File(path := tmp_path / "scan.h5", "w") as file:
        file.update({"d": FRAMES, "p": h5py.ExternalLink("linked.h5", "p")})
    assert identity(PLACES) == identity(PLACES) != identity(PLACES + 1)
    unset, stated = (ScanSettings.of(MODEL, {}, c) for c in ({}, {"infer": {"refine": True}}))
    assert unset.key != stated.key


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    with h5py.File(path := tmp_path_factory.mktemp("finished") / "scan.h5", "w") as file:
        file["d"] = FRAMES
    return path


@settings(max_examples=12)
@given(
    st.sampled_from(["utf_8", "utf_8_sig", "utf_16", "utf_16_be"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([",", ";"]),
    st.lists(st.floats(0, 1), max_size=5),
)
def test_a_table_gives_only_its_complete_lines(finished, encoding, end, separator, cuts):
    rows = (f"{x:.2f}{separator}{y:.2f}{end}" for y, x in PLACES)
    text = f"# Scan 7{end}x{separator}y{end}" + "".join(rows)
    content = text.replace(".", "," if separator == ";" else ".").encode(encoding)
    reader = Reader(SimpleNamespace(wait=lambda _: None), finished, finished.with_suffix(".csv"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(positions, "HEAD_LINES", 4)
        for cut in (*sorted(cuts), 1):
            finished.with_suffix(".csv").write_bytes(part := content[: int(cut * len(content))])
            lines = part.decode(encoding, "ignore").count(end[-1])
            assert reader.takes() == max(lines - 2, 0)
    assert reader.finish() == 12


def test_a_table_without_its_last_line_end_or_with_a_bad_row(clock, finished, tmp_path):
    (path := tmp_path / "p.csv").write_text(text := "\n".join(f"{y},{x}" for y, x in PLACES))
    reader = Reader(clock, finished, path)
    assert (reader.takes(100), reader.has_ended, reader.finish()) == (11, True, 12)
    path.write_text(text.replace("106.0", "oops"))
    reader = Reader(clock, finished, path)
    assert (reader.takes(100), reader.has_ended) == (0, True)
    with pytest.raises(LonghaulError, match=r"p\.csv, line 3"):
        reader.finish()


def test_positions_that_were_never_filled_in_are_not_taken_as_zero(clock, finished, tmp_path):
    np.save(path := tmp_path / "p.npy", PLACES * (np.arange(12) < 9)[:, np.newaxis])
    reader = Reader(clock, finished, path)
    assert (reader.takes(200), reader.has_ended) == (9, True)
    with pytest.raises(LonghaulError, match=r"12 frames, with 9 positions.* --count 9"):
        reader.finish()


def test_motors_that_are_written_apart_and_late(writer, clock, finished, tmp_path, monkeypatch):
    monkeypatch.setattr(positions, "WINDOW", 4)
    motors = (
        "y = f.create_dataset('y', (12,), float, chunks=(5,))",
        "x = f.create_dataset('x', (0,), float, maxshape=(None,))",
    )
    swmr(writer, path := tmp_path / "motors.h5", *motors)
    reader = Reader(clock, finished, path, positions={"axes": ["y", "x"]})
    writer("y[:9] = P[:9, 0]", "x.resize(4, 0)", "x[:2] = P[:2, 1]", "f.flush()")
    assert reader.takes() == 2
    writer("x.resize(12, 0)", "x[:] = P[:, 1]", "f.flush()")
    assert (reader.takes(), reader.has_ended) == (9, False)
    writer("y[:] = P[:, 0]", "f.close()")
    assert (reader.takes(), reader.has_ended, reader.finish()) == (12, True, 12)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"position": {}}, "--config position is not a setting. Did you mean positions?"),
        ({"positions": {"unit": "inch"}}, "--config positions.unit must be one of"),
        ({"frames": "data"}, "--config frames takes settings in braces"),
    ],
)
def test_a_wrong_setting_is_named(clock, finished, config, message):
    with pytest.raises(LonghaulError, match=message):
        Reader(clock, finished, **config)
