"""What is past a limit is refused within a cap on memory and time."""

import os
import struct
import tarfile

import pytest

from longhaul.fetch.lists.reading import MAX_LINES, MAX_LIST_BYTES
from longhaul.fetch.reference import MAX_INDEX_BYTES, MAX_VALUES
from tests.capped import refusals
from tests.fetch.test_decompress import COMPRESSORS, FILES, gz, hardlink, tar, unpack, zipped, zst
from tests.fetch.test_fuzzed_archives import gnu_sparse, pax_sparse

UNPACK = """
from pathlib import Path
from longhaul.fetch.decompress import decompress

def read(name):
    folder = Path(name).parent
    decompress(Path(name), folder / "target", folder / "work", label="it", **{options!r})
"""
READ = """
from pathlib import Path
from longhaul.fetch.lists.reading import read_list
from longhaul.fetch.reference import read_reference

def read(name):
    path = Path(name)
    read_reference(path, "it") if "index" in path.name else read_list(path, None, "it")
"""
TOO_LARGE, HEADER = "raise it.max_expanded_gb", "tar header of more than 1 MiB or 1,000 records"


def repeated(piece, mib):
    """A few kilobytes that hold `piece` over and over, for that many MiB."""
    return zst(zst(piece * (2**20 // len(piece) + 1)) * mib)


def extension(body, kind=tarfile.XHDTYPE):
    info = tarfile.TarInfo("x")
    info.type, info.size = kind, len(body)
    return info.tobuf(tarfile.USTAR_FORMAT) + body + bytes(-len(body) % 512)


def long_directory(entries):
    """A zip whose end record owns to only one of them."""
    packed = zipped({"x": b""})
    start, end = packed.index(b"PK\x01\x02"), packed.index(b"PK\x05\x06")
    directory = packed[start:end] * entries
    record = packed[end : end + 12] + struct.pack("<IIH", len(directory), start, 0)
    return packed[:start] + directory + record


def idle_work():
    """Archives that write nothing for as long as they are read."""
    blocks = zst(b"\x28\xb5\x2f\xfd\x00\x00") + zst(bytes(3 * 2**20)) * 9000
    return {
        **{name: (repeated(pack(b""), 9000), TOO_LARGE) for name, pack in COMPRESSORS.items()},
        "nested": (tar({"x": repeated(gz(b""), 9000)}), TOO_LARGE),
        "skippable": (repeated(struct.pack("<II", 0x184D2A51, 0), 9000), TOO_LARGE),
        "blocks": (zst(blocks), TOO_LARGE),
        "padding": (zst(zst(tar(FILES)) + zst(bytes(2**24)) * 9000), TOO_LARGE),
        "headers": (repeated(extension(b"", tarfile.XGLTYPE), 9000), HEADER),
        "records": (repeated(extension(b"5 a=\n" * 200_000), 9000), HEADER),
    }


def assert_refused(folder, setup, cases, **caps):
    for name, (content, _) in cases.items():
        if isinstance(content, int):
            (folder / name).write_bytes(b"# a list\n" * 1000)
            os.truncate(folder / name, content)
        else:
            (folder / name).write_bytes(content)
    messages = refusals(setup, *(f"read({str(folder / name)!r})" for name in cases), **caps)
    for message, (name, (_, expected)) in zip(messages, cases.items(), strict=True):
        assert expected in message, name


def test_archives_past_a_limit_are_refused_and_leave_nothing(tmp_path):
    layer = zipped({"x": b"core"})
    for _ in range(8):
        layer = zipped({"x": layer})
    fan = tar({"x": b"x"})
    for _ in range(6):
        fan = tar({"in": fan} | {str(n): hardlink("in") for n in range(30)})
    folder = tar({"d": {"type": tarfile.DIRTYPE}})[:512]
    cases = idle_work() | {
        "zeros": (repeated(b"\0", 100_000), TOO_LARGE),
        "hole": (gnu_sparse([], b"", 2**32) + bytes(1024), TOO_LARGE),
        "extents": (pax_sparse([0, 0] * 200_000, b"", 0) + bytes(1024), TOO_LARGE),
        "gnu map": (gnu_sparse([0, 0] * 50_000, b"", 0), HEADER),
        "pax map": (pax_sparse([0, 0] * 300_000, b"", 0), HEADER),
        "digits": (extension(b"1000000 a=" + b"1" * 999_989 + b"\n") + tar(FILES), "overlong"),
        "overlaps": (extension(b"2 " * 500_000 + b"=") + tar(FILES), "malformed pax record"),
        "directory": (long_directory(1_000_000), "raise it.max_members"),
        "deep": (layer, "more than 8 levels"),
        "folders": (repeated(folder, 9000), "raise it.max_members"),
        "links": (fan, "raise it.max_members"),
        "window": (b"\x28\xb5\x2f\xfd\x00\xa8\x09\x00\x00x", "window of more than 256 MiB"),
    }
    options = {"max_bytes": 2**20, "max_members": 500}
    assert_refused(tmp_path, UNPACK.format(options=options), cases, memory_mb=600)
    assert sorted(os.listdir(tmp_path)) == sorted([*cases, "work"])
    assert not os.listdir(tmp_path / "work")


@pytest.mark.acceptance
def test_archives_that_write_nothing_are_refused_at_the_default_limits(tmp_path):
    assert_refused(tmp_path, UNPACK.format(options={}), idle_work(), memory_mb=600, cpu_s=300)


def test_a_file_of_many_small_streams_is_within_the_default_limits():
    assert unpack(gz(b"a line of a log\n") * 3000) == {"content": b"a line of a log\n" * 3000}


def test_lists_and_references_past_a_limit_are_refused(tmp_path):
    cases = {
        "large": (MAX_LIST_BYTES + 1, "more than 256 MiB"),
        "lines": (b"\n" * (MAX_LINES + 1), "5,000,000 lines"),
        "address": (b"https://example.org/" + b"a" * 2**20, "line 1, is longer than 16,384"),
        "large index": (MAX_INDEX_BYTES + 1, "more than 64 MiB"),
        "wide index": (b"[" + b"[]," * MAX_VALUES, "4,000,000 values"),
        "deep index": (b"[" * 2**20, "is not the reference.json"),
    }
    assert_refused(tmp_path, READ, cases, memory_mb=600)
