"""Downloads and unpackings that are stopped or killed."""

import hashlib
import itertools
import json
import os
import shutil
import socket
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longhaul import durable
from longhaul.errors import LonghaulError
from longhaul.fetch import compression
from longhaul.fetch.decompress import decompress
from longhaul.fetch.download import Expected, download
from longhaul.fetch.partial import PARTIAL_NAME, STATE_NAME
from longhaul.fetch.unpacking import checkpoints
from longhaul.fetch.unpacking.attempt import RECORD
from longhaul.preemption import Paused, Preemption
from tests.fetch.downloading import DATA, PINNED
from tests.fetch.test_decompress import (
    COMPRESSORS,
    gz,
    hardlink,
    packed_trees,
    read_tree,
    symlink,
    tar,
    zipped,
)
from tests.preemptions import StopAt, in_attempts
from tests.server import Fault, Server
from tests.store.test_shared_file_systems import ask_twice

FILES = {f"d{n % 3}/f{n}": DATA[n * 5000 :][:5000] for n in range(12)}
ODD = {
    "early": symlink("last"),
    "x.gz": gz(DATA[:3000]),
    "x.gz.gz": gz(b"takes the name that x.gz leaves"),
    "in.tar.gz": gz(tar({"a/b": DATA[:3000], "c": hardlink("a/b"), "e.gz": gz(b"e"), "z": b""})),
    "in.zip": zipped({"p/q": DATA[:3000]}),
    "again": hardlink("in.tar.gz"),
    "last": DATA[:3000],
}

stops = st.lists(st.integers(1, 60), min_size=1, max_size=6)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(compression, "CHUNK_BYTES", 1000)
    monkeypatch.setattr(checkpoints, "MIN_RESTART_GAP_BYTES", 1)


def in_streams(pack, data):
    return b"".join(pack(data[at : at + 4000]) for at in range(0, len(data), 4000))


class Unpacking:
    """One packed file, and how many bytes all calls together have read of it and written."""

    def __init__(self, folder, packed):
        self.source, self.target, self.work = (Path(folder, n) for n in ("source", "files", "work"))
        self.source.parent.mkdir(exist_ok=True)
        self.source.write_bytes(packed)
        self.read = self.written = 0

    def __call__(self, preemption=None, identity="same", **options):
        real_open, counts = Path.open, self

        class Counting:
            def __init__(self, path, file):
                self.path, self.file = path, file

            def read(self, size=-1):
                data = self.file.read(size)
                counts.read += len(data) * (self.path == counts.source)
                return data

            def write(self, data):
                counts.written += len(data)
                return self.file.write(data)

            def __getattr__(self, name):
                return getattr(self.file, name)

            def __enter__(self):
                return self

            def __exit__(self, *_):
                self.file.close()

        def counting_open(path, mode="r", *more, **named):
            file = real_open(path, mode, *more, **named)
            return Counting(path, file) if "b" in mode else file

        with patch.object(Path, "open", counting_open):
            digests = decompress(
                self.source,
                self.target,
                self.work,
                label="scan",
                identity=identity,
                preemption=preemption,
                **options,
            )
        files = read_tree(self.target)
        assert digests == {path: hashlib.sha256(data).hexdigest() for path, data in files.items()}
        return files

    def stop(self, nth):
        with pytest.raises(Paused):
            self(StopAt(nth))


@contextmanager
def twice(packed):
    with tempfile.TemporaryDirectory() as folder:
        yield Unpacking(Path(folder, "broken"), packed), Unpacking(Path(folder, "whole"), packed)


LAYOUTS = {
    "tar": tar(ODD),
    "tar.gz": gz(tar(ODD)),
    "tar.gz.gz": gz(in_streams(gz, tar(ODD))),
    "tar.zst in frames": in_streams(COMPRESSORS["zst"], tar(ODD)),
    "zip": zipped(FILES | {"odd.tar": tar(ODD)}),
    "zip.gz in members": in_streams(gz, zipped(FILES)),
    "bz2 in streams": in_streams(COMPRESSORS["bz2"], DATA[:30_000]),
}


class TestUnpacking:
    @settings(max_examples=20)
    @given(st.sampled_from(list(LAYOUTS.values())) | packed_trees().map(lambda t: t[0]), stops)
    def test_stops_anywhere_give_the_same_files_and_write_no_byte_twice(self, packed, stops):
        with twice(packed) as (broken, whole):
            assert in_attempts(broken, stops)[0] == whole()
            assert broken.written == whole.written

    @settings(max_examples=25)
    @given(st.sampled_from(sorted(LAYOUTS)), st.lists(st.integers(1, 120), min_size=1, max_size=3))
    def test_work_that_was_not_saved_is_rolled_back(self, layout, moments):
        class Crash(Preemption):
            """Saves at one question, and fails with no save a little later."""

            def __init__(self, nth):
                self.left = nth + 7

            def should_stop(self, needed_s=0.0):
                self.left -= 1
                clock.now += 10 * (self.left == 7)
                if not self.left:
                    raise KeyboardInterrupt

        with twice(LAYOUTS[layout]) as (broken, whole), patch.object(checkpoints, "time") as clock:
            clock.now, clock.monotonic = 0, lambda: clock.now
            for nth in moments:
                with suppress(KeyboardInterrupt):
                    broken(Crash(nth))
            assert broken() == whole()

    def test_renames_that_nfs_asks_for_twice_lose_no_saved_work(self, monkeypatch):
        for name in ("rename", "replace"):
            ask_twice(monkeypatch, name)
        with twice(tar(ODD)) as (broken, whole):
            assert in_attempts(broken, [25, 25])[0] == whole()
            assert broken.written == whole.written

    def test_a_crash_at_any_of_the_last_renames_unpacks_nothing_again(self, tmp_path):
        whole, rename = Unpacking(tmp_path / "whole", tar(ODD)), durable.rename
        files = whole()
        for nth in itertools.count():
            broken, left = Unpacking(tmp_path / str(nth), tar(ODD)), iter(range(nth, -1, -1))

            def crashing(old, new, left=left):
                if not old.name.endswith(durable.UNFINISHED_SUFFIX) and not next(left, 0):
                    raise KeyboardInterrupt
                return rename(old, new)

            with patch.object(durable, "rename", crashing), suppress(KeyboardInterrupt):
                broken()
            was_finished = broken.target.exists()
            assert broken() == files
            assert (broken.read, broken.written) == (whole.read, whole.written)
            if was_finished:
                break
        assert nth == 6

    @pytest.mark.parametrize(
        "packed",
        [
            tar(FILES),
            zipped(FILES),
            gz(zipped(FILES)),
            *(in_streams(pack, tar(FILES)) for pack in COMPRESSORS.values()),
            in_streams(gz, DATA[:60_000]),
        ],
        ids=["tar", "zip", "zip.gz", *COMPRESSORS, "one file"],
    )
    def test_a_late_stop_does_not_read_the_source_again(self, packed):
        with twice(packed) as (broken, whole):
            files = whole(preemption := StopAt())
            broken.stop(preemption.asked * 9 // 10)
            broken.read = 0
            assert broken() == files
            # A zip's directory is sought in its last 64 KiB.
            directory = min(len(packed), 2**16) * packed.startswith(b"PK")
            assert broken.read - directory < len(packed) / 2

    @pytest.mark.parametrize("packed", [tar(FILES), zipped(FILES), gz(zipped(FILES))], ids=len)
    @pytest.mark.parametrize("nth", [30, 100])
    def test_the_limits_count_all_attempts_and_each_byte_once(self, packed, nth):
        with twice(packed) as (broken, whole):
            files = whole(preemption := StopAt())
            exact = {"max_bytes": whole.written, "max_members": len(FILES)}
            for name in exact:
                broken.stop(preemption.asked * nth // 101)
                with pytest.raises(LonghaulError, match="more than the limit"):
                    broken(**exact | {name: exact[name] - 1})
            broken.stop(preemption.asked * nth // 101)
            assert broken(**exact) == files

    @pytest.mark.parametrize(
        "harm",
        [
            lambda folder: (folder / "files/d0/f0").unlink(),
            lambda folder: os.truncate(folder / "files/d0/f0", 9),
            lambda folder: shutil.rmtree(folder / "files"),
            lambda folder: os.truncate(folder / RECORD, 50),
            lambda folder: (folder / RECORD).write_text(
                (folder / RECORD).read_text().replace('"offset": ', '"offset": 1')
            ),
        ],
    )
    def test_damaged_work_gives_a_warning_and_a_fresh_start(self, harm, tmp_path, caplog):
        job = Unpacking(tmp_path, tar(FILES))
        job.stop(60)
        harm(*job.work.iterdir())
        assert job() == FILES
        assert "scan: what was unpacked so far is damaged" in caplog.text

    @pytest.mark.parametrize("moved", ["", "files", "files/d0"])
    def test_nothing_is_deleted_beside_the_work_or_behind_a_link_in_it(self, moved, tmp_path):
        job = Unpacking(tmp_path, tar(FILES))
        job.stop(60)
        (link := next(job.work.iterdir()) / moved).symlink_to(link.rename(tmp_path / "mine"))
        for folder in (tmp_path / "mine", job.work / "decompress-notes"):
            folder.mkdir(exist_ok=True)
            (folder / "notes").write_bytes(b"mine")
        before = read_tree(tmp_path / "mine")
        assert job() == FILES
        assert read_tree(tmp_path / "mine") == before
        assert read_tree(job.work / "decompress-notes") == {"notes": b"mine"}

    def test_work_on_another_source_is_dropped(self, tmp_path):
        Unpacking(tmp_path, tar(FILES)).stop(60)
        other = {name: data[::-1] for name, data in FILES.items()}
        assert Unpacking(tmp_path, tar(other))(identity="other") == other

    def test_damage_before_the_stop_is_found_at_the_end_of_its_stream(self, tmp_path):
        packed = bytearray(gz(tar(FILES), compresslevel=0))
        packed[2000] ^= 1
        job = Unpacking(tmp_path, packed)
        job.stop(60)
        with pytest.raises(LonghaulError, match="corrupt"):
            job()
        assert not os.listdir(job.work)


class When(StopAt):
    def __init__(self, condition):
        super().__init__()
        self.condition = condition

    def should_stop(self, needed_s=0.0):
        return self.condition()


def fetch(url, folder, expected, preemption, **options):
    target = Path(folder, "scan")
    download(
        [url],
        target,
        Path(folder, "work"),
        expected,
        label="scan",
        preemption=preemption,
        **options,
    )
    return target.read_bytes()


class TestDownloading:
    @settings(max_examples=12)
    @given(st.sampled_from([PINNED, Expected()]), st.lists(st.integers(1, 6), max_size=5))
    def test_stops_anywhere_keep_every_byte(self, expected, stops):
        with Server() as server, tempfile.TemporaryDirectory() as folder:
            url = server.serve("scan", DATA)
            with patch("longhaul.fetch.http_source.CHUNK_BYTES", 30_000):
                data, paces = in_attempts(
                    lambda preemption: fetch(url, folder, expected, preemption), stops
                )
        assert data == DATA
        starts = [int((asked or "bytes=0-")[6:-1]) for asked in server.header("Range")]
        assert starts == sorted(starts)
        assert set(starts) == {preemption.began for preemption in paces}

    @pytest.mark.parametrize("framing", ["length", "chunked", "close"])
    def test_a_stop_does_not_wait_for_a_silent_server(self, framing, tmp_path):
        part = tmp_path / "work" / PARTIAL_NAME
        # Only the watcher is told, and only once the reader has nothing more to read.
        preemption = When(
            lambda: (
                threading.current_thread() is not threading.main_thread()
                and durable.has_size(part, 50_000)
            )
        )
        with Server() as server:
            url = server.serve("scan", DATA, first=[Fault(stall_after=50_000, framing=framing)])
            with pytest.raises(Paused):
                fetch(url, tmp_path, PINNED, preemption, timeout_s=3600)
            assert preemption.done == 50_000
            assert fetch(url, tmp_path, PINNED, Preemption()) == DATA
            assert server.header("Range") == [None, "bytes=50000-"]

    def test_a_stop_does_not_wait_for_a_reply(self, tmp_path):
        with socket.create_server(("127.0.0.1", 0)) as mute:
            url = f"http://127.0.0.1:{mute.getsockname()[1]}/scan"
            with pytest.raises(Paused):
                fetch(url, tmp_path, PINNED, StopAt(2), timeout_s=3600)

    def test_a_stop_does_not_wait_for_a_retry(self, tmp_path):
        with Server() as server:
            url = server.serve("scan", DATA, Fault(status=503, headers={"Retry-After": "300"}))
            with pytest.raises(Paused):
                fetch(url, tmp_path, PINNED, StopAt(3))
        assert len(server.requests) == 1

    @pytest.mark.parametrize("fault", [Fault(validator="none"), Fault(ranges="ignore")])
    def test_bytes_that_will_be_fetched_again_are_no_progress(self, fault, tmp_path):
        with Server() as server, patch("longhaul.fetch.http_source.CHUNK_BYTES", 10_000):
            url = server.serve("scan", DATA, fault)
            for nth in (3, 9):
                with pytest.raises(Paused):
                    fetch(url, tmp_path, Expected(), preemption := StopAt(nth))
        assert preemption.done == preemption.began

    def test_the_record_of_a_newer_release_is_refused_by_name(self, tmp_path):
        with Server() as server:
            url, record = server.serve("scan", DATA), tmp_path / "work" / STATE_NAME
            with pytest.raises(Paused):
                fetch(url, tmp_path, PINNED, StopAt(2))
            record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 2}))
            with pytest.raises(LonghaulError, match=f"{STATE_NAME} is a download of format 2"):
                fetch(url, tmp_path, PINNED, Preemption())
