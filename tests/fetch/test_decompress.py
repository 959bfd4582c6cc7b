import bz2
import errno
import gzip
import hashlib
import io
import lzma
import os
import random
import shutil
import stat
import struct
import subprocess
import tarfile
import tempfile
import tracemalloc
import warnings
import zipfile
from functools import partial
from pathlib import Path
from zlib import crc32

import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from longhaul.errors import LonghaulError
from longhaul.fetch.decompress import decompress, is_packed
from longhaul.fetch.unpacking.attempt import RECORD

LABEL = "datasets.star.files.scan"
NOISE = random.Random(0).randbytes(700)
FILES = {"a.txt": b"alpha" * 40, "deep/er/b.bin": NOISE, "empty": b""}


def pairs(members):
    return members.items() if isinstance(members, dict) else members


def tar(members, format=tarfile.PAX_FORMAT):
    """A member's value is its bytes, or the attributes of its header."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=format) as archive:
        for name, value in pairs(members):
            info = tarfile.TarInfo(name)
            if isinstance(value, bytes):
                info.size = len(value)
                archive.addfile(info, io.BytesIO(value))
            else:
                for key, setting in value.items():
                    setattr(info, key, setting)
                archive.addfile(info)
    return packed.getvalue()


def symlink(target):
    return {"type": tarfile.SYMTYPE, "linkname": target}


def hardlink(target):
    return {"type": tarfile.LNKTYPE, "linkname": target}


def zipped(members, method=zipfile.ZIP_DEFLATED, modes=None):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive, warnings.catch_warnings(action="ignore"):
        for name, data in pairs(members):
            info = zipfile.ZipInfo(name)
            info.external_attr = (modes or {}).get(name, 0o644) << 16
            archive.writestr(info, data, method)
    return packed.getvalue()


def with_directory_field(packed, offset, layout, value):
    """A zip with one field of its first directory entry overwritten."""
    changed = bytearray(packed)
    struct.pack_into(layout, changed, packed.index(b"PK\x01\x02") + offset, value)
    return bytes(changed)


def zst(data):
    return zstandard.ZstdCompressor(write_checksum=True).compress(data)


def pzstd(*parts):
    return b"".join(struct.pack("<III", 0x184D2A50, 4, len(zst(p))) + zst(p) for p in parts)


gz = partial(gzip.compress, mtime=0)
COMPRESSORS = {"gz": gz, "bz2": bz2.compress, "xz": partial(lzma.compress, preset=0), "zst": zst}
ARCHIVERS = {
    "tar": tar,
    "gnu-tar": partial(tar, format=tarfile.GNU_FORMAT),
    "zip": zipped,
    "stored-zip": partial(zipped, method=zipfile.ZIP_STORED),
    "bzip2-zip": partial(zipped, method=zipfile.ZIP_BZIP2),
    "lzma-zip": partial(zipped, method=zipfile.ZIP_LZMA),
}
SAMPLES = {
    **{name: (pack(FILES), FILES) for name, pack in ARCHIVERS.items()},
    **{name: (pack(NOISE), {"content": NOISE}) for name, pack in COMPRESSORS.items()},
    **{f"tar.{name}": (pack(tar(FILES)), FILES) for name, pack in COMPRESSORS.items()},
    "zip.gz": (gz(zipped(FILES)), FILES),
}


def read_tree(folder):
    assert not any(path.is_symlink() for path in folder.rglob("*"))
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def left_in(work):
    return [path.name for path in work.glob("*/*")]


def run(folder, packed, **options):
    (folder / "source").write_bytes(packed)
    return decompress(folder / "source", folder / "target", folder / "work", label=LABEL, **options)


def unpack(packed, **options):
    """The files that `packed` gives, having checked all that holds for every call."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            digests = run(folder, packed, **options)
        except LonghaulError:
            assert sorted(os.listdir(folder)) == ["source", "work"]
            assert os.listdir(folder / "work") == []
            raise
        finally:
            assert (folder / "source").read_bytes() == packed
        assert left_in(folder / "work") == [RECORD]
        files = read_tree(folder / "target")
    assert digests == {path: hashlib.sha256(data).hexdigest() for path, data in files.items()}
    return files


def refusal(packed, **options):
    with pytest.raises(LonghaulError, match=f"^{LABEL}: ") as caught:
        unpack(packed, **options)
    return str(caught.value)


def unpack_or_none(packed):
    try:
        return unpack(packed)
    except LonghaulError:
        return None


def looks_packed(folder, data):
    (folder / "misleading.zip").write_bytes(data)
    return is_packed(folder / "misleading.zip")


# ---- Formats and names ----


@pytest.mark.parametrize("sample", SAMPLES)
def test_every_format_is_known_by_content_and_reads_back(sample, tmp_path):
    packed, files = SAMPLES[sample]
    assert looks_packed(tmp_path, packed)
    assert unpack(packed) == files


def test_nested_archives_become_folders_and_compressed_files_lose_their_suffix():
    npz = io.BytesIO()
    np.savez_compressed(npz, x=np.arange(5))
    members = {
        "a/b.npz": npz.getvalue(),
        "a/c.tar.gz": gz(tar({"y": b"y"})),
        "a/x.npy.gz": gz(b"x"),
        "twice.gz.XZ": lzma.compress(gz(b"twice")),
        "unmarked": zst(b"unmarked"),
        "a/...gz": gz(b"dots"),
        "plain.gz": b"plain",
    }
    files = unpack(tar(members))
    assert np.load(io.BytesIO(files.pop("a/b.npz/x.npy"))).tolist() == [0, 1, 2, 3, 4]
    assert files == {
        "a/c.tar.gz/y": b"y",
        "a/x.npy": b"x",
        "twice": b"twice",
        "unmarked": b"unmarked",
        "a/...gz": b"dots",
        "plain.gz": b"plain",
    }


@pytest.mark.parametrize("order", [list, reversed])
def test_a_compressed_file_keeps_its_suffix_when_the_bare_name_is_taken(order):
    members = [("x", b"plain"), ("x.gz", gz(b"packed"))]
    assert unpack(tar(order(members))) == {"x": b"plain", "x.gz": b"packed"}


names = st.text("abé 日.", min_size=1, max_size=40).filter(lambda name: name.strip("."))
compressions = st.lists(st.sampled_from(sorted(COMPRESSORS)), max_size=1)
# A file that starts as an archive does is taken for one.
plain_bytes = st.binary(max_size=40).map(lambda data: data and b"." + data)


@st.composite
def packed_trees(draw, levels=3):
    """An archive, and the files that it should give."""
    members, files = {}, {}
    for name in draw(st.lists(names, min_size=1, max_size=3, unique=True)):
        path = "/".join([name, *draw(st.lists(names, max_size=1))])
        if levels > 1 and draw(st.booleans()):
            members[path], inner = draw(packed_trees(levels - 1))
            files |= {f"{path}/{inner_path}": data for inner_path, data in inner.items()}
        else:
            files[path] = draw(plain_bytes) * draw(st.sampled_from([1, 512]))
            suffix = draw(st.sampled_from(["", *COMPRESSORS]))
            pack = COMPRESSORS.get(suffix, bytes)
            members[f"{path}.{suffix}" if suffix else path] = pack(files[path])
    packed = ARCHIVERS[draw(st.sampled_from(sorted(ARCHIVERS)))](members)
    for compression in draw(compressions):
        packed = COMPRESSORS[compression](packed)
    return packed, files


@settings(max_examples=20)
@given(packed_trees())
def test_any_tree_through_any_nesting_reads_back_equal(tree):
    packed, files = tree
    assert unpack(packed) == files


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_all_streams_of_a_compressed_file_are_read(compression):
    parts = [random.Random(1).randbytes(300_000), b"", bytes(3_000_000), b"end"]
    packed = b"".join(map(COMPRESSORS[compression], parts)) + bytes(8)
    assert unpack(packed) == {"content": b"".join(parts)}


def test_skippable_zstd_frames_are_skipped():
    note = struct.pack("<II", 0x184D2A5E, 9000) + bytes(9000)
    assert unpack(pzstd(b"one", b"two")) == {"content": b"onetwo"}
    assert unpack(note + zst(b"one") + note + zst(b"two") + note) == {"content": b"onetwo"}


def test_a_zip_of_more_than_4_gib_or_65535_members_adds_up(monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    packed = zipped(FILES)
    assert b"PK\x06\x06" in packed
    assert unpack(packed) == FILES


@pytest.mark.parametrize(("method", "pack"), [(93, zst), (95, COMPRESSORS["xz"])])
def test_zip_methods_that_zipfile_lacks_are_read(method, pack):
    packed = zipped({"x": pack(NOISE)}, zipfile.ZIP_STORED)
    for offset, layout, value in [(10, "<H", method), (16, "<I", crc32(NOISE)), (24, "<I", 700)]:
        packed = with_directory_field(packed, offset, layout, value)
    assert unpack(packed) == {"x": NOISE}


@pytest.mark.parametrize(("stored", "name"), [("é".encode(), "é"), (b"\x82a", "éa")])
def test_a_zips_unmarked_name_is_utf_8_or_else_cp437(stored, name):
    assert unpack(zipped({"@@": b"1"}).replace(b"@@", stored)) == {name: b"1"}


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_tars_name_is_utf_8_or_else_latin_1(format):
    assert unpack(tar({"é": b"1", "\udce9a": b"2"}, format)) == {"é": b"1", "éa": b"2"}


def test_a_global_header_such_as_git_archive_writes_is_no_member():
    header = tarfile.TarInfo.create_pax_global_header({"comment": "0" * 40})
    assert unpack(header + tar(FILES)) == FILES


@pytest.mark.skipif(not shutil.which("tar"), reason="needs the tar program")
@pytest.mark.parametrize(
    "options",
    [
        "--sparse --format=gnu",
        "--sparse --format=pax",
        "--sparse --format=pax --sparse-version=0.1",
        "--incremental --label=volume --format=gnu",
    ],
)
def test_gnu_tars_sparse_files_labels_and_incremental_dumps_read_back(options, tmp_path):
    for name, extents in [("holes", 60), ("few", 2), ("none", 0)]:
        with (tmp_path / name).open("wb") as file:
            for extent in range(1, extents):
                file.seek(extent * 2**14)
                file.write(NOISE)
            file.truncate(2**20 + 1)
    (tmp_path / "after").write_bytes(b"after")
    command = ["tar", *options.split(), "-cf", "-", "."]
    made = subprocess.run(command, cwd=tmp_path, capture_output=True)
    if made.returncode:
        pytest.skip("needs GNU tar")
    assert unpack(made.stdout) == read_tree(tmp_path)


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"PK",
        b"PK is a name",
        b"PK\x03\x04 is how a zip begins, as everyone knows",
        b"BZh9 is how a bzip2 begins",
        b"\x1f\x8b" + NOISE,
        b"\x1f\x8b\x08\x00" + b"\x77" * 100,
        b"\x28\xb5" + NOISE,
        b"\x50\x2a\x4d\x18\x10\x00\x00\x00" + NOISE,
        bytes(10240),
        b"\x80\x80" + bytes(1022),
    ],
    ids=lambda data: data[:6].hex(),
)
def test_raw_data_that_begins_like_a_packed_file_is_left_alone(data, tmp_path):
    assert not looks_packed(tmp_path, data)
    assert unpack(zipped({"raw.gz": data})) == {"raw.gz": data}


def test_a_gzip_with_an_unusual_header_is_still_a_gzip():
    assert unpack(gz(NOISE)[:8] + b"\x77\x77" + gz(NOISE)[10:]) == {"content": NOISE}


@pytest.mark.parametrize("name", ["BZh91AY&SY", "PK\x03\x04", "PKU"])
def test_a_tar_is_a_tar_whatever_its_first_name(name):
    assert unpack(tar({name: b"data"})) == {name: b"data"}


@pytest.mark.parametrize("pack", [tar, zipped])
def test_macos_litter_is_skipped(pack):
    fork = b"\x00\x05\x16\x07" + bytes(30)
    members = {"__MACOSX/._a": fork, "d/._a": fork, "d/a": b"a", "._mine": b"data"}
    assert unpack(pack(members)) == {"d/a": b"a", "._mine": b"data"}


def test_dots_and_windows_separators_are_tidied():
    members = {"./": b"", "./a//b": b"1", "c\\d": b"2"}
    assert unpack(zipped(members)) == {"a/b": b"1", "c/d": b"2"}


def test_modes_are_not_restored(tmp_path):
    run(tmp_path, tar({"d": {"type": tarfile.DIRTYPE, "mode": 0}, "d/x": {"mode": 0o4111}}))
    mode = (tmp_path / "target" / "d" / "x").stat().st_mode
    assert mode == (tmp_path / "source").stat().st_mode


# ---- Links and unsafe members ----


def test_links_inside_the_archive_become_hard_links(tmp_path):
    members = {"d/early": symlink("../chain"), "chain": symlink("x"), "x": b"x", "h": hardlink("x")}
    digests = run(tmp_path, tar(members))
    assert read_tree(tmp_path / "target") == dict.fromkeys(members, b"x")
    assert digests.keys() == members.keys()
    assert (tmp_path / "target" / "x").stat().st_nlink == 4


def test_a_symlink_in_a_zip_is_a_link_too():
    link = {"l": stat.S_IFLNK}
    assert unpack(zipped({"x": b"data", "l": b"x"}, modes=link)) == {"x": b"data", "l": b"data"}
    assert "outside" in refusal(zipped({"l": b"../x"}, modes=link))


def test_a_link_to_a_packed_member_is_unpacked_like_it():
    members = {
        "x.gz": gz(b"x"),
        "y.gz": symlink("x.gz"),
        "a.zip": zipped({"d/z.gz": gz(b"z")}),
        "b.zip": hardlink("a.zip"),
    }
    assert unpack(tar(members)) == {"x": b"x", "y": b"x", "a.zip/d/z": b"z", "b.zip/d/z": b"z"}


def test_links_are_copies_where_hard_links_are_refused(monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    packed = tar({"x": NOISE, "y": hardlink("x")})
    assert unpack(packed) == {"x": NOISE, "y": NOISE}
    assert "max_expanded_gb" in refusal(packed, max_bytes=len(NOISE))


@pytest.mark.parametrize("pack", [tar, zipped])
@pytest.mark.parametrize("name", ["../x", "a/../../x", "..\\x", "a\\..\\..\\x", "C:\\x"])
def test_no_member_leaves_its_folder(pack, name):
    assert f"{name!r} could land outside" in refusal(pack({name: b"data"}))
    assert "could land outside" in refusal(tar({"inner": pack({name: b"data"})}))


@pytest.mark.parametrize("pack", [tar, zipped])
def test_an_absolute_path_is_refused(pack, tmp_path):
    assert "could land outside" in refusal(pack({str(tmp_path / "x"): b"data"}))
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    "header",
    [
        symlink("../x"),
        symlink("/x"),
        hardlink("../x"),
        symlink("missing"),
        symlink("odd"),
        symlink("d"),
        symlink("."),
        {"type": tarfile.CHRTYPE},
        {"type": tarfile.BLKTYPE},
        {"type": tarfile.FIFOTYPE},
    ],
    ids=str,
)
def test_devices_and_links_to_anything_but_a_member_file_are_refused_by_name(header):
    inner = tar({"d/x": b"x", "odd": header})
    assert "'odd'" in refusal(inner)
    assert "'inner/odd'" in refusal(tar({"x": b"x", "inner": inner}))


@pytest.mark.parametrize("order", [list, reversed])
@pytest.mark.parametrize(
    "members",
    [
        [("x", b"1"), ("./x", b"2")],
        [("x", b"1"), ("x/y", b"2")],
        [("x", b"1"), ("x", {"type": tarfile.DIRTYPE})],
        [("x", b"1"), ("x", symlink("y")), ("y", b"2")],
        [("x", symlink("y")), ("x", hardlink("y")), ("y", b"2")],
        [("x", symlink("y")), ("x/z", b"1"), ("y", b"2")],
        [("x", zipped({"y": b"1"})), ("x/z", b"2")],
        [("x", zipped({"y": b"1"})), ("x/z", hardlink("x"))],
        [("x", zipped({"y": b"1"})), ("x", zipped({"z": b"2"}))],
    ],
)
def test_a_name_used_twice_is_refused(members, order):
    assert "'x' is used twice" in refusal(tar(order(members)))


@pytest.mark.parametrize(
    "name", ["é" * 128, "d/" * 100 + "x", ("d" * 200 + "/") * 6 + "x"], ids=len
)
def test_an_overlong_name_is_refused(name):
    assert "too long" in refusal(tar({name: b"data"}))


@pytest.mark.parametrize(
    ("cause", "packed"),
    [
        ("is encrypted", with_directory_field(zipped(FILES), 8, "<H", 1)),
        ("method 9 (Deflate64)", with_directory_field(zipped(FILES), 10, "<H", 9)),
        ("empty archive", zipped({})),
        ("empty archive", gz(tar({}))),
        ("empty archive", tar({"d": {"type": tarfile.DIRTYPE}})),
        ("is empty", tar({})),
        ("not a tar", b"<html>Sign in</html>"),
        ("not a valid file name", tar({".": b"data"})),
        ("a 7z archive", b"7z\xbc\xaf\x27\x1c" + NOISE),
        ("'x' is a rar archive", tar({"x": b"Rar!\x1a\x07\x01\x00" + NOISE})),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_unpacked_is_explained(cause, packed):
    assert cause in refusal(packed)


# ---- Damage ----


@given(packed_trees(levels=2), st.data())
def test_any_truncation_is_an_error_or_the_whole_result(tree, data):
    packed, files = tree
    cut = data.draw(st.integers(0, len(packed) - 1))
    assert unpack_or_none(packed[:cut]) in (None, files)


@pytest.mark.parametrize("sample", [name for name in SAMPLES if not name.endswith("tar")])
def test_a_cut_file_is_still_recognised_and_is_called_cut_off(sample, tmp_path):
    packed, _ = SAMPLES[sample]
    for cut in [6, 12, 40, len(packed) // 2, len(packed) - 8, len(packed) - 4, len(packed) - 1]:
        assert looks_packed(tmp_path, packed[:cut])
        assert "cut off or corrupt" in refusal(packed[:cut])


@pytest.mark.parametrize("sample", [name for name in SAMPLES if not name.endswith("tar")])
def test_any_flipped_bit_is_an_error_or_harmless(sample):
    packed, files = SAMPLES[sample]
    chance = random.Random(2)
    for at in chance.sample(range(len(packed)), 8):
        flipped = bytearray(packed)
        flipped[at] ^= 1 << chance.randrange(8)
        assert unpack_or_none(bytes(flipped)) in (None, files)


@pytest.mark.parametrize("cut", [300, 512, 600, 1024, 1536, 2560, 3072])
@pytest.mark.parametrize("wrap", [bytes, gz])
def test_a_tar_cut_even_between_members_is_an_error(cut, wrap):
    assert "cut off" in refusal(wrap(tar(FILES)[:cut]))


@pytest.mark.parametrize(("at", "damage"), [(0, b"?"), (1024, b"?"), (1024, bytes(512))], ids=str)
def test_a_damaged_tar_header_is_not_taken_for_the_end(at, damage):
    packed = tar(FILES)
    assert "corrupt" in refusal(packed[:at] + damage + packed[at + len(damage) :])


def test_the_gzip_checksum_after_a_tar_is_verified():
    packed = gz(tar(FILES) + bytes(3 * 2**20))
    assert "corrupt" in refusal(packed[:-8] + bytes(4) + packed[-4:])


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_a_damaged_later_stream_is_not_taken_for_trailing_junk(compression):
    packed = COMPRESSORS[compression](NOISE)
    assert "corrupt" in refusal(packed + b"?" + packed[1:])


def test_pzstd_cut_before_an_announced_frame_is_an_error():
    assert "cut off" in refusal(pzstd(b"one", b"two")[: len(pzstd(b"one")) + 12])


def test_a_cut_zip_is_not_taken_for_the_zip_stored_inside_it():
    inner = zipped(FILES)
    outer = zipped({"inner.npz": inner, "more": NOISE}, zipfile.ZIP_STORED)
    assert "cut off" in refusal(outer[: outer.index(inner) + len(inner)])


def test_a_zip_directory_that_swallows_entries_is_an_error():
    packed = zipped({"a": b"1", "b": b"2"})
    assert "corrupt" in refusal(with_directory_field(packed, 32, "<H", 47))


def test_damage_in_a_nested_member_names_it():
    assert "'d/x.gz' is cut off" in refusal(zipped({"d/x.gz": gz(NOISE)[:-20]}))


# ---- Limits ----


@pytest.mark.parametrize("packed", [gz(NOISE), tar({"x": NOISE}), zipped({"x": NOISE})], ids=len)
def test_the_size_limit_is_exact_and_says_what_to_raise(packed):
    assert unpack(packed, max_bytes=700)
    message = refusal(packed, max_bytes=699)
    assert "699 bytes" in message
    assert f"raise {LABEL}.max_expanded_gb" in message


def test_a_nested_zip_counts_as_well_as_its_members():
    inner = zipped({"x": NOISE})
    assert unpack(gz(inner), max_bytes=len(inner) + 700)
    assert "max_expanded_gb" in refusal(gz(inner), max_bytes=len(inner) + 699)


def test_declared_sizes_are_refused_before_any_data_is_read():
    huge = tarfile.TarInfo("x")
    huge.size = 10**10
    for packed in [
        huge.tobuf(tarfile.GNU_FORMAT),
        huge.tobuf(tarfile.PAX_FORMAT),
        with_directory_field(zipped(FILES), 24, "<I", 2**31),
    ]:
        assert f"{2**30:,} bytes" in refusal(packed)


def test_the_default_limit_grows_with_the_source():
    huge = tarfile.TarInfo("x")
    huge.size = 10**10
    assert "2 GB" in refusal(huge.tobuf(tarfile.GNU_FORMAT).ljust(2_000_000, b"\0"))


def test_a_zip_member_cannot_outgrow_its_declared_size():
    assert "corrupt" in refusal(with_directory_field(zipped(FILES), 24, "<I", 10))


def test_endless_padding_meets_the_limit_too():
    assert "max_expanded_gb" in refusal(zst(tar(FILES) + bytes(20 * 2**20)), max_bytes=10_000)


@pytest.mark.parametrize("pack", [tar, zipped])
def test_members_are_counted_across_levels(pack):
    packed = pack({"inner": pack(FILES)})
    assert unpack(packed, max_members=4)
    assert f"raise {LABEL}.max_members" in refusal(packed, max_members=3)


def test_implied_folders_are_limited_too():
    packed = tar({f"{top}/{'d/' * 50}x": b"" for top in "abc"})
    assert "max_members" in refusal(packed, max_members=3)


@pytest.mark.parametrize("wrap", [gz, lambda data: zipped({"x": data})], ids=["gz", "zip"])
def test_nesting_stops_at_eight_levels(wrap):
    packed = b"core"
    for _ in range(8):
        packed = wrap(packed)
    assert list(unpack(packed).values()) == [b"core"]
    assert "more than 8 levels" in refusal(wrap(packed))


@pytest.mark.parametrize("kind", [tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.GNUTYPE_LONGNAME])
def test_a_huge_tar_header_is_refused_unread(kind):
    header = tarfile.TarInfo("x")
    header.type, header.size = kind, 2**32
    assert "tar header of more than 1 MiB" in refusal(header.tobuf(tarfile.GNU_FORMAT))


def test_a_huge_window_is_refused():
    frame = b"\x28\xb5\x2f\xfd\x00" + bytes([(30 - 10) << 3]) + b"\x09\x00\x00x"
    assert "window of more than 256 MiB" in refusal(frame)
    packed = bytearray(zipped({"x": NOISE}, zipfile.ZIP_LZMA))
    struct.pack_into("<I", packed, 36, 2**30)  # The dictionary size.
    assert "window of more than 256 MiB" in refusal(bytes(packed))


@pytest.mark.parametrize("format", [*COMPRESSORS, "zip", "bzip2-zip"])
def test_memory_does_not_grow_with_the_content(format, tmp_path):
    zeros = bytes(16 * 2**20)
    packed = (
        COMPRESSORS[format](zeros) if format in COMPRESSORS else ARCHIVERS[format]({"x": zeros})
    )
    tracemalloc.start()
    try:
        digests = run(tmp_path, packed)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        shutil.rmtree(tmp_path)
    assert list(digests.values()) == [hashlib.sha256(zeros).hexdigest()]
    assert peak_bytes < 10 * 2**20


# ---- Whole or not at all ----


def test_files_are_flushed_then_the_guard_runs_then_the_target_is_replaced(tmp_path, flushed):
    run(tmp_path, tar({"old": b"old"}))
    flushed.clear()
    seen = []

    def guard():
        seen.append(read_tree(tmp_path / "target"))
        assert {path.name for path in flushed} >= {"a.txt", "b.bin", "empty", "deep", "er"}

    run(tmp_path, tar(FILES), guard=guard)
    assert seen == 2 * [{"old": b"old"}]  # before the record, and before the rename
    assert read_tree(tmp_path / "target") == FILES
    assert flushed[-1] == tmp_path
    assert left_in(tmp_path / "work") == [RECORD]


def test_a_guard_that_raises_leaves_the_old_target(tmp_path):
    def guard():
        raise LonghaulError("taken over")

    run(tmp_path, tar({"old": b"old"}))
    with pytest.raises(LonghaulError, match=r"^taken over$"):
        run(tmp_path, tar(FILES), guard=guard)
    assert read_tree(tmp_path / "target") == {"old": b"old"}


def test_an_earlier_attempt_is_cleared_away_and_cannot_publish(tmp_path):
    def take_over():
        run(tmp_path, tar(FILES))
        assert (tmp_path / "work" / "download").exists()
        assert left_in(tmp_path / "work") == [RECORD]

    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "download").touch()
    with pytest.raises(FileNotFoundError):
        run(tmp_path, tar({"stale": b"stale"}), guard=take_over)
    assert read_tree(tmp_path / "target") == FILES


@pytest.mark.parametrize("sample", ["bz2", "tar.gz", "zip"])
def test_a_full_disk_is_not_called_corruption(sample, tmp_path, monkeypatch):
    class FullDisk(io.BytesIO):
        def write(self, _):
            raise OSError(errno.ENOSPC, "No space left on device")

    real_open = Path.open
    monkeypatch.setattr(
        Path,
        "open",
        lambda path, mode="r", **kw: FullDisk() if mode == "xb" else real_open(path, mode, **kw),
    )
    with pytest.raises(OSError, match="No space left"):
        run(tmp_path, SAMPLES[sample][0])
    assert not (tmp_path / "target").exists()
