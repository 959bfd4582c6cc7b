import h5py
import numpy as np
import pytest
import tifffile

from longhaul.errors import LonghaulError
from longhaul.formats.members import Member

VALUES = np.random.default_rng(0).integers(0, 999, (2, 3, 5, 6, 7)).astype(np.uint16)


def hdf5(path, values, **options):
    with h5py.File(path, "w", userblock_size=options.pop("userblock", 0)) as file:
        file.create_dataset("entry/data/counts", data=values, **options)
        file["entry/angles"], file["entry/title"] = np.arange(5.0), "a scan"
        file["entry/link"] = h5py.SoftLink("/entry/data/counts")


def appended(path, values):
    for frame in values.reshape(-1, 6, 7):
        tifffile.imwrite(path, frame, append=True)


def numpy_writer(save):
    def write(path, values):
        with path.open("wb") as stream:
            save(stream, values)

    return write


WRITERS = {
    "npy": numpy_writer(np.save),
    "npz": numpy_writer(np.savez_compressed),
    "tiff": tifffile.imwrite,
    "big-endian BigTIFF": lambda p, v: tifffile.imwrite(p, v, byteorder=">", bigtiff=True),
    "deflated tiff": lambda p, v: tifffile.imwrite(p, v, compression="zlib"),
    "ImageJ": lambda p, v: tifffile.imwrite(p, v, imagej=True),
    "tiff, a frame at a time": appended,
    "hdf5": hdf5,
    "chunked hdf5": lambda p, v: hdf5(p, v.astype(">u2"), compression="gzip"),
    "hdf5 after a user block": lambda p, v: hdf5(p, v, userblock=512),
    "hdf5 after a long user block": lambda p, v: hdf5(p, v, userblock=2**15),
}


@pytest.mark.parametrize("values", [VALUES, VALUES[0], VALUES[0, 0]], ids=["2×3", "3", "one"])
@pytest.mark.parametrize("kind", WRITERS)
def test_volumes_read_back_from_any_format_alone_or_in_a_pack(tmp_path, kind, values):
    path, pack = tmp_path / "content", tmp_path / "pack"
    WRITERS[kind](path, values)
    pack.write_bytes(b"x" * 100 + path.read_bytes() + b"y" * 100)
    if kind == "tiff, a frame at a time":
        values = values.reshape(-1, 6, 7)
    volumes = values.reshape(-1, *values.shape[-3:])
    for member in (Member(path, ""), Member(pack, "", 100, path.stat().st_size)):
        array = member.open(None, "it")
        np.testing.assert_array_equal(array.read_all(), values, strict=True)
        start = len(volumes) // 2
        found = array.read(values.ndim - 3, start, len(volumes))
        np.testing.assert_array_equal(found, volumes[start:], strict=True)


@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
@pytest.mark.parametrize("kind", WRITERS)
def test_a_cut_off_file_is_named_and_never_misread(tmp_path, kind, share):
    path = tmp_path / "content"
    WRITERS[kind](path, VALUES)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    try:
        found = Member(path, "").open(None, "the scan").read_all()
    except LonghaulError as error:
        found = str(error)
    # A TIFF's last bytes may only describe again what its first have told.
    assert found.startswith("the scan ") if isinstance(found, str) else (found == VALUES).all()


def test_an_array_in_hdf5_is_found_by_its_path_or_else_the_choice_is_listed(tmp_path):
    member = Member(tmp_path / "a.h5", "")
    hdf5(member.path, VALUES)
    hdf5(tmp_path / "other.h5", VALUES)
    with h5py.File(member.path, "a") as file:
        file["mask"] = VALUES[0, 0, 0]
        file["outside"] = h5py.ExternalLink(str(tmp_path / "other.h5"), "/entry/data/counts")
        layout = h5py.VirtualLayout(VALUES.shape, VALUES.dtype)
        layout[:] = h5py.VirtualSource("other.h5", "/entry/data/counts", VALUES.shape)
        file.create_virtual_dataset("virtual", layout)
    for name in ("/entry/data/counts", "entry/link"):
        assert member.open(name, "it").shape == VALUES.shape
    for name, message in [
        (None, "holds /entry/data/counts, /mask, /outside, /virtual. Say which"),
        ("entry/data", "has no array /entry/data. Name one of: /entry/data/counts"),
        ("entry/title", "not numbers"),
        ("outside", "other.h5, which is not among"),
        ("virtual", "other.h5, which is not among"),
    ]:
        with pytest.raises(LonghaulError, match=message):
            member.open(name, "it")


def test_a_name_that_is_not_utf_8_spoils_no_other(tmp_path):
    hdf5(tmp_path / "a.h5", VALUES)
    with h5py.File(tmp_path / "a.h5", "a") as file:
        file[b"\xb5m"] = 1
    assert Member(tmp_path / "a.h5", "").open(None, "it").shape == VALUES.shape
