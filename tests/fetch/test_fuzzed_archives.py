"""Damaged and hostile archives give their files, or one error."""

import bz2
import gzip
import io
import lzma
import os
import pickle
import stat
import tarfile
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import pytest
import zstandard
from hypothesis import strategies as st

from longhaul.errors import LonghaulError
from longhaul.fetch.archives import recognise, tar_members, zip_members
from longhaul.fetch.compression import Stream, decoded
from longhaul.fetch.decompress import decompress
from tests.fetch.fuzzing import for_all, mutants, outcomes, rounds
from tests.fetch.test_decompress import (
    ARCHIVERS,
    COMPRESSORS,
    FILES,
    NOISE,
    SAMPLES,
    gz,
    hardlink,
    pzstd,
    read_tree,
    symlink,
    tar,
    unpack,
    zipped,
)

LONG = {f"{'d' * 60}/{'f' * 60}": b"long", "link": symlink("a.txt"), "d": {"type": tarfile.DIRTYPE}}
TAR_WORDS = [
    b"x",
    b"L",
    b"K",
    b"S",
    b"5",
    b"1",
    b"../",
    b"/",
    b"\x80",
    b"9 size=1\n",
    b"00000001000",
]
ZIP_WORDS = [
    b"PK\x01\x02",
    b"PK\x03\x04",
    b"PK\x05\x06",
    b"PK\x06\x07",
    b"\x0c\0",
    b"\x0e\0",
    b"]\0",
]
# A size that is true is refused by `decompress` before it is read.
MOST_BYTES = 2**20


def with_checksums(packed):
    """A tar whose damaged headers are still believed."""
    blocks = [packed[at : at + 512] for at in range(0, len(packed), 512)]
    for n, block in enumerate(blocks):
        if len(block) == 512 and block[257:265] in (tarfile.POSIX_MAGIC, tarfile.GNU_MAGIC):
            checksum = b"%06o\0 " % tarfile.calc_chksums(block)[0]
            blocks[n] = block[:148] + checksum + block[156:]
    return b"".join(blocks)


def gnu_sparse(extents, data, size):
    info = tarfile.TarInfo("holes")
    info.type, info.size = tarfile.GNUTYPE_SPARSE, len(data)
    table, header = b"".join(b"%011o\0" % n for n in extents), info.tobuf(tarfile.GNU_FORMAT)
    starts = range(96, len(table), 504)
    more = b"".join(
        table[at : at + 504].ljust(504, b"\0") + bytes([at != starts[-1]]) + bytes(7)
        for at in starts
    )
    fields = table[:96].ljust(96, b"\0") + bytes([bool(more)]) + b"%011o\0" % size
    header = with_checksums(header[:386] + fields + header[495:])
    return header + more + data + bytes(-len(data) % 512)


def pax_sparse(extents, data, size):
    text = b"".join(b"%d\n" % n for n in [len(extents) // 2, *extents])
    body, info = text + bytes(-len(text) % 512) + data, tarfile.TarInfo("GNUSparseFile.0/holes")
    values = {"major": "1", "minor": "0", "name": "holes", "realsize": str(size)}
    info.size, info.pax_headers = len(body), {f"GNU.sparse.{k}": v for k, v in values.items()}
    return info.tobuf() + body + bytes(-len(body) % 512)


def tars():
    formats = (tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT)
    layout = [n for extent in range(6) for n in (1000 * extent + 5, 100)], NOISE[:600], 7000
    sparse = [pack(*layout) + tar(FILES) for pack in (gnu_sparse, pax_sparse)]
    return [*(tar(FILES | LONG, format) for format in formats), *sparse]


def zips():
    with patch.object(zipfile, "ZIP64_LIMIT", 10):
        wide = zipped(FILES)
    linked = zipped({"d/": b"", "é": b"data", "l": "é".encode()}, modes={"l": stat.S_IFLNK})
    return [wide, linked, *(pack(FILES) for name, pack in ARCHIVERS.items() if "zip" in name)]


def theirs_or_none(read, packed):
    with suppress(Exception):
        return read(packed)


def members_of(packed):
    if packed.startswith(b"PK"):
        members = zip_members(io.BytesIO(packed), "it", lambda *_: None, 0, lambda: None)
    else:
        members = tar_members(Stream([packed], "it"), lambda: None)
    return [
        (each.size, len(b"".join(each.chunks)))
        for each in members
        if each.kind == "file" and each.size <= MOST_BYTES
    ]


@rounds(2000)
def test_what_tarfile_and_zipfile_raise_is_one_error_and_a_member_has_its_stated_size(count):
    damaged = map(with_checksums, mutants([*tars(), *zips()], count, TAR_WORDS + ZIP_WORDS))
    for _, sizes in outcomes(members_of, damaged):
        assert all(stated == found for stated, found in sizes)


def unzstd(packed):
    return zstandard.ZstdDecompressor().stream_reader(packed, read_across_frames=True).read()


@rounds(500)
@pytest.mark.parametrize(
    ("name", "theirs"),
    [("gz", gzip.decompress), ("bz2", bz2.decompress), ("xz", lzma.decompress), ("zst", unzstd)],
    ids=COMPRESSORS,
)
def test_a_damaged_stream_gives_what_its_library_gives_or_an_error(name, theirs, count):
    def ours(packed):
        stream = Stream((packed[at : at + 37] for at in range(0, len(packed), 37)), "it")
        if (compression := recognise(stream)) != recognise(Stream(samples, "it")):
            raise LonghaulError("not compressed")
        return b"".join(decoded(stream, compression))

    parts, pack = (b"abc" * 300, NOISE[:99]), COMPRESSORS[name]
    samples = [pack(parts[0]) + pack(parts[1]) + bytes(4), *[pzstd(*parts)] * (name == "zst")]
    for packed, content in outcomes(ours, mutants(samples, count, [pack(b"")])):
        assert content in (b"", *parts, b"".join(parts))
        # lzma takes the padding between two streams for the end.
        assert content.startswith(theirs_or_none(theirs, packed) or b"")


@rounds(300)
def test_any_damage_at_any_level_gives_the_files_and_their_digests_or_leaves_nothing(count):
    inner = tar({"in.zip": zipped(FILES), "again": hardlink("in.zip"), "x.gz": gz(b"x")})
    samples = [inner, *tars(), *zips(), *(packed for packed, _ in SAMPLES.values())]
    wraps = [bytes, bytes, gz, lambda data: zipped({"d/in": data}), lambda data: tar({"in": data})]
    damaged = map(with_checksums, mutants(samples, count, TAR_WORDS + ZIP_WORDS))
    cases = (wraps[n % len(wraps)](packed) for n, packed in enumerate(damaged))
    for _, files in outcomes(lambda packed: unpack(packed, max_bytes=MOST_BYTES), cases):
        assert files


@rounds(60)
def test_no_names_and_links_reach_outside_the_target(count, tmp_path):
    """Whatever leads out, leads to the test's own folder."""
    parts = st.sampled_from(["a", "a", "b", "b.gz", "kept", "..", ".", "", "unpacking.json"])
    joined = st.builds(str.join, st.sampled_from("//\\"), st.lists(parts, min_size=1, max_size=3))
    paths = joined.map(lambda path: path.lstrip("/\\")) | st.just(str(tmp_path / "kept"))
    values = st.just(b"new") | st.builds(symlink, paths) | st.builds(hardlink, paths)
    flat = st.lists(st.tuples(paths, values | st.just(gz(b"new"))), min_size=1, max_size=3)
    (tmp_path / "kept").write_bytes(b"old")

    @for_all(count, st.lists(st.tuples(paths, values | flat.map(tar)), min_size=1, max_size=4))
    def _(members):
        with tempfile.TemporaryDirectory(dir=tmp_path) as name:
            (folder := Path(name, "1", "2")).mkdir(parents=True)
            (folder / "kept").write_bytes(b"old")
            (source := folder / "source").write_bytes(tar(members))
            made = {}
            with suppress(LonghaulError):
                made = decompress(source, folder / "target", folder / "work", label="it")
            found = read_tree(tmp_path)
            within = folder.relative_to(tmp_path)
            assert found.pop("kept") == found.pop(f"{within}/kept") == b"old"
            assert all(found.pop(f"{within}/target/{path}") == b"new" for path in made)
            assert {Path(path).name for path in found} <= {"source", "unpacking.json"}
            assert len(found) == 1 + bool(made)


class Marking:
    """Unpickled, it makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_nothing_in_an_archive_is_run_or_made_runnable(tmp_path):
    script, pickled = (
        f"#!/bin/sh\nmkdir {tmp_path}/ran".encode(),
        pickle.dumps(Marking(tmp_path / "ran")),
    )
    members = {"$(mkdir ran)": script, "setup.py": script, "model/data.pkl": pickled}
    (tmp_path / "source").write_bytes(zipped(members, modes=dict.fromkeys(members, 0o4777)))
    decompress(tmp_path / "source", tmp_path / "target", tmp_path / "work", label="it")
    assert read_tree(tmp_path / "target") == members
    assert not any((tmp_path / "target" / name).stat().st_mode & 0o7111 for name in members)
    assert sorted(os.listdir(tmp_path)) == ["source", "target", "work"]
