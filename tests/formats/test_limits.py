"""Small files that ask for much, or for what lies outside them."""

import contextlib
import pickle
import struct
import zipfile
import zlib
from argparse import Namespace

import h5py
import hdf5plugin
import numpy as np
import pytest
import scipy.io
import tifffile
from h5py import ExternalLink, SoftLink, VirtualLayout, VirtualSource
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from longhaul.cli import inspect
from longhaul.errors import LonghaulError
from longhaul.formats.contents import contents_of
from longhaul.formats.members import Member
from longhaul.formats.scans import read_scan
from longhaul.formats.spans import Span
from longhaul.formats.units import METRES, name_and_unit
from tests.beamline import DETECTOR, FRAMES, cxi, write_hdf5, write_matlab_73
from tests.capped import refusals
from tests.formats.traps import Trap, header, hollow

SETUP = """
from pathlib import Path
from longhaul.formats.contents import contents_of
from longhaul.formats.crops import read_crops
from longhaul.formats.members import Member
from longhaul.formats.pictures import read_picture

def read(path, array=None):
    return Member(Path(path), "").open(array, "it").read_all()
"""


def npz_with(path, content, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        archive.writestr("a.npy", content)


def png_of(path, side):
    Image.new("L", (1, 1)).save(path, "PNG")
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = zlib.crc32(content[12:29]).to_bytes(4)
    path.write_bytes(content)


def tiff_with(path, tags, **options):
    tifffile.imwrite(path, FRAMES[0], compression="zlib", metadata=None, **options)
    with tifffile.TiffFile(path, mode="r+") as file:
        for tag, value in tags.items():
            file.pages.first.tags[tag].overwrite(value)


def circular_tiff(path):
    tiff_with(path, {})
    content = bytearray(path.read_bytes())
    struct.pack_into("<I", content, 10 + 12 * content[8], 8)
    path.write_bytes(content)


def matlab_of(path, size):
    scipy.io.savemat(path, {"a": 1}, appendmat=False)
    plain = path.read_bytes()
    packed = zlib.compress(struct.pack("<II", 14, size) + plain[136:] + bytes(10**6))
    path.write_bytes(plain[:128] + struct.pack("<II", 15, len(packed)) + packed)


def nested_structs(depth):
    return {"a": nested_structs(depth - 1) if depth else FRAMES}


def deep_groups(path):
    with h5py.File(path, "w") as file:
        file.create_group("/".join("g" * 3000))


def doubling_links(path):
    links = {f"{n}": SoftLink(f"/{n + 1}/{n + 1}") for n in range(30)}
    write_hdf5(path, links | {"30": SoftLink("/"), "a": FRAMES})


def virtual(shape, *mappings):
    layout = VirtualLayout(shape, "u1")
    for given_to, name, source_shape in mappings:
        layout[given_to] = VirtualSource(".", name, source_shape)
    return layout


def unwritten(shape, **storage):
    return lambda path: write_hdf5(path, {"a": {"shape": shape, "dtype": "u1", **storage}})


def in_hdf5(**items):
    return lambda path: write_hdf5(path, items)


def text(content):
    return lambda path: path.write_text(content)


ONE, LONG = np.ones((1, 1), "u1"), {"shape": (2**27,), "dtype": "u1"}
READ, READ_A = "read({!r})", "read({!r}, 'a')"
PICTURE = "read_picture(Member(Path({!r}), '').span(''), 'it')"
CROPS = "read_crops(Member(Path({!r}), '').span(''), 'it')"
PAST_A_LIMIT = [
    (lambda p: hollow(p, header((2**34,)), 2**35), READ, "at once, and the limit is 8 GiB"),
    (lambda p: hollow(p, header((2**32,)), 2**33), READ, "more memory to read than"),
    (lambda p: p.write_bytes(header((0, 2**60))), READ, "over 100,000 times"),
    (lambda p: p.write_bytes(header((1,) * 33) + b"a"), READ, "over 32 axes"),
    (lambda p: p.write_bytes(header((-1, 2)) + b"ab"), READ, "is not a NumPy array"),
    (lambda p: npz_with(p, header((2**32,))), READ, "over 100,000 times"),
    (lambda p: npz_with(p, header((1,)) + b"a", zipfile.ZIP_BZIP2), READ, "as NumPy does"),
    (lambda p: png_of(p, 60_000), PICTURE, "over 100,000 times"),
    (lambda p: tiff_with(p, {256: 60_000, 257: 60_000, 278: 60_000}), READ, "over 100,000 times"),
    (lambda p: tiff_with(p, {322: 60_000, 323: 60_000}, tile=(16, 16)), READ, "over 100,000"),
    (circular_tiff, READ, "round in a circle"),
    (circular_tiff, PICTURE, "round in a circle"),
    (lambda p: matlab_of(p, 2**32 - 8), READ, "damaged or cut-off MATLAB"),
    (lambda p: matlab_of(p, 56), READ, "damaged or cut-off MATLAB"),
    (lambda p: write_matlab_73(p, nested_structs(70)), READ, "holds no array"),
    (lambda p: scipy.io.savemat(p, nested_structs(70), appendmat=False), READ, "holds no array"),
    (lambda p: hollow(p, b"1 2\n" * 2000, 2**30), READ, "a table may have 512 MiB"),
    (text("image,x,y,width,height,bkg\na,0,0,1e9,1e9,0"), CROPS, "a crop of over 8 GiB"),
    (unwritten((2**30, 64, 64), chunks=(1, 64, 64)), READ, "over 100,000 times"),
    (unwritten((9, 9), chunks=(2**28, 9), maxshape=(None, 9)), READ, "over 100,000 times"),
    (unwritten((10**4, 10**4), chunks=(1, 1)), READ, "announces 100,000,000 chunks"),
    (deep_groups, READ, "nests over 64 groups"),
    (doubling_links, "read({!r}, '0/a')", "through over 32 others"),
    (in_hdf5(a=virtual((1, 1), (..., "a", (1, 1)))), READ_A, "is its own source"),
    (in_hdf5(a=virtual((1, 1), *[(..., "b", (1, 1))] * 9), b=ONE), READ_A, "several sources"),
    (
        in_hdf5(a=virtual((2**16,) * 2, (np.s_[:1, :1], "b", (1, 1))), b=ONE),
        READ_A,
        "entirely of gaps",
    ),
    (in_hdf5(a=virtual((2**27,), (..., "b", (2**27,))), b=LONG), READ_A, "picks over"),
    (in_hdf5(a=virtual((2**27, 1, 1), (0, "b", (1, 1))), b=ONE), READ_A, "over 67,108,864 images"),
]


def test_what_is_past_a_limit_is_refused_by_name_under_a_cap_on_memory_and_time(tmp_path):
    attempts = []
    for number, (write, attempt, _) in enumerate(PAST_A_LIMIT):
        write(tmp_path / str(number))
        attempts.append(attempt.format(str(tmp_path / str(number))))
    found = refusals(SETUP, *attempts, cpu_s=15)
    for message, (*_, expected) in zip(found, PAST_A_LIMIT, strict=True):
        assert message.startswith("it")
        assert expected in message


def test_blank_frames_under_the_best_compression_are_within_the_limits(tmp_path):
    path, frame = tmp_path / "a.h5", np.zeros((4096, 4096), "u4")
    with h5py.File(path, "w") as file:
        frames = file.create_dataset(
            "a", (99, *frame.shape), "u4", **hdf5plugin.Zstd(), chunks=(1, 4096, 4096)
        )
        frames[0] = frame
        for number in range(1, 99):
            frames.id.write_direct_chunk((number, 0, 0), frames.id.read_direct_chunk((0, 0, 0))[1])
    assert 99 * frame.nbytes / path.stat().st_size > 20_000
    assert not Member(path, "").open(None, "it").read(1, 98, 99).any()


def test_a_struct_that_holds_itself_is_listed_once(tmp_path):
    write_matlab_73(path := tmp_path / "a.mat", {"p": {"dp": FRAMES}})
    with h5py.File(path, "r+") as file:
        for name in "abcdef":
            file[f"p/{name}"] = file["p"] if name < "d" else SoftLink("/p")
    assert [entry.name for entry in contents_of(Member(path, ""), "it").entries] == ["p.dp"]


@pytest.mark.parametrize(
    "save",
    [
        lambda stream, trap: pickle.dump(trap, stream),
        lambda stream, trap: np.save(stream, np.array([trap])),
        lambda stream, trap: np.save(stream, np.array([(trap,)], [("r", object)])),
        lambda stream, trap: np.savez(stream, np.array([trap])),
        lambda stream, trap: npz_with(stream, pickle.dumps(trap)),
    ],
)
def test_no_file_is_unpickled(tmp_path, save):
    path, sprung = tmp_path / "a", tmp_path / "sprung"
    with path.open("wb") as stream:
        save(stream, Trap(sprung))
    with pytest.raises(LonghaulError, match=r"^it (holds|is not)"):
        Member(path, "").open(None, "it")
    with contextlib.suppress(LonghaulError):
        inspect.run(Namespace(path=path))
    assert not sprung.exists()
    pickle.loads(pickle.dumps(Trap(sprung)))
    assert sprung.exists()


def test_no_part_of_a_scan_is_read_from_a_raw_file_elsewhere(tmp_path):
    (tmp_path / "mine").write_bytes(np.array([0, 0, 2.0]).tobytes() + b"NXcxi_ptycho")

    def elsewhere(shape, dtype, offset):
        return {"shape": shape, "dtype": dtype, "external": [(tmp_path / "mine", offset, 24)]}

    items = cxi() | {f"{DETECTOR}/distance": None, "entry_1/definition": elsewhere(1, "S12", 24)}
    items[f"{DETECTOR}/corner_position"] = elsewhere(3, "f8", 0)
    path = write_hdf5(tmp_path / "a.cxi", items)
    values = read_scan(Span(path), None, "it").values
    # NXcxi_ptycho would not have taken the source's energy.
    assert ("distance_m" in values, "energy_kev" in values) == (False, True)
    assert "NXcxi" not in str(contents_of(Member(path, ""), "it"))


def test_a_tiff_opens_no_file_that_its_header_names(tmp_path, monkeypatch):
    tifffile.imwrite(mine := tmp_path / "mine.tif", FRAMES[1])
    planes = [("a.tif", "urn:uuid:a"), (mine, "urn:uuid:b")]
    description = (
        '<?xml version="1.0"?><OME UUID="urn:uuid:a"><Image ID="Image:0"><Pixels ID="Pixels:0" '
        'DimensionOrder="XYZCT" Type="uint16" SizeX="8" SizeY="8" SizeZ="2" SizeC="1" SizeT="1">'
        + "".join(
            f'<TiffData FirstZ="{z}"><UUID FileName="{file}">{uuid}</UUID></TiffData>'
            for z, (file, uuid) in enumerate(planes)
        )
        + "</Pixels></Image></OME>"
    )
    tifffile.imwrite(tmp_path / "a.tif", FRAMES[0], description=description, metadata=None)
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "a.tif"), FRAMES[:2])
    opened, real = [], open
    monkeypatch.setattr("builtins.open", lambda *a, **k: opened.append(str(a[0])) or real(*a, **k))
    found = Member(tmp_path / "a.tif", "").open(None, "it").read_all()
    assert str(mine) not in opened
    np.testing.assert_array_equal(found, FRAMES[:1])


@pytest.mark.parametrize("target", ["C:", "/", "a/" * 30_000, "/a" * 30_000], ids=range(4))
def test_a_link_to_any_name_is_one_error(tmp_path, target):
    path = write_hdf5(tmp_path / "a.h5", {"a": ExternalLink(target, "/a")})
    with pytest.raises(LonghaulError, match="which is missing"):
        Member(path, "", name=str(path)).open("a", "it")


TITLES = st.lists(st.sampled_from([*"xaµå ()[]_/\t", " in ", "mm"]), max_size=30).map("".join)


@given(TITLES, st.sampled_from(list(METRES)), st.sampled_from(["{} ({})", "{} [{}]", "{}_{}"]))
def test_any_title_is_taken_apart_and_a_unit_after_a_name_is_found(title, unit, form):
    name, found = name_and_unit(title)
    assert title.startswith(name)
    assert found is None or found.strip()
    word = "".join(filter(str.isalpha, title))[:50] or "x"
    assert name_and_unit(form.format(word, unit)) == (word, unit)
