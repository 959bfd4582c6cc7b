import shutil
import tempfile
from pathlib import Path
from unittest.mock import patch
from urllib.parse import quote

import h5py
import hdf5plugin
import numpy as np
import pytest
from h5py import ExternalLink, SoftLink, VirtualLayout, VirtualSource
from hypothesis import given
from hypothesis import strategies as st

from longhaul.errors import LonghaulError
from longhaul.formats import hdf5
from longhaul.formats.members import ArrayRef
from longhaul.shards import Dataset
from tests.beamline import FRAMES, files_at, write_hdf5
from tests.planned import Planned
from tests.server import Server


def layout_of(shape, *mappings):
    layout = VirtualLayout(shape, FRAMES.dtype)
    for given_to, file, source_shape, taken in mappings:
        layout[given_to] = VirtualSource(file, "a", source_shape)[taken]
    return layout


def opened(folder, array="frames", member="master.h5"):
    return files_at(folder).open(ArrayRef(file="scan", member=member, array=array))


@pytest.fixture
def folder(tmp_path):
    """The frames lie in two files, turn about, and one of those is reached by a further link."""
    folder = tmp_path / "scan"
    (folder / "raw").mkdir(parents=True)
    write_hdf5(folder / "raw/even.h5", {"a": {"data": FRAMES[::2], **hdf5plugin.Bitshuffle()}})
    write_hdf5(folder / "raw/odd.h5", {"a": ExternalLink("../real 100%.h5", "/b")})
    write_hdf5(folder / "real 100%.h5", {"b": {"data": FRAMES[1::2], **hdf5plugin.LZ4()}})
    halves = [(np.s_[n::2], f"raw/{f}.h5", (6, 8, 8), ...) for n, f in enumerate(["even", "odd"])]
    items = {"g/all": layout_of(FRAMES.shape, *halves), "g/soft": SoftLink("all")}
    others = {"frames": SoftLink("/g/soft"), "unused": ExternalLink("gone.h5", "/a")}
    write_hdf5(folder / "master.h5", items | others)
    return folder


def project_of(folder, source, **field):
    fields = {"frames": {"file": "scan", "array": "frames"} | field}
    dataset = {"files": {"scan": source}, "fields": fields, "workers": 1}
    return Planned(folder.parent / "project", {"datasets": {"d": dataset}})


def prepared(project):
    project.run("prepare", "d")
    task = project.plan().datasets["d"].prepare
    return Dataset(project.store / "prepare" / task.label).read(slice(None))["frames"]


@pytest.mark.parametrize("kind", ["file", "folder", "archive"])
def test_a_linked_file_decides_the_result_and_a_missing_one_is_an_error(folder, kind):
    def project():
        if kind == "file":
            return project_of(folder, {"path": str(folder / "master.h5")})
        path = folder if kind == "folder" else shutil.make_archive(folder, "tar", folder)
        return project_of(folder, {"path": str(path)}, member="master.h5")

    np.testing.assert_array_equal(prepared(project()), FRAMES, strict=True)
    write_hdf5(folder / "real 100%.h5", {"b": 0 * FRAMES[1::2]})
    found = prepared(project())
    assert (found[::2] == FRAMES[::2]).all()
    assert not found[1::2].any()
    (folder / "real 100%.h5").unlink()
    shutil.rmtree(project().store)
    with pytest.raises(LonghaulError, match=r"odd\.h5: /a lies in \.\./real 100%\.h5, which is "):
        prepared(project())


def test_linked_files_may_move_together_or_be_archived_and_nothing_reruns(folder):
    first = project_of(folder, {"path": str(folder / "master.h5")})
    prepared(first)
    moved = folder.rename(folder.with_name("moved"))
    project = project_of(moved, {"path": str(moved / "master.h5")})
    assert not project.run("prepare", "d")
    for name in ("raw/even.h5", "master.h5"):
        (moved / name).unlink()
        assert not project.run("prepare", "d")


def test_a_linked_file_that_changes_after_planning_ends_the_job(folder):
    project = project_of(folder, {"path": str(folder / "master.h5")})
    plan = project.plan()
    needs = plan.prepare("d")
    write_hdf5(folder / "raw/even.h5", {"a": 0 * FRAMES[::2]})
    with pytest.raises(LonghaulError, match=r"even\.h5 has changed"):
        project._run(plan, needs)


def test_a_dataset_in_python_is_made_again_when_a_linked_file_changes(tmp_path):
    (code := tmp_path / "mine.py").write_text(
        "import h5py\n"
        "def samples(files):\n"
        "    return [{'frames': frame} for frame in h5py.File(files['scan'])['frames'][()]]\n"
    )
    master = write_hdf5(tmp_path / "master.h5", {"frames": ExternalLink("raw.h5", "/a")})
    dataset = {"files": {"scan": {"path": str(master)}}, "python": f"{code}:samples", "workers": 1}
    project = Planned(tmp_path / "project", {"datasets": {"d": dataset}})
    for frames in (FRAMES, FRAMES[::-1]):
        write_hdf5(tmp_path / "raw.h5", {"a": frames})
        np.testing.assert_array_equal(prepared(project), frames)


def test_a_member_that_is_a_sample_is_made_again_when_the_file_it_links_to_changes(tmp_path):
    (folder := tmp_path / "scan").mkdir()
    write_hdf5(folder / "0.nxs", {"frames": ExternalLink("raw.h5", "/a")})
    project = project_of(folder, {"path": str(folder)}, members="*.nxs")
    for frame in FRAMES[:2]:
        write_hdf5(folder / "raw.h5", {"a": frame})
        np.testing.assert_array_equal(prepared(project), [frame])


def test_the_files_of_a_list_link_to_each_other(folder):
    with Server() as server:
        urls = [
            server.serve(str(path.relative_to(folder)), path.read_bytes())
            for path in folder.rglob("*.h5")
        ]
        (listing := folder.parent / "list.txt").write_text(
            "\n".join(quote(url, "/:") for url in urls)
        )
        source = {"path": str(listing), "list": True}
        found = prepared(project_of(folder, source, member=server.url("master.h5")))
    np.testing.assert_array_equal(found, FRAMES)


@pytest.mark.parametrize("way", ["absolute", "relative", "virtual"])
def test_a_download_cannot_link_to_a_file_of_this_machine(tmp_path, way):
    mine = str(write_hdf5(tmp_path / "mine.h5", {"a": FRAMES}))
    link = {
        "absolute": ExternalLink(mine, "/a"),
        "relative": ExternalLink("../../../../../mine.h5", "/a"),
        "virtual": layout_of(FRAMES.shape, (..., mine, FRAMES.shape, ...)),
    }[way]
    content = write_hdf5(tmp_path / "theirs.h5", {"frames": link}).read_bytes()
    with Server() as server:
        project = project_of(tmp_path / "scan", {"url": server.serve("a.h5", content)})
        with pytest.raises(LonghaulError, match=r"mine\.h5, which is not among the files that it"):
            prepared(project)


def test_a_link_to_where_the_files_were_written_finds_the_copy_beside_it(folder):
    write_hdf5(folder / "b.h5", {"frames": ExternalLink("/gpfs/2024/scan/raw/even.h5", "/a")})
    np.testing.assert_array_equal(opened(folder, member="b.h5").read_all(), FRAMES[::2])


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (SoftLink("/frames"), "round in a circle"),
        (ExternalLink("master.h5", "/frames"), "round in a circle"),
        (SoftLink("/lost"), "leads to /lost, which .* lacks"),
        (ExternalLink("raw/even.h5", "/b"), r"leads to /b, which .*even\.h5 lacks"),
        (layout_of((12, 8, 8), (..., "raw/even.h5", (12, 8, 8), ...)), "takes more from"),
        (layout_of((9, 8, 8), (..., "raw/even.h5", (12, 8, 8), np.s_[:9])), "takes more from"),
        (layout_of((7, 8, 8), (np.s_[:6], "raw/even.h5", (6, 8, 8), ...)), "no source for 1 of"),
        ({"shape": (2, 2), "dtype": "u1", "external": [("raw.bin", 0, 4)]}, "in raw files"),
    ],
)
def test_nothing_is_filled_in_for_a_link_that_leads_nowhere(folder, item, message):
    write_hdf5(folder / "master.h5", {"frames": item})
    with pytest.raises(LonghaulError, match=message):
        opened(folder)


@st.composite
def picks(draw, count, side):
    step = draw(st.integers(1, (side - 1) // max(count - 1, 1)))
    start = draw(st.integers(0, side - 1 - (count - 1) * step))
    return slice(start, start + (count - 1) * step + 1, step)


@given(st.data())
def test_any_run_of_a_virtual_dataset_is_what_the_library_gives(data):
    mappings, shape = [], (3, 9, 10)
    for _ in range(data.draw(st.integers(1, 3))):
        counts = (3, data.draw(st.integers(1, 8)), data.draw(st.integers(1, 3)))
        taken = tuple(data.draw(picks(n, side)) for n, side in zip(counts, (12, 8, 8), strict=True))
        module = slice(3 * len(mappings), 3 * len(mappings) + counts[2])
        mappings.append(((..., data.draw(picks(counts[1], 9)), module), "a.h5", (12, 8, 8), taken))
    axes = data.draw(st.integers(1, 3))
    start = data.draw(st.integers(0, np.prod(shape[:axes]) - 1))
    stop = data.draw(st.integers(start + 1, np.prod(shape[:axes])))
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name, "scan")).mkdir()
        write_hdf5(folder / "a.h5", {"a": FRAMES})
        with h5py.File(
            write_hdf5(folder / "master.h5", {"frames": layout_of(shape, *mappings)})
        ) as f:
            expected = f["frames"][()].reshape(-1, *shape[axes:])[start:stop]
        np.testing.assert_array_equal(opened(folder).read(axes, start, stop), expected)


def test_a_virtual_dataset_may_reshape_another_pick_by_a_list_or_grow(folder):
    grid, growing = VirtualLayout((3, 4, 8, 8), "u2"), VirtualLayout((1, 8, 8), "u2", (None, 8, 8))
    grid[...] = VirtualSource("master.h5", "frames", FRAMES.shape)
    source = VirtualSource("raw/even.h5", "a", (1, 8, 8), maxshape=(None, 8, 8))
    growing[: h5py.h5s.UNLIMITED] = source[: h5py.h5s.UNLIMITED]
    picked = layout_of((3, 8, 8), (..., "raw/even.h5", (6, 8, 8), [0, 1, 5]))
    write_hdf5(folder / "b.h5", {"grid": grid, "growing": growing, "picked": picked})
    np.testing.assert_array_equal(opened(folder, "grid", "b.h5").read(2, 3, 9), FRAMES[3:9])
    np.testing.assert_array_equal(opened(folder, "growing", "b.h5").read_all(), FRAMES[::2])
    np.testing.assert_array_equal(opened(folder, "picked", "b.h5").read_all(), FRAMES[[0, 2, 10]])


@pytest.mark.parametrize("stored", ["u4", "i8", "f4", "f8"])
@pytest.mark.parametrize("shown", ["i2", "u2", "i4", "f4"])
def test_a_virtual_dataset_converts_its_sources_as_the_library_does(folder, stored, shown):
    values = np.array([[-(2**33), -3, 0, 7, 70_000, 2**32 - 1]]) + 0.75 * (stored[0] == "f")
    layout = VirtualLayout(values.shape, shown)
    layout[...] = VirtualSource(".", "a", values.shape)
    values = (values.clip(0) if stored == "u4" else values).astype(stored)
    with h5py.File(write_hdf5(folder / "master.h5", {"a": values, "frames": layout})) as file:
        np.testing.assert_array_equal(opened(folder).read_all(), file["frames"], strict=True)


def test_only_the_frames_that_are_asked_for_are_read(folder):
    array, box, sizes = opened(folder), hdf5.Hdf5Array.box, []

    def counting(self, wanted):
        sizes.append((found := box(self, wanted)).size)
        return found

    with patch.object(hdf5.Hdf5Array, "box", counting):
        np.testing.assert_array_equal(array.read(1, 3, 6), FRAMES[3:6])
    assert sum(sizes) == FRAMES[3:6].size
